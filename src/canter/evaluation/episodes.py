"""One part of an evaluation: a policy, or any callable, plays a few seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.core.seeds import derive
from canter.core.signatures import argument_names
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine.threads import using_threads
from canter.envs import EnvSource, EpisodeRunner
from canter.envs.tensor.rows import TensorRows
from canter.evaluation.captured import CapturedPolicy
from canter.multiagent.matches import Match, play_match
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.acting import as_action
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
        return [
            runner.play(
                request.seeds, _callable_actor(request, runner.spec), only=index, **settings
            )[0]
            for index in range(len(request.seeds))
        ]
    request = replace(request, policy=request.policy.fitted_to(runner.spec))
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


def _in_one_graph(
    runner: EpisodeRunner, request: Request, seeds: Sequence[int], captured: CapturedPolicy
) -> list[Episode] | None:
    policy, rows = request.policy, runner.envs
    # NumPy, which decodes the actions of a step that is taken alone, rounds tanh otherwise.
    is_plain = request.deterministic and policy.description.bound == "clip"
    if not (isinstance(rows, TensorRows) and is_plain and not request.keep_transitions):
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

    def act(obs: Leaves, mask: Any, active: Any) -> Leaves:
        behaviour.pay(np.where(active, runner.reward, 0))
        return policy.layout.decode(behaviour.choose(obs, mask, acting=active))

    return act


def _callable_actor(request: Request, spec: EnvSpec) -> Callable[[Leaves, Any, Any], Leaves]:
    function = request.policy
    if hasattr(function, "predict"):
        mask_name = "action_masks" if "action_masks" in argument_names(function.predict) else None
        function = _predictor(function, request.deterministic)
    else:
        named = argument_names(function)
        mask_name = next((name for name in ("mask", "action_masks") if name in named), None)

    def act(obs: Leaves, mask: Any, active: Any) -> Leaves:
        row = int(active.argmax())
        masks = {}
        if mask_name and mask is not None:
            masks[mask_name] = spec.mask_layout.for_users(mask[row])
        action = function(spec.obs.as_given([leaf[row] for leaf in obs]), **masks)
        parts = as_action(spec.action, action, request.said)
        return tuple(np.broadcast_to(part, (len(active), *part.shape)) for part in parts)

    return act


def _predictor(model: Any, deterministic: bool) -> Callable[..., Any]:
    """One episode of a model with Stable-Baselines3's interface, played as that library would."""
    normalizer = getattr(model, "get_vec_normalize_env", lambda: None)()
    named = argument_names(model.predict)
    carried = {"state": None, "episode_start": np.ones(1, bool)}

    def predict(obs: Any, **masks: Any) -> Any:
        seen = obs if normalizer is None else normalizer.normalize_obs(obs)
        given = {name: value for name, value in carried.items() if name in named}
        action, state = model.predict(seen, deterministic=deterministic, **given, **masks)
        carried.update(state=state, episode_start=np.zeros(1, bool))
        return action

    return predict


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
