"""What a log's env, episode and step columns say of the order of its rows. Legend: D rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.datasets.formats.endings import truncated_at
from canter.datasets.transitions import Transitions, by_env, with_order

_STRETCH = 4
"""Where episodes take turns by this many rows, a name that comes back may be another's."""


def codes(*labels: Any) -> Any:
    """[D] A number for each distinct row of those arrays, rising as they first appear."""
    table = np.column_stack([np.unique(x, return_inverse=True, axis=0)[1].ravel() for x in labels])
    _, firsts, inverse = np.unique(table, return_index=True, return_inverse=True, axis=0)
    return firsts.argsort().argsort()[inverse.ravel()]


def arranged(dataset: Transitions, env: Any, episode: Any, step: Any) -> Transitions:
    """With ``order`` where the rows are interleaved, and an end to every named episode."""
    if episode is None:
        return with_order(dataset) if env is None else by_env(dataset, codes(env))
    if env is None:
        return _by_episode(dataset, codes(episode), np.zeros(len(dataset), int), step)
    return _by_episode(dataset, codes(env, episode), codes(env), step)


def _by_episode(dataset: Transitions, episode: Any, env: Any, step: Any) -> Transitions:
    rows = np.arange(len(dataset))
    order = np.lexsort((episode, env))
    joins = episode[order][1:] == episode[order][:-1]
    resumed = joins & (np.diff(order) > 1) & ~dataset.finished[order[:-1]]
    cut = np.zeros(len(dataset), bool)
    if step is not None and codes(episode, step).max() == rows[-1]:
        by_step = np.lexsort((step, episode, env))
        order = by_step if resumed.any() or (by_step != order).any() else rows
    elif not resumed.any():
        order = rows  # a name may then come back, for another episode
    elif step is None and dataset.next_obs is None and not env.any():
        stretches = np.diff(np.flatnonzero(np.r_[True, episode[1:] != episode[:-1], True]))
        cut[order[:-1][resumed]] = np.median(stretches) >= _STRETCH
    changes = episode[order][1:] != episode[order][:-1]
    firsts, lasts = order[np.r_[True, changes]], order[np.r_[changes, True]]
    # An episode that gives way to another was truncated. Otherwise the log may just have stopped.
    newest = np.zeros(env.max() + 1, int)
    np.maximum.at(newest, env[firsts], firsts)
    dataset = truncated_at(dataset, np.isin(rows, lasts[lasts < newest[env[lasts]]]))
    cut[lasts[:-1]] |= ~dataset.finished[lasts[:-1]]
    if cut.any() or env.any():
        dataset = replace(dataset, cut=cut, first=np.isin(rows, firsts[cut[np.roll(lasts, 1)]]))
    return dataset if (order == rows).all() else replace(dataset, order=order)


def with_steps(dataset: Transitions, step: Any, may_restart: bool) -> Transitions:
    """A counter shows rows that are out of order or missing, and episodes that start over."""
    if dataset.next_obs is not None or dataset.reward is None:
        return dataset  # such rows stand alone, in any order
    jumps, inside = np.diff(step), ~dataset.ends[:-1]
    restarts = inside & (jumps < 0) & (step[1:] == step.min()) & may_restart
    if (wrong := inside & (jumps <= 0) & ~restarts).any():
        row = int(wrong.argmax()) + 1
        raise UsageError(
            f"{dataset.origin.of_cell('the step', row)} is {step[row]:g}, after {step[row - 1]:g} "
            "in the same episode. Sort the rows and remove repeated ones, or if several envs wrote "
            "them, pass env= or n_envs=."
        )
    if restarts.any():
        dataset = truncated_at(dataset, np.r_[restarts, False])
    if (jumps[inside] == 1).any() and not (step % 1).any():
        return replace(dataset, cut=dataset.flag("cut") | np.r_[inside & (jumps > 1), False])
    return dataset
