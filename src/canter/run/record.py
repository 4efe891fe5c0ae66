"""Play a policy, and keep what happens as a dataset."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from canter.config.trainer_settings import MAX_STEPS
from canter.core.batches import Episode
from canter.core.errors import UsageError, notice
from canter.core.scores import Score
from canter.core.seeds import derive, episode_seed
from canter.core.specs import SELF, is_random
from canter.datasets.builder import Episodes
from canter.datasets.dataset import Dataset, as_dataset
from canter.datasets.formats.folders import check_writable
from canter.datasets.validation import Origin, as_count
from canter.envs import EpisodeRunner
from canter.envs.info_keys import InfoCheck
from canter.envs.sharing import keeping_open
from canter.envs.sources import as_source
from canter.evaluation.episodes import SLOTS, Request, play
from canter.evaluation.evaluator import snapshot
from canter.multiagent.matches import Match
from canter.storage.files import FilePath

EPISODES = 100
"""How many are recorded when neither steps nor episodes is given."""


@keeping_open()
def record(
    policy: Any,
    env: Any,
    *,
    out: FilePath | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    deterministic: bool = True,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    frame_stack: int = 1,
    action_repeat: int | None = None,
    step_keys: Sequence[str] = (),
    entities: Any = (),
    max_steps: int = MAX_STEPS,
) -> Dataset:
    """Exactly ``steps`` transitions, or ``episodes`` episodes, of a policy or any callable.

    With ``out``, they are saved to that new folder. An episode is truncated at ``max_steps``.
    In a game, the policy plays every agent, and the rows are joint steps.
    """
    _check(policy, steps=steps, episodes=episodes, max_steps=max_steps)
    if out is not None:
        check_writable(out)
    if steps is None:
        episodes = episodes or EPISODES
    # From the range of training's seeds, so that no evaluation plays an episode in the data.
    seeds = (episode_seed(derive(seed, "record"), 0, i) for i in itertools.count())
    policy, capped, said = snapshot(policy), 0, set[str]()
    source = as_source(env, env_kwargs, wrappers, frame_stack, step_keys, action_repeat, entities)
    source, played = source.seen_by(policy).stacked_for(policy), []
    with EpisodeRunner(source, SLOTS, same_episodes=False, keep_masks=True) as runner:
        if runner.spec.game:
            policy = Match(policy, SELF)  # or it would play each game again, to be ranked
        kept = Episodes(replace(runner.spec, n_envs=1))
        steps_left, episodes_left = steps or math.inf, episodes or math.inf
        while steps_left and episodes_left:
            count = int(min(1 if source.is_real else runner.slots, steps_left, episodes_left))
            cap = int(min(max_steps, steps_left))
            request = Request(
                policy, list(itertools.islice(seeds, count)), deterministic, cap, True, said
            )
            for episode in play(runner, request):
                if length := int(min(episode.length, steps_left)):
                    at_cap = episode.capped and length == max_steps
                    _keep(kept, episode, length, episode.capped and not at_cap)
                    steps_left, episodes_left = steps_left - length, episodes_left - 1
                    capped += at_cap
                    played.append(replace(episode, transitions=None))
    InfoCheck(()).look((), Score(tuple(played)), [source], is_last=True)
    if capped:
        notice(
            f"{capped} episodes did not end, and were truncated at {max_steps:,} steps. Give the "
            "env a time limit, or set max_steps."
        )
    dataset = as_dataset(kept.finish(Origin()))
    return dataset if out is None else dataset.save(out)


def _check(policy: Any, **counts: int | None) -> None:
    if not (callable(policy) or hasattr(policy, "predict") or is_random(policy)):
        raise UsageError(
            f"cannot record a {type(policy).__name__}. Pass run.policy, canter.load(path), or a "
            "function from an observation to an action."
        )
    if counts["steps"] is not None and counts["episodes"] is not None:
        raise UsageError("both steps and episodes were given. Choose one.")
    for name, count in counts.items():
        as_count(count, name)


def _keep(kept: Episodes, episode: Episode, length: int, unfinished: bool) -> None:
    """The first ``length`` steps. Running out of budget is not an end of the episode."""
    spec, steps = kept.spec, episode.transitions
    assert steps is not None
    pairs = zip(spec.obs.flatten(steps["obs"]), spec.obs.flatten(steps["next_obs"]), strict=True)
    scalars = {name: steps[name][:length] for name in ("reward", "terminated", "truncated")}
    scalars["truncated"][-1] &= not unfinished
    scalars["extras"] = {name: x[:length] for name, x in steps.get("extras", {}).items()}
    kept.add(
        [np.concatenate([now[:1], after[:length]]) for now, after in pairs],
        [leaf[:length] for leaf in spec.action.flatten(steps["action"])],
        scalars,
        steps["masks"][: length + 1] if spec.mask else None,
    )
