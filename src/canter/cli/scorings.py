"""What one ``canter eval`` scores: a player, each run in a folder, or a rule on each env there."""

import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from canter.analysis.reading import find_runs
from canter.config.trainer_settings import MAX_STEPS
from canter.core.specs import RANDOM
from canter.run.scoring_setup import ScoringSetup
from canter.tracking import RunFolder

EPISODES = 100


class Scoring(NamedTuple):
    name: str
    player: str
    settings: dict[str, Any]
    """For ``evaluate``."""


def scorings(player: str, given: dict[str, Any]) -> list[Scoring]:
    folder = RunFolder(player)
    may_hold_runs = player != RANDOM and folder.path.is_dir() and not folder.exists
    if may_hold_runs and (runs := find_runs([folder.path], ["config.toml"])):
        return [_of_run(run, run.relative_to(folder.path), given) for run in runs]
    setups = ScoringSetup.for_each_env(given.get("env"))
    if len(setups) == 1 or "out" not in given:
        return [Scoring(player, player, _with_usual(given))]
    out = RunFolder(given["out"]).path
    given = {"label": RANDOM if player == RANDOM else out.name} | given
    found = []
    for how, like in setups.items():
        place = {"env": like.name, "out": out / f"env-{zlib.crc32(how.encode()):08x}"}
        found.append(Scoring(f"as {like.name}", player, _with_usual(given | place)))
    return found


def _of_run(run: Path, within: Path, given: dict[str, Any]) -> Scoring:
    """Seeds share a label, by which a report takes their stored scores as one group."""
    if "out" in given:
        out, label = RunFolder(given["out"]).path, ScoringSetup.of(run).settings.get("label")
        unlabelled = re.sub(r"(^|/)seed-?\d+$", "", within.as_posix()) or out.name
        given = {"label": label or unlabelled} | given | {"out": out / within}
    return Scoring(within.as_posix(), os.fspath(run), _with_usual(given))


def _with_usual(given: dict[str, Any]) -> dict[str, Any]:
    like = ScoringSetup.for_env(given.get("env"))
    usual: dict[str, Any] = {} if like.settings else {"deterministic": True, "max_steps": MAX_STEPS}
    # No fewer than a run's own, so that each of those has its pair.
    if "seeds" not in given and "seeds" not in (theirs := like.episodes()):
        usual["episodes"] = max(EPISODES, theirs["episodes"] or 0)
    return usual | given
