"""Finding out, by playing it, what a vector env does when an episode ends.

Legend: T steps, N envs, D observation scalars.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from canter.core.errors import UsageError
from canter.envs.faults import Fault

MAX_STEPS = 3_000
"""How long it waits for a first episode to end."""
STUCK = 8
"""An env that reports its end that many times in a row has not been reset."""
Mode = AutoresetMode | None


class Outcome(NamedTuple):
    obs: Any  # [N, D]
    reward: Any  # [N]
    ended: Any  # [N]
    has_finals: bool


def undeclared(name: str) -> UsageError:
    return UsageError(
        f"{name} does not say when it resets an env whose episode has ended, and its steps do not "
        "show it. Set metadata['autoreset_mode'] to AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED."
    )


def find_mode(reset: Callable[[int], Any], step: Callable[[], Outcome]) -> tuple[Mode, bool]:
    """The mode, or ``None`` if it is unclear, and whether any episode ended.

    ``reset(seed)`` gives observations [N, D], and ``step`` acts at random.
    """
    starts = np.concatenate([reset(seed) for seed in range(4)])
    steps: list[Outcome] = []
    first = 0
    while len(steps) < (3 * first + 4 * STUCK if first else MAX_STEPS):
        try:
            steps.append(step())
        except Fault:  # it refuses to go on past an end, or else a random action
            return AutoresetMode.DISABLED if first else None, bool(first)
        if steps[-1].has_finals:
            return AutoresetMode.SAME_STEP, True
        first = first or len(steps) * bool(steps[-1].ended.any())
        if len(steps) >= STUCK and np.all([each.ended for each in steps[-STUCK:]], 0).any():
            return AutoresetMode.DISABLED, True
    if not first:
        return None, False
    obs, reward, ended = (np.array([each[part] for each in steps]) for part in range(3))
    return _by_starts(starts, obs, ended) or _by_rewards(reward, ended) or _by_lengths(ended), True


def _by_lengths(ended: Any) -> Mode:
    """Where all episodes are equally long, a resetting step shows as one step more."""
    ends = [np.flatnonzero(column) + 1 for column in ended.T]
    firsts = {int(each[0]) if len(each) else 0 for each in ends}
    gaps = {int(gap) for each in ends for gap in np.diff(each)}
    if len(firsts) > 1:
        return None
    if not gaps:
        return AutoresetMode.DISABLED
    (length,) = firsts
    modes = {length: AutoresetMode.SAME_STEP, length + 1: AutoresetMode.NEXT_STEP}
    return modes.get(gaps.pop()) if len(gaps) == 1 else None


def _by_starts(starts: Any, obs: Any, ended: Any) -> Mode:
    """Features that every episode begins with, such as a clock at 0, show where one begins."""
    fixed = (starts == starts[0]).all(0)
    at_start = (obs[..., fixed] == starts[0, fixed]).all(-1)  # [T, N]
    before, at, after = (at_start[shift:][: len(obs) - 2][ended[1:-1]] for shift in range(3))
    if before.all():  # those features tell nothing
        return None
    if at.all():
        return AutoresetMode.SAME_STEP
    if after.all():
        return AutoresetMode.NEXT_STEP
    return None if after[~before].any() else AutoresetMode.DISABLED


def _by_rewards(reward: Any, ended: Any) -> Mode:
    """A resetting step pays nothing, which shows where every real step pays."""
    resetting = np.vstack([np.zeros_like(ended[:1]), ended[:-1]])
    if not reward[resetting].any() and reward[~resetting].all():
        return AutoresetMode.NEXT_STEP
    return None
