"""An actor or a critic: an encoding of the observation parts that it sees, a memory, and a body."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.spaces import Leaves
from canter.engine.attributes import Attributes
from canter.engine.precision import reduced
from canter.nets.architecture import Architecture, make_part, output_size
from canter.nets.bodies import ImplicitQuantiles, Noisy
from canter.nets.cells import Cell, OwnCell, built_in
from canter.nets.encoding import Encoding
from canter.nets.layers import beside, initialize_orthogonally, mlp
from canter.nets.memory import states_after
from canter.nets.pointer import ActionUse, Pointer, with_picked_rows
from canter.nets.prepared import history_of

ATTRIBUTES = "_attributes."
"""In a state dict, it comes before each number that has changed in a layer since it was made."""


class Torso(NamedTuple):
    features: Tensor  # [B, F] the encoder's
    recalled: Any = None  # [B, H] what a memory adds to them
    state: Any = None  # [B, S] that memory's, after each row


class Network(nn.Module):
    """Prepared leaves, and ``extra`` inputs such as a Q-function's action, to [B, outputs].

    Its body sees the features, then what a memory has recalled, and then those. Without a memory of
    its own, it may be given another's output, ``recalled`` wide, as the first of its extra inputs.
    Where an action picks rows, a ``use`` says which outputs or inputs are about them.
    """

    def __init__(
        self,
        architecture: Architecture,
        encoding: Encoding,
        outputs: int,
        extra: int = 0,
        *,
        feedback: int = 0,
        recalled: int = 0,
        use: ActionUse | None = None,
    ) -> None:
        super().__init__()
        self.encoding = encoding
        self.memory = _cell(architecture, encoding.size + feedback)
        self.recalled = self.memory.width if self.memory else recalled
        self.acts = False
        """Whether it is a policy's, whose states are stored. Others start each window from zero."""
        inputs, self.pointer = encoding.size + self.recalled + extra, None
        self._use = use = use if encoding.picked else None
        if use and use.kind == "input":
            inputs += sum(encoding.row_sizes) - sum(table.rows for table in encoding.picked)
        elif use:
            self.pointer = Pointer(encoding.picked, use, outputs)
            inputs, outputs = inputs + sum(encoding.row_sizes), self.pointer.body_outputs
        self.inputs = inputs
        if count := architecture.implicit_quantiles:
            stem = architecture.hidden[:1]
            rest = architecture.replace(hidden=architecture.hidden[1:])
            body, last = _body(rest, stem[0] if stem else inputs, outputs // count)
            body = ImplicitQuantiles(inputs, stem, architecture.activation, body, count)
        else:
            body, last = _body(architecture, inputs, outputs)
        self.body = Noisy(body, architecture.weight_noise) if architecture.weight_noise else body
        self._last = next((name for name, x in self.body.named_modules() if x is last), None)
        self._attributes = Attributes(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for path, number in self._attributes.changed(self).items():
            destination[prefix + ATTRIBUTES + path] = torch.from_numpy(np.array(number))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        start = prefix + ATTRIBUTES
        names = [name for name in state_dict if name.startswith(start)]
        changed = {name.removeprefix(start): state_dict.pop(name).item() for name in names}
        self._attributes.restore(self, changed)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def noise_size(self) -> int:
        """How many normals its weight noise takes."""
        return self.body.noise_size if isinstance(self.body, Noisy) else 0

    def rescale(self, factor: float) -> None:
        """Multiply the output by ``factor``, if a linear layer that learns gives it."""
        if self._last is not None:
            last = self.body.get_submodule(self._last)
            noise = self.body.deviations_of(self._last) if isinstance(self.body, Noisy) else []
            for weight in (*last.parameters(), *noise):
                weight.mul_(factor)

    def forward(
        self, prepared: Leaves, extra: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        features, recalled, _ = self.torso(prepared)
        return self.from_features(features, beside(recalled, extra), noise)

    def torso(self, prepared: Leaves) -> Torso:
        """Rows that come with no history are taken to begin their episodes."""
        if self.memory is None:
            return Torso(self.encoding(prepared))
        history = history_of(prepared)
        if self.training and history.window is None and history.state is None:
            raise UsageError(
                "a network with a memory was given single steps to learn from. Draw its batches "
                "with Sampler or Minibatches, and pass batch.obs to policy.prepare as it is."
            )
        history = history if self.acts else history._replace(state=None)
        features, seen = self.encoding.with_window(prepared)
        summary = self.encoding.summary
        state = states_after(self.memory, summary(features), summary(seen), history)
        return Torso(features, self.memory.read(state), state)

    def from_features(
        self, features: Tensor, extra: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """``noise`` is for a body that takes any: weight noise, or quantile levels."""
        encoding, use, pointer = self.encoding, self._use, self.pointer
        if use and extra is not None and use.kind == "input":
            extra = with_picked_rows(extra, encoding.picked, encoding.rows(features), use.choices)
        inputs = beside(encoding.summary(features), extra)
        if pointer is None:
            return self._through_body(inputs, noise)
        if noise is not None and noise.ndim == 2:  # it has a row for each observation
            noise = noise[:, None].expand(-1, pointer.sites, -1).flatten(0, 1)
        inputs = pointer.inputs(inputs, encoding.rows(features))
        return pointer.outputs(self._through_body(inputs, noise))

    def _through_body(self, inputs: Tensor, noise: Tensor | None) -> Tensor:
        return reduced(self.body, inputs) if noise is None else reduced(self.body, inputs, noise)


def _cell(architecture: Architecture, inputs: int) -> Cell | None:
    kind, width = architecture.memory, architecture.memory_size
    if architecture.has_own_cell:
        return OwnCell(make_part("memory", kind, "inputs, size", inputs, width), inputs, width)
    return built_in(str(kind), inputs, width, architecture.memory_window) if kind else None


def _body(architecture: Architecture, inputs: int, outputs: int) -> tuple[nn.Module, Any]:
    """The body, and the linear layer that gives its output, if one does and learns."""
    role, style = architecture.role, (architecture.style, architecture.dropout)
    if architecture.body is None:
        default = mlp(inputs, architecture.hidden, outputs, architecture.activation, *style)
        if architecture.last_gain is not None:
            initialize_orthogonally(default, architecture.last_gain)
        return default, default[-1] if type(default[-1]) is nn.Linear else None
    body = make_part(role, architecture.body, "inputs, outputs", inputs, outputs)
    size = output_size(role, body, torch.zeros(2, inputs), f"[batch, {inputs}]")
    if size != outputs:
        raise UsageError(f"the {role} returned [batch, {size}]. Return [batch, {outputs}].")
    return body, _output_layer(body, inputs)


@torch.no_grad()
def _output_layer(body: nn.Module, inputs: int) -> nn.Module | None:
    """Its last linear layer, if that learns, and doubling it doubles the output."""
    last = next((x for x in reversed([*body.modules()]) if type(x) is nn.Linear), None)
    if last is None or not last.weight.requires_grad:
        return None
    example = torch.linspace(-3, 3, 2 * inputs).view(2, inputs)
    outputs = []
    for factor in (2.0, 0.5):
        for weight in last.parameters():
            weight.mul_(factor)
        outputs.append(body(example.clone()))
    return last if torch.equal(outputs[0], 2 * outputs[1]) else None
