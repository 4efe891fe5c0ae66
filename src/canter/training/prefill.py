"""Start a replay buffer off with logged transitions. Legend: T time, N envs."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from canter.buffers.replay import ReplayBuffer
from canter.core.actions import ActionLayout
from canter.core.batches import Decision, Episode, Transition, each_array
from canter.core.errors import UsageError
from canter.core.protocols import Writer
from canter.core.specs import EnvSpec
from canter.datasets.columns import CHUNK_SCALARS
from canter.datasets.dataset import Dataset


def prefill(
    replay: ReplayBuffer, dataset: Dataset, layout: ActionLayout, writer: Writer | None = None
) -> None:
    """Add every row. No n-step return spans two episodes, or runs on into later steps.

    The buffer takes a row for each of its N envs at a time, so each env is dealt one stretch of
    the dataset. A return that would cross from one stretch to the next bootstraps early.
    A ``writer`` takes the rows in the buffer's place, and the dataset must then fit its envs.
    """
    if writer is None:
        dataset, writer = dataset.for_spec(replay.spec), replay
    dataset.require_transitions("filling a replay buffer")
    dataset, n_envs = dataset.complete, replay.spec.n_envs
    _require_room(replay.rows, dataset)
    bounds = np.arange(n_envs + 1) * len(dataset) // n_envs
    steps = int(np.diff(bounds).max())
    block = max(min(CHUNK_SCALARS // replay.spec.obs.size, 65_536) // n_envs, 1)
    replay.cut()
    for start in range(0, steps, block):
        rows = bounds[:-1] + np.arange(start, min(start + block, steps))[:, None]  # [T, N]
        _add(writer, dataset, layout, np.minimum(rows, len(dataset) - 1), rows < bounds[1:])
    replay.cut()
    _require_room(len(replay), dataset)  # frames that are stored once may still run out


def as_if_transitions(dataset: Dataset) -> Dataset:
    """For a learner that only clones, with placeholders for whatever else a replay holds."""
    data, zeros = dataset.in_order, np.zeros(len(dataset), np.float32)
    later = {"next_obs": data.obs, "next_mask": data.mask, "incomplete": None, "doubts": {}}
    ends = {"terminated": zeros > 0, "truncated": data.ends}
    return replace(data, reward=zeros if data.reward is None else data.reward, **later, **ends)  # type: ignore[arg-type]


def room_for(dataset: Dataset, spec: EnvSpec) -> int:
    """A replay of this size holds it, with the frames that each of its episodes begins with."""
    frames = max(leaf.frames * leaf.is_grid for leaf in spec.obs.leaves)
    return len(dataset) + (frames + 1) * (int(dataset.ends.sum()) * bool(frames) + spec.n_envs)


def _require_room(room: int, dataset: Dataset) -> None:
    if room < len(dataset):
        raise UsageError(
            f"the replay buffer has room for {room:,} of the dataset's {len(dataset):,} "
            "transitions. Raise buffer_size, or pass a part from split."
        )


def _add(writer: Writer, data: Dataset, layout: ActionLayout, rows: Any, alive: Any) -> None:
    batch = data.batch(rows.ravel(), layout, gamma=1.0)
    batch["taken"] = tuple(leaf[rows.ravel()] for leaf in data.action)
    by_step = each_array(lambda column: column.reshape(*rows.shape, *column.shape[1:]), batch)
    terminated, ends = data.terminated[rows], data.ends[rows]
    for t, acting in enumerate(alive):
        row = each_array(itemgetter(t), by_step)
        step = Transition(
            **{name: row[name] for name in ("obs", "reward", "next_obs", "mask", "next_mask")},
            action=row["taken"],
            terminated=terminated[t],
            truncated=ends[t] & ~terminated[t],
            episodes=[Episode(env, 0.0, 0) for env in ends[t].nonzero()[0].tolist()],
            alive=None if acting.all() else acting,
            extras=row.get("extras") or {},
        )
        writer.add(step, Decision(row["action"]))
