"""Metrics sent to Weights & Biases."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from canter.core.errors import StorageError, UsageError, first_line, require
from canter.storage import load_json, save_json
from canter.tracking.folder import RunFolder

STEP_METRIC = "global_step"
"""The x axis. W&B drops a row whose own step goes backwards, as a late evaluation's would."""


@dataclass(frozen=True)
class WandB:
    """Log to Weights & Biases. It needs the ``wandb`` extra; ``WANDB_*`` variables apply."""

    project: str | None = None
    """By default ``WANDB_PROJECT``, or else ``canter``."""
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    """By default ``WANDB_NAME``, or else the run folder's name."""
    settings: Mapping[str, Any] | None = field(default=None, hash=False)
    """Arguments for ``wandb.Settings``, such as ``{"mode": "offline"}``."""

    def __post_init__(self) -> None:
        for option in ("project", "entity", "group", "name"):
            if not isinstance(value := getattr(self, option), str | None):
                raise UsageError(f"WandB's {option} is {value!r}. Give a string.")
        if not isinstance(self.settings, Mapping | None):
            raise UsageError(
                f"WandB's settings are of type {type(self.settings).__name__}. Give a dict of "
                "arguments for wandb.Settings."
            )


class WandBLogger:
    """One W&B run, which a resumed run carries on under the same id."""

    def __init__(self, options: WandB, folder: RunFolder | None) -> None:
        self._options = options
        self._folder = folder
        self._wandb = require("wandb", "wandb")
        try:
            # Capturing the console would record each redraw of the progress display.
            self._settings = self._wandb.Settings(**{"console": "off", **(options.settings or {})})
        except Exception as error:
            found = " ".join(str(error).split())[:200] or first_line(error)
            raise UsageError(f"wandb refuses the settings ({found}). Correct them.") from error
        self._id: str | None = None

    def start(self, config: Mapping[str, Any], step: int) -> None:
        options, folder, given = self._options, self._folder, self._options.settings or {}
        if folder is not None and self._id is None:
            with suppress(StorageError):
                self._id = load_json(folder.wandb_record, kind="wandb", version=1).get("id")
        project = given.get("project") or os.environ.get("WANDB_PROJECT") or "canter"
        name = given.get("run_name") or os.environ.get("WANDB_NAME")
        self._run = self._wandb.init(
            project=options.project or project,
            entity=options.entity,
            group=options.group,
            name=options.name or name or (folder.path.name if folder else None),
            dir=folder.path if folder else None,
            config=dict(config),
            allow_val_change=True,
            id=self._id,
            resume="allow" if self._id else None,
            # Leave alone any W&B run that the user's own code has open.
            reinit="create_new",
            settings=self._settings,
        )
        self._id = self._run.id
        self._run.define_metric(STEP_METRIC)
        self._run.define_metric("*", step_metric=STEP_METRIC)
        if folder is not None:
            save_json(folder.wandb_record, {"id": self._id}, kind="wandb", version=1)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, STEP_METRIC: step})

    def close(self) -> None:
        self._run.finish()
