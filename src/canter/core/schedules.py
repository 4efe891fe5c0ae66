"""Numbers that change over a run."""

import re
from dataclasses import dataclass

from canter.core.errors import UsageError
from canter.core.numbers import parse_count, parse_number


@dataclass(frozen=True)
class Linear:
    """Goes from ``start`` to ``end`` over ``steps``, or over the whole budget, and stays there."""

    start: float
    end: float
    steps: int | None = None

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "start", parse_number(self.start))
            object.__setattr__(self, "end", parse_number(self.end))
            if self.steps is not None:
                object.__setattr__(self, "steps", parse_count(self.steps))
        except ValueError as error:
            raise UsageError(f"Linear(start, end, steps) takes numbers: {error}.") from None
        if self.steps is not None and self.steps < 1:
            raise UsageError(f"a schedule's steps must be at least 1, not {self.steps}.")

    def at(self, step: int, budget: int | None = None) -> float:
        length = self.steps or budget
        if not length:
            raise UsageError(
                f"{self} spans the budget, but there is none. Pass steps= to build(), or give the "
                "schedule its own steps=."
            )
        return self.end if step >= length else self.start + (self.end - self.start) * step / length

    def __str__(self) -> str:
        length = f", steps={self.steps}" if self.steps else ""
        return f"Linear({self.start!r}, {self.end!r}{length})"

    @classmethod
    def parse(cls, text: str) -> "Linear":
        """Read ``Linear(1, 0.05, steps=10k)``, or the shell-friendly ``1:0.05:10k``."""
        call = re.fullmatch(r"\s*(?:canter\.)?linear\s*\((.*)\)\s*", text, re.IGNORECASE)
        parts = call[1].split(",") if call else text.split(":")
        if len(parts) not in (2, 3):
            raise ValueError(f"{text!r} is not a schedule")
        steps = parse_count(re.sub(r"^\s*steps\s*=", "", parts[2])) if parts[2:] else None
        return cls(parse_number(parts[0]), parse_number(parts[1]), steps)


Rate = float | Linear


class Clock:
    """How far training has come: env steps, or updates when offline. Schedules read it."""

    def __init__(self, budget: int | None = None, ranks: int = 1) -> None:
        self.step = 0
        self.budget = budget
        self.ranks = ranks
        """How many processes take each step side by side. Each of their steps counts."""

    def read(self, rate: Rate) -> float:
        return rate.at(self.step, self.budget) if isinstance(rate, Linear) else rate
