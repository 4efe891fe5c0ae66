"""``train`` and ``resume``."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal

from canter import storage
from canter.config.config import Config, make_config
from canter.config.reading import is_stored_config, read_config
from canter.config.trust import remember
from canter.config.writing import Lost, to_text, unnamed_in
from canter.core.errors import StorageError, UsageError, keeping_notices, notice, unknown
from canter.core.options import declared
from canter.engine.distributed.ranks import Ranks
from canter.run.assembly import Assembly
from canter.run.resuming import (
    FACTORIES,
    check_callbacks_left_out,
    check_changes,
    check_same_experiment,
    check_unedited,
    to_pass_again,
    used_once,
)
from canter.run.warm_start import fitted_to_init
from canter.tracking import RunFolder, new_folder
from canter.tracking.folder import CHECKPOINT_NAME, matching
from canter.training.results import Run
from canter.training.signals import pass_on

Path = str | os.PathLike[str]
IfExists = Literal["error", "resume", "overwrite"]


def train(
    algorithm: Any,
    env: Any = None,
    *,
    out: Path | None = None,
    if_exists: IfExists = "error",
    **settings: Any,
) -> Run:
    """Train ``algorithm`` in ``env``. A name takes that env's preset; an object is used as given.

    ``out`` is the run folder; with none, nothing is written. ``settings`` are the fields of
    ``Config``, such as steps, seed, n_envs, eval_every and callbacks: ``canter train --help``
    lists them.
    """
    run = start(make_config(algorithm, env, settings), out, if_exists)
    return pass_on(run.signal, run)


@keeping_notices()
def start(
    config: Config, out: Path | None, if_exists: str = "error", *, under: Path | None = None
) -> Run:
    """Run ``config`` in ``out``, or with none in a new folder ``under`` that one."""
    if if_exists not in ("error", "resume", "overwrite"):
        raise unknown("if_exists", if_exists, ("error", "resume", "overwrite"))
    folder = None if out is None else RunFolder(out)
    ranks = Ranks.join(config.worker_timeout)
    if ranks.size > 1 and under is not None and folder is None:
        raise UsageError("under torchrun, give --out, so that a restart finds the run again.")
    if ranks.restarted:
        if_exists = "resume"
    seen = ranks.gather([str(out), bool(folder and folder.exists)])
    if seen.count(seen[0]) < len(seen):
        raise UsageError("the ranks see different folders. Give all one out, on a disk they share.")
    if folder and folder.exists and if_exists == "resume":
        _require_config(folder)
        return _resume_folder(folder, lambda: config, by_name=False)
    with ExitStack() as stack:
        if claimed := folder is not None and folder.exists:
            _claim(folder, if_exists, stack)  # type: ignore[arg-type]
        # The folder under that one has no name yet, but paths lead from it as from any there.
        place = folder if folder or under is None else RunFolder(os.path.join(under, "new"))
        parts = Assembly(fitted_to_init(config), stack, place)
        parts.begin()
        if under is not None and folder is None:
            folder = RunFolder(
                new_folder(under, parts.record["algorithm"].lower(), parts.record["env"])
            )
        trainer = parts.trainer(folder)
        if folder and not ranks.rank:
            # Only now that the run is known to be sound is anything created or replaced.
            if not claimed:
                _claim(folder, if_exists, stack)
            folder.clear()
            storage.write_bytes(folder.config, to_text(parts.config).encode())
            remember(read_config(folder.config).table, folder.path)
            if unnamed := to_pass_again(parts.config):
                again = ", ".join(f"{name}=" for name in unnamed)
                loading = ", ".join(f"{name}=" for name in unnamed if name in FACTORIES)
                notice(
                    f"the folder cannot name this run's {' or '.join(unnamed)}, which has no "
                    f"import name. To resume it, pass {again} again"
                    f"{f'; to load its policy, {loading}' if loading else ''}."
                )
        return parts.run(trainer)


def resume(
    run: Run | Path, steps: int | None = None, *, allow: str | Iterable[str] = (), **changes: Any
) -> Run:
    """Go on with a run, from its folder or from a ``Run``. ``steps`` is a new total.

    ``changes`` may set workers, eval_workers, worker_timeout, device, threads, compile, progress,
    loggers, callbacks, stop_at and the checkpoint settings, and pass again what had no import
    name: env, algorithm, encoder and the like. ``allow`` names modules that a folder's config may
    run code of, beyond your own and env packages.
    """
    resumed = _resume(run, steps, allow, changes)
    return pass_on(resumed.signal, resumed)


@keeping_notices()
def _resume(run: Run | Path, steps: int | None, allow: Any, changes: dict[str, Any]) -> Run:
    check_changes(changes)
    factories = {name: changes.pop(name) for name in FACTORIES if name in changes}
    if steps is not None:
        changes["steps"] = steps
    if type(changes.get("device")).__module__ == "torch":
        changes["device"] = str(changes["device"])
    if not isinstance(run, Run):
        folder = RunFolder(run)
        _require_config(folder)
        read_config(folder.config).check_trusted(allow, replaced=changes)
        Ranks.join(_timeout(folder, changes))
        return _resume_folder(folder, lambda: _stored_config(folder, changes, factories))
    past = run._continuation
    if past is None:
        raise UsageError("this Run came from a trainer made by hand. Call its run() again instead.")
    if run.path is None and not past.state:
        raise UsageError("this Run ended in mid-round. Start a new one, with init=run.")
    config = past.config.replace(**changes)
    config = config.replace(algorithm=dataclasses.replace(config.algorithm, **factories))
    if run.path is not None:
        return _resume_folder(RunFolder(run.path), lambda: config)
    with ExitStack() as stack:
        parts = Assembly(config, stack, None, past.record)
        return parts.run(parts.restored(None, lambda trainer: past))


def _timeout(folder: RunFolder, changes: dict[str, Any]) -> float:
    option = declared(Config)["worker_timeout"]
    return option.convert(
        {**read_config(folder.config).settings, **changes}.get(option.name, option.default)
    )


def _lock(folder: RunFolder, stack: ExitStack) -> None:
    if not Ranks.current().rank:
        folder.lock()
        stack.callback(folder.unlock)


def _stored_config(folder: RunFolder, changes: dict[str, Any], factories: dict[str, Any]) -> Config:
    file = read_config(folder.config)
    check_unedited(file, folder)
    lost = {name: file.settings.get(name) for name in ("init", "data") if name not in changes}
    lost = {name: lost[name] for name in unnamed_in(lost)}
    config = file.config(
        {**changes, **{name: Lost(str(text)) for name, text in lost.items()}}, factories
    )
    for name in lost:
        if name not in used_once(config) or not matching(folder.checkpoints, CHECKPOINT_NAME):
            raise file.lacking([name])
    if "callbacks" not in changes:
        check_callbacks_left_out(folder)
    return config


def _require_config(folder: RunFolder) -> None:
    if not folder.config.is_file():
        by_hand = " If your own trainer wrote it, give that if_exists='resume'."
        raise StorageError(
            f"{folder.path} is not a run folder: it has no config.toml."
            + by_hand * folder.record.exists()
        )


def _resume_folder(folder: RunFolder, make: Callable[[], Config], by_name: bool = True) -> Run:
    with ExitStack() as stack:
        _lock(folder, stack)
        config = check_same_experiment(make(), folder)
        past = folder.read_record() if folder.record.exists() else None
        parts = Assembly(config, stack, folder, past, by_name)
        trainer = parts.restored(folder, lambda trainer: trainer.checkpointer.checkpoints.load())
        if not parts.ranks.rank:
            storage.write_bytes(folder.config, to_text(parts.config).encode())
        return parts.run(trainer)


def _claim(folder: RunFolder, if_exists: str, stack: ExitStack) -> None:
    _lock(folder, stack)
    if folder.exists and if_exists != "overwrite":
        raise UsageError(
            f"{folder.path} already holds a run. Choose another folder, or set if_exists to "
            "'resume' or 'overwrite'."
        )
    if folder.exists and not folder.record.exists() and not is_stored_config(folder.config):
        raise UsageError(
            f"{folder.path} is not a run folder, but has files that a run would replace, such as "
            "config.toml or metrics.csv. Choose another folder."
        )
