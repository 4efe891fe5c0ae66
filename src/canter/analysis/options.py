"""A run's options as flat tables of text, and what varies between such tables."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from canter.analysis.phrases import printable

UNSET = "none"

Item = TypeVar("Item")


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[printable(prefix + key)] = printable(_text(value))
    return flat


def varied(tables: Iterable[Mapping[str, str]]) -> list[str]:
    rows = list(tables)
    keys = sorted({key for row in rows for key in row})
    return [key for key in keys if len({row.get(key, UNSET) for row in rows}) > 1]


def assignments(table: Mapping[str, str], keys: Iterable[str]) -> str:
    return " ".join(f"{key}={table.get(key, UNSET)}" for key in keys)


def split(items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    parts: dict[str, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    # 1 and 1.0 are one setting, and must not make two groups.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
