"""A collector whose step, from acting to the table's row, is one graph.

Legend: N envs, K rows of a block, A action scalars, S recurrent state.
"""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from canter.core.batches import Decision, each_array, host_copy
from canter.core.errors import DivergedError
from canter.core.protocols import Actor, State, VectorEnv
from canter.core.seeds import derive
from canter.engine.arguments import upload
from canter.engine.undisturbed import current_stretch
from canter.engine.wiring import Wiring
from canter.envs.faults import Fault
from canter.envs.tensor.dynamics import is_finite, where
from canter.envs.tensor.engine import EnvEngine
from canter.envs.tensor.rng import Rng
from canter.envs.tensor.table import MIN_ROWS, StepTable, row_bytes
from canter.envs.tensor.vector import TensorEnvs
from canter.policies.actor import PolicyActor
from canter.training.collector import Collector, Router
from canter.training.native.noise import KINDS, Noise, RandomActions

MAX_ROWS = 1024
MAX_BYTES = 16 * 2**20
"""Of the table, unless its fewest rows take more."""
BLOCK_SECONDS = 0.05
"""A signal waits for the end of a block. Where blocks end changes no result."""


def collector_for(actor: Actor, envs: VectorEnv, router: Router) -> Collector:
    """The native collector wherever it can serve, and otherwise the one that steps from Python."""
    if (
        isinstance(envs, TensorEnvs)
        and isinstance(actor, PolicyActor)
        and type(actor.behaviour.exploration) in KINDS
        and actor.policy.device == envs.dynamics.device
    ):
        return NativeCollector(actor, envs, router)
    return Collector.of(actor, envs, router)


