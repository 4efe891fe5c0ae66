"""What an exported policy takes, computes and returns."""

import copy
import itertools
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec
from canter.nets.preparation import Preparation
from canter.policies.export.precision import NarrowLayout, narrow_inputs
from canter.policies.inputs import shows_mask


class Exportable(Protocol):
    """What an export needs of a policy, which is an ``nn.Module`` as well."""

    spec: EnvSpec
    layout: ActionLayout
    prepare: Preparation
    rule: Any

    @property
    def state_size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def sees_reward(self) -> bool: ...

    def paid(self, state: Any, reward: Tensor | None) -> Any: ...

    def output(self, obs: Leaves, state: Tensor | None) -> tuple[Tensor, Any]: ...

    def step(self, obs: Any, state: Any, *, mask: Any, reward: Any) -> tuple[Any, Any]: ...


class Signature:
    """The names and spaces of a file's inputs and outputs. Each has a leading batch axis."""

    def __init__(self, spec: EnvSpec, state_size: int = 0, sees_reward: bool = False) -> None:
        self.spec, self.state_size, self.sees_reward = spec, state_size, sees_reward
        self._by_name = ["state"] * bool(state_size) + ["reward"] * sees_reward
        self.inputs: dict[str, Space] = {}
        self.outputs: dict[str, Space] = {}
        for path, leaf in spec.obs.named_leaves:
            self.inputs[self._free(path or "obs")] = leaf
        # An env that shows its mask in two places still gets one input for it.
        self.mask_apart = spec.has_own_mask and not shows_mask(spec)
        if self.mask_apart:
            shape = spec.action.choices if spec.dependent_mask else (spec.mask_size,)
            self.inputs[self._free(MASK_KEY)] = Space("multi_binary", shape, "bool", 0, 1)
        for path, leaf in spec.action.named_leaves:
            self.outputs[self._free(f"action.{path}" if path else "action")] = leaf
        if state_size:
            self.inputs[self._free("state")] = state = Space("box", (state_size,))
            self.outputs[self._free("next_state")] = state
        if sees_reward:
            self.inputs[self._free("reward")] = Space("box", ())

    def _free(self, name: str) -> str:
        """ONNX has one namespace, and an observation may well have a key called ``action``."""
        while name in self.inputs or name in self.outputs:
            name += "_"
        return name

    def arguments(self, inputs: Leaves) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A value for each input: ``obs`` in the env's layout, any mask, and the rest by name."""
        count = len(self.spec.obs.leaves)
        by_position = self.spec.obs.unflatten(inputs[:count]), *inputs[count:][: self.mask_apart]
        return by_position, dict(zip(self._by_name, inputs[count + self.mask_apart :], strict=True))

    def results(self, returned: Any) -> Leaves:
        """What the module returned, as a value for each output."""
        action, *state = returned if self.state_size else (returned,)
        return *self.spec.action.flatten(action), *state


class Graph(nn.Module):
    """A frozen copy of a policy on the CPU, from the env's observations to its greedy actions.

    It has no float64, unless it ``keeps_float64`` for the leaves that have that type in the env.
    """

    def __init__(self, policy: nn.Module, signature: Signature, keeps_float64: bool) -> None:
        super().__init__()
        self.signature = signature
        twin: Any = copy.deepcopy(policy).cpu().requires_grad_(False)
        narrow_inputs(twin.prepare, keeps_float64)
        twin.layout = NarrowLayout(twin.spec.action, twin.description.bound, keeps_float64)
        self.policy = twin
        # A learner's weights are views of one flat tensor, which may hold its critic's too.
        for tensor in itertools.chain(self.parameters(), self.buffers()):
            tensor.data = tensor.data.clone()
        self.eval()

    def forward(
        self,
        obs: Any,
        action_mask: Tensor | None = None,
        state: Tensor | None = None,
        reward: Tensor | None = None,
    ) -> Any:
        return self.policy(obs, action_mask, state, reward)

    def trace(self, inputs: Leaves) -> torch.export.ExportedProgram:
        """The program for any batch size, from NumPy inputs with a batch of at least 2."""
        arguments = self.signature.arguments(tuple(torch.tensor(x) for x in inputs))
        batch = torch.export.Dim("batch")
        by_position, by_name = self.signature.arguments(tuple({0: batch} for _ in inputs))
        shapes = (*by_position, *by_name.values())
        return torch.export.export(self, *arguments, dynamic_shapes=shapes, strict=False)
