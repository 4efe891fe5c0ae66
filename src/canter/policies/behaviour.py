"""A policy at work in many envs, step after step. Legend: N rows, A action scalars, S state."""

import copy
from functools import partial
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.errors import DivergedError
from canter.core.protocols import State
from canter.core.seeds import derive, stream
from canter.core.spaces import Leaves
from canter.engine import Engine
from canter.engine.distributed.ranks import Ranks
from canter.engine.undisturbed import current_stretch
from canter.engine.wiring import Wiring
from canter.policies.exploration import Exploration, NoiseAhead
from canter.policies.policy import Policy

_NO_STRETCH = object()
MAX_AHEAD = 1024
"""Numbers in a step's output. With more, drawing its noise ahead would save little."""


class Behaviour:
    """A captured forward pass for N rows, with their exploration and their memories.

    It takes and returns NumPy arrays, or ``on_device`` tensors. A result is valid until the next.
    With ``decodes``, the pass also fills ``decoded`` where that costs less than NumPy would.
    """

    def __init__(
        self,
        policy: Policy,
        rows: int,
        seed: int | None = None,
        explore: bool = True,
        backend: str | None = None,
        on_device: bool = False,
        decodes: bool = False,
    ) -> None:
        self.policy, self.rows = policy, rows
        seed = policy.seed if seed is None else seed
        backend = backend or policy.backend
        self.engine = Engine(
            derive(seed, "acting"), device=policy.device, compile=backend, _ranks=Ranks()
        )
        self._wiring = Wiring(self.engine.serve(policy))
        self.decoded: Any = None
        """The env's form [N, A] of the last choice that was not random."""
        layout, also = policy.layout, None
        is_native = (self.engine.chosen_backend, policy.device.type) == ("inductor", "cpu")
        if decodes and is_native and layout.is_centred_box and not on_device:
            also = layout.tensor_decoder("cpu"), torch.zeros(rows, layout.size, device="cpu")
            self.decoded = also[1].numpy()
        self._forward = self.engine.function(partial(_action_and_state, policy, also))
        self._forward.name = "the policy"
        self._rng = stream(seed, "acting")
        self.exploration = policy.rule.exploration(rows) if explore else None
        self._noise: Exploration | NoiseAhead | None = self.exploration
        is_small = rows * policy.rule.outputs <= MAX_AHEAD and not policy.network.noise_size
        if self.exploration and self.exploration.draws_ahead and is_small:
            self._noise = NoiseAhead(self.exploration)
        self._on_device = on_device
        self._is_checked = policy.layout.continuous > 0 and not on_device
        self._followed_in: object = None
        self._shortcut: tuple[Any, ...] = ()
        self._shortcut_in: object = _NO_STRETCH
        self._result: Tensor | None = None
        self._array: Any = None
        self.seen_with: Leaves = ()
        """With a memory, its state [N, S] before the last choice, and after."""
        self.sees_reward = policy.sees_reward
        if size := policy.state_size:
            both = torch.zeros(2, rows, size, device=policy.device if on_device else "cpu")
            self.seen_with = tuple(both if on_device else both.numpy())

    def follow_policy(self) -> None:
        """Record the forward pass again, if a layer or a parameter's data has been replaced."""
        if (stretch := current_stretch()) is not None and stretch is self._followed_in:
            return
        self._followed_in = stretch
        if not self._wiring.is_intact():
            self._wiring = Wiring(self.engine.serve(self.policy))
            self._forward.forget_graphs()
            self._shortcut_in = _NO_STRETCH

    def choose(self, obs: Leaves, mask: Any, random: bool = False, acting: Any = None) -> Any:
        """Actions [N, A] in the policy's units. Only the rows that are ``acting`` remember it."""
        if random:
            return self._at_random(obs, mask, acting)
        if self._shortcut_in is current_stretch() and mask is None:
            given_obs, given_noise, draw, clock, forward, floats = self._shortcut
            given_obs[...], given_noise[...] = obs[0], draw(self._rng, clock)
            forward()
            action = self._array
            if floats is not None and isfinite(sum(floats)):
                return action
        else:
            action = self._act(obs, mask, acting)
        if self._is_checked and not isfinite(action.sum()):
            raise DivergedError("the policy's action is not finite. Lower the learning rate.")
        return action

    def pay(self, reward: Any) -> None:
        """Add [N] to what each row's last action was paid. One that has yet to act gets none."""
        if self.sees_reward:
            after = self.seen_with[1]
            after[:, -1] += reward * after.any(1)

    def recurrent_states(self) -> Leaves:
        """A copy of ``seen_with``."""
        return copy.deepcopy(self.seen_with) if self.seen_with else ()

    def restart(self, row: int) -> None:
        """That row begins a new episode."""
        if self.exploration:
            self.exploration.restart(row)
        if self.seen_with:
            self.seen_with[1][row] = 0

    def metrics(self) -> dict[str, float]:
        return self.exploration.metrics(self.policy.clock) if self.exploration else {}

    def state_dict(self) -> State:
        return {
            "rng": self._rewound().bit_generator.state,
            "engine": self.engine.get_extra_state(),
            "exploration": self.exploration and self.exploration.state_dict(),
            "memory": list(self.seen_with),
        }

    def load_state_dict(self, state: State) -> None:
        self._rewound().bit_generator.state = state["rng"]
        self.engine.set_extra_state(state["engine"])
        if self.exploration:
            self.exploration.load_state_dict(state["exploration"])
        for ours, stored in zip(self.seen_with, state["memory"], strict=True):
            ours[...] = torch.as_tensor(stored) if self._on_device else stored

    def _rewound(self) -> np.random.Generator:
        """Its generator, as it is after the noise that has been used."""
        if isinstance(self._noise, NoiseAhead):
            self._noise.rewind(self._rng)
        return self._rng

    def _at_random(self, obs: Leaves, mask: Any, acting: Any) -> Any:
        if self.seen_with:  # so that the states that are stored mean something
            self._act(obs, mask, acting)
        mask = mask.cpu().numpy() if isinstance(mask, Tensor) else mask
        action = self.policy.layout.random(self._rewound(), self.rows, mask)
        if self.seen_with:
            after, rows = (
                torch.as_tensor(self.seen_with[1]),
                slice(None) if acting is None else acting,
            )
            after[rows] = self.policy.noting(after, after.new_tensor(action))[rows]
        return action

    def _act(self, obs: Leaves, mask: Any, acting: Any) -> Any:
        noise: tuple[Any, ...] = ()
        if self._noise:
            noise = self.policy.draw_noise(self._noise, self._rng)
        result = self._forward(obs, mask, self.seen_with[1] if self.seen_with else None, *noise)
        if result is not self._result or not result.is_cpu:
            self._result, self._array = result, result if self._on_device else result.cpu().numpy()
        if not self.seen_with:
            if mask is None and len(obs) == 1 and self._noise and noise[1] is None:
                self._find_shortcut(self._noise)
            return self._array
        (before, after), size = self.seen_with, self.policy.layout.size
        rows = slice(None) if acting is None else acting
        before[rows] = after[rows]
        after[rows] = self._array[rows, size:]
        return self._array[:, :size]

    def _find_shortcut(self, noise: Exploration | NoiseAhead) -> None:
        """For the rest of the stretch, one observation and noise go straight into the graph."""
        if not self._on_device and (found := self._forward.shortcut()):
            arguments, forward = found
            is_few = self._is_checked and self._array.size <= 64  # Python's sum is then the faster
            floats = self._array.reshape(-1).data if is_few else None
            self._shortcut = *arguments, noise.draw, self.policy.clock, forward, floats
            self._shortcut_in = current_stretch()


def _action_and_state(policy: Policy, also: Any, *inputs: Any) -> Tensor:
    action, state = policy.choose(*inputs)
    if also:
        decode, decoded = also
        decoded.copy_(decode(action)[0])
    return action if state is None else torch.cat([action, state], 1)
