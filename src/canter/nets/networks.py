"""An actor or a critic: the observation parts that it sees, an encoder, and a body."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.errors import UsageError, first_line, unknown
from canter.core.memories import KINDS, MEMORY
from canter.core.names import resolve
from canter.core.spaces import Leaves, Space
from canter.engine.attributes import Attributes
from canter.engine.precision import reduced
from canter.nets.bodies import ImplicitQuantiles, Noisy
from canter.nets.cells import Cell, OwnCell, built_in
from canter.nets.convolutional import cnn, impala
from canter.nets.layers import initialize_orthogonally, mlp
from canter.nets.memory import states_after
from canter.nets.preparation import Preparation
from canter.nets.prepared import Prepared, features_of, history_of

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
    memory: Factory = None
    """A kind of cell, or a factory of one, whose output the body sees beside the encoder's."""
    memory_size: int = 0
    memory_window: int = 0
    memory_inputs: tuple[str, ...] = ()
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

    def with_memory_of(self, other: Any) -> "Architecture":
        """That of an algorithm's options or of another architecture, if it has one."""
        if other.memory is None:
            return self
        return self.replace(**{name: getattr(other, name) for name in MEMORY})

    @property
    def has_own_cell(self) -> bool:
        return self.memory not in (None, *KINDS)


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
        if self.role == SHARED and (features := features_of(prepared)) is not None:
            return features.clone()  # a body may change its input in place
        leaves = [prepared[i] for i in self.chosen]
        if self._copies:  # the user's code may take views, or change what other networks read
            layout = torch.contiguous_format if self._own_encoder else torch.preserve_format
            leaves = [x.clone(memory_format=layout) for x in leaves]
        return reduced(self.encoder, self.space.unflatten(leaves))

    def with_window(self, prepared: Leaves) -> tuple[Tensor, Tensor | None]:
        """The features of a batch's rows, and those of the window that they lie in, if any."""
        window, steps = (history := history_of(prepared)).window, history.steps
        if window is None:
            return self(prepared), None
        seen, start = self(window.obs), window.burn_in * window.live.shape[1]
        return seen[start : start + steps] if steps == len(prepared[0]) else self(prepared), seen

    def attached(self, prepared: Leaves) -> Prepared:
        """The same leaves, with their features."""
        history, (features, seen) = history_of(prepared), self.with_window(prepared)
        if window := history.window:
            obs = Prepared.of(window.obs, Prepared.history, seen)
            history = history._replace(window=window._replace(obs=obs))
        return Prepared.of(prepared, history, features)


class Torso(NamedTuple):
    features: Tensor  # [B, F] the encoder's
    recalled: Any = None  # [B, H] what a memory adds to them
    state: Any = None  # [B, S] that memory's, after each row


class Network(nn.Module):
    """Prepared leaves, and ``extra`` inputs such as a Q-function's action, to [B, outputs].

    Its body sees the features, then what a memory has recalled, and then those. Without a memory of
    its own, it may be given another's output, ``recalled`` wide, as the first of its extra inputs.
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
    ) -> None:
        super().__init__()
        self.encoding = encoding
        self.memory = _cell(architecture, encoding.size + feedback)
        self.recalled = self.memory.width if self.memory else recalled
        self.acts = False
        """Whether it is a policy's, whose states are stored. Others start each window from zero."""
        self.inputs = inputs = encoding.size + self.recalled + extra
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
        state = states_after(self.memory, features, seen, history)
        return Torso(features, self.memory.read(state), state)

    def from_features(
        self, features: Tensor, extra: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """``noise`` is for a body that takes any: weight noise, or quantile levels."""
        inputs = features if extra is None else torch.cat([features, extra], 1)
        return reduced(self.body, inputs) if noise is None else reduced(self.body, inputs, noise)


def beside(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The columns of both, or of whichever is there."""
    if first is None or second is None:
        return second if first is None else first
    return torch.cat([first, second], -1)


def _cell(architecture: Architecture, inputs: int) -> Cell | None:
    kind, width = architecture.memory, architecture.memory_size
    if architecture.has_own_cell:
        return OwnCell(_make("memory", kind, "inputs, size", inputs, width), inputs, width)
    return built_in(str(kind), inputs, width, architecture.memory_window) if kind else None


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
