"""``resume``."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from canter import storage
from canter.config.config import Config
from canter.config.reading import read_config
from canter.config.rewards import as_rewards
from canter.config.stored_defaults import stored_table
from canter.config.writing import Lost, to_text, unnamed_in
from canter.core.errors import StorageError, UsageError, keeping_notices
from canter.core.options import declared
from canter.engine.distributed.ranks import Ranks
from canter.run.assembly import Assembly
from canter.run.auto import decide
from canter.run.changes import (
    FACTORIES,
    check_callbacks_left_out,
    check_changes,
    check_same_experiment,
    check_unedited,
    used_once,
)
from canter.tracking import RunFolder
from canter.tracking.folder import CHECKPOINT_NAME, matching
from canter.training.results import Run
from canter.training.signals import pass_on
from canter.training.trainer import Trainer

Path = str | os.PathLike[str]
LIVE = "live"
"""The entry that only the record of a ``LiveAgent`` has: its spaces."""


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
        require_config(folder)
        read_config(folder.config).check_trusted(allow, replaced=changes)
        Ranks.join(_timeout(folder, changes))
        return resume_folder(folder, lambda: _stored_config(folder, changes, factories))
    past = run._continuation
    if past is None:
        raise UsageError("this Run came from a trainer made by hand. Call its run() again instead.")
    if run.path is None and not past.state:
        raise UsageError("this Run ended in mid-round. Start a new one, with init=run.")
    config = past.config.replace(**changes)
    config = config.replace(rewards=as_rewards(config.rewards))
    config = config.replace(algorithm=dataclasses.replace(config.algorithm, **factories))
    if run.path is not None:
        return resume_folder(RunFolder(run.path), lambda: config)
    with ExitStack() as stack:
        parts = Assembly(config, stack, None, past.record)
        return parts.run(parts.restored(None, lambda trainer: past))


def _timeout(folder: RunFolder, changes: dict[str, Any]) -> float:
    option = declared(Config)["worker_timeout"]
    return option.convert(
        {**read_config(folder.config).settings, **changes}.get(option.name, option.default)
    )


def lock(folder: RunFolder, stack: ExitStack) -> None:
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


def require_config(folder: RunFolder) -> None:
    if not folder.config.is_file():
        by_hand = " If your own trainer wrote it, give that if_exists='resume'."
        raise StorageError(
            f"{folder.path} is not a run folder: it has no config.toml."
            + by_hand * folder.record.exists()
        )


def resume_folder(folder: RunFolder, make: Callable[[], Config]) -> Run:
    with ExitStack() as stack:
        parts, trainer = reopened(folder, make, stack, by_name=True)
        return parts.run(trainer)


def reopened(
    folder: RunFolder,
    make: Callable[[], Config],
    stack: ExitStack,
    by_name: bool,
    assemble: Callable[..., Assembly] = Assembly,
) -> tuple[Assembly, Trainer]:
    """The folder's run, at its checkpoint."""
    lock(folder, stack)
    past = folder.read_record() if folder.record.exists() else None
    if past and LIVE in past and assemble is Assembly:
        raise UsageError(
            f"{folder.path} is the run of a LiveAgent, which has no env to go on in. Run your "
            "program again, with if_exists='resume'. To train it in an env, pass it as init."
        )
    if past and LIVE not in past and assemble is not Assembly:
        raise UsageError(
            f"{folder.path} holds a run in an env, not a live agent's. Choose another folder, and "
            "pass this one as init."
        )
    config = check_same_experiment(decide(make(), stored_table(folder)), folder)
    parts = assemble(config, stack, folder, past, by_name)
    trainer = parts.restored(folder, lambda trainer: trainer.checkpointer.checkpoints.load())
    if not parts.ranks.rank:
        storage.write_bytes(folder.config, to_text(parts.config).encode())
    return parts, trainer
