"""The stored episodes of a player that did not train here: a rule, chance, or a policy in use."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.analysis.options import flatten, split
from canter.analysis.phrases import counted, printable
from canter.analysis.reading import EVALUATIONS, StoredRun, limits_in
from canter.analysis.result_files import NO_SERIES, Played
from canter.core.scores import Score
from canter.core.specs import RANDOM
from canter.storage import load_json, save_json
from canter.storage.formats import damaged

BASELINE_FILE = "baseline.json"
_VERSION = 1
_KINDS = {"label": str, "player": str, "env": str, "config": dict, "code": dict, "score": dict}


def write_baseline(folder: Path, about: Mapping[str, Any], score: Score) -> None:
    """``about`` has the ``label``, the ``player``, and as a run's record does, the ``env``'s name,
    the ``config`` that made it, the digests of its ``code``, any ``limits`` and ``notices``, and
    for a run's policy, its training ``seed``, its budget of ``steps`` and whether it is the
    ``best``."""
    content = {**about, "score": score.to_json()}
    save_json(folder / BASELINE_FILE, content, kind="baseline", version=_VERSION)


def read_baseline(folder: Path) -> tuple[dict[str, Any], Score]:
    path = folder / BASELINE_FILE
    about = load_json(path, kind="baseline", version=_VERSION)
    for key, kind in _KINDS.items():
        if not isinstance(about.get(key), kind):
            raise damaged(str(path), f"it has no valid {key!r}")
    try:
        score = Score.from_json(about.pop("score"))
        columns = [score.returns, score.lengths, *score.info.values()]
        is_whole = bool(np.array(columns, np.float64).size and np.isfinite(score.returns).all())
    except (KeyError, TypeError, ValueError, OverflowError):
        is_whole = False
    if not is_whole or not all(isinstance(seed, int | None) for seed in score.seeds):
        raise damaged(str(path), "its episodes are missing, or are not numbers")
    return about, score


def with_seeds_joined(everyone: Sequence[StoredRun]) -> list[StoredRun]:
    """The stored scores of several training seeds, under one label, count as a group of runs."""
    scored = [x for x in everyone if isinstance(x, StoredBaseline) and x.trained_with is not None]
    joined: dict[StoredRun, StoredRun] = {}
    for alike in split(scored, lambda x: repr((x.label, x.env, x.env_kwargs))).values():
        if len({each.trained_with for each in alike}) > 1:
            joined |= {each: each.as_run() for each in alike}
    return [joined.get(each, each) for each in everyone]


class StoredBaseline(StoredRun):
    """It reads as a run that has final scores and nothing else."""

    is_baseline = True

    def __init__(self, path: Path, metric: str) -> None:
        about, self._score = read_baseline(path)
        config = dict(about["config"])
        env_kwargs = config.pop("env_kwargs", None)
        self.path, self.label = path, printable(about["label"])
        self.algorithm, self.env = printable(about["player"]), printable(about["env"])
        self.env_source = printable(config.pop("env", "none"))
        self.env_kwargs = flatten(env_kwargs) if isinstance(env_kwargs, dict) else {}
        self.options, self.code = flatten(config), flatten(about["code"])
        self.seed = self.budget = self.step = 0
        self.status, self.met_target, self.source = "baseline", False, EVALUATIONS
        self.curve = self.training = self.clock = NO_SERIES
        self.episodes, self.best_step = len(self._score.episodes), None
        self.limits, self.diagnostics, self.problems = limits_in(about), {}, []
        notices, seed = about.get("notices"), about.get("seed")
        self.notices = [*map(printable, notices)] if isinstance(notices, list) else []
        self._steps = steps if isinstance(steps := about.get("steps"), int) else 0
        self._is_best = about.get("best") is True
        self.trained_with = seed if isinstance(seed, int) else None
        self.metric_names = set(self._score.info)
        self._metric = metric
        self._take(self._score)

    @property
    def is_chance(self) -> bool:
        return self.algorithm == RANDOM

    def as_run(self) -> "StoredBaseline":
        """As one seed of a group that has trained."""
        twin = copy.copy(self)
        twin.is_baseline, twin.status, twin.seed = False, "finished", self.trained_with or 0
        twin.budget = twin.step = self._steps
        how = "best, " * self._is_best + counted(self.episodes, "episode")
        twin.label = twin.algorithm = f"{self.label} ({how})"
        return twin

    def over(self, seeds: set[int | None]) -> "StoredBaseline":
        """With its scores over these seeds alone, if it has played them all."""
        twin = copy.copy(self)
        if seeds and None not in seeds and seeds <= set(self._score.seeds):
            twin._take(Score(tuple(each for each in self._score.episodes if each.seed in seeds)))
        return twin

    def _take(self, score: Score) -> None:
        columns = {**score.info, "return": score.returns, "length": score.lengths.astype(float)}
        # Many envs report success only when there is one.
        columns["is_success"] = np.nan_to_num(columns.get("is_success", 0 * score.returns))
        self.costs = {
            key: dict.fromkeys(("last", "best"), Played.of(score.seeds, values, columns["length"]))
            for key, values in columns.items()
            if not all(map(math.isnan, values))
        }
        self.played = self.costs.get(self._metric, {})
        self.held_out = {policy: float(x.values.mean()) for policy, x in self.played.items()}
