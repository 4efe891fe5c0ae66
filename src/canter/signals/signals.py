"""All that a learner learns from beside the env's reward, as one part of it.

An algorithm meets it in ``read_round`` or in its ``Sampler``, and in its optimiser. Legend: T time,
N envs, B batch.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from canter.buffers.minibatches import Minibatches
from canter.buffers.replay import ReplayBuffer
from canter.buffers.rounds import Rollout
from canter.core.batches import TEACHER, Batch, Draw, Extras
from canter.core.schedules import Linear
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine.guidance import Guidance
from canter.engine.optimizers import Optimizer
from canter.policies.heads import Greedy
from canter.policies.normalizers import REFRESH_STEPS
from canter.policies.policy import Policy
from canter.signals.anchor import Anchor
from canter.signals.imitation import DEMONSTRATIONS, Demonstrations, Imitation
from canter.signals.limits import Cost, Limit
from canter.signals.rewards import Reward
from canter.signals.sizes import Size
from canter.signals.teachers import PolicyTeacher, RuleTeacher
from canter.signals.terms import Term, bounded, in_chunks

BATCH = 256
EPOCHS, REPLAYED = 4, 64
"""How often a model learns from each new step: in a round, and on average in a replay."""
BESIDE_Q = 10.0
"""A critic's slope is that much steeper than a policy gradient's, and imitation is weighed so."""

Labeler = Callable[[Batch], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Plan:
    rewards: Sequence[Reward] = ()
    env_reward: float = 1.0
    limits: Mapping[str, float] = field(default_factory=dict)
    teacher: Any = None
    as_given: EnvSpec | None = None
    """The env's spaces for a teacher, before any frames were stacked or a skill was added."""
    demonstrations: Dataset | None = None
    imitation: float = 1.0
    imitation_steps: int | None = None
    """``None`` where the algorithm's own loss does the imitating."""
    critic_warm_up: int = 0


