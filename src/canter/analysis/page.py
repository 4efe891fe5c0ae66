"""A comparison as one HTML page, which loads nothing and runs no script."""

from collections.abc import Collection, Iterable
from html import escape

from canter.analysis.captions import headline, limits_method, method, pairing_method, scaling
from canter.analysis.comparison import Comparison
from canter.analysis.drawing import colour
from canter.analysis.figures import draw, render
from canter.analysis.limits import OVER, WITHIN
from canter.analysis.pairing import BETTER, WORSE
from canter.analysis.phrases import printable, rounded
from canter.analysis.reading import TRAINING
from canter.analysis.tables import NUMERIC, Grid, limit_grid, option_grid, pairing_grid, result_grid
from canter.analysis.variation import variations

_STYLE = """
:root { color-scheme: light; }
body { margin: 0; background: #f4f6f8; color: #1f2933;
  font: 15px/1.5 system-ui, -apple-system, "Segoe UI", sans-serif; }
main { max-width: 1040px; margin: 0 auto; padding: 32px 20px 48px; }
h1 { margin: 0; font-size: 28px; letter-spacing: -0.01em; }
h2 { margin: 0 0 4px; font-size: 18px; }
p { margin: 0 0 4px; color: #56616e; }
section { margin-top: 18px; padding: 20px 24px; background: #fff; border: 1px solid #e1e5ea;
  border-radius: 10px; break-inside: avoid; }
section.warnings { background: #fffaf0; border-color: #f0d9a8; }
ul { margin: 6px 0 0; padding-left: 20px; overflow-wrap: anywhere; }
li + li { margin-top: 4px; }
.scroll { margin-top: 12px; overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px;
  font-variant-numeric: tabular-nums; }
th, td { padding: 5px 10px; text-align: left; white-space: pre; }
th { white-space: pre-wrap; vertical-align: bottom; color: #56616e;
  font-weight: 600; border-bottom: 2px solid #d5dae0; }
tr.first td { border-top: 1px solid #e6e9ed; }
td:first-child { font-weight: 600; }
.name { min-width: 6em; overflow-wrap: anywhere; }
.long { min-width: 10em; white-space: pre-wrap; overflow-wrap: anywhere; }
.number { text-align: right; }
.dot { display: inline-block; width: 9px; height: 9px; margin-right: 7px; border-radius: 50%; }
figure { margin: 12px 0 0; }
svg { display: block; max-width: 100%; height: auto; }
h3 { margin: 14px 0 2px; font-size: 15px; }
pre { margin: 6px 0 0; padding: 8px 12px; background: #f4f6f8; border-radius: 6px; font-size: 13px;
  white-space: pre-wrap; overflow-wrap: anywhere; user-select: all; }
.better, .within { color: #00714f; font-weight: 600; }
.worse, .over { color: #b3430b; font-weight: 600; }
summary { font-size: 18px; font-weight: 700; cursor: pointer; }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_FIGURES = {
    "curves": (
        "Learning curves",
        "The interquartile mean over seeds, with a 95% interval at each point. Periodic "
        "evaluations play other episodes than the held-out ones. Where curves go on past the "
        "step that the table compares, a dotted line marks it. A baseline is a level line, at its "
        "held-out score. Lines that lie on each other have markers.",
    ),
    "varied": (
        "Score against the varied value",
        "Each line joins groups that differ in nothing else. A bar is a 95% interval.",
    ),
    "seeds": (
        "Single seeds",
        "Each line is one run, which shows the failures that an interquartile mean leaves out.",
    ),
    "training": (
        "Training curves",
        "The episodes that were learned from, with exploration: each run's trailing mean, and the "
        "interquartile mean of those.",
    ),
    "time": (
        "By wall-clock time",
        "Each curve ends with its group's quickest run. Times depend on the machine and on "
        "what else it was doing.",
    ),
    "intervals": (
        "Interquartile mean",
        "A bar is a 95% interval, and each tick under it is one training seed.",
    ),
    "improvement": (
        "Probability of improvement",
        "How often a run is better, not by how much. A bar across 0.5 leaves it open.",
    ),
    "profiles": (
        "Performance profiles",
        "The share of runs above each score. A curve that lies above another is better.",
    ),
    "diagnostics": (
        "Diagnostics",
        "What the learners logged, as the interquartile mean over seeds.",
    ),
}


def as_page(comparison: Comparison) -> str:
    c, sections = comparison, []
    if c.findings:
        sections.append(_section("Findings", [], _findings(c)))
    if c.warnings:
        items = "".join(f"<li>{escape(warning)}</li>" for warning in c.warnings)
        sections.append(f'<section class="warnings"><h2>Warnings</h2><ul>{items}</ul></section>')
    if c.results:
        sections.append(_section("Scores", method(c), _table(c, result_grid(c), NUMERIC)))
    if c.pairings:
        body = _table(c, pairing_grid(c), NUMERIC) + _figure(c, "baselines", "Differences")
        sections.append(_section("Against the baselines", pairing_method(c), body))
    if c.compliance:
        table = _table(c, limit_grid(c), NUMERIC)
        sections.append(_section("Against the limits", limits_method(), table))
    if c.differences:
        sections.append(_section("Options that differ", [], _table(c, option_grid(c))))
    runs = [s.run for on_env in c.by_env.values() for s in on_env.scored]
    has_content = {
        "curves": any(len(run.curve.steps) for run in runs),
        "varied": bool(variations(c)),
        "seeds": any(len(run.curve.steps) and run.seed != runs[0].seed for run in runs),
        "training": any(len(run.training.steps) and run.source != TRAINING for run in runs),
        "diagnostics": any(run.diagnostics for run in runs),
        "time": any(len(run.clock.steps) for run in c.runs),
        "improvement": any(result.improvement for result in c.results),
        "profiles": bool(c.shared),
    }
    for kind, (title, caption) in _FIGURES.items():
        if c.results and has_content.get(kind, True):
            sections.append(_section(title, [caption], _figure(c, kind, title)))
    if c.shared:
        table = _table(c, _scale_grid(c), ("0", "1"))
        sections.append(_section("Normalisation", [f"To take envs together, {scaling(c)}."], table))
    table = _table(c, _run_grid(c), ("seed", "step", "score"))
    sections.append(f"<section><details><summary>Runs</summary>{table}</details></section>")
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>Canter report</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<main>",
            f"<h1>Canter report</h1>\n<p>{escape(headline(c))}</p>",
            *sections,
            "</main>\n</body>\n</html>\n",
        ]
    )


def _section(title: str, paragraphs: Iterable[str], body: str) -> str:
    text = "".join(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs)
    return f"<section><h2>{title}</h2>{text}{body}</section>"


def _figure(comparison: Comparison, kind: str, title: str) -> str:
    svg = render(draw(comparison, kind, wide=True), "svg").decode()
    return f'<figure aria-label="{title}">{svg[svg.index("<svg") :]}</figure>'


def _findings(comparison: Comparison) -> str:
    return "".join(
        f"<h3>{escape(name)}: {escape(runs)}</h3><p>{escape(example)}</p>"
        + (f"<pre>{escape(command)}</pre>" if command else "")
        for name, runs, example, command in comparison.topics
    )


def _table(comparison: Comparison, grid: Grid, numeric: Collection[str] = ()) -> str:
    header, *rows = grid

    def cell(tag: str, heading: str, text: str) -> str:
        dot = ""
        if tag == "td" and heading == "group" and text in comparison.groups:
            dot = f'<span class="dot" style="background: {colour(comparison, text)}"></span>'
        start = f'{tag} class="number"' if heading in numeric else tag
        if tag == "th" and heading in comparison.groups:
            start = 'th class="name"'
        if tag == "td" and heading in ("env", "group", "baseline", "folder") and len(text) > 20:
            start = 'td class="long"'
        if heading == "verdict" and text in (BETTER, WORSE, WITHIN, OVER):
            start = f'{tag} class="{text}"'
        return f"<{start}>{dot}{escape(text)}</{tag}>"

    head = "".join(cell("th", heading, heading) for heading in header)
    body = "\n".join(
        ('<tr class="first">' if row[0] else "<tr>")
        + "".join(cell("td", heading, text) for heading, text in zip(header, row, strict=True))
        + "</tr>"
        for row in rows
    )
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll">{table}</div>'


def _scale_grid(comparison: Comparison) -> Grid:
    grid = [["env", "0", "1", "from"]]
    for env in comparison.shared:
        zero, one, given = comparison.scales[env]
        grid.append([env, *rounded([zero, one]), "reference" if given else "these runs"])
    return grid


def _run_grid(comparison: Comparison) -> Grid:
    scores = {
        (scored.run.path, scored.run.is_baseline): (
            env,
            group,
            rounded([scored.value])[0],
            scored.source,
        )
        for env, on_env in comparison.by_env.items()
        for group, members in on_env.groups.items()
        for scored in members
    }
    grid = [["env", "group", "seed", "status", "step", "score", "score from", "findings", "folder"]]
    for run in comparison.runs:
        left_out = (run.env, run.label or run.algorithm, "", "left out")
        env, group, *score = scores.get((run.path, run.is_baseline), left_out)
        trains = not run.is_baseline
        state = [str(run.seed) * trains, run.status, f"{run.step:,}" * trains]
        topics = ", ".join(x.finding.topic for x in comparison.findings if x.run is run)
        grid.append([env, group, *state, *score, topics, printable(run.path)])
    return grid
