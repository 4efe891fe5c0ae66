"""``report``: from run folders to a table, figures and a page."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.analysis.baselines import BASELINE_FILE, StoredBaseline, with_seeds_joined
from canter.analysis.budgets import At
from canter.analysis.comparison import Comparison
from canter.analysis.curves import env_curves
from canter.analysis.figures import draw, render
from canter.analysis.page import as_page
from canter.analysis.phrases import listed, printable
from canter.analysis.reading import LOGGED, RUN_FILES, StoredRun, find_runs
from canter.analysis.result_files import EPISODE_METRICS
from canter.analysis.scales import Reference, check_reference
from canter.analysis.statistics import RESAMPLES
from canter.analysis.tables import as_csv, as_latex, as_rows, as_text, limit_rows, pairing_rows
from canter.core.errors import StorageError, UsageError, first_line, unknown
from canter.storage import write_bytes
from canter.storage.files import FilePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOCUMENTS = {"html": as_page, "csv": as_csv, "tex": as_latex}
_CURVE_COLUMNS = ("step", "iqm", "iqm_low", "iqm_high")
_IMAGES = ("svg", "png", "pdf")


class Report:
    """A comparison of runs. Printed, it is the table with its warnings."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row for each env and group, then one for each group over ``"all envs"``."""
        return as_rows(self._comparison)

    @property
    def baselines(self) -> list[dict[str, Any]]:
        """The difference of each group from the baseline group and each stored one, judged."""
        return pairing_rows(self._comparison)

    @property
    def limits(self) -> list[dict[str, Any]]:
        """A row for each group and limit: the mean cost, and whether that is within it."""
        return limit_rows(self._comparison)

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What ``diagnose`` finds in each run."""
        return [
            {"env": env, "group": group, "seed": run.seed, "path": str(run.path), **asdict(finding)}
            for env, group, run, finding in self._comparison.findings
        ]

    @property
    def scores(self) -> dict[str, dict[str, dict[int, float]]]:
        """The numbers behind the table, by env, group and training seed."""
        return {
            env: {name: {s.run.seed: s.value for s in runs} for name, runs in c.groups.items()}
            for env, c in self._comparison.by_env.items()
        }

    @property
    def curves(self) -> dict[str, dict[str, dict[str, list[float]]]]:
        """The numbers behind the learning curves, by env, group and column."""
        return {
            env: {
                group: {name: x.tolist() for name, x in zip(_CURVE_COLUMNS, band, strict=True)}
                for group, band in env_curves(self._comparison, env).items()
            }
            for env in self._comparison.by_env
        }

    @property
    def options(self) -> list[dict[str, Any]]:
        """Each ``option`` that differs between groups, on which ``envs``, and its ``values``."""
        return [
            {"option": option, "envs": list(envs), "values": dict(values)}
            for option, envs, values in self._comparison.differences
        ]

    @property
    def warnings(self) -> list[str]:
        return list(self._comparison.warnings)

    def plot(self, kind: str = "curves", *, size: tuple[float, float] | None = None) -> "Figure":
        """A figure: curves, seeds, training, time, intervals, baselines, improvement, profiles,
        diagnostics, varied, or the name of one option that is varied or of one of the diagnostics.

        ``size`` is the width and the height, in inches.
        """
        return draw(self._comparison, kind, size)

    def save(self, path: FilePath, kind: str | None = None) -> Path:
        """Write the page (.html), a ``kind`` of figure (.svg, .png, .pdf) or the table."""
        path = Path(os.path.expanduser(path))
        extension = path.suffix.lower().removeprefix(".")
        if extension in _IMAGES:
            data = render(self.plot("curves" if kind is None else kind), extension)
        elif extension not in _DOCUMENTS:
            endings = ", ".join(f".{ending}" for ending in (*_DOCUMENTS, *_IMAGES))
            raise UsageError(f"cannot tell a format from {path}. End the name in one of {endings}.")
        elif kind is not None:
            raise UsageError(f"{path} is not one figure. Drop kind, or save as .svg, .png or .pdf.")
        else:
            data = _DOCUMENTS[extension](self._comparison).encode()
        write_bytes(path, data)
        return path

    def __repr__(self) -> str:
        return as_text(self._comparison)


def report(
    *paths: Any,
    baseline: str | None = None,
    groups: Sequence[str] | Mapping[str, str] | None = None,
    metric: str = "return",
    lower_is_better: bool | None = None,
    best: bool = False,
    at: At = None,
    reference: Reference | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> Report:
    """Compare the runs and baselines at or under ``paths``. A run or a sweep stands for its folder.

    Args:
        baseline: The group that the others are set against. By default it is the one named
            ``base`` or ``baseline``, or else a rule that ``evaluate`` stored, or the first by name.
        groups: Those to show, in order, or a dict that also gives each a new name.
        metric: ``"return"``, ``"length"``, a recorded ``info`` key or a name in ``metrics.csv``.
        lower_is_better: As for a cost. By default it is so if runs have a limit on ``metric``.
        best: Score each run's best policy, not its last.
        at: The step to compare at. By default, the furthest that half of each group has reached.
            With ``"end"``, each run has its final score, whatever its budget.
        reference: For each env, the scores that count as 0 and 1 when envs are taken together.
        resamples: The size of the bootstrap.
        seed: The bootstrap's seed.
    """
    paths = tuple(x for each in paths for x in (each if type(each) in (list, tuple) else [each]))
    paths = tuple(x if isinstance(x, os.PathLike) else getattr(x, "path", None) or x for x in paths)
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(f"report got {listed(map(repr, paths)) or 'no path'}. Name each folder.")
    step = 0 if at in (None, "end") else at
    for name, value, least in (("at", step, 0), ("resamples", resamples, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < least:
            other = ", or 'end' for each run's last" * (name == "at")
            raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more{other}.")
    if lower_is_better not in (None, True, False):
        raise UsageError(f"lower_is_better is {lower_is_better!r}. Give True or False.")
    warnings: list[str] = []
    runs = with_seeds_joined(_read_all(paths, metric, warnings))
    if lower_is_better is None:
        lower_is_better = any(metric in run.limits for run in runs)
    sign = -1 if lower_is_better else 1
    scales = check_reference({} if reference is None else reference, sign)
    if best and {run.source for run in runs if not run.is_baseline} == {LOGGED}:
        raise UsageError(
            f"the best policy has no {metric!r} of its own. Drop best, or report return, length "
            "or an info key."
        )
    comparison = Comparison(
        runs,
        warnings,
        metric=metric,
        sign=sign,
        baseline=baseline,
        chosen=None if groups is None else _shown_as(groups),
        best=best,
        at=at,
        reference=scales,
        resamples=resamples,
        seed=seed,
    )
    return Report(comparison)


def _shown_as(groups: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if not isinstance(groups, Mapping):
        groups = {name: name for name in ([groups] if isinstance(groups, str) else groups)}
    return {printable(name): printable(shown) for name, shown in groups.items()}


def _read_all(paths: Sequence[FilePath], metric: str, warnings: list[str]) -> list[StoredRun]:
    runs, problems = [], []
    found = []
    for path in find_runs(paths, (*RUN_FILES, BASELINE_FILE)):
        marks = [name for name in (*RUN_FILES, BASELINE_FILE) if os.path.lexists(path / name)]
        found += [(StoredRun, path)] * (marks != [BASELINE_FILE])
        found += [(StoredBaseline, path)] * (BASELINE_FILE in marks)
    for kind, path in found:
        try:
            runs.append(kind(path, metric))
        except (StorageError, OSError) as error:
            problems.append(str(error) if isinstance(error, StorageError) else first_line(error))
            warnings.append(f"{path} cannot be read, and is left out: {problems[-1]}")
    where = listed(map(os.fspath, paths))
    if not runs and problems:
        raise StorageError(f"no run under {where} can be read: {problems[0]}")
    if not runs:
        raise UsageError(
            f"there is no run under {where}. Name a folder that train or sweep wrote to as out."
        )
    problems = [problem for run in runs for problem in run.problems]
    warnings.extend(problems)
    measured = any(len(run.curve.steps) or run.held_out for run in runs)
    if metric not in EPISODE_METRICS and not measured:
        logged = {name for run in runs for name in run.metric_names}
        if problems and not logged:
            raise StorageError(f"no run under {where} has metrics that can be read: {problems[0]}")
        if metric not in logged:
            raise unknown("metric", metric, [*EPISODE_METRICS, *sorted(logged)])
    return runs
