"""An actor or a critic: the observation parts that it sees, an encoder, and a body."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError, first_line, unknown
from canter.core.names import resolve
from canter.core.specs import Leaves, Space
from canter.nets.layers import cnn, initialize_orthogonally, mlp

Factory = Callable[..., nn.Module] | str | None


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

    @classmethod
    def of(cls, options: Any, role: str, last_gain: float | None = None) -> "Architecture":
        body, keys = getattr(options, role), getattr(options, f"{role}_keys")
        return cls(role, options.hidden, options.activation, options.encoder, body, keys, last_gain)

    def replace(self, **changes: Any) -> "Architecture":
        return dataclasses.replace(self, **changes)


class LeafEncoder(nn.Module):
    """The default: a CNN for each image, and everything else flattened, side by side."""

    def __init__(self, space: Space, images: Sequence[bool]) -> None:
        super().__init__()
        self.space = space
        pairs = zip(space.leaves, images, strict=True)
        self.parts = nn.ModuleList(cnn(*x.shape) if image else nn.Flatten() for x, image in pairs)

    def forward(self, obs: Any) -> Tensor:
        features = [part(x) for part, x in zip(self.parts, self.space.flatten(obs), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class Encoding(nn.Module):
    """Prepared leaves to features [B, F]."""

    def __init__(self, architecture: Architecture, raw: Space, prepared: Space) -> None:
        super().__init__()
        self.chosen = _chosen_leaves(raw, architecture)
        kept = [leaf if i in self.chosen else None for i, leaf in enumerate(prepared.leaves)]
        space = prepared.with_leaves(kept)
        assert space is not None
        self.space = space
        self._copies = architecture.encoder is not None or architecture.body is not None
        if architecture.encoder is None:
            self.encoder: nn.Module = LeafEncoder(
                space, [raw.leaves[i].is_image for i in self.chosen]
            )
            if architecture.last_gain is not None:
                initialize_orthogonally(self.encoder)
        else:
            self.encoder = _make("encoder", architecture.encoder, "obs_spec", space)
        example = space.unflatten([torch.zeros(2, *leaf.shape) for leaf in space.leaves])
        self.size = _output_size("encoder", self.encoder, example, f"a batch of {space}")

    def forward(self, prepared: Leaves) -> Tensor:
        leaves = [prepared[i] for i in self.chosen]
        # The user's code may work in place, and other networks read the same tensors.
        return self.encoder(
            self.space.unflatten([x.clone() for x in leaves] if self._copies else leaves)
        )


class Network(nn.Module):
    """Prepared leaves, and for a Q-function an action [B, A], to [B, outputs]."""

    def __init__(
        self, architecture: Architecture, encoding: Encoding, outputs: int, actions: int = 0
    ) -> None:
        super().__init__()
        self.encoding = encoding
        inputs, role = encoding.size + actions, architecture.role
        if architecture.body is None:
            self.body: nn.Module = mlp(
                inputs, architecture.hidden, outputs, architecture.activation
            )
            if architecture.last_gain is not None:
                initialize_orthogonally(self.body, architecture.last_gain)
        else:
            self.body = _make(role, architecture.body, "inputs, outputs", inputs, outputs)
            size = _output_size(role, self.body, torch.zeros(2, inputs), f"[batch, {inputs}]")
            if size != outputs:
                raise UsageError(f"the {role} returned [batch, {size}]. Return [batch, {outputs}].")

    def forward(self, prepared: Leaves, action: Tensor | None = None) -> Tensor:
        features = self.encoding(prepared)
        return self.body(features if action is None else torch.cat([features, action], 1))


class Ensemble(nn.ModuleList):
    """Several Q-functions of one output each, as [members, B]."""

    def forward(self, prepared: Leaves, action: Tensor) -> Tensor:
        return torch.stack([member(prepared, action).squeeze(1) for member in self])

    def at_many(self, prepared: Leaves, actions: Tensor) -> Tensor:
        """[members, S, B] for actions [S, B, A], encoding each observation only once."""
        values = []
        member: Any
        for member in self:
            features = member.encoding(prepared).expand(len(actions), -1, -1)
            values.append(member.body(torch.cat([features, actions], 2).flatten(0, 1)))
        return torch.stack(values).view(len(self), *actions.shape[:2])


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
        found = (
            f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise UsageError(f"for a batch of 2 the {role} returned {found}. Return [batch, features].")
    return math.prod(output.shape[1:])
