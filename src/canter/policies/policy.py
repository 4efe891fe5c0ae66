"""Observation in, action out."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout, Bound
from canter.core.errors import UsageError
from canter.core.schedules import Clock
from canter.core.seeds import stream
from canter.core.specs import MASK_KEY, EnvSpec, Leaves
from canter.engine import Engine
from canter.engine.arguments import tensors_in
from canter.nets.networks import Architecture, Encoding, Ensemble, Network
from canter.policies.inputs import batch_mask, batch_obs
from canter.policies.normalizers import Preparation
from canter.policies.rules import RULES, check_fit


@dataclass(frozen=True)
class Description:
    """All that it takes to build a policy again."""

    spec: EnvSpec
    architecture: Architecture
    rule: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    normalize_obs: bool = False
    bound: Bound = "clip"


class Policy(nn.Module):
    """A network with its normalisation and its action scaling. ``act`` is the way to use one."""

    def __init__(self, description: Description, seed: int = 0, clock: Clock | None = None) -> None:
        super().__init__()
        self.description = description
        self.spec = description.spec
        self.seed = seed
        self.clock = clock or Clock()
        self.backend = "traced"
        """What a collector runs it on. ``act`` is always eager."""
        self.layout = ActionLayout(self.spec.action, description.bound)
        self.prepare = Preparation(self.spec.obs, description.normalize_obs)
        self.rule = RULES[description.rule](self.layout, **description.settings)
        self.network = self.make_network(description.architecture, self.rule.outputs)
        self._rng = stream(seed, "act")
        self.eval()

    @classmethod
    def for_learner(
        cls,
        options: Any,
        spec: EnvSpec,
        engine: Engine,
        rule: type[nn.Module],
        architecture: Architecture | None = None,
        bound: Bound = "clip",
        **settings: Any,
    ) -> "Policy":
        """The policy that an algorithm's ``options`` describe. ``settings`` go to the rule."""
        check_fit(options, rule, ActionLayout(spec.action))
        architecture = architecture or Architecture.of(options, "actor")
        description = Description(
            spec, architecture, rule.__name__, settings, options.normalize_obs, bound
        )
        policy = cls(description, engine.seed, engine.clock)
        policy.backend = engine.chosen_backend
        return policy

    def make_network(
        self,
        architecture: Architecture,
        outputs: int,
        actions: int = 0,
        share_encoder: bool = False,
    ) -> Network:
        """A network over this policy's prepared observations, such as its critic."""
        if share_encoder:
            encoding = self.network.encoding
        else:
            encoding = Encoding(architecture, self.spec.obs, self.prepare.output)
        return Network(architecture, encoding, outputs, actions)

    def make_q_functions(self, architecture: Architecture, count: int) -> Ensemble:
        return Ensemble(self.make_network(architecture, 1, self.layout.size) for _ in range(count))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def choose(
        self, obs: Leaves, mask: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """The env's leaves [B, ...] to actions [B, A] in the policy's units."""
        return self.rule(self.network(self.prepare(obs)), mask, noise)

    def forward(self, obs: Any, mask: Tensor | None = None) -> Any:
        """Greedy actions for a batch of tensors, both in the env's layout and units."""
        if mask is None and self.spec.mask == "obs":
            mask = obs[MASK_KEY].flatten(1)
        action = self.choose(self.spec.obs.flatten(obs), None if mask is None else mask != 0)
        return self.spec.action.unflatten(self.layout.decode(action))

    def as_batch(
        self, obs: Any, mask: Any = None, needed: tuple[int, ...] | None = None
    ) -> tuple[Leaves, Tensor | None, bool]:
        """Checked tensors for one observation or a batch, and whether it was a batch."""
        leaves, batched = batch_obs(self.spec.obs, obs, self.device, needed)
        if mask is None and self.spec.mask == "obs":
            if MASK_KEY not in obs:
                raise UsageError(f"the observation lacks {MASK_KEY!r}. Give it there, or as mask=.")
            mask = obs[MASK_KEY]
        if mask is not None:
            mask = batch_mask(self.spec.action, mask, len(leaves[0]), self.device)
        return leaves, mask, batched

    @contextmanager
    def looking_at(self, obs: Any, mask: Any = None) -> Iterator[tuple[Leaves, Tensor | None]]:
        """One of the env's observations, prepared for networks, with gradients off."""
        leaves, mask, _ = self.as_batch(obs, mask)
        if len(leaves[0]) != 1:
            raise UsageError(f"this takes one observation, not a batch of {len(leaves[0])}.")
        with torch.no_grad():
            yield self.prepare(leaves), mask

    def act(self, obs: Any, deterministic: bool = True, mask: Any = None) -> Any:
        """The action for one observation, or for a batch, in the env's layout, units and dtype."""
        leaves, mask, batched = self.as_batch(obs, mask, self.network.encoding.chosen)
        noise = None
        if not deterministic:
            drawn = self.rule.exploration(len(leaves[0])).draw(self._rng, self.clock)
            noise = torch.tensor(drawn, device=self.device)
        was_training = self.training
        try:
            with torch.no_grad():
                action = (self.eval() if was_training else self).choose(leaves, mask, noise)
        finally:
            if was_training:
                self.train()
        as_tensors = self.spec.tensor_device and next(tensors_in(obs), None) is not None
        parts = self.layout.decode(action if as_tensors else action.cpu().numpy())
        if not batched:
            pairs = zip(parts, self.spec.action.leaves, strict=True)
            parts = tuple(x[0] if leaf.kind == "discrete" else x[0, ...] for x, leaf in pairs)
        return self.spec.action.unflatten(parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that ``canter.load`` opens."""
        from canter.policies.files import save_policy

        save_policy(self, path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the greedy policy as ``.onnx`` or ``.pt2``, checked against this one."""
        from canter.policies.export import export_policy

        export_policy(self, path)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """``load_state_dict``, from arrays or tensors."""
        self.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
