"""From a log's columns to transitions: where episodes end, and what follows each row."""

from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.specs import EnvSpec
from canter.data.dataset_checks import Origin, as_flags, as_scalars
from canter.data.datasets import Dataset


def from_log(columns: dict[str, Any], origin: Origin, spec: EnvSpec | None) -> Dataset:
    """``columns`` are those of ``from_arrays``, and optionally done, episode and step."""
    columns = dict(columns)
    done, episode, step = (columns.pop(name, None) for name in ("done", "episode", "step"))
    dataset = Dataset.from_arrays(**columns, spec=spec, _origin=origin)
    if done is not None:
        dataset = _with_done(dataset, as_flags(as_scalars(done, "done"), "done", origin))
    if episode is not None:
        dataset = _with_episodes(dataset, episode)
    if step is not None:
        dataset = _with_steps(dataset, step)
    if dataset.next_obs is not None or dataset.reward is None or dataset.terminated is None:
        return dataset
    if dataset.truncated is None and done is None:
        notice(
            f"{origin.file} marks no time limits and holds no next observations, so each row is "
            "taken to lead to the next unless it terminated. If episodes were also cut short, add "
            "a truncated (timeouts) column."
        )
    return dataset.with_next_obs()


def _with_done(dataset: Dataset, done: Any) -> Dataset:
    """``done`` is true at either kind of end, so the other flag tells them apart."""
    if len(done) != len(dataset):
        raise UsageError(
            f"done has {len(done):,} rows in {dataset.origin.file}, but obs has {len(dataset):,}. "
            "Give one row for each transition."
        )
    if dataset.terminated is not None:
        return _truncated_at(dataset, done)
    if dataset.truncated is not None:
        return replace(dataset, terminated=done & ~dataset.truncated)
    notice(
        f"{dataset.origin.file} says only 'done', which is read as terminated. If a time limit "
        "ends some episodes, add a truncated column, or they are learned as worth nothing more."
    )
    return replace(dataset, terminated=done)


def _with_episodes(dataset: Dataset, episode: Any) -> Dataset:
    """An episode that gives way to another with no flag was truncated."""
    lasts = np.flatnonzero(np.r_[episode[1:] != episode[:-1], True])
    flagged = _flagged(dataset)
    final = {name: row for row, name in zip(lasts.tolist(), episode[lasts].tolist(), strict=True)}
    ends = np.zeros(len(dataset), bool)
    ends[list(final.values())] = True
    resumed = lasts[~ends[lasts] & ~flagged[lasts]]
    if len(resumed) and dataset.next_obs is None and dataset.reward is not None:
        raise UsageError(
            f"the episode in {dataset.origin.of(int(resumed[0]))} stops there without ending, and "
            "its name comes back later. Sort the rows by episode and step, or give each episode "
            "its own name."
        )
    ends[-1] = False  # the log may simply have stopped
    dataset = _truncated_at(dataset, ends)
    if len(resumed):
        return replace(dataset, cut=np.isin(np.arange(len(dataset)), resumed))
    return dataset


def _with_steps(dataset: Dataset, step: Any) -> Dataset:
    """A counter shows rows that are out of order or missing, and episodes that start over."""
    if dataset.next_obs is not None or dataset.reward is None:
        return dataset  # such rows stand alone, in any order
    step = as_scalars(step, "step")
    jumps, inside = np.diff(step), ~_flagged(dataset)[:-1]
    restarts = inside & (jumps < 0) & (step[1:] == step.min()) & (dataset.truncated is None)
    if (wrong := inside & (jumps <= 0) & ~restarts).any():
        row = int(wrong.argmax()) + 1
        raise UsageError(
            f"the step in {dataset.origin.of(row)} is {step[row]:g}, after {step[row - 1]:g} in "
            "the same episode. Sort the rows by episode and step, and remove repeated ones."
        )
    if restarts.any():
        dataset = _truncated_at(dataset, np.r_[restarts, False])
    if (jumps[inside] == 1).any() and not (step % 1).any():
        return replace(dataset, cut=np.r_[inside & (jumps > 1), False])
    return dataset


def _flagged(dataset: Dataset) -> Any:
    flags = [x for x in (dataset.terminated, dataset.truncated) if x is not None]
    return np.any([np.zeros(len(dataset), bool), *flags], 0)


def _truncated_at(dataset: Dataset, ends: Any) -> Dataset:
    fresh = ends & ~_flagged(dataset)
    truncated = fresh if dataset.truncated is None else fresh | dataset.truncated
    return replace(dataset, truncated=truncated)
