"""A comparison's table as plain data, terminal text, CSV and LaTeX."""

import csv
import io
import textwrap
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from rich.cells import cell_len

from canter.analysis.captions import headline, limits_method, method, pairing_method
from canter.analysis.comparison import ALL_ENVS, Comparison
from canter.analysis.phrases import listed, printable, rounded
from canter.analysis.statistics import Estimate
from canter.storage import as_cell

Grid = list[list[str]]
"""Cells ready to show, with the headings as the first row."""

NUMERIC = frozenset(("seeds", "step", "IQM", "P(better)", "difference", "limit", "mean"))
_COLUMNS = (
    *("env", "group", "seeds", "step", "iqm", "iqm_low", "iqm_high"),
    *("baseline", "p_better", "p_better_low", "p_better_high", "metric", "source"),
)
_MATHS = ("IQM", "P(better)", "difference", "mean", "95% interval")
_WIDTH = 100
_MOST_COLUMNS = 5
"""With more groups than this, the table of options has a row for each."""
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # Bare, these would form ligatures, or be read as an argument of the line break before.
        **{character: f"{{{character}}}" for character in "[*`"},
    }
)


def as_rows(comparison: Comparison) -> list[dict[str, Any]]:
    rows = []
    for r in comparison.results:
        against = (r.rival, *r.improvement) if r.improvement else (None,) * 4
        metric = comparison.metric if r.step is not None else f"normalised {comparison.metric}"
        values = (r.env, r.group, r.seeds, r.step, *r.score, *against, metric, r.source)
        rows.append(dict(zip(_COLUMNS, values, strict=True)))
        rows[-1] |= {_mean_of(key): comparison.cost(r, key) for key in comparison.limited}
    return rows


def result_grid(comparison: Comparison) -> Grid:
    """The env is named only in the first of its rows."""
    paired = any(result.improvement for result in comparison.results)
    against = ["P(better)", "95% interval"] if paired else []
    costs = map(_mean_of, comparison.limited)
    grid = [
        ["env", "group", "seeds", "step", "IQM", "95% interval", *against, *costs, "score from"]
    ]
    for env, members in groupby(comparison.results, lambda r: r.env):
        results = list(members)
        is_scaled = results[0].step is None
        numbers = [n for result in results for n in result.score if n is not None]
        texts = [f"{n:z.3f}" for n in numbers] if is_scaled else rounded(numbers)
        shown = dict(zip(numbers, texts, strict=True))
        for result in results:
            trains = result.group not in comparison.stored
            row = [env if result is results[0] else "", result.group, str(result.seeds) * trains]
            row += ["" if is_scaled else f"{result.step:,}" * trains, *_cells(result.score, shown)]
            if chance := result.improvement:
                row += _cells(chance, {n: f"{n:.2f}" for n in chance if n is not None})
            elif paired:
                row += ["", ""]
            means = (comparison.cost(result, key) for key in comparison.limited)
            grid.append([*row, *("" if x is None else f"{x:.4g}" for x in means), result.source])
    return grid


def pairing_rows(comparison: Comparison) -> list[dict[str, Any]]:
    return [
        {"env": x.env, "group": x.group, "baseline": x.baseline, "seeds": x.seeds}
        | {"paired": x.episodes > 0, "episodes": x.episodes}
        | dict(zip(("difference", "low", "high"), x.difference, strict=True))
        | {"verdict": x.verdict}
        for x in comparison.pairings
    ]


def pairing_grid(comparison: Comparison) -> Grid:
    grid = [["env", "group", "baseline", "difference", "95% interval", "episodes", "verdict"]]
    for env, members in groupby(comparison.pairings, lambda x: x.env):
        pairings = list(members)
        numbers = [n for each in pairings for n in each.difference if n is not None]
        shown = dict(zip(numbers, rounded(numbers), strict=True))
        for each in pairings:
            row = [env if each is pairings[0] else "", each.group, each.baseline]
            episodes = f"{each.episodes:,} paired" if each.episodes else "not the same"
            grid.append([*row, *_cells(each.difference, shown), episodes, each.verdict])
    return grid


def limit_rows(comparison: Comparison) -> list[dict[str, Any]]:
    return [
        {"env": x.env, "group": x.group, "key": x.key, "limit": x.limit}
        | dict(zip(("mean", "low", "high"), x.cost, strict=True))
        | {"verdict": x.verdict}
        for x in comparison.compliance
    ]


