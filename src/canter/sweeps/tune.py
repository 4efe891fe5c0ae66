"""``tune``: search for options with Optuna, then check the winner on seeds that it has not seen."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from canter import storage
from canter.analysis import report
from canter.config.config import Config, make_config
from canter.config.paths import without_paths
from canter.config.stored_defaults import with_stored_defaults
from canter.config.writing import to_table, to_text
from canter.core.errors import CanterError, UsageError, notice, require
from canter.core.seeds import derive
from canter.run.auto import decide
from canter.run.changes import FREE, same_players
from canter.run.identity import check_folders
from canter.storage.migrations import migrate_config
from canter.sweeps.executors import check_launch, run_jobs
from canter.sweeps.jobs import Job
from canter.sweeps.search_spaces import SearchSpace
from canter.sweeps.study_log import open_study
from canter.sweeps.sweep import IN_PARALLEL, sweep
from canter.tracking import Progress, RunFolder
from canter.training.signals import pass_on, result_of

UNPRUNED_TRIALS = 5
"""Trials that run to their end before any is pruned, or any is drawn by the model."""


@dataclass(frozen=True)
class Tuning:
    path: Path
    study: Any
    """The Optuna study."""
    algorithm: Any = None
    """The winner; ``None`` if the search was interrupted."""
    changes: Mapping[str, Any] | None = None
    config: Path | None = None
    """The winner as a file for ``canter train --config``."""
    confirmation: Any = None
    """A report of the winner beside the starting point, on fresh seeds."""
    signal: int | None = None


def tune(
    algorithm: Any,
    env: Any,
    *,
    out: str | os.PathLike[str],
    trials: int = 30,
    space: Mapping[str, Any] | None = None,
    confirm_seeds: int = 5,
    prune: bool = True,
    jobs: int | None = None,
    executor: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Tuning:
    """Search until the study in ``out`` has ``trials`` trials. Called again, it goes on.

    A trial's value is its last evaluation. One whose evaluations fall below the median of the
    others', after a third of the budget, is pruned. ``settings`` go to ``train``. ``jobs``
    trials go at once: by default one, or five with an ``executor``, which is as for ``sweep``.
    """
    check_launch("tune", executor)
    optuna = require("optuna", "tune")
    base = make_config(algorithm, env, {**IN_PARALLEL, **settings})
    at_once = (1 if executor is None else UNPRUNED_TRIALS) if jobs is None else jobs
    if trials < 1 or at_once < 1 or confirm_seeds < 0 or base.eval_episodes == 0:
        raise UsageError("tune needs at least one trial, one job and one evaluation episode.")
    if env is None and base.eval_env is None:
        raise UsageError("tune compares trials by their scores, so it needs an env to evaluate in.")
    median = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, (base.steps or 0) // 3)
    pruner = median if prune else optuna.pruners.NopPruner()
    asked, base = base, decide(base)
    searched, folder = SearchSpace(base.algorithm, space), RunFolder(out)
    with ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        folder.lock()
        stack.callback(folder.unlock)
        study = open_study(optuna, folder.path / "study.log", pruner)
        if stored := study.user_attrs.get("experiment"):
            stored = migrate_config(stored, stored["version"])
            base = with_stored_defaults(decide(asked, stored), stored, stored["version"])
            searched = SearchSpace(base.algorithm, space)
        check_folders(base, sorted(folder.path.glob("trials/*")))
        search = _Search(optuna, study, base, searched, folder.path)
        if not (number := search.run(trials, at_once, progress, executor)):
            best = search.best_trial()
    if number:
        notice("the search was interrupted. Run it again to go on.")
        return pass_on(number, Tuning(folder.path, study, signal=number))
    winner, file = searched.algorithm(best.params), folder.path / "best.toml"
    storage.write_bytes(file, to_text(base.replace(algorithm=winner)).encode())
    confirmation = None
    if confirm_seeds:
        shared = {**settings, "steps": base.steps, "n_envs": base.n_envs}
        fresh = range(base.seed + 1, base.seed + 1 + confirm_seeds)
        shared.pop("seed", None)
        groups = {"start": base.algorithm, f"winner-{best.number}": winner}
        shared |= {"seeds": fresh, "jobs": jobs, "executor": executor, "progress": progress}
        check = result_of(lambda: sweep(groups, [env], out=folder.path / "confirmation", **shared))
        number = check.signal
        if not number:
            confirmation = report(*(check.path / label for label in groups), baseline="start")
    changes = searched.changes(best.params)
    result = Tuning(folder.path, study, winner, changes, file, confirmation, number)
    return pass_on(number, result)


def _same(key: str, then: Any, now: Any) -> bool:
    """An option that a later release has added is no change to a stored search."""
    if key == "algorithm":
        return then.items() <= now.items()
    then, now = without_paths(then, True), without_paths(now, True)
    return key == "version" or (same_players(then, now) if key == "policies" else then == now)


class _Search:
    def __init__(
        self, optuna: Any, study: Any, base: Config, space: SearchSpace, path: Path
    ) -> None:
        self._optuna, self._base, self._space, self._path = optuna, base, space, path
        self.study, self._states = study, optuna.trial.TrialState
        self._live: dict[Path, Any] = {}
        self._pruned: set[int] = set()
        self._errors: list[str] = []
        table = {key: x for key, x in to_table(base).items() if key == "steps" or key not in FREE}
        table["space"] = {name: repr(each) for name, each in space.distributions.items()}
        before = self.study.user_attrs.get("experiment", table)
        before = before | {"policies": migrate_config(before, before["version"])["policies"]}
        if changed := [key for key in before if not _same(key, before[key], table.get(key))]:
            raise UsageError(
                f"{path} holds a search that differs in {changed[0]}. Choose another folder."
            )
        self.study.set_user_attr("experiment", table | {"version": before["version"]})

    def run(self, trials: int, at_once: int, progress: bool, executor: Any) -> int | None:
        steps = self._base.steps or 0
        ended = sum(trial.state.is_finished() for trial in self.study.trials)
        display = Progress(steps * max(trials, ended), "tune", progress and ended < trials)
        return run_jobs(self._jobs(trials), at_once, executor, display, steps * ended, self._done)

    def best_trial(self) -> Any:
        if not self.study.get_trials(states=[self._states.COMPLETE]):
            cause = f" The last failed with: {self._errors[-1]}" if self._errors else ""
            raise CanterError(f"no trial in {self._path} finished.{cause}")
        return self.study.best_trial

    def _jobs(self, trials: int) -> Iterator[Job]:
        for left in self.study.get_trials(states=[self._states.RUNNING]):
            # Optuna has no public way to take up a trial that an earlier process left running.
            self._seed_sampler(left.number)
            yield self._job(self._optuna.Trial(self.study, left._trial_id))
        begun = [state for state in self._states if state is not self._states.WAITING]
        while (number := len(self.study.get_trials(states=begun))) < trials:
            self._seed_sampler(number)
            yield self._job(self.study.ask())

    def _seed_sampler(self, number: int) -> None:
        """For each trial, so that a resumed search draws what an uninterrupted one would."""
        seed = derive(self._base.seed, "tune", number) % 2**32
        self.study.sampler = self._optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=UNPRUNED_TRIALS
        )

    def _job(self, trial: Any) -> Job:
        drawn = self._space.draw(trial)
        label, path = f"trial-{trial.number}", self._path / "trials" / str(trial.number)
        config = self._base.replace(algorithm=self._space.algorithm(drawn), label=label)
        self._live[path] = trial
        return Job(config, path, partial(self._keep_going, trial))

    def _keep_going(self, trial: Any, step: int, value: float) -> bool:
        if step not in self._values(trial):
            trial.report(value, step)
        if step < (self._base.steps or 0) and trial.should_prune():
            self._pruned.add(trial.number)
        return trial.number not in self._pruned

    def _values(self, trial: Any) -> dict[int, float]:
        return self.study.get_trials(deepcopy=False)[trial.number].intermediate_values

    def _done(self, job: Job) -> None:
        trial = self._live.pop(job.path)
        values = self._values(trial)
        if job.status == "failed" or not (job.is_unfinished or values):
            self._errors.append(job.error or "it was never evaluated")
            self.study.tell(trial, state=self._states.FAIL)
        elif trial.number in self._pruned:
            self.study.tell(trial, state=self._states.PRUNED)
        elif not job.is_unfinished:
            self.study.tell(trial, values[max(values)])
