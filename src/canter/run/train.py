"""``train``."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

from canter import storage
from canter.config.config import Config, make_config
from canter.config.reading import is_stored_config, read_config
from canter.config.trust import remember
from canter.config.writing import to_text
from canter.core.errors import UsageError, keeping_notices, notice, unknown
from canter.engine.distributed.ranks import Ranks
from canter.envs.sharing import keeping_open
from canter.run.assembly import Assembly
from canter.run.auto import decide
from canter.run.changes import (
    FACTORIES,
    to_pass_again,
)
from canter.run.inputs import with_entities_of_data
from canter.run.resume import Path, lock, reopened, require_config
from canter.run.signals import with_imitation
from canter.run.warm_start import fitted_to_init
from canter.tracking import RunFolder, new_folder
from canter.training.results import Run
from canter.training.signals import pass_on
from canter.training.trainer import Trainer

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

    ``"auto"`` chooses the algorithm and its options, from the spaces and the budget.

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
    with ExitStack() as stack:
        parts, trainer = prepared(config, out, if_exists, stack, under)
        return parts.run(trainer)


def prepared(
    config: Config,
    out: Path | None,
    if_exists: str,
    stack: ExitStack,
    under: Path | None = None,
    assemble: Callable[..., Assembly] = Assembly,
) -> tuple[Assembly, Trainer]:
    """All of ``start`` but the training. ``stack`` holds the envs and the folder's lock."""
    stack.enter_context(keeping_open())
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
        require_config(folder)
        return reopened(folder, lambda: config, stack, False, assemble)
    if claimed := folder is not None and folder.exists:
        _claim(folder, if_exists, stack)  # type: ignore[arg-type]
    # The folder under that one has no name yet, but paths lead from it as from any there.
    place = folder if folder or under is None else RunFolder(os.path.join(under, "new"))
    config = fitted_to_init(decide(with_entities_of_data(config)))
    parts = assemble(with_imitation(config), stack, place)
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
            loading = ", ".join(
                f"{name}=" for name in unnamed if name in {*FACTORIES} - {"symmetry"}
            )
            notice(
                f"the folder cannot name this run's {' or '.join(unnamed)}, which has no "
                f"import name. To resume it, pass {again} again"
                f"{f'; to load its policy, {loading}' if loading else ''}."
            )
    return parts, trainer


def _claim(folder: RunFolder, if_exists: str, stack: ExitStack) -> None:
    lock(folder, stack)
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
