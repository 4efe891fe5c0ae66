"""A critic that sees more than its actor: the observation that both read, and the actor alone.

In training, an agent observes ``{"obs": its own, "state": the game's, "agent": which it is}``.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from canter.core.names import resolve
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.engine.randomness import seeded
from canter.nets.architecture import Architecture, Factory
from canter.nets.encoding import LeafEncoder
from canter.nets.preparation import Preprocessing, kind_of
from canter.policies.policy import Policy

OWN, STATE, AGENT = "obs", "state", "agent"


def widened(spec: EnvSpec, state: Space, agents: int) -> EnvSpec:
    which = Space("discrete", (), "int64", 0, agents - 1)
    obs = Space("dict", children={OWN: spec.obs, STATE: state, AGENT: which})
    entities = tuple(each.under(OWN) for each in spec.entities)
    return dataclasses.replace(spec, obs=obs, mask=spec.mask and "info", entities=entities)


def own_keys(keys: tuple[str, ...] | None) -> tuple[str, ...]:
    """Keys of an agent's own observation, as keys of the wide one."""
    return (OWN,) if keys is None else tuple(f"{OWN}.{key}" for key in keys)


@dataclass(frozen=True)
class OwnEncoder:
    """Gives the user's encoder an agent's own observation. The critic gets the default one."""

    factory: Any
    raw: Space
    preprocessing: Preprocessing

    def __call__(self, space: Space) -> nn.Module:
        if list(space.children) != [OWN]:
            raw = dict(self.raw.named_leaves)
            leaves = [raw[path] for path, _ in space.named_leaves]
            kinds = [kind_of(leaf, self.preprocessing, whole_codes=True) for leaf in leaves]
            return LeafEncoder(space, leaves, kinds, Architecture("critic", (), "relu"))
        make: Any = resolve(self.factory) if isinstance(self.factory, str) else self.factory
        encoder = make(space[OWN])
        if isinstance(encoder, nn.Module):
            # A hook and not a wrapper, so that the weights keep the names that they have alone.
            encoder.register_forward_pre_hook(_take_own)
        return encoder


def _take_own(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any]:
    return (arguments[0][OWN],)


def narrowed(wide: Policy, spec: EnvSpec, encoder: Factory, keys: tuple[str, ...] | None) -> Policy:
    """An ordinary policy over the agent's own observation, made of the very same modules.

    The own leaves come first in the wide observation, so the network finds them where it did.
    """
    architecture = wide.description.architecture.replace(encoder=encoder, keys=keys)
    description = dataclasses.replace(wide.description, spec=spec, architecture=architecture)
    with seeded(0, torch.device("cpu")):
        policy = Policy(description, wide.seed, wide.clock)
    policy.network, policy.rule, policy.backend = wide.network, wide.rule, wide.backend
    policy.prepare.leaves = wide.prepare.leaves[: len(spec.obs.leaves)]
    policy.prepare.feedback = wide.prepare.feedback
    return policy
