"""Numbers as people write them: ``1e6``, ``1_000_000``, ``1M``, ``50k``."""

import math
import numbers
import re
from decimal import Decimal, InvalidOperation

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}


def _exact(value: object) -> Decimal:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = Decimal(int(value) if isinstance(value, numbers.Integral) else float(value))
    elif isinstance(value, str) and (
        match := re.fullmatch(r"(.+?) ?([kmbg]?)", value.strip().lower())
    ):
        try:
            number = Decimal(match[1]) * _SUFFIXES[match[2]]
        except (InvalidOperation, OverflowError, ArithmeticError):
            raise ValueError(f"{value!r} is not a number") from None
    else:
        raise ValueError(f"{value!r} is not a number")
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is not finite")
    return number


def parse_number(value: object) -> float:
    return float(_exact(value))


def parse_count(value: object) -> int:
    number = _exact(value)
    if number != number.to_integral_value():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)
