"""Episodes of a reference policy, which takes random legal actions, and always the same."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from canter.core.errors import CanterError
from canter.core.seeds import episode_seed, stream
from canter.envs.episodes.episode_envs import EpisodeEnvs
from canter.envs.faults import Fault
from canter.envs.layers import layers
from canter.envs.masks import joint_action, random_legal
from canter.envs.single.step_arrays import FINAL
from canter.usercode.contents import digest

STEPS = 200
"""Enough to see how rows or wrappers act on an episode."""


class Trace(NamedTuple):
    digest: str
    length: int
    end: Literal["terminated", "truncated"] | None = None


def reference_seed(number: int) -> int:
    return episode_seed(0, -1, number)


def play_reference(
    envs: EpisodeEnvs, row: int, number: int = 0, steps: int = STEPS, beside: Sequence[int] = ()
) -> Trace:
    """Play that row's episode, with the rows ``beside`` it, and tell what it gave.

    An env may refuse a random action. That only ends the episode: a real policy may know better.
    """
    spec, arrays, rows = envs.spec, envs.arrays, [row, *beside]
    choosers = {
        each: partial(random_legal, rng=stream(0 if each == row else each, "rehearsal", number))
        for each in rows
    }
    seen, length = hashlib.sha256(), 0

    def choose(each: int) -> Any:
        if spec.game:
            obs = tuple(leaf[each : each + 1] for leaf in arrays.obs[0])
            return joint_action(spec.game, obs, choosers[each])
        return choosers[each](
            spec.action, arrays.mask[0][each : each + 1] if spec.mask else None, 1
        )

    def note(side: int, reward: float) -> None:
        seen.update(
            b"".join([np.float64(reward).tobytes(), *(x[row].tobytes() for x in arrays.obs[side])])
        )

    with suppress(Fault, CanterError):
        envs.begin(dict.fromkeys(rows, reference_seed(number)))
        note(0, 0.0)
        while length < steps:
            length += 1
            action = tuple(map(np.concatenate, zip(*map(choose, rows), strict=True)))
            ended = envs.step(rows, action)
            note(FINAL if row in ended else 0, arrays.reward[row])
            if row in ended:
                end: Any = "truncated" if arrays.truncated[row] else "terminated"
                return Trace(seen.hexdigest(), length, end)
            rows = [each for each in rows if each not in ended]
    return Trace(seen.hexdigest(), length)


def wrappers_learn(envs: EpisodeEnvs) -> bool:
    """Whether wrappers change one episode by the values in another, as running statistics do."""
    (inside, outside), (same_inside, other_outside) = (_after_scaled(envs, x) for x in (1, 3))
    envs.renew(0)
    return inside == same_inside and outside != other_outside


def _after_scaled(envs: EpisodeEnvs, factor: int) -> tuple[list[str], Trace]:
    """An episode inside and outside the wrappers, after one whose values they saw so magnified."""
    envs.renew(0)
    core, inside = layers(envs.env(0))[-1], []
    original = core.step

    def magnified(action: Any) -> Any:
        obs, reward, *rest = original(action)
        return _scaled(obs, factor), _scaled(1.0 * reward, factor), *rest

    def noted(action: Any) -> Any:
        result = original(action)
        inside.append(digest(result[:2]))
        return result

    core.step = magnified
    play_reference(envs, 0)
    core.step = noted
    return inside, play_reference(envs, 0)


def _scaled(value: Any, factor: int) -> Any:
    if isinstance(value, dict):
        return {key: _scaled(part, factor) for key, part in value.items()}
    is_amount = isinstance(value, float) or "float" in str(getattr(value, "dtype", ""))
    return value * factor + (factor - 1) if is_amount else value
