"""From what a user passes as ``loggers`` to working loggers, and to their form in a config."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from canter.core.errors import UsageError, unknown
from canter.core.options import check_names
from canter.core.protocols import Logger
from canter.tracking.folder import RunFolder
from canter.tracking.tensorboard_logger import TensorBoard, TensorBoardLogger
from canter.tracking.wandb_logger import WandB, WandBLogger

_OPTIONS: dict[str, type[TensorBoard] | type[WandB]] = {"tensorboard": TensorBoard, "wandb": WandB}


def make_loggers(loggers: Any, folder: RunFolder | None) -> list[Logger]:
    """Loggers from one item or several. Nothing is written until they start.

    An item is a name, a ``TensorBoard`` or ``WandB``, what ``describe_logger`` gives for one, or
    an object with ``log(step, metrics)``.
    """
    if loggers is None:
        return []
    lone = isinstance(loggers, str | Mapping) or hasattr(loggers, "log")
    items = [loggers] if lone or not isinstance(loggers, Iterable) else loggers
    made: list[Logger] = []
    parsed = [_parse(item) for item in items]
    for i, item in enumerate(parsed):
        if not isinstance(item, str | TensorBoard | WandB):
            made.append(item)
        elif isinstance(item, TensorBoard) and item not in parsed[:i]:
            made.append(TensorBoardLogger(item, folder))
        elif isinstance(item, WandB) and item not in parsed[:i]:
            made.append(WandBLogger(item, folder))
    return made


def describe_logger(logger: Any) -> str | dict[str, Any] | None:
    """A logger as it is written in a config file, or ``None`` for a user's own object."""
    logger = _parse(logger)
    if not isinstance(logger, TensorBoard | WandB):
        return logger if isinstance(logger, str) else None
    name = "tensorboard" if isinstance(logger, TensorBoard) else "wandb"
    given = _plain(vars(logger))
    # A config file gets shared, and the key would give away the account.
    given.get("settings", {}).pop("api_key", None)
    return {"type": name, **given} if given else name


def _parse(item: Any) -> Any:
    """Options for a built-in logger, the string ``csv``, or the user's checked object."""
    if isinstance(item, type):
        raise UsageError(f"the logger {item.__name__} is a class. Pass {item.__name__}().")
    if isinstance(item, TensorBoard | WandB) or callable(getattr(item, "log", None)):
        return item
    if isinstance(item, str):
        item = {"type": item}
    if not (isinstance(item, Mapping) and "type" in item):
        raise UsageError(
            f"a value of type {type(item).__name__} is not a logger. Give 'tensorboard', 'wandb', "
            "a table with one of those as its 'type', or an object with log(step, metrics)."
        )
    given = dict(item)
    written = given.pop("type")
    name = str(written).strip().lower()
    if name != "csv" and name not in _OPTIONS:
        raise unknown("logger", written, [*_OPTIONS, "csv"])
    options = _OPTIONS.get(name)
    valid = [field.name for field in dataclasses.fields(options)] if options else []
    check_names(f"option of the {name} logger", given, valid)
    return options(**given) if options else name


def _plain(value: Any) -> Any:
    """TOML has neither paths nor a null."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