class Signals(nn.Module):
    is_open: Tensor
    seen: Tensor

    def __init__(self, plan: Plan, learner: Any) -> None:
        super().__init__()
        policy, engine, options = learner.policy, learner.engine, learner.options
        self._plan, self._gamma = plan, getattr(options, "gamma", 0.0)
        self._parts = (policy, engine, learner.normalization)  # not submodules
        given = policy, engine, self._gamma
        terms = [Term(name, each, *given) for name, each in _named(plan.rewards)]
        seen_by_critics = {"keys": options.critic_keys}
        terms += [
            Limit(Cost(key=k, limit=x, **seen_by_critics), *given) for k, x in plan.limits.items()
        ]
        self.terms: Any = nn.ModuleList(terms)
        self.env = Size(policy.spec.n_envs, self._gamma)
        self._pays = bool(terms) or plan.env_reward != 1
        if self._pays:
            learner.normalization.go_by_env(plan.env_reward != 0, bool(plan.rewards))
        self._minibatches = Minibatches(BATCH, engine.stream("signals"))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.teacher: nn.Module | None = None
        if isinstance(plan.teacher, Policy):
            self.teacher = PolicyTeacher(plan.teacher, policy)
        elif plan.teacher is not None:
            self.teacher = RuleTeacher(plan.teacher, policy.spec, plan.as_given or policy.spec)
        self.demonstrations = plan.demonstrations and Demonstrations(
            plan.demonstrations, policy, engine.stream(DEMONSTRATIONS)
        )
        self.register_buffer("is_open", torch.ones((), device=engine.device), persistent=False)
        optimizers = [part for part in learner.modules() if isinstance(part, Optimizer)]
        self._holds = bool(plan.critic_warm_up) and not isinstance(policy.rule, Greedy)
        for optimizer in optimizers if self._holds else ():
            optimizer.gate([*policy.parameters()], self.is_open)
        self.imitation, self._guidance = None, None
        if plan.imitation_steps:
            weight = plan.imitation * (BESIDE_Q if options.family == "off_policy" else 1)
            faded = engine.scalar("imitation_faded", Linear(0, 1, plan.imitation_steps))
            # Where it is meant to give some of the env's reward up, a fall is no reason to hold on.
            guards = not (plan.limits or plan.rewards)
            anchor = (
                Anchor(policy, plan.critic_warm_up, plan.imitation_steps, guards)
                if plan.critic_warm_up
                else None
            )
            self.imitation = Imitation(policy, weight, faded, anchor)
            body = set(map(id, policy.network.body.parameters()))
            actors = next(x for x in optimizers if body & set(map(id, x.owned)))
            self._guidance = Guidance(actors, self.imitation.forward)
        self._phase: list[Any] = [None]

    @property
    def anchor(self) -> Anchor | None:
        return self.imitation.anchor if self.imitation else None

    def anchor_here(self) -> None:
        """The policy has been given its first weights."""
        if self.anchor:
            self.anchor.policy.load_state_dict(self._parts[0].state_dict())

    @torch.no_grad()
    def pay(self, steps: Batch) -> Tensor:
        """The reward [B] to learn from, in the env's units."""
        paid = sum((term(steps) for term in self.terms), self._plan.env_reward * steps.reward)
        multipliers = [term.multiplier for term in self.terms if isinstance(term, Limit)]
        # So that critics' targets keep their size, however high the price of a cost goes.
        return paid / torch.stack(multipliers).sum().clamp(min=1) if multipliers else paid

    def take_round(self, rollout: Rollout) -> Rollout:
        self._follow_clock()
        engine, steps = self._parts[1], rollout.transitions(self._gamma)
        with engine.inference():
            labels = self._labels(steps) if self._imitates else self._given_once(steps)
            added: dict[str, Any] = {TEACHER: labels.pop(TEACHER)} if TEACHER in labels else {}
            if self.demonstrations and self._imitates:
                added[DEMONSTRATIONS] = self.demonstrations.beside(rollout)
        rollout = replace(rollout.labeled(labels), added=added)
        if not (self._pays or self.anchor):
            return rollout
        names = ("obs", "action", "reward", "next_obs", "discount", "first")
        steps = Batch({x: steps[x] for x in names}, extras=Extras({**steps.extras, **labels}))
        with engine.inference():
            self._measure(steps)
            reward = in_chunks(self.pay, steps)
        if not self._pays:
            return rollout
        self._minibatches.load(**steps)
        self._learn(x for _ in range(EPOCHS) for x in self._minibatches.epoch(rollout.alive))
        return rollout.labeled({"reward": reward})

    def take_replay(self, replay: ReplayBuffer, relabel: Labeler | None = None) -> None:
        self._follow_clock()
        for each, labeler in ((replay.kept, self._labels_of_logs), (replay, self._labels)):
            if each is None:
                continue
            if self._pays and each.reader.pay is None:
                each.reader.pay = self.pay
            if relabel or self.teacher or any(term.options.in_order for term in self.terms):
                each.label(self._gamma, lambda x, own=labeler: self._label(x, own, relabel))  # type: ignore[misc]
        seen, engine = int(self.seen), self._parts[1]
        if not (self.terms or self.anchor) or (seen and replay.added - seen < REFRESH_STEPS):
            return
        with engine.inference():
            for steps in replay.steps_since(seen, self._gamma):
                self._measure(steps)
        self.seen.fill_(replay.added)
        source, rng = replay.source(replay.reader.as_stored, self._gamma), engine.stream("signals")
        updates = math.ceil(min(replay.added - seen, replay.rows) * REPLAYED / BATCH)
        self._learn(
            Draw(source, (replay.uniform(BATCH, rng) % replay.rows,)) for _ in range(updates)
        )

    def _label(self, steps: Batch, own: Labeler, relabel: Labeler | None) -> dict[str, Tensor]:
        with self._parts[1].inference():
            labels = own(steps)
        return {**labels, **(relabel(steps) if relabel else {})}

    @property
    def _imitates(self) -> bool:
        """Whether imitation has yet to fade, after which it costs nothing."""
        if self._parts[1].clock.step <= (self._plan.imitation_steps or math.inf):
            return True
        return self.anchor is not None and float(self.anchor.faded) < 1

    def _follow_clock(self) -> None:
        _, engine, normalization = self._parts
        phase = self._holds and engine.clock.step <= self._plan.critic_warm_up, self._imitates
        if phase != self._phase[0]:
            self._phase[0] = is_held, imitates = phase
            self.is_open.fill_(not is_held)
            normalization.hold(is_held)
            engine.guide(self._guidance if imitates else None)
        engine.refresh_schedules()

    def _given_once(self, steps: Batch) -> dict[str, Tensor]:
        return {x.column: x.of_model(steps) for x in self.terms if x.options.in_order}

    def _labels(self, steps: Batch) -> dict[str, Tensor]:
        labels = self._given_once(steps)
        if self.teacher:
            labels[TEACHER] = self.teacher(steps) if self._imitates else steps.action
        return labels

    def _labels_of_logs(self, steps: Batch) -> dict[str, Tensor]:
        """Logged steps are nothing new, and their actions are those to copy."""
        zeros = torch.zeros_like(steps.reward)
        labels = {term.column: zeros for term in self.terms if term.options.in_order}
        return labels | (
            {TEACHER: bounded(self._parts[0].layout, steps).action} if self.teacher else {}
        )

    def _measure(self, steps: Batch) -> None:
        _, engine, normalization = self._parts
        self.env.observe(steps.reward * (self._plan.env_reward != 0), steps["first"], engine.ranks)
        if self.anchor and self._imitates:
            self.anchor.follow(steps, engine)
        for term in self.terms:
            term.measure(steps, self.env, normalization.usual_step(self._gamma))

    def _learn(self, draws: Iterable[Draw]) -> None:
        for draw in draws if any(term.step for term in self.terms) else ():
            for term in self.terms:
                term.learn(draw)


def _named(rewards: Sequence[Reward]) -> list[tuple[str, Reward]]:
    """By their classes, with a number on each that is not the first of its kind."""
    names = [type(each).__name__.lower() for each in rewards]
    before = [names[:place].count(name) for place, name in enumerate(names)]
    return [
        (x + f"_{n + 1}" * bool(n), each) for x, n, each in zip(names, before, rewards, strict=True)
    ]