def limit_grid(comparison: Comparison) -> Grid:
    grid = [["env", "group", "key", "limit", "mean", "95% interval", "verdict"]]
    for (env, key), members in groupby(comparison.compliance, lambda x: (x.env, x.key)):
        rows = list(members)
        numbers = [n for each in rows for n in each.cost if n is not None]
        shown = dict(zip(numbers, rounded(numbers), strict=True))
        for each in rows:
            row = [env if each is rows[0] else "", each.group, printable(key), f"{each.limit:g}"]
            grid.append([*row, *_cells(each.cost, shown), each.verdict])
    return grid


def option_grid(comparison: Comparison) -> Grid:
    names = [name for row in comparison.differences for name in row.values]
    groups = [group for group in dict.fromkeys([*comparison.groups, *names]) if group in names]
    grid = [["option", "on", *groups]]
    for option, envs, values in comparison.differences:
        everywhere = len(envs) > 1 and set(envs) >= set(comparison.by_env)
        where = ALL_ENVS if everywhere else listed(envs)
        grid.append([option, where, *(values.get(group, "") for group in groups)])
    if len(groups) <= max(_MOST_COLUMNS, len(grid) - 1):
        return grid
    grid[0][0] = "group"
    header, places, *rows = map(list, zip(*grid, strict=True))
    return [header, *[places] * (len(comparison.by_env) > 1), *rows]


def as_text(comparison: Comparison) -> str:
    if comparison.results:
        blocks = [headline(comparison), _align(result_grid(comparison), NUMERIC)]
        blocks.append("\n".join(map(_wrap, method(comparison))))
    else:
        blocks = ["No run has a score to compare."]
    if comparison.pairings:
        blocks.append(f"Against the baselines:\n{_align(pairing_grid(comparison), NUMERIC)}")
        blocks.append("\n".join(map(_wrap, pairing_method(comparison))))
    if comparison.compliance:
        blocks.append(f"Against the limits:\n{_align(limit_grid(comparison), NUMERIC)}")
        blocks.append("\n".join(map(_wrap, limits_method())))
    if comparison.differences:
        blocks.append(f"Options that differ:\n{_align(option_grid(comparison))}")
    for name, runs, example, command in comparison.topics:
        text = _wrap(f"Finding ({name}) in {runs}. {example}")
        blocks.append(f"{text}\n    {command}" if command else text)
    if comparison.warnings:
        blocks.append("\n".join(_wrap(f"Warning: {text}") for text in comparison.warnings))
    return "\n\n".join(blocks)


def as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_COLUMNS, *map(_mean_of, comparison.limited)])
    for row in as_rows(comparison):
        writer.writerow(as_cell(cell) if isinstance(cell, str) else cell for cell in row.values())
    return text.getvalue()


def as_latex(comparison: Comparison) -> str:
    """Each table as a ``tabular`` that needs no package, with its method and the warnings as
    comments."""
    lines = [f"% {line}" for line in method(comparison)]
    lines += [f"% Warning: {line}" for line in comparison.warnings]
    lines += _tabular(result_grid(comparison))
    if comparison.pairings and comparison.stored:
        lines += [f"% {line}" for line in pairing_method(comparison)]
        lines += _tabular(pairing_grid(comparison))
    return "\n".join(lines)


def _tabular(grid: Grid) -> list[str]:
    header, *rows = grid
    lines = [rf"\begin{{tabular}}{{{''.join('r' if h in NUMERIC else 'l' for h in header)}}}"]
    for row in (header, *rows):
        cells = [
            f"${cell}$"
            if cell and row is not header and heading in _MATHS
            else cell.translate(_LATEX).replace("--", "-{}-{}")
            for heading, cell in zip(header, row, strict=True)
        ]
        lines += [r"\hline"] * bool(row[0]) + [" & ".join(cells) + r" \\"]
    return [*lines, r"\hline", r"\end{tabular}", ""]


def _mean_of(key: str) -> str:
    return f"mean {printable(key)}"


def _cells(estimate: Estimate, shown: dict[float, str]) -> list[str]:
    value, low, high = estimate
    return [shown[value], "" if low is None or high is None else f"[{shown[low]}, {shown[high]}]"]


def _wrap(text: str) -> str:
    # Labels and paths stay whole, so that they can be searched for and copied.
    return textwrap.fill(
        text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _align(grid: Sequence[Sequence[str]], right: Collection[str] = ()) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    lines = []
    for row in (grid[0], ["-" * width for width in widths], *grid[1:]):
        cells = []
        for heading, cell, width in zip(grid[0], row, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading in right else cell + padding)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
