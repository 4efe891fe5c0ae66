"""An actor or a critic: the observation parts that it sees, an encoder, and a body."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.batches import Window
from canter.core.errors import UsageError, first_line, unknown
from canter.core.names import resolve
from canter.core.spaces import Leaves, Space
from canter.engine.attributes import Attributes
from canter.engine.precision import reduced
from canter.nets.bodies import ImplicitQuantiles, Noisy
from canter.nets.convolutional import cnn, impala
from canter.nets.layers import initialize_orthogonally, mlp
from canter.nets.preparation import Preparation
from canter.nets.recurrent import RecurrentCell

Factory = Callable[..., nn.Module] | str | None
SHARED = "shared"
ATTRIBUTES = "_attributes."
"""In a state dict, it comes before each number that has changed in a layer since it was made."""


@dataclass(frozen=True)
class Architecture:
    """How to build one network."""

    role: str
    """``actor`` or ``critic``: the option that ``body`` and ``keys`` came from."""
    hidden: tuple[int, ...]
    activation: str
    encoder: Factory = None
    body: Factory = None
    keys: tuple[str, ...] | None = None
    last_gain: float | None = None
    """With this, default layers start orthogonal, and the last is scaled by it."""
    style: str = "mlp"
    dropout: float = 0.0
    memory: str | None = None
    """``gru`` or ``lstm``: a cell whose output the body sees beside the encoder's."""
    memory_size: int = 0
    weight_noise: float = 0.0
    """The first deviation of learned noise on the body's weights, if it has any."""
    implicit_quantiles: int = 0
    """With this, the body takes quantile levels, and by default that many even ones."""
    cnn: str = "plain"
    bottleneck: int | None = None

    @classmethod
    def of(cls, options: Any, role: str, **more: Any) -> "Architecture":
        """The ``actor`` or the ``critic`` that an algorithm's options describe."""
        if role == "actor":
            hidden, body, keys = options.hidden, options.actor, options.actor_keys
        elif role == "critic":
            hidden = options.hidden if options.critic_hidden is None else options.critic_hidden
            body, keys = options.critic, options.critic_keys
        else:
            raise unknown("role", role, ("actor", "critic"))
        shared = (hidden, options.activation, options.encoder, body, keys)
        styles = {"style": options.network, "cnn": options.cnn, "bottleneck": options.bottleneck}
        return cls(role, *shared, **styles | more)

    def replace(self, **changes: Any) -> "Architecture":
        return dataclasses.replace(self, **changes)


