"""Which columns of a table hold which part of a transition."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from canter.core.errors import UsageError, unknown
from canter.datasets.formats.names import SCALARS, as_obs, earlier, fold, scalar_positions

VECTORS = {
    "mask": "action_masks?",
    "next_mask": "next_action_masks?",
    "obs": "observations?|obs|states?",
    "action": "actions?|acts?",
}

Columns = dict[str, list[int]]
"""For each field that is present, the positions of its columns."""


def is_header(names: Sequence[str], given: Mapping[str, Any]) -> bool:
    """Whether a row names both observations and actions, in separate cells."""
    obs, action = (
        {i for pattern in _listed(given[field]) for i in _matching(names, pattern)}
        if field in given
        else set(_starting(names, VECTORS[field]))
        for field in ("obs", "action")
    )
    return bool(obs and action and len(obs | action) > 1)


def assign(
    names: Sequence[str], given: Mapping[str, Any], extras: Collection[str], file: str
) -> Columns:
    """``given`` holds the caller's choices. An empty list says that a field is absent.

    ``extras`` are the columns of step keys, so that ``action_cost`` is then no part of the action.
    """
    columns = {field: _chosen(names, field, wanted, file) for field, wanted in given.items()}
    taken = {i for positions in columns.values() for i in positions}
    for field in (*SCALARS, "mask", "next_mask", "action", "obs", "next_obs"):
        if field not in columns:
            aside = () if field in SCALARS else extras
            free = ["" if i in taken or name in aside else name for i, name in enumerate(names)]
            if field == "next_obs":
                columns[field] = _successors(free, [names[i] for i in columns["obs"]], file)
            elif field in SCALARS:
                columns[field] = scalar_positions(free, field)
            else:
                columns[field] = _usual(free, field, file)
            taken.update(columns[field])
        if field in ("obs", "action") and not columns[field]:
            raise UsageError(
                f"{file} has no {field} column among {', '.join(filter(None, names)):.200}. Name "
                f"them {field}_0, {field}_1..., or pass {field}=[...] to Dataset.from_table."
            )
        if field in SCALARS and field != "env" and len(columns[field]) > 1:
            both = " and ".join(repr(names[i]) for i in columns[field])
            raise UsageError(f"{file} has both {both}. Remove one, or choose with {field}=.")
    seen: set[str] = set()
    for i in sorted(taken):
        if fold(names[i]) in seen:
            raise UsageError(f"{file} has two columns named {names[i]!r}. Rename or remove one.")
        seen.add(fold(names[i]))
    return {field: positions for field, positions in columns.items() if positions}


def _listed(wanted: Any) -> list[Any]:
    return list(wanted) if isinstance(wanted, list | tuple) else [wanted]


def _matching(names: Sequence[str], pattern: Any) -> list[int]:
    if pattern in names:
        return [i for i, name in enumerate(names) if name == pattern]
    if "*" in str(pattern):
        wanted = str(pattern).casefold()
        found = [i for i, x in enumerate(names) if fnmatch.fnmatchcase(x.casefold(), wanted)]
        return _in_order(names, found)
    return [i for i, name in enumerate(names) if name and fold(name) == fold(pattern)]


def _chosen(names: Sequence[str], field: str, wanted: Any, file: str) -> list[int]:
    positions = []
    for pattern in _listed(wanted):
        if not (found := _matching(names, pattern)):
            raise UsageError(
                f"{field}= in {file}: {unknown('column', pattern, filter(None, names))}"
            )
        positions += found
    return positions


def _starting(names: Sequence[str], prefix: str) -> list[int]:
    pattern = re.compile(rf"(?:{prefix})(?:\d+|_.+)?")
    return [i for i, name in enumerate(names) if pattern.fullmatch(fold(name))]


def _usual(names: Sequence[str], field: str, file: str) -> list[int]:
    """The columns under the first of a field's prefixes that is in use."""
    folded = {fold(name) for name in names}
    for prefix in VECTORS[field].split("|"):
        found = [i for i in _starting(names, prefix) if not _is_later(names[i], folded)]
        plain = [i for i in found if re.fullmatch(rf"(?:{prefix})_?\d*", fold(names[i]))]
        found = plain or found  # beside action or obs_0, action_prob and obs_time are not part
        if not found:
            continue
        numbers = sorted(n for i in plain if (n := _number(names[i])[1]) is not None)
        first = min(numbers[0], 1) if numbers else 0
        if gap := next(
            (str(n) for n in range(first, first + len(set(numbers))) if n not in numbers), ""
        ):
            raise UsageError(
                f"{file} has {field} columns up to number {numbers[-1]}, but no number {gap}. Add "
                f"it, or list the columns with {field}=[...]."
            )
        return _in_order(names, found)
    return []


def _is_later(name: str, folded: Collection[str]) -> bool:
    return "next" in fold(name).split("_")[1:] or earlier(name) in folded


def _successors(names: Sequence[str], obs: Sequence[str], file: str) -> list[int]:
    """The next observation's columns, paired by name with the observation's."""
    plain = {stem: i for i, name in enumerate(names) if (stem := earlier(name))}
    # next_state goes with obs, unless there is a state too.
    free = {fold(name) for name in names}
    alike = {as_obs(stem): i for stem, i in plain.items() if stem not in free}
    plain = {fold(x): alike[key] for x in obs if (key := as_obs(fold(x))) in alike} | plain
    missing = [name for name in obs if fold(name) not in plain]
    if missing and len(missing) < len(obs):
        raise UsageError(
            f"{file} has no column next_{missing[0]}, though it has the rest of the next "
            "observation. Add it, or pass next_obs=[] to take each from the following row."
        )
    return [] if missing else [plain[fold(name)] for name in obs]


def _number(name: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.*?)(\d+)", fold(name))
    return (found[1], int(found[2])) if found else (name, None)


def _in_order(names: Sequence[str], positions: list[int]) -> list[int]:
    """By number where one stem is numbered, so that obs_10 follows obs_9; else as in the file."""
    parts = {i: _number(names[i]) for i in positions}
    if len({stem for stem, _ in parts.values()}) > 1:
        return positions
    return sorted(positions, key=lambda i: parts[i][1] or 0)
