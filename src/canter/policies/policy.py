"""Observation in, action out."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from canter import storage
from canter.core.actions import ActionLayout, Bound
from canter.core.errors import UsageError, notice, refuse_habit, unknown
from canter.core.masks import parts_of
from canter.core.schedules import Clock
from canter.core.seeds import stream
from canter.core.spaces import AGENT_ID, Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.engine.arguments import tensors_in
from canter.engine.randomness import seeded
from canter.envs import EpisodeRunner
from canter.envs.sources import as_source
from canter.nets.architecture import Architecture
from canter.nets.encoding import SHARED, Encoding
from canter.nets.ensembles import Ensemble
from canter.nets.feedback import Feedback
from canter.nets.layers import evaluating
from canter.nets.networks import Network
from canter.nets.pointer import ActionUse
from canter.nets.preparation import IMAGES, Preparation
from canter.policies.acting import check_spaces
from canter.policies.description import Description
from canter.policies.exploration import Exploration, NoiseAhead
from canter.policies.export.exporting import export_policy
from canter.policies.heads import HEADS, check_fit, use_of
from canter.policies.inputs import (
    batch_mask,
    batch_obs,
    batch_reward,
    batch_state,
    misscaled_image,
    shown_mask,
)
from canter.policies.resizing import share_weights, spec_to_read, with_shapes_of
from canter.storage.migrations import POLICY_VERSION

_KEPT_TWINS = 64
_TWINS: WeakKeyDictionary["Policy", dict[Any, "Policy"]] = WeakKeyDictionary()


def _refuse(method: str, arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        raise unknown(f"argument of {method}:", name, ("obs", "deterministic", "mask"))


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
        feedback = None
        if inputs := description.architecture.memory_inputs:
            if "action" in inputs and any(x.choice is not None for x in self.spec.tables):
                raise UsageError(
                    "the action picks a row, whose number means nothing to a memory. Take action "
                    "out of memory_inputs, and flag the row that was picked in the observation."
                )
            feedback = Feedback(inputs, self.spec, description.bound, description.normalize_obs)
        self.prepare = Preparation(
            self.spec.obs,
            description.normalize_obs,
            description.preprocessing,
            whole_codes=description.architecture.encoder is not None,
            feedback=feedback,
            tables=self.spec.tables,
        )
        self.rule = HEADS[description.rule](self.layout, **description.settings)
        self._chunk_size: int = getattr(self.rule, "state_size", 0)
        use = use_of(self.rule, self.layout)
        self.network = self.make_network(description.architecture, self.rule.outputs, _use=use)
        self.network.acts = True
        self._noise_size = self.network.noise_size
        self._rng = stream(seed, "act")
        self._said_scale = False
        self._built = self._layers()
        self.eval()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            refuse_habit("Policy", name)
            raise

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
        """The policy that an algorithm's ``options`` describe. ``settings`` go to its head."""
        check_fit(options, rule, ActionLayout(spec.action))
        architecture = (architecture or Architecture.of(options, "actor")).with_memory_of(options)
        inputs = options.normalize_obs, bound, options.preprocessing
        description = Description(spec, architecture, rule.__name__, settings, *inputs)
        policy = cls(description, engine.seed, engine.clock)
        policy.backend = engine.chosen_backend
        return policy

    def make_network(
        self,
        architecture: Architecture,
        outputs: int,
        extra: int = 0,
        share_encoder: bool | None = False,
        _recalled: int = 0,
        _use: ActionUse | None = None,
    ) -> Network:
        """A network over this policy's prepared observations, such as its critic.

        With ``share_encoder=None``, it has this policy's encoder if both see the same images.
        """
        alike = architecture.keys == self.description.architecture.keys
        if share_encoder and not alike:
            raise UsageError("share_encoder needs equal actor_keys and critic_keys. Turn it off.")
        if share_encoder is None:
            share_encoder = alike and any(kind in IMAGES for kind in self.prepare.kinds)
        encoding = self.network.encoding if share_encoder else Encoding(architecture, self.prepare)
        encoding.role = SHARED if share_encoder else encoding.role
        feedback = self.prepare.feedback.width if self.prepare.feedback else 0
        for table in self.spec.tables if _use else ():
            if table.choice is not None and table not in encoding.picked:
                raise UsageError(
                    f"the action picks a row of {table.entities.key!r}, which the "
                    f"{architecture.role} does not see. Add it to {architecture.role}_keys."
                )
        given = architecture, encoding, outputs, extra
        return Network(*given, feedback=feedback, recalled=_recalled, use=_use)

    def make_q_functions(
        self,
        architecture: Architecture,
        count: int,
        outputs: int = 1,
        share_encoder: bool | None = False,
        _take_actions: bool = True,
    ) -> Ensemble:
        """If this policy has a memory, they have one like it between them."""
        choices, own = self.layout.choices, self.description.architecture
        extra = (self.layout.continuous + sum(choices)) * _take_actions
        use = ActionUse("input" if _take_actions else "combinations", choices)
        first = self.make_network(
            architecture.with_memory_of(own), outputs, extra, share_encoder, _use=use
        )
        given = architecture, outputs, extra, share_encoder, first.recalled, use
        return Ensemble([first, *(self.make_network(*given) for _ in range(count - 1))], choices)

    @property
    def state_size(self) -> int:
        """The length of the state of a policy that is recurrent or plays chunks, and else 0."""
        cell, feedback = self.network.memory, self.prepare.feedback
        return (cell.state_size if cell else self._chunk_size) + (feedback.size if feedback else 0)

    @property
    def sees_reward(self) -> bool:
        """Whether its memory does. The last number of its state then holds the last reward."""
        return "reward" in self.description.architecture.memory_inputs

    def noting(self, state: Any, action: Tensor, reward: Tensor | None = None) -> Any:
        """The state [B, S] with these as the last action and reward, if the memory sees them."""
        if (feedback := self.prepare.feedback) is None:
            return state
        kept = state[:, : self.state_size - feedback.size]
        return torch.cat([kept, feedback.of(action, reward)], 1)

    def paid(self, state: Any, reward: Tensor | None) -> Any:
        """The same for the reward [B] alone, which comes later."""
        if state is None or not self.sees_reward:
            return state
        if reward is None:
            raise UsageError(
                "this policy's memory sees the last reward. After an episode's first step, pass "
                "what the env paid for the last action, as reward=."
            )
        return torch.cat([state[:, :-1], reward.float()[:, None]], 1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def draw_noise(
        self, exploration: Exploration | NoiseAhead, rng: np.random.Generator
    ) -> tuple[Any, Any]:
        """What one step explores with: the head's noise, and that of the weights, if any."""
        size = self._noise_size
        weights = rng.standard_normal(size, np.float32) if size else None
        return exploration.draw(rng, self.clock), weights

    def output(
        self, obs: Leaves, state: Tensor | None = None, weight_noise: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The network's output for the env's leaves [B, ...], and its cell's next state."""
        features, recalled, state = self.network.torso(self.prepare(obs, state))
        return self.network.from_features(features, recalled, weight_noise), state

    def choose(
        self,
        obs: Leaves,
        mask: Tensor | None = None,
        state: Tensor | None = None,
        noise: Tensor | None = None,
        weight_noise: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Actions [B, A] in the policy's units, and the next state. Greedy without noise."""
        if self._chunk_size:
            return self.rule.play(self.output(obs)[0], state, noise)
        output, state = self.output(obs, state, weight_noise)
        action = self.rule(output, mask, noise)
        return action, self.noting(state, action)

    def log_prob(
        self, obs: Leaves, action: Tensor, mask: Tensor | None, state: Tensor | None
    ) -> Tensor:
        """Of actions [B, A] in the policy's units, for a head that has a ``distribution``."""
        return self.rule.distribution(self.output(obs, state)[0], mask).log_prob(action)

    def forward(
        self,
        obs: Any,
        mask: Tensor | None = None,
        state: Tensor | None = None,
        reward: Tensor | None = None,
    ) -> Any:
        """Greedy actions for a batch of tensors, both in the env's layout and units.

        A recurrent policy returns its next state as well.
        """
        if next(tensors_in(obs), None) is None:
            raise UsageError(
                "calling a policy takes a batch of tensors. For an observation as the env gives "
                "it, use policy.act(obs), or with a memory, policy.step(obs, state)."
            )
        leaves, layout = self.spec.obs.flatten(obs), self.spec.mask_layout
        mask = shown_mask(self.spec, obs) if mask is None else mask
        if mask is not None:
            # A cast, since runtimes lack comparisons for some of the narrow integer types.
            mask = layout.flat([part.bool() for part in parts_of(mask, self.spec.action)])
        legal = layout.among_present(mask, leaves)
        chosen, state = self.choose(leaves, legal, self.paid(state, reward))
        action = self.spec.action.unflatten(self.layout.decode(chosen))
        return action if state is None else (action, state)

    def as_batch(
        self, obs: Any, mask: Any = None, needed: tuple[int, ...] | None = None
    ) -> tuple[Leaves, Tensor | None, bool]:
        """Checked tensors for one observation or a batch, and whether it was a batch."""
        leaves, batched = batch_obs(self.spec.obs, obs, self.device, needed)
        if mask is None and self.spec.mask == "obs":
            mask = shown_mask(self.spec, obs)
        return leaves, batch_mask(self.spec, mask, leaves, batched), batched

    @contextmanager
    def looking_at(self, obs: Any, mask: Any = None) -> Iterator[tuple[Leaves, Tensor | None]]:
        """One of the env's observations, prepared for networks, with gradients off."""
        leaves, mask, _ = self.as_batch(obs, mask)
        if len(leaves[0]) != 1:
            raise UsageError(f"this takes one observation, not a batch of {len(leaves[0])}.")
        with torch.no_grad(), evaluating(self):
            yield self.prepare(leaves), mask

    def act(self, obs: Any, deterministic: bool = True, mask: Any = None, **foreign: Any) -> Any:
        """The action for one observation, or for a batch, in the env's layout, units and dtype."""
        _refuse("act", foreign)
        if self.state_size:
            raise UsageError(
                f"this policy has {'an action chunk' if self._chunk_size else 'a memory'}, which "
                "act would lose. Use action, state = "
                "policy.step(obs, state), with state=None at the start of each episode."
            )
        return self.step(obs, None, deterministic, mask)[0]

    def step(
        self,
        obs: Any,
        state: Any = None,
        deterministic: bool = True,
        mask: Any = None,
        *,
        reward: Any = None,
        **foreign: Any,
    ) -> tuple[Any, Any]:
        """``act`` with memory: the action, and the state to pass next. Start with ``None``.

        A state is ``state_size`` numbers for each observation, and zeros are a fresh one. A policy
        with no memory returns ``None`` for it. ``reward`` is what the last action was paid, which
        only a memory that sees it needs.
        """
        _refuse("step", foreign)
        if not isinstance(deterministic, int | np.bool_):
            raise UsageError(
                f"deterministic is true or false, not {deterministic!r:.40}. A mask goes by name: "
                "mask=..."
            )
        own = self.fitted(spec_to_read(self.spec, obs, mask)) if self.spec.tables else self
        return own._step(obs, state, deterministic, mask, reward)

    def _step(
        self, obs: Any, state: Any, deterministic: bool, mask: Any, reward: Any
    ) -> tuple[Any, Any]:
        needed, is_told = self.network.encoding.chosen, bool(self.spec.told_agents)
        if is_told and not (isinstance(obs, Mapping) and AGENT_ID in obs):
            raise UsageError(
                f"this policy is told which agent it plays, so it observes {self.spec.obs}, where "
                f"{AGENT_ID} is a place in {[*self.spec.told_agents]}. Pass that, or call the "
                "game's whole policy with agent=."
            )
        leaves, batched = batch_obs(self.spec.obs, obs, self.device, needed, is_told)
        mask = shown_mask(self.spec, obs) if mask is None else mask
        mask, count = batch_mask(self.spec, mask, leaves, batched), len(leaves[0])
        # No error, since an env may exceed its own bounds, and a policy has then learned so.
        if not self._said_scale and (found := misscaled_image(self.spec.obs, leaves)):
            self._said_scale = True
            notice(f"{found} Pass it as the env gives it.")
        state = batch_state(self.state_size, state, count, self.device)
        state = self.paid(state, batch_reward(reward, count, self.device))
        drawn = () if deterministic else self.draw_noise(self.rule.exploration(count), self._rng)
        noise = [None if x is None else torch.tensor(x, device=self.device) for x in drawn]
        with torch.no_grad(), evaluating(self) if self.training else nullcontext():
            action, state = self.choose(leaves, mask, state, *noise)
        if not (self.spec.tensor_device and next(tensors_in(obs), None) is not None):
            action, state = (None if x is None else x.cpu().numpy() for x in (action, state))  # type: ignore[assignment]
        parts = self.layout.decode(action)
        if not batched:
            pairs = zip(parts, self.spec.action.leaves, strict=True)
            parts = tuple(x[0] if leaf.kind == "discrete" else x[0, ...] for x, leaf in pairs)
            state = None if state is None else state[0]
        return self.spec.action.unflatten(parts), state

    def resized(self, env: Any, **settings: Any) -> "Policy":
        """This policy for an env with more or fewer entities. The two share their weights.

        ``settings`` are those of ``make_envs``. ``act`` and ``evaluate`` resize by themselves.
        """
        source = as_source(env, **settings).seen_by(self).stacked_for(self)
        with EpisodeRunner(source, 1) as runner:
            return self.fitted_to(runner.spec)

    def fitted_to(self, spec: EnvSpec) -> "Policy":
        """Itself, or a twin with as many rows as those envs have. A misfit is refused."""
        fitted = self.fitted(with_shapes_of(self.spec, spec))
        check_spaces(fitted.spec, spec)
        return fitted

    def fitted(self, spec: EnvSpec) -> "Policy":
        """The same for its own spec with other numbers of rows."""
        if spec is self.spec:
            return self
        twins = _TWINS.setdefault(self, {})
        if (key := (spec, self.device)) not in twins:
            with seeded(0, torch.device("cpu")):
                twin = Policy(replace(self.description, spec=spec), self.seed, self.clock)
            share_weights(self, twin.to(self.device))
            twin.backend, twin._rng = self.backend, self._rng
            twins[key] = twin
            for oldest in [*twins][:-_KEPT_TWINS]:
                del twins[oldest]
        return twins[key]

    def _layers(self) -> list[tuple[str, str]]:
        layers = self.network.named_modules(remove_duplicate=False)
        return [(name, type(layer).__name__) for name, layer in layers]

    def contents(self) -> dict[str, Any]:
        """What its file holds."""
        if changed := sorted({*self._layers()} ^ {*self._built}):
            raise UsageError(
                f"network.{changed[0][0]} is not the layer that this policy was built with, so a "
                "policy file would load as another policy. Let a factory make that change, or use "
                "export."
            )
        return {
            "description": self.description.to_json(),
            "seed": self.seed,
            "step": self.clock.step,
            "budget": self.clock.budget,
            "weights": dict(self.state_dict()),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that ``canter.load`` opens."""
        storage.save(Path(path), self.contents(), kind="policy", version=POLICY_VERSION)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the greedy policy as ``.onnx``, ``.pt2`` or ``.c``, checked against this one."""
        export_policy(self, path)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """``load_state_dict``, from arrays or tensors."""
        self.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
