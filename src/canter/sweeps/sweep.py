"""``sweep``: labelled algorithms × envs × seeds."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.config.auto import Auto
from canter.config.config import Config
from canter.config.registry import AUTO, algorithm_name
from canter.config.stored_defaults import began_in, stored_table, with_defaults_of
from canter.core.errors import CanterError, StorageError, UsageError, notice
from canter.envs import EnvSource
from canter.run.auto import decide
from canter.run.changes import callback_objects, check_same_experiment
from canter.run.identity import check_folders
from canter.sweeps.executors import check_launch, run_jobs
from canter.sweeps.folder_names import FolderNames
from canter.sweeps.jobs import Job
from canter.sweeps.overview import Overview
from canter.sweeps.variants import Variant, check_env_arguments, combinations
from canter.tracking import RunFolder
from canter.training.signals import pass_on

IN_PARALLEL = {"threads": 1, "workers": 0}
"""The cores go to whole runs. A fixed thread count keeps the bits the same for any ``jobs``."""


@dataclass(frozen=True)
class Outcome:
    label: str
    env: str
    seed: int
    path: Path
    status: str
    """As a run's, or ``waiting`` where the sweep was interrupted before it began."""
    error: str | None = None


@dataclass(frozen=True, repr=False)
class Sweep:
    path: Path
    runs: list[Outcome]
    signal: int | None = None

    @property
    def failed(self) -> list[Outcome]:
        return [run for run in self.runs if run.status == "failed"]

    def __repr__(self) -> str:
        counts = Counter(run.status for run in self.runs)
        listed = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"Sweep({listed}, in {self.path})"


