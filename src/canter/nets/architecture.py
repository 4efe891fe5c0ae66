"""How one network is to be built, and the calls to the user's factories of its parts."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError, first_line, unknown
from canter.core.memories import KINDS, MEMORY
from canter.core.names import resolve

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


def make_part(role: str, factory: Factory, signature: str, *args: Any) -> nn.Module:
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


def output_size(role: str, module: nn.Module, example: Any, described: str) -> int:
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