class LeafEncoder(nn.Module):
    """The default: a CNN for each image, and everything else flattened, side by side."""

    def __init__(self, space: Space, kinds: Sequence[str], architecture: Architecture) -> None:
        super().__init__()
        last: Any = {"layer_norm": architecture.style == "layer_norm"}
        last["bottleneck"] = architecture.bottleneck
        self.space, self.parts = space, nn.ModuleList()
        for leaf, kind in zip(space.leaves, kinds, strict=True):
            if kind == "vector":
                self.parts.append(nn.Flatten())
            elif architecture.cnn == "impala":
                self.parts.append(impala(*leaf.shape, **last))
            else:
                self.parts.append(cnn(*leaf.shape, padded=kind == "field", **last))

    def forward(self, obs: Any) -> Tensor:
        features = [part(x) for part, x in zip(self.parts, self.space.flatten(obs), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class Encoded(tuple[Tensor, ...]):
    """Prepared leaves, with the ``features`` of a shared encoder, which then need not run again.

    A target network takes those too, in place of its own encoder's (Yarats et al., 2022).
    """

    features: Tensor

    @classmethod
    def of(cls, prepared: Leaves, features: Tensor) -> "Encoded":
        encoded = cls(prepared)
        encoded.features = features
        return encoded


def joined(first: Leaves, second: Leaves) -> Leaves:
    """Two batches of prepared leaves as one."""
    both = tuple(torch.cat(pair) for pair in zip(first, second, strict=True))
    if isinstance(first, Encoded) and isinstance(second, Encoded):
        return Encoded.of(both, torch.cat([first.features, second.features]))
    return both


class Encoding(nn.Module):
    """Prepared leaves to features [B, F]."""

    def __init__(self, architecture: Architecture, prepare: Preparation) -> None:
        super().__init__()
        prepared, self.chosen = prepare.output, _chosen_leaves(prepare.raw, architecture)
        kept = [leaf if i in self.chosen else None for i, leaf in enumerate(prepared.leaves)]
        space = prepared.with_leaves(kept)
        assert space is not None
        self.space = space
        self.role = architecture.role
        """Whose it is, or ``SHARED`` where an actor has it in common with its critics."""
        self._own_encoder = architecture.encoder is not None
        self._copies = self._own_encoder or architecture.body is not None
        if architecture.encoder is None:
            kinds = [prepare.kinds[i] for i in self.chosen]
            self.encoder: nn.Module = LeafEncoder(space, kinds, architecture)
            # Each residual block would double the variance.
            if architecture.last_gain is not None and architecture.cnn != "impala":
                initialize_orthogonally(self.encoder)
        else:
            try:
                self.encoder = _make("encoder", architecture.encoder, "obs_spec", space)
            except KeyError as error:
                raise UsageError(
                    f"the encoder asks for {error}, but the {architecture.role} sees {space}. "
                    "Each network calls it with its own parts: go by obs_spec.children."
                ) from error
        example = space.unflatten([torch.zeros(2, *leaf.shape) for leaf in space.leaves])
        self.size = _output_size("encoder", self.encoder, example, f"a batch of {space}")

    def forward(self, prepared: Leaves) -> Tensor:
        if self.role == SHARED and isinstance(prepared, Encoded):
            return prepared.features.clone()  # a body may change its input in place
        leaves = [prepared[i] for i in self.chosen]
        if self._copies:  # the user's code may take views, or change what other networks read
            layout = torch.contiguous_format if self._own_encoder else torch.preserve_format
            leaves = [x.clone(memory_format=layout) for x in leaves]
        return reduced(self.encoder, self.space.unflatten(leaves))


class Network(nn.Module):
    """Prepared leaves, and ``extra`` inputs such as a Q-function's action, to [B, outputs]."""

    def __init__(
        self, architecture: Architecture, encoding: Encoding, outputs: int, extra: int = 0
    ) -> None:
        super().__init__()
        self.encoding = encoding
        self.memory: RecurrentCell | None = None
        if cell := architecture.memory:
            self.memory = RecurrentCell(cell, encoding.size, architecture.memory_size)
            extra += architecture.memory_size
        inputs = encoding.size + extra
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
        """With a memory, as at an episode's first step."""
        features, recalled = self.torso(prepared)
        return self.from_features(features, extra if recalled is None else recalled, noise)

    def torso(
        self, prepared: Leaves, past: Tensor | Window | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The encoder's features, and what a memory adds to them.

        ``past`` is the memory's state [B, S] before each row, or the window that the rows fill.
        """
        features = self.encoding(prepared)
        if not isinstance(past, Window):
            return features, self.recall(features, past)[0]
        assert self.memory is not None
        return features, self.memory.read(self.memory.unroll(features, past))

    def from_features(
        self, features: Tensor, extra: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """``noise`` is for a body that takes any: weight noise, or quantile levels."""
        inputs = features if extra is None else torch.cat([features, extra], 1)
        return reduced(self.body, inputs) if noise is None else reduced(self.body, inputs, noise)

    def recall(self, features: Tensor, state: Tensor | None = None) -> tuple[Any, Any]:
        """What the memory adds to the features, and its next state. Both ``None`` without one."""
        if self.memory is None:
            return None, None
        state = self.memory(features, state)
        return self.memory.read(state), state


def _body(architecture: Architecture, inputs: int, outputs: int) -> tuple[nn.Module, Any]:
    """The body, and the linear layer that gives its output, if one does and learns."""
    role, style = architecture.role, (architecture.style, architecture.dropout)
    if architecture.body is None:
        default = mlp(inputs, architecture.hidden, outputs, architecture.activation, *style)
        if architecture.last_gain is not None:
            initialize_orthogonally(default, architecture.last_gain)
        return default, default[-1] if type(default[-1]) is nn.Linear else None
    body = _make(role, architecture.body, "inputs, outputs", inputs, outputs)
    size = _output_size(role, body, torch.zeros(2, inputs), f"[batch, {inputs}]")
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


def _chosen_leaves(space: Space, architecture: Architecture) -> tuple[int, ...]:
    paths = [path for path, _ in space.named_leaves]
    if architecture.keys is None:
        return tuple(range(len(paths)))
    option = f"{architecture.role}_keys"
    if space.is_leaf or not architecture.keys:
        raise UsageError(f"{option} must name parts of a Dict observation; this one is {space}.")
    chosen: set[int] = set()
    for key in architecture.keys:
        inside = {i for i, path in enumerate(paths) if f"{path}.".startswith(f"{key}.")}
        if not inside:
            raise unknown(f"key in {option}:", key, [*map(str, space.children), *paths])
        chosen |= inside
    return tuple(sorted(chosen))


def _make(role: str, factory: Factory, signature: str, *args: Any) -> nn.Module:
    remedy = f"{role}= takes a factory, {role}({signature}), that returns a new nn.Module."
    if isinstance(factory, nn.Module):
        raise UsageError(f"{remedy} Pass the class or a function, not an instance.")
    make: Any = resolve(factory) if isinstance(factory, str) else factory
    try:
        module = make(*args)
    except TypeError as error:
        raise UsageError(f"{remedy} Calling it gave {first_line(error)}") from error
    if not isinstance(module, nn.Module):
        raise UsageError(f"{remedy} It returned a {type(module).__name__}.")
    return module


def _output_size(role: str, module: nn.Module, example: Any, described: str) -> int:
    """One forward pass, which also gives lazy layers their shapes."""
    try:
        with torch.no_grad():
            output = module.cpu().eval()(example)
    except Exception as error:
        raise UsageError(f"the {role} failed on {described}: {first_line(error)}") from error
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2:
        is_tensor = isinstance(output, Tensor)
        found = f"shape {list(output.shape)}" if is_tensor else type(output).__name__
        raise UsageError(f"for a batch of 2 the {role} returned {found}. Return [batch, features].")
    return output.shape[1]
