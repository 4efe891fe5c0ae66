"""The tables of auto, in docs/learning.md."""

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any

from published_scores import CONTROL_SUITE, LOCOMOTION, MINATAR_DQN
from published_tables import listed, number, table
from records import Records


def control(records: Records, cells: Sequence[Any]) -> str:
    return by_env(records, cells, ("XQC", "SAC"), CONTROL_SUITE, with_mean=True)


def xqc(records: Records, cells: Sequence[Any]) -> str:
    return by_env(records, cells, ("XQC", "SAC"), CONTROL_SUITE)


def locomotion(records: Records, cells: Sequence[Any]) -> str:
    return by_env(records, cells, ("XQC", "SAC"), LOCOMOTION)


def minatar(records: Records, cells: Sequence[Any]) -> str:
    return by_env(records, cells, ("DQN",), {env: (x,) for env, x in MINATAR_DQN.items()})


def by_env(
    records: Records,
    cells: Sequence[Any],
    others: Sequence[str] = (),
    published: Mapping[str, Sequence[float]] | None = None,
    with_mean: bool = False,
    decimals: int = 1,
) -> str:
    """Each label's scores by seed, with their mean CPU seconds in brackets."""
    envs, labels = ([*dict.fromkeys(getattr(x, key) for x in cells)] for key in ("env", "label"))
    theirs = {env: (published or {}).get(env, ()) for env in envs}
    planned, lines = {(cell.label, cell.env) for cell in cells}, []
    for env in envs:
        ours = [
            _cell(records.rows(x, env), decimals) if (x, env) in planned else "" for x in labels
        ]
        lines.append([_short(env), *ours, *map(number, theirs[env])])
    if with_mean:
        means = [_mean([records.rows(label, env) for env in envs]) for label in labels]
        columns = zip(*theirs.values(), strict=True)
        lines.append(["mean", *means, *(number(mean(column)) for column in columns)])
    return table(["env", *labels, *(f"{name}, published" for name in others)], lines)


def by_kind(kinds: Mapping[str, str], records: Records, cells: Sequence[Any]) -> str:
    """A line for each run, with its scores by seed under the heading of each of the ``kinds``."""
    lines = []
    for cell in cells:
        scores = (records.scores(cell.label, cell.env, kind) for kind in kinds)
        lines.append([_short(cell.env), cell.label, *(listed(x, 2) if x else "" for x in scores)])
    return table(["env", "run", *kinds.values()], lines)


def _short(env: str) -> str:
    return env.rpartition(":")[2].rpartition("/")[2].removesuffix("-v0")


def _cell(rows: Sequence[Any], decimals: int) -> str:
    seconds = [row.seconds for row in rows if row.seconds is not None]
    scores = listed([row.score for row in rows], decimals)
    return f"{scores} ({mean(seconds):,.0f} s)" if seconds else scores


def _mean(of_envs: Sequence[Sequence[Any]]) -> str:
    if not all(of_envs):
        return ""
    score, seconds = (
        mean(mean(getattr(row, key) for row in rows) for rows in of_envs)
        for key in ("score", "seconds")
    )
    return f"{number(score)} ({seconds:,.0f} s)"
