"""From a log's columns to transitions: where episodes end, and what follows each row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.datasets import fitting
from canter.datasets.formats import endings, motion, sequences, unused
from canter.datasets.formats.names import FIELDS, LABELS, SCALARS, fold, step_columns
from canter.datasets.transitions import FLAGS, Transitions
from canter.datasets.validation import Origin, as_count, as_flags, as_scalars, check_length
from canter.datasets.views import with_next_obs

OPTIONS = (*FIELDS, "time_limit", "n_envs", "clip_actions", "spec", "step_keys")
INSPECTED_ROWS = 50_000
"""How much of a column that is not used is looked at, to tell whether it could matter."""
_MARKS = ("done", "episode_start", "env", "episode", "step")


@dataclass(frozen=True)
class Log:
    columns: dict[str, Any]
    """Those of ``from_arrays``, and any of done, episode_start, env, episode and step."""
    origin: Origin
    unused: Callable[[], unused.Unused]
    """Reads the first rows of the other columns."""
    doubt: str | None = None
    """Why the reader cannot tell which row follows which."""


def chosen_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """The names that the caller gave to fields. An empty list says that a field is absent."""
    given = {field: options[field] for field in FIELDS if options.get(field) is not None}
    if given.get("mask") is True:
        del given["mask"]
    if field := _meaning_of_done(options):
        name = given.pop(field)
        given |= {field: [], **({} if name == "done" else {"done": name})}
    return {field: [] if wanted is False else wanted for field, wanted in given.items()}


def from_log(log: Log, options: Mapping[str, Any]) -> Transitions:
    # Masks are filled in at the end, once it is known which row follows which.
    plain = {key: x for key, x in log.columns.items() if key not in _MARKS}
    dataset = fitting.from_columns(plain, log.origin, options.get("spec"))
    unmasked = replace(dataset, mask=None, next_mask=None)
    fitted = fitting.fit(unmasked, fitting.spec_for(unmasked, None))
    dataset = replace(fitted, mask=dataset.mask, next_mask=dataset.next_mask)
    spec = fitting.spec_for(dataset, options.get("spec"))
    clip_actions, all_legal = bool(options.get("clip_actions")), options.get("mask") is True
    dataset = replace(dataset, clip_actions=clip_actions, all_legal=all_legal)
    marks = _marks(log, len(dataset), options)
    dataset = _with_done(dataset, marks.get("done"), options)
    dataset = sequences.arranged(dataset, *map(marks.get, ("env", "episode", "step")))
    dataset = _with_endings(dataset, log, marks, options)
    if dataset.next_obs is None and dataset.reward is not None and _says_how_it_ends(dataset):
        dataset = _with_successors(dataset, log, options)
    elif dataset.next_obs is not None and dataset.reward is not None:
        dataset = _in_order(dataset, motion.without_resets)
    return fitting.fit(dataset, spec)


def settled(dataset: Transitions, options: Mapping[str, Any]) -> Transitions:
    """A stored dataset, with the extras that ``options`` ask for and their answers to doubts."""
    if options.get("step_keys") is not None:
        kept = step_columns(options["step_keys"], dataset.extras, dataset.origin.name)
        dataset = replace(dataset, extras={k: dataset.extras[kept[k]] for k in sorted(kept)})
    if limit := as_count(options.get("time_limit"), "time_limit"):
        unmarked = "time_limit=" in dataset.doubts.get("next_obs", "")
        if dataset.done is None and not unmarked:
            raise UsageError(f"{dataset.origin.name} has its time limits marked. Omit time_limit.")
        dataset = _in_order(dataset, lambda x: endings.with_time_limit(x, limit, endings.ages(x)))
        dataset = with_next_obs(dataset) if unmarked else dataset
    elif meaning := _meaning_of_done(options):
        if dataset.done is None:
            raise UsageError(f"{meaning}='done', but {dataset.origin.name} has no such column.")
        dataset = endings.decided(dataset, meaning == "truncated")
    elif options.get("terminated") is False and (
        dataset.terminated is None or dataset.done is not None
    ):
        dataset = endings.decided(dataset, True)
    elif any(options.get(field) is not None for field in ("terminated", "truncated")):
        raise UsageError(
            f"the columns of {dataset.origin.name} are settled, except for terminated='done' or "
            "truncated='done' where it asks for one."
        )
    if options.get("next_obs") in ([], False):
        dataset = with_next_obs(dataset)
    return dataset


def _marks(log: Log, rows: int, options: Mapping[str, Any]) -> dict[str, Any]:
    marks = {name: log.columns[name] for name in _MARKS if name in log.columns}
    for name, column in marks.items():
        if name not in LABELS:
            marks[name] = column = np.asarray(as_scalars(column, name))
        if name in ("done", "episode_start"):
            marks[name] = as_flags(column, name, log.origin)
        check_length(column, name, rows, log.origin)
    if "step" in marks:
        marks["step"] = marks["step"].astype(np.float64)  # unsigned, it could not count down
    if count := as_count(options.get("n_envs"), "n_envs"):
        marks.setdefault("env", np.arange(rows) % count)
    return marks


def _meaning_of_done(options: Mapping[str, Any]) -> str | None:
    """The field, if any, that the caller has said done to be."""
    names = {name for tier in SCALARS["done"] for name in tier}
    for field in ("terminated", "truncated"):
        if isinstance(name := options.get(field), str) and fold(name) in names:
            return field
    return None


def _with_done(dataset: Transitions, done: Any, options: Mapping[str, Any]) -> Transitions:
    """``done`` is true at either kind of end, so another flag tells them apart."""
    if (meaning := _meaning_of_done(options)) and done is None:
        raise UsageError(f"{meaning}='done', but {dataset.origin.name} has no such column.")
    if meaning == "terminated":
        return replace(dataset, terminated=done)
    if options.get("terminated") is False or (meaning and dataset.terminated is None):
        dataset = replace(dataset, terminated=np.zeros(len(dataset), bool))
    if done is None:
        return dataset
    if dataset.terminated is not None:
        return endings.truncated_at(dataset, done)
    if dataset.truncated is not None or options.get("truncated") is False:
        return replace(dataset, terminated=done & ~dataset.flag("truncated"))
    return replace(dataset, done=done)


def _with_endings(
    dataset: Transitions, log: Log, marks: Mapping[str, Any], options: Mapping[str, Any]
) -> Transitions:
    order: Any = slice(None) if dataset.order is None else dataset.order
    step, limit = marks.get("step"), as_count(options.get("time_limit"), "time_limit")
    if "episode_start" in marks:
        starts = marks["episode_start"][order]
        dataset = _in_order(dataset, lambda x: _before_starts(x, starts, options))
    if step is not None:
        may_restart = "truncated" not in log.columns and "episode" not in marks
        dataset = _in_order(dataset, lambda x: sequences.with_steps(x, step[order], may_restart))
    if dataset.done is None and not limit:
        return dataset
    age = endings.ages(dataset.in_order)
    if step is not None and _counts_within_episodes(dataset.in_order, step[order]):
        age = (step[order] - step.min()).astype(np.intp) + 1
    if limit:
        return _in_order(dataset, lambda x: endings.with_time_limit(x, limit, age))
    timed_out = None if log.doubt else endings.evident_timeouts(dataset.in_order, age)
    name = unused.possible_ending(dataset, log.unused())
    if timed_out is not None and name is None:
        return _in_order(dataset, lambda x: endings.decided(x, timed_out))
    hint = "" if name is None else f", or give {name!r} to terminated= or truncated="
    return dataset.doubting(
        "done",
        f"{dataset.origin.name} says only that episodes are done, but a value goes on past a time "
        "limit and stops at a real end. Load it with terminated='done', truncated='done', or "
        f"time_limit= if both occur{hint}",
    )


def _before_starts(dataset: Transitions, starts: Any, options: Mapping[str, Any]) -> Transitions:
    ends = np.r_[starts[1:] & ~dataset.flag("first")[1:], False] & ~dataset.flag("cut")
    if _says_how_it_ends(dataset):
        return endings.truncated_at(dataset, ends)
    return _with_done(dataset, ends, options)


def _counts_within_episodes(dataset: Transitions, step: Any) -> bool:
    """Whether it counts each episode's steps, and so gives their number though rows are missing."""
    after_ends = step[1:][dataset.finished[:-1]]
    counts = not (step % 1).any() and len(np.unique(step)) == np.ptp(step) + 1
    return bool(counts and len(after_ends) and (after_ends == step.min()).all())


