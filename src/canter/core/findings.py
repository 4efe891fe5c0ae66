"""One thing that a look at an env, or at a run, has found."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    message: str
    command: str | None = None
    """The shell command with which the message ends, if it has one."""

    def __str__(self) -> str:
        return f"{self.level:8}{self.topic + ':':13} {self.message}"