def sweep(
    algorithms: Any,
    envs: Any,
    *,
    out: str | os.PathLike[str],
    seeds: int | Iterable[int] = 5,
    vary: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    executor: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Sweep:
    """Train every algorithm in every env with every seed, in ``out/label/env/seed-n``.

    ``algorithms`` and ``envs`` are each one, a list, or a dict by label. An algorithm is an object,
    a name, which takes each env's preset, or ``(algorithm, {name: value})`` for one with changes to
    options, settings or ``"env_kwargs.NAME"``. ``vary`` has a list of values for any such names,
    and makes a group of each combination. ``seeds`` is a count or the seeds. ``settings`` go to
    ``train``.

    Called again, this finishes what is left. ``jobs`` runs go at once, and it changes no result.
    By default that is one, or all with an ``executor``: a ``concurrent.futures.Executor``, or one
    of submitit's.
    """
    check_launch("sweep", executor)
    if taken := {"seed", "label", "env_label", "if_exists"} & settings.keys():
        raise UsageError(f"sweep sets each run's {taken.pop()} itself. Leave it out.")
    seeds = list(range(seeds) if isinstance(seeds, int) else dict.fromkeys(seeds))
    if not seeds or (jobs is not None and jobs < 1):
        raise UsageError("a sweep needs at least one seed and one job.")
    folder, groups, names = RunFolder(out), [], FolderNames()
    variants = {
        label: Variant(*algorithm) if _has_changes(algorithm) else Variant(algorithm, {})
        for label, algorithm in _labelled("algorithms", algorithms, _algorithm_label).items()
    }
    for label, variant in combinations(variants, {} if vary is None else vary).items():
        for env_label, env in _labelled("envs", envs, _env_label).items():
            shared = {**IN_PARALLEL, **settings, "label": label, "env_label": env_label}
            config = variant.config(env, shared)
            if variant.env_arguments and executor is None:
                check_env_arguments(env, variant.env_arguments)
            path = names.within(names.within(folder.path, str(config.label)), str(config.env_label))
            begun = [RunFolder(file.parent) for file in sorted(path.glob("seed-*/config.toml"))]
            if isinstance(config.algorithm, Auto):
                config = decide(config, stored_table(begun[0]) if begun else None)
            configs = [config.replace(seed=seed) for seed in seeds]
            groups.append([Job(config, path / f"seed-{config.seed}") for config in configs])
    for group in groups:
        _take_up(group)
    every = [job for group in groups for job in group]
    waiting = [job for job in every if job.status == "waiting"]
    total, left = (sum(job.config.steps or 0 for job in some) for some in (every, waiting))
    with ExitStack() as stack:
        if executor is None:  # with one, the envs need not be installed here
            _look_up_envs([job.config for job in waiting])
        else:
            folder.lock()  # two sweeps would take each other's runs over
            stack.callback(folder.unlock)
        display = Overview(folder.path, every, total, progress and bool(waiting))
        at_once = jobs or (1 if executor is None else len(waiting))
        number = run_jobs(iter(waiting), at_once, executor, display, total - left)
    if number:
        notice("the sweep was interrupted. Run it again to finish what is left.")
    return pass_on(number, Sweep(folder.path, [_outcome(job) for job in every], number))


def _outcome(job: Job) -> Outcome:
    label, env, seed = str(job.config.label), str(job.config.env_label), job.config.seed
    return Outcome(label, env, seed, job.path, job.status, job.error)


def _take_up(group: list[Job]) -> None:
    """Fit the seeds of one algorithm in one env to what their folder already holds."""
    stored = [folder for job in group if (folder := RunFolder(job.path)).config.exists()]
    if stored:  # seeds that are added learn as the others did
        kept = with_defaults_of(group[0].config, min(stored, key=began_in))
        for job in group:
            job.config = job.config.replace(algorithm=kept.algorithm, policies=kept.policies)
    for job in group:
        job.status = _earlier_status(job)
    check_folders(group[-1].config, sorted(group[-1].path.parent.glob("seed-*")))
    if done := [job for job in group if job.status != "waiting"]:
        _point_out_callbacks(done[-1])


def _earlier_status(job: Job) -> str:
    folder = RunFolder(job.path)
    if folder.config.exists():
        check_same_experiment(job.config, folder)
        with suppress(StorageError):
            record = folder.read_record()
            if record["status"] == "stopped" or (
                record["status"] in ("finished", "untrained") and record["step"] >= job.config.steps
            ):
                return record["status"]
    return "waiting"


def _look_up_envs(configs: list[Config]) -> None:
    """So that a mistyped name is found now, and not hours on, when its turn comes."""
    for config in {(config.label, config.env_label): config for config in configs}.values():
        for env in (config.env, config.eval_env):
            if isinstance(env, str):
                EnvSource(env, wrappers=config.wrappers)


def _point_out_callbacks(job: Job) -> None:
    with suppress(CanterError):
        record = RunFolder(job.path).read_record()
        had = [*record["config"].get("callbacks", ()), *record.get("callbacks", ())]
        named = [each for each in job.config.callbacks if isinstance(each, str)]
        if had != (now := [*named, *callback_objects(job.config)]):
            notice(
                f"the finished runs in {job.path.parent} are kept, though their callbacks were "
                f"{had}, not {now}. If that changes what is learned, use another label."
            )


def _has_changes(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Mapping)


def _algorithm_label(algorithm: Any) -> str:
    algorithm = algorithm[0] if _has_changes(algorithm) else algorithm
    if isinstance(algorithm, str | Auto):
        return algorithm if isinstance(algorithm, str) else AUTO
    return algorithm_name(algorithm) or getattr(algorithm, "__name__", type(algorithm).__name__)


def _env_label(env: Any) -> str:
    if env is None or isinstance(env, str):
        return env or "dataset"
    return EnvSource(env).name


def _labelled(what: str, given: Any, label_of: Callable[[Any], str]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        labelled = {str(label): item for label, item in given.items()}
    else:
        many = isinstance(given, list | tuple) and not _has_changes(given)
        given = list(given) if many else [given]
        labelled = {label_of(item): item for item in given}
    if not labelled or len(labelled) < len(given):
        raise UsageError(
            f"the sweep's {what} need a name each, all different. Give a dict by label."
        )
    return labelled