def _says_how_it_ends(dataset: Transitions) -> bool:
    return dataset.terminated is not None or dataset.done is not None


def _with_successors(dataset: Transitions, log: Log, options: Mapping[str, Any]) -> Transitions:
    doubt = log.doubt
    if not doubt and options.get("next_obs") is None:
        doubt = _against_successors(dataset, log, options)
    if doubt:
        return dataset.doubting("next_obs", f"{dataset.origin.name} has no next_obs, and {doubt}")
    if not (dataset.truncated is not None or "done" in log.columns or "next_obs" in options):
        notice(
            f"{dataset.origin.name} marks no time limits and shows no resets, so each row leads to "
            "the next unless it terminated. If episodes were cut short, pass time_limit=."
        )
    return with_next_obs(dataset)


def _against_successors(dataset: Transitions, log: Log, options: Mapping[str, Any]) -> str | None:
    """A reason to think that a row's next observation is not that of the next row."""
    others, otherwise = log.unused(), "or next_obs=[] to take each from the next row"
    marked = bool(log.columns.keys() & {"truncated", "done", "episode", "episode_start", "step"})
    marked |= any(options.get(name) is not None for name in ("truncated", "time_limit"))
    if (name := unused.possible_next_obs(dataset, others)) is not None:
        return f"{name!r} could hold them. Load it with next_obs={name!r}, {otherwise}"
    if (name := unused.possible_break(dataset, others, marked)) is not None:
        return (
            f"{name!r} could mark its episodes or envs. Give that to truncated=, episode=, step= "
            f"or env= when loading it, {otherwise}"
        )
    if options.get("n_envs") is None and (count := motion.envs_in_turn(dataset.in_order)):
        return f"its rows look like {count} envs in turn. Load it with n_envs={count}, {otherwise}"
    if dataset.flag("truncated").any() or options.get("truncated") is not None:
        return None
    if dataset.done is None and (limit := motion.unmarked_time_limit(dataset.in_order)):
        return (
            f"it seems to reset every {limit} steps. Load it with time_limit={limit}, {otherwise}"
        )
    return None


def _in_order(dataset: Transitions, change: Callable[[Transitions], Transitions]) -> Transitions:
    """Change the flags as if the rows were episode by episode, and leave them where they are."""
    if dataset.order is None:
        return change(dataset)
    changed, back = change(dataset.in_order), np.argsort(dataset.order)
    flags = {name: getattr(changed, name) for name in FLAGS}
    flags = {name: None if x is None else x[back] for name, x in flags.items()}
    return replace(dataset, **flags, doubts=changed.doubts)
