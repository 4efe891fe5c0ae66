"""Start a replay buffer off with logged transitions. Legend: T time, N envs."""

from typing import Any

import numpy as np

from canter.buffers.replay import ReplayBuffer
from canter.core.actions import ActionLayout
from canter.core.batches import Episode, Transition
from canter.core.errors import UsageError
from canter.datasets.columns import CHUNK_SCALARS
from canter.datasets.dataset import Dataset


def prefill(replay: ReplayBuffer, dataset: Dataset, layout: ActionLayout) -> None:
    """Add every row. No n-step return spans two episodes, or runs on into later steps.

    The buffer takes a row for each of its N envs at a time, so each env is dealt one stretch of
    the dataset. A return that would cross from one stretch to the next bootstraps early.
    """
    dataset = dataset.for_spec(replay.spec)
    dataset.require_transitions("filling a replay buffer")
    dataset, n_envs = dataset.complete, replay.spec.n_envs
    _require_room(replay.rows, dataset)
    bounds = np.arange(n_envs + 1) * len(dataset) // n_envs
    steps = int(np.diff(bounds).max())
    block = max(min(CHUNK_SCALARS // replay.spec.obs.size, 65_536) // n_envs, 1)
    replay.cut()
    for start in range(0, steps, block):
        rows = bounds[:-1] + np.arange(start, min(start + block, steps))[:, None]  # [T, N]
        _add(replay, dataset, layout, np.minimum(rows, len(dataset) - 1), rows < bounds[1:])
    replay.cut()
    _require_room(len(replay), dataset)  # frames that are stored once may still run out


def _require_room(room: int, dataset: Dataset) -> None:
    if room < len(dataset):
        raise UsageError(
            f"the replay buffer has room for {room:,} of the dataset's {len(dataset):,} "
            "transitions. Raise buffer_size, or pass a part from split."
        )


def _add(replay: ReplayBuffer, data: Dataset, layout: ActionLayout, rows: Any, alive: Any) -> None:
    batch = data.batch(rows.ravel(), layout, gamma=1.0)

    def by_step(column: Any) -> Any:
        if column is None:
            return [None] * len(rows)
        return column.reshape(*rows.shape, *column.shape[1:])

    terminated, ends = data.terminated[rows], data.ends[rows]
    episodes: list[list[Episode]] = [[] for _ in rows]
    for step, env in np.argwhere(ends).tolist():
        episodes[step].append(Episode(env, 0.0, 0))  # the buffer asks only which env
    for obs, next_obs, action, reward, done, cut, mask, next_mask, ended, acting, full in zip(
        zip(*map(by_step, batch.obs), strict=True),
        zip(*map(by_step, batch.next_obs), strict=True),
        by_step(batch.action),
        by_step(batch.reward),
        terminated,
        ends & ~terminated,
        by_step(batch.mask),
        by_step(batch.next_mask),
        episodes,
        alive,
        alive.all(1).tolist(),
        strict=True,
    ):
        some = None if full else acting
        transition = Transition(
            obs, (), reward, next_obs, done, cut, mask, next_mask, ended, (), some
        )
        replay.add(transition, action)
