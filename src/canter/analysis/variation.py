"""A score as a function of one option, setting or env argument, with all else equal."""

from collections.abc import Iterable
from typing import NamedTuple

from canter.analysis.comparison import Comparison
from canter.analysis.groups import MEASURING, natural, settings_of
from canter.analysis.options import UNSET, assignments, split, varied
from canter.analysis.statistics import Estimate

# Runs are compared at one step, which says nothing of what a longer budget gives.
_NO_AXIS = frozenset(("algorithm", "steps", *MEASURING))


class Point(NamedTuple):
    env: str
    group: str
    settings: dict[str, str]
    score: Estimate


class Variation(NamedTuple):
    env: str
    option: str
    lines: dict[str, dict[str, Point]]
    """By what else sets the line apart, and then by the option's value."""
    baselines: list[Point]

    @property
    def values(self) -> list[str]:
        return ordered({value for line in self.lines.values() for value in line})

    @property
    def changes_the_env(self) -> bool:
        """The one that scores are from."""
        points = (point for line in self.lines.values() for point in line.values())
        is_own = any(point.settings.get("eval_env", UNSET) == UNSET for point in points)
        return is_own and self.option.startswith("env_kwargs.")


def variations(comparison: Comparison) -> list[Variation]:
    """Each option in which some groups differ, and in nothing else."""
    points = []
    envs: dict[str, str] = {}
    for result in (result for result in comparison.results if result.step is not None):
        runs = [s.run for s in comparison.by_env[result.env].groups[result.group]]
        settings = {k: x for k, x in settings_of(runs[0]).items() if k not in MEASURING}
        points.append(Point(result.env, result.group, settings, result.score))
        envs.setdefault(result.env, runs[0].env)  # the same, where only its arguments differ
    found = []
    for env, members in split(points, lambda point: envs[point.env]).items():
        trained = [point for point in members if point.group not in comparison.stored]
        fixed = [point for point in members if point.group in comparison.stored]
        for option in varied(point.settings for point in trained):
            if option not in _NO_AXIS and (lines := _lines(trained, option)):
                found.append(Variation(env, option, lines, [*fixed, *_apart(trained, lines)]))
    return found


def _apart(points: list[Point], lines: dict[str, dict[str, Point]]) -> list[Point]:
    """The first group, if no line has its algorithm: what a subclass with more options extends."""
    drawn = {point.settings["algorithm"] for line in lines.values() for point in line.values()}
    if points[0].settings["algorithm"] in drawn:
        return []
    tasks = {repr([x for x in p.settings.items() if "env_kwargs." in x[0]]) for p in points}
    return points[:1] * (len(tasks) == 1)


def numbers(values: Iterable[str]) -> list[float] | None:
    try:
        found = [float(value) for value in values]
    except ValueError:
        return None
    return found if all(abs(number) < 1e300 for number in found) else None


def ordered(values: set[str]) -> list[str]:
    return sorted(values, key=float) if numbers(values) else sorted(values, key=natural)


def _lines(points: list[Point], option: str) -> dict[str, dict[str, Point]]:
    def rest(point: Point) -> dict[str, str]:
        return {key: value for key, value in point.settings.items() if key != option}

    alike = split(points, lambda point: repr(sorted(rest(point).items()))).values()
    lines = [{p.settings.get(option, UNSET): p for p in members} for members in alike]
    tables = [(rest(next(iter(line.values()))), line) for line in lines if len(line) > 1]
    named: dict[str, dict[str, Point]] = {}
    for algorithm, own in split(tables, lambda pair: pair[0]["algorithm"]).items():
        keys = varied(table for table, _ in own)
        named |= {f"{algorithm} {assignments(table, keys)}".strip(): line for table, line in own}
    return named
