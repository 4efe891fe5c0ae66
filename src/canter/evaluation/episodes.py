"""One part of an evaluation: a policy, or any callable, plays a few seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.core.seeds import derive
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine.threads import using_threads
from canter.envs import EnvSource, EpisodeRunner
from canter.envs.tensor.rows import TensorRows
from canter.evaluation.captured import CapturedPolicy
from canter.evaluation.rules import RulePlayer
from canter.multiagent.matches import Match, play_match
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.acting import places_among
from canter.policies.behaviour import Behaviour
from canter.policies.policy import Policy

SLOTS = 8
"""Episodes played side by side. It is fixed, since another batch size would round differently."""
MAX_ROWS = 4096
"""The most in a simulator that is made for an evaluation."""


@dataclass(frozen=True)
class Request:
    policy: Any
    seeds: Sequence[int]
    deterministic: bool
    max_steps: int
    keep_transitions: bool = False
    said: set[str] = field(default_factory=set)
    """The notices given so far, for requests that share this set."""
    first: int = 0
    """The position of its first episode in the evaluation."""
    among: Sequence[int] = ()
    """All the seeds of the evaluation."""


def play(
    runner: EpisodeRunner,
    request: Request,
    render: Callable[[Any], Any] | None = None,
    captured: CapturedPolicy | None = None,
) -> list[Episode]:
    settings: dict[str, Any] = {
        "first": request.first,
        "max_steps": request.max_steps,
        "keep_transitions": request.keep_transitions,
        "render": render,
    }
    if runner.spec.game or isinstance(request.policy, Match | MultiAgentPolicy | str):
        match = request.policy if isinstance(request.policy, Match) else Match(request.policy)
        with using_threads(1):
            return play_match(runner, match, request.seeds, request.deterministic, **settings)
    if not isinstance(request.policy, Policy):
        # One episode after another, since a callable may keep state.
        rule = RulePlayer(request.policy, runner.spec, request.deterministic, request.said)
        return [
            runner.play(request.seeds, rule.episode(), only=index, **settings)[0]
            for index in range(len(request.seeds))
        ]
    request = replace(request, policy=request.policy.fitted_to(_as_seen(request.policy, runner)))
    rows, episodes = runner.spec.n_envs, []
    with using_threads(1):
        for start in range(0, len(request.seeds), rows):  # so that no row keeps a recurrent state
            seeds = request.seeds[start : start + rows]
            played = _in_one_graph(runner, request, seeds, captured) if captured else None
            if played is None:
                act = _policy_actor(request.policy, runner, seeds, request.deterministic, captured)
                played = runner.play(seeds, act, **settings)
            episodes += played
            settings |= {"render": None, "first": request.first + start + rows}
    return episodes


def _as_seen(policy: Policy, runner: EpisodeRunner) -> EnvSpec:
    """The env's spec, with any parts of the observation that it lacks and the actor never reads."""
    is_part = _places(policy, runner) is not None
    return replace(runner.spec, obs=policy.spec.obs) if is_part else runner.spec


def _places(policy: Policy, runner: EpisodeRunner) -> list[int | None] | None:
    return places_among(policy.spec, policy.network.encoding.chosen, runner.spec)


def _in_one_graph(
    runner: EpisodeRunner, request: Request, seeds: Sequence[int], captured: CapturedPolicy
) -> list[Episode] | None:
    policy, rows = request.policy, runner.envs
    # NumPy, which decodes the actions of a step that is taken alone, rounds tanh otherwise.
    is_plain = request.deterministic and policy.description.bound == "clip"
    if not (isinstance(rows, TensorRows) and is_plain and not request.keep_transitions):
        return None
    if _places(policy, runner):
        return None
    return captured.batched(policy, rows).play(seeds, request.max_steps)


def _policy_actor(
    policy: Policy,
    runner: EpisodeRunner,
    seeds: Sequence[int],
    deterministic: bool,
    captured: CapturedPolicy | None,
) -> Callable[[Leaves, Any, Any], Leaves]:
    # Never compiled, so that a stored policy scores the same anywhere and waits for nothing.
    backend = "eager" if policy.backend == "eager" else "traced"
    seed = derive(0, "evaluation", *seeds)
    behaviour = Behaviour(policy, runner.spec.n_envs, seed, not deterministic, backend)
    behaviour = captured.like(behaviour) if captured else behaviour
    places = _places(policy, runner)
    blanks = policy.spec.obs.zeros(runner.spec.n_envs) if places else ()

    def act(obs: Leaves, mask: Any, active: Any) -> Leaves:
        if places:
            obs = tuple(x if at is None else obs[at] for at, x in zip(places, blanks, strict=True))
        behaviour.pay(np.where(active, runner.reward, 0))
        return policy.layout.decode(behaviour.choose(obs, mask, acting=active))

    return act


class Scorer:
    """Plays requests, in this process or in a worker, on envs made for the first of them."""

    def __init__(self, source: EnvSource, info_keys: Sequence[str]) -> None:
        self._source, self._info_keys = source, info_keys
        self._runner: EpisodeRunner | None = None
        self._captured = CapturedPolicy()

    def play(self, request: Request) -> list[Episode]:
        if self._runner is None:
            policy = request.policy.policy if isinstance(request.policy, Match) else request.policy
            source = self._source.seen_by(policy)
            rows = min(len(request.among), MAX_ROWS) if source.is_simulator else SLOTS
            self._runner = EpisodeRunner(source, max(rows, SLOTS), self._info_keys)
        if not self._runner.envs.is_vector:
            return play(self._runner, request, captured=self._captured)
        # All its rows step in any case. Each request takes the batches that begin among its seeds.
        width, first, played = self._runner.envs.width, request.first, []
        for start in range(first + -first % width, first + len(request.seeds), width):
            batch = replace(request, seeds=request.among[start : start + width], first=start)
            played += play(self._runner, batch, captured=self._captured)
        return played

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
