"""Numbers, lists and names as a report words them."""

import math
from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], limit: int = 4) -> str:
    """The first few, so that a warning about a hundred runs stays readable."""
    names = [str(item) for item in items]
    if len(names) > limit:
        return f"{', '.join(names[: limit - 1])} and {len(names) - limit + 1} more"
    return ", ".join(names)


def rounded(values: Iterable[float], digits: int = 4) -> list[str]:
    """Numbers that are read together, to the same place: ``digits`` figures of the largest."""
    numbers = list(values)
    largest = max(map(abs, numbers), default=0.0)
    if largest and not 1e-4 <= largest < 1e9:
        return [f"{number:.{digits - 1}e}" for number in numbers]
    places = max(0, digits - 1 - math.floor(math.log10(max(largest, 1e-4) if largest else 1)))
    return [f"{number:z.{places}f}" for number in numbers]


def printable(value: object) -> str:
    """Text that cannot break a line or steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
