"""What is trained for each table of auto, in docs/learning.md."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from published_cells import ONCE, THREE, Cell, Runs, at_random, ours
from published_scores import CONTROL_SUITE, LOCOMOTION, MINATAR_DQN
from records import Row, cpu_seconds
from user_tasks import TASKS

import canter
from canter.core.names import resolve

TEN_EPISODES = {"eval_every": 0, "eval_episodes": 10}
CONTROL = {"steps": 50_000, "action_repeat": 2, **TEN_EPISODES}
OWN = {"steps": 50_000, **ONCE}
FIRST = THREE[:1]
FRESH = range(200, 203)
"""For the own envs and for pixels, where seeds from 100 had a part in choosing the settings."""


def control() -> Iterator[Cell]:
    for env in CONTROL_SUITE:
        yield Cell("auto", "auto", env, THREE, CONTROL, ours)
        yield Cell("sac", canter.SAC(), env, THREE, CONTROL, ours)


def xqc() -> Iterator[Cell]:
    yield Cell("xqc", canter.XQC(), "dm_control/cheetah-run-v0", FIRST, CONTROL, ours)


def locomotion() -> Iterator[Cell]:
    for env in LOCOMOTION:
        yield Cell("auto", "auto", env, THREE, {"steps": 100_000, **TEN_EPISODES}, ours)


def minatar() -> Iterator[Cell]:
    for env in MINATAR_DQN:
        yield Cell("auto", "auto", env, THREE, {"steps": 5_000_000, **ONCE}, ours)


def pixels() -> Iterator[Cell]:
    env, settings = "tasks:control_from_pixels", {"steps": 12_500, "frame_stack": 3, **TEN_EPISODES}
    yield Cell("auto", "auto", env, FRESH, settings, ours)
    yield Cell("no-shift", ("auto", {"random_shift": 0}), env, FRESH, settings, ours)
    yield Cell("random", None, env, range(1), settings, at_random)


def own() -> Iterator[Cell]:
    for task in TASKS:
        env = f"user_tasks:{task.__name__}"
        yield Cell("auto", "auto", env, FRESH, OWN, ours)
        yield Cell("ppo", canter.PPO(), env, FRESH, OWN, ours)
        yield Cell("sb3-ppo", "PPO", env, FRESH, OWN, with_sb3_defaults)
        other = "DQN" if isinstance(task.action_space, spaces.Discrete) else "SAC"
        yield Cell(f"sb3-{other.lower()}", other, env, FRESH, OWN, with_sb3_defaults)
        yield Cell("rule", task.rule, env, range(1), OWN, by_rule)


def by_rule(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    score = canter.evaluate(cell.algorithm, cell.env, cell.settings["eval_episodes"])
    yield [Row(cell.label, cell.env, seeds[0], "final", 0, score.mean)]


def with_sb3_defaults(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    steps, episodes = cell.settings["steps"], cell.settings["eval_episodes"]

    def make() -> gym.Env:
        return for_sb3(resolve(cell.env)())

    for seed in seeds:
        model = getattr(stable_baselines3, cell.algorithm)("MlpPolicy", make(), seed=seed)
        began = cpu_seconds()
        model.learn(steps)
        seconds = cpu_seconds() - began
        score = canter.evaluate(
            lambda x, m=model: m.predict(x, None, None, True)[0], make, episodes
        )
        yield [Row(cell.label, cell.env, seed, "final", steps, score.mean, seconds)]


def for_sb3(env: gym.Env) -> gym.Env:
    """The least that it needs. It takes no mixed action, so the highest score picks a job."""
    env, space = gym.wrappers.FlattenObservation(env), env.action_space
    if isinstance(space, spaces.Discrete):
        return gym.wrappers.TransformAction(env, space.start.__add__, spaces.Discrete(space.n))
    if isinstance(space, spaces.Box):
        return env

    def parts(action: Any) -> dict[str, Any]:
        job = np.where(env.unwrapped.action_masks(), action[1:], -2).argmax()
        return {"job": job, "rpm": 3500 + 2500 * action[:1]}

    return gym.wrappers.TransformAction(env, parts, spaces.Box(-1, 1, (1 + space["job"].n,)))
