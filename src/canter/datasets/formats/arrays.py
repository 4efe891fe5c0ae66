"""Named arrays as a log: which holds what, and which axis is time. Legend: T time, N envs."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.core.batches import each_array
from canter.core.errors import UsageError, notice, unknown
from canter.datasets import validation
from canter.datasets.columns import CHUNK_SCALARS, Picked, spans
from canter.datasets.formats import names
from canter.datasets.formats.logs import INSPECTED_ROWS, Log, chosen_names, from_log
from canter.datasets.formats.names import fold
from canter.datasets.transitions import Transitions
from canter.datasets.validation import Origin

Shapes = Mapping[str, tuple[int, ...] | None]
"""By key, each array's shape, or None if it holds objects."""

_OBS = (*names.OBS, "obses", "s")
_NEXT_OBS = ("obs2", "s2", "s_prime", "sp", "next_s", "s_next", "next_obses")
_MASKS = ("action_masks", "action_mask", "infos_action_mask", "info_action_mask")
_NEXT_MASKS = ("next_action_masks", "next_action_mask")
_ASIDE = ("infos", "info", "metadata")
"""Groups that, by D4RL's convention, hold a simulator's own state."""


def read_arrays(
    shapes: Shapes, read: Callable[[str], Any], file: str, options: Mapping[str, Any]
) -> Transitions:
    """``read`` gives the array under a key. Keys such as ``observations/goal`` make a dict."""
    keys = _assign(shapes, chosen_names(options), file)
    extras = names.step_columns(options.get("step_keys"), shapes, file)
    columns = {field: _tree(key, shapes, read) for field, key in keys.items()}
    columns["extras"] = {name: read(key) for name, key in extras.items()}
    used = {x for key in (*keys.values(), *extras.values()) for x in shapes if _is_under(x, key)}
    leading = _leading(columns)
    if {"indices", "terminal"} <= shapes.keys() and len(_first(columns["obs"])) > leading[0]:
        columns = _by_trajectory(columns, read("indices"), read("terminal"), file)
        return from_log(Log(columns, Origin(file), dict), options)
    others = [
        key
        for key, shape in shapes.items()
        if key not in used and shape and shape[: len(leading)] == leading
    ]
    if listed := [key for key in others if key.partition("/")[0] not in _ASIDE]:
        notice(f"these arrays of {file} are not used: {', '.join(listed):.200}.")
    rows, doubt = math.prod(leading), None
    if len(leading) == 2:
        axis = _env_axis(columns, leading, options.get("n_envs"), file)
        columns = each_array(lambda x: _flat(x, leading), columns)
        if axis is None:
            doubt = f"either axis of {leading} could be time. Load it with n_envs="
        columns.setdefault("env", np.indices(leading)[1 if axis is None else axis].ravel())
    if (filled := _filled(columns, rows)) < rows:
        notice(f"dropped the last {rows - filled:,} rows of {file}, which were never filled.")
        columns = each_array(lambda x: x[:filled], columns)

    def unused() -> dict[str, Any]:
        found = {}
        for key in others:
            if (size := math.prod((shapes[key] or ())[len(leading) :])) == 1 or key in listed:
                most = min(INSPECTED_ROWS, filled, max(CHUNK_SCALARS // max(size, 1), 1))
                found[key] = np.array(_flat(read(key), leading)[:most])
        return {key: x for key, x in found.items() if x.size}

    return from_log(Log(columns, Origin(file), functools.cache(unused), doubt), options)


def _assign(shapes: Shapes, given: Mapping[str, Any], file: str) -> dict[str, str]:
    """For each field that is present, the key of its array or group."""
    groups = [key[:i] for key in shapes for i, letter in enumerate(key) if letter == "/"]
    free = list(dict.fromkeys([*shapes, *groups]))
    keys = {}
    for field, key in given.items():
        if key not in ([], ()):
            if key not in free:
                raise UsageError(f"{field}= in {file}: {unknown('array', key, free)}")
            keys[field] = key
    for field in ("obs", "action", "next_obs", "mask", "next_mask", *names.SCALARS):
        if field not in given:
            rest = [key for key in free if key not in keys.values()]
            if found := _usual(field, rest, keys, shapes):
                keys[field] = found[0]
        if field in ("obs", "action") and field not in keys:
            tops = ", ".join(sorted({key.partition("/")[0] for key in shapes})) or "nothing"
            raise UsageError(
                f"{file} has no array named {(_OBS if field == 'obs' else names.ACTION)[0]!r}. It "
                f"has: {tops:.200}. Name one with {field}=."
            )
    return keys


def _usual(field: str, free: list[str], keys: Mapping[str, str], shapes: Shapes) -> list[str]:
    """The keys that a field usually has, best first."""
    if field in names.SCALARS:
        free = [key for key in free if key in shapes]
        if field in (*names.LABELS, "step"):  # or it is a note on the whole file
            rows = next(x for key, x in shapes.items() if _is_under(key, keys["action"])) or ()
            free = [key for key in free if (shapes[key] or (0,))[:1] == rows[:1]]
        return [free[i] for i in names.scalar_positions(free, field)]
    folded = {fold(key): key for key in free}
    if field == "next_obs":
        # next_states goes with observations, unless there are states too.
        stems = (fold(keys["obs"]), *(x for x in names.OBS if x not in folded))
        later = [key for stem in stems for key in free if names.earlier(key) == stem]
        return later + [folded[x] for x in _NEXT_OBS if x in folded]
    usual = {"obs": _OBS, "action": (*names.ACTION, "a"), "mask": _MASKS, "next_mask": _NEXT_MASKS}
    return [folded[x] for x in usual[field] if x in folded]


def _is_under(key: str, group: str) -> bool:
    return key == group or key.startswith(f"{group}/")


def _tree(group: str, shapes: Shapes, read: Callable[[str], Any]) -> Any:
    if group in shapes:
        return read(group)
    tops = {key[len(group) + 1 :].partition("/")[0] for key in shapes if _is_under(key, group)}
    return {top: _tree(f"{group}/{top}", shapes, read) for top in tops}


def _leaves(tree: Any) -> list[Any]:
    return [x for k in sorted(tree) for x in _leaves(tree[k])] if isinstance(tree, dict) else [tree]


def _first(tree: Any) -> Any:
    return _leaves(tree)[0]


def _leading(columns: Mapping[str, Any]) -> tuple[int, ...]:
    """The axes that count rows: two where every array is [T, N, ...] or [N, T, ...]."""
    action = validation.as_column(_first(columns["action"]), "action")
    steps = [x for field, x in columns.items() if field not in (*names.LABELS, "step")]
    shared = all(x.shape[:2] == action.shape[:2] for tree in steps for x in _leaves(tree))
    scalars = columns.keys() & {"reward", "terminated", "truncated", "done", "episode_start"}
    if shared and scalars and action.ndim > 1 and (action.shape[1] > 1 or action.ndim > 2):
        return action.shape[:2]
    return action.shape[:1]


def _flat(array: Any, leading: tuple[int, ...]) -> Any:
    if array.shape[: len(leading)] != leading:
        return array
    return array.reshape(math.prod(leading), *array.shape[len(leading) :])


def _env_axis(
    columns: Mapping[str, Any], shape: tuple[int, ...], n_envs: Any, file: str
) -> int | None:
    """Stable-Baselines3 has envs on axis 1, and TorchRL on axis 0."""
    if n_envs is not None and n_envs not in shape:
        raise UsageError(f"n_envs is {n_envs!r}, but the arrays of {file} begin with {shape}.")
    if n_envs is not None or 1 in shape:
        return int(shape[1] == (n_envs or 1))
    if "next_obs" not in columns:
        return None
    now, after = (_first(columns[name])[:16, :16] for name in ("obs", "next_obs"))
    if now.shape != after.shape:
        return None
    features = tuple(range(2, now.ndim))
    along_0 = (after[:-1] == now[1:]).all(features).mean()
    along_1 = (after[:, :-1] == now[:, 1:]).all(features).mean()
    return None if along_0 == along_1 else int(along_0 > along_1)


def _filled(columns: Mapping[str, Any], rows: int) -> int:
    """A buffer that is saved before it is full ends in rows of nothing but zeros."""
    arrays = [x for field in columns.keys() - {"env"} for x in _leaves(columns[field])]
    if "reward" not in columns or any(x.shape[:1] != (rows,) for x in arrays):
        return rows
    if any(x.dtype.kind not in "biuf" or np.any(x[-2:]) for x in arrays):
        return rows
    written = np.concatenate(
        [
            np.any([x[span].reshape(span.stop - span.start, -1).any(1) for x in arrays], 0)
            for span in spans(*arrays)
        ]
    )
    count = int(written.sum())
    return count if count and written[:count].all() else rows


def _by_trajectory(columns: dict[str, Any], indices: Any, done: Any, file: str) -> dict[str, Any]:
    """The imitation library's layout: a trajectory has one more observation than it has steps."""
    rows = np.arange(len(_first(columns["action"])))
    trajectory = np.searchsorted(indices, rows, "right")
    columns.pop("terminated", None)
    if not len(done) == len(indices) + 1 == len(_first(columns["obs"])) - len(rows):
        raise UsageError(
            f"indices splits {file} into {len(indices) + 1} trajectories. Each needs a terminal "
            "flag, and one more observation than it has actions."
        )
    lasts = np.r_[np.diff(trajectory) > 0, True]
    return columns | {
        "obs": each_array(lambda x: Picked(x, rows + trajectory), columns["obs"]),
        "next_obs": each_array(lambda x: Picked(x, rows + trajectory + 1), columns["obs"]),
        "done": lasts & (done[trajectory] != 0),  # its terminal is true at a time limit too
        "episode": trajectory,
    }
