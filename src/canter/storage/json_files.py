"""A dict in a readable JSON file that carries its kind and version."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from canter.core.errors import StorageError
from canter.storage.files import FilePath, read_bytes, read_text, write_bytes
from canter.storage.formats import check_stamp, damaged, foreign, identify, stamp
from canter.storage.trees import join, split

# Strict JSON has no NaN or infinity, so they are written as {"$float": "nan"} and the like.
_FLOAT = "$float"


def save_json(path: FilePath, content: Mapping[str, Any], *, kind: str, version: int) -> None:
    """Write ``content`` atomically, after the keys ``format`` and ``version``. Arrays turn into
    lists."""
    marks = stamp(kind, version)
    for key in marks:
        if key in content:
            raise StorageError(
                f"cannot write {os.fspath(path)}: the top-level key {key!r} is kept for the "
                "file's own. Use another name."
            )
    skeleton, arrays = split(content)
    plain = join(skeleton, {place: array.tolist() for place, array in arrays.items()})
    text = json.dumps(_strict({**marks, **plain}), indent=2, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode(errors="backslashreplace"))


def load_json(path: FilePath, *, kind: str, version: int) -> dict[str, Any]:
    """The dict that ``save_json`` was given, from a file of this kind and at most this version."""
    name, data = os.fspath(path), read_bytes(path)
    try:
        stored = json.loads(data, object_hook=_revive)
    except (ValueError, RecursionError) as error:
        if identify(data) or not read_text(path).lstrip().startswith("{"):
            raise foreign(name, identify(data) or "in some format other than JSON", kind) from error
        line = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise damaged(name, f"it is truncated or stops being valid JSON{line}") from error
    check_stamp(name, stored, kind, version)
    return {key: value for key, value in stored.items() if key not in ("format", "version")}


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: repr(value)}
    return value


def _revive(stored: dict[str, Any]) -> Any:
    is_float = len(stored) == 1 and stored.get(_FLOAT) in ("nan", "inf", "-inf")
    return float(stored[_FLOAT]) if is_float else stored