class NativeCollector(Collector):
    """It takes a run's rounds. ``collect``, for those who step by hand, is its base's."""

    envs: TensorEnvs

    def __init__(self, actor: PolicyActor, envs: TensorEnvs, router: Router) -> None:
        self._wire(actor, envs, router)
        self.policy = policy = actor.policy
        self.buffer, n_envs, device = None, envs.spec.n_envs, policy.device
        size = row_bytes(envs.spec, envs.dynamics)
        size += 4 * n_envs * (policy.layout.size + 2 * policy.state_size)
        rows = max(min(MAX_BYTES // size, MAX_ROWS), MIN_ROWS)
        self._table = table = StepTable(envs.dynamics, n_envs, rows)
        self._longest, self._stride = MIN_ROWS, n_envs * router.clock.ranks
        self._noise = Noise(actor.behaviour.exploration, policy, n_envs, rows)
        self._random, self._decode = RandomActions(policy), policy.layout.tensor_decoder(device)
        # One for each env, and one for the noise in the weights, which all envs share.
        keys = [derive(policy.seed, "acting", row) for row in range(n_envs + 1)]
        self._keys = torch.tensor(keys, device=device).split([n_envs, 1])
        self._is_random, self._was_random = torch.tensor(False, device=device), False
        self._carried = {**self._noise.carried, "tick": torch.tensor(0, device=device)}
        states: tuple[Tensor, ...] = ()
        if policy.state_size:
            self._carried["memory"] = torch.zeros(n_envs, policy.state_size, device=device)
            states = tuple(table.column((policy.state_size,), torch.float32) for _ in range(2))
        self._decided = Decision(table.column((policy.layout.size,), torch.float32), states)
        self._decisions = (table.shown(self._decided),)
        self._first_decisions = each_array(lambda column: column[0], self._decisions)
        self.engine = EnvEngine(envs.dynamics, policy.backend, derive(policy.seed, "collecting"))
        self._wiring, self._version = Wiring(self.engine.serve(policy)), envs.prepare()
        self._followed_in: object = None
        self._procedure = self.engine.procedure(self._take_step)
        self._procedure.name = f"collecting in {envs.source.name}"
        self._warms_up = False

    def _take_step(self) -> None:
        """The graph. All that it changes stays as it was, unless all is well."""
        policy, envs, table, old = self.policy, self.envs, self._table, self._carried
        (_, obs, mask), memory = envs.scene, old.get("memory")
        rng, shared = (Rng(key, old["tick"]) for key in self._keys)
        counts = ~self._is_random if self._warms_up else None
        noise, new = self._noise.draw(rng, table.cursor, counts)
        weights = shared.normal(size)[0] if (size := policy.network.noise_size) else None
        action, recalled = policy.choose(obs, mask, memory, noise, weights)
        if self._warms_up:
            action = where(self._is_random, self._random.draw(rng, mask), action)
        table.put(self._decided.action, action)
        row = table.cursor.clone()
        tests = [is_finite(action)] if policy.layout.continuous else []
        reward, done, ok = envs.advance(envs.dynamics.typed(self._decode(action)), table, tests)
        new["tick"] = old["tick"] + 1
        if memory is not None:
            recalled = policy.noting(recalled, action, reward)
            table.put(self._decided.state, (memory, recalled), row)
            new["memory"] = where(done, memory.new_zeros(()), recalled)
        if "running" in old:
            new["running"] = (~done).float()
        for name, value in new.items():
            old[name].copy_(where(ok, value, old[name]))

    def start(self, end: int, random_steps: Sequence[float]) -> bool:
        clock, stride, random_until = self.router.clock, self._stride, random_steps[0]
        self._refresh(random_until > 0)
        while (step := clock.step) < end and not self.paused:
            if (is_random := step < random_until) != self._was_random:
                self._is_random.fill_(is_random)
                self._was_random = is_random
            left = (min(end, random_until) if is_random else end) - step
            self._take_block(1 if left <= stride else min(math.ceil(left / stride), self._longest))
        return step >= end

    def _refresh(self, warms_up: bool) -> None:
        """Have the graph made anew, if the env or the policy has changed under it."""
        version, stretch = self.envs.prepare(), current_stretch()
        is_stale = version != self._version or warms_up != self._warms_up
        if stretch is None or stretch is not self._followed_in:
            self._followed_in = stretch
            if not self._wiring.is_intact():
                self._wiring, is_stale = Wiring(self.engine.serve(self.policy)), True
        if is_stale:
            self._version, self._warms_up = version, warms_up
            self._procedure.forget_graphs()

    def _take_block(self, count: int) -> None:
        table, envs, router, fault = self._table, self.envs, self.router, None
        if self._noise.is_scheduled:
            self._noise.schedule(router.clock, count, self._stride)
        began = perf_counter()
        table.rewind()
        try:
            self._procedure(count)
        except Fault as raised:
            fault = raised
        block = table.read()
        spent, taken = perf_counter() - began, block.count
        self.seconds["env"] += spent
        envs.steps += taken
        if taken == 1:
            step = table.first_step
            step.episodes = block.episodes.get(0, ())
            router.add(step, self._first_decisions)
        elif taken:
            router.add_block(block, self._decisions)
        if taken < count:
            if fault is None and not is_finite(self._decided.action[taken]).all():
                raise DivergedError("the policy's action is not finite. Lower the learning rate.")
            fault = fault or envs.fault(table)
            raise envs.error(fault) from fault.__cause__
        if count == self._longest or spent > BLOCK_SECONDS:
            self._longest = min(max(int(count * BLOCK_SECONDS / spent), 1), table.rows)

    def _forget_episodes(self) -> None:
        super()._forget_episodes()
        for name in {"memory", "running"} & self._carried.keys():
            self._carried[name].zero_()

    def metrics(self) -> dict[str, float]:
        return self._noise.metrics(self.policy.clock)

    def checkpoint_state(self) -> State:
        state = super().checkpoint_state()
        if not self.envs.closed:  # the engine may try the graph out, to say how it will run
            self._refresh(self._warms_up)
            self._table.rewind()
        carried = {name: host_copy(x.view(-1)) for name, x in self._carried.items()}
        return {**state, "native": {"carried": carried, "engine": self.engine.get_extra_state()}}

    def load_checkpoint_state(self, state: State) -> list[str]:
        own: Any = state.get("native")
        if own is None:
            reasons = ["it explores with other random numbers, since it now collects in a graph"]
            return [*super().load_checkpoint_state(state), *reasons]
        for name, tensor in self._carried.items():
            upload(tensor.view(-1), own["carried"][name])
        self.engine.set_extra_state(own["engine"])
        return super().load_checkpoint_state(state)
