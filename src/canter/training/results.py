"""What training hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from canter.core.errors import missing_attribute
from canter.core.scores import Score
from canter.diagnosis.evidence import Evidence
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.policy import Policy

Status = Literal["running", "finished", "untrained", "stopped", "interrupted", "failed"]


@dataclass(frozen=True)
class Interval:
    """What a trainer yields once for each evaluation interval."""

    step: int
    metrics: dict[str, float]
    """The latest value of each metric."""
    score: Score | None
    """The latest evaluation that is in."""


@dataclass(repr=False)
class Run:
    learner: Any
    steps: int
    status: Status
    """``finished`` its budget, or did so ``untrained``; ``stopped`` by a callback or ``stop_at``;
    ``interrupted``; or ``failed``."""
    path: Path | None
    evaluations: list[Score]
    metrics: dict[str, list[tuple[int, float]]]
    """Each metric's ``(step, value)`` pairs."""
    score: Score | None = None
    """The last policy on the held-out seeds."""
    best_policy: Policy | MultiAgentPolicy | None = None
    best_score: Score | None = None
    """The best policy on the held-out seeds."""
    signal: int | None = None
    """The signal that asked the run to stop, even if it came too late to cut it short."""
    _continuation: Any = field(default=None, repr=False)
    _evidence: Evidence | None = field(default=None, repr=False, compare=False)

    @property
    def policy(self) -> Any:
        """A ``Policy``, or in a game a ``MultiAgentPolicy``."""
        return self.learner.policy

    def for_exception(self) -> "Run":
        return _Carried(**vars(self))

    if not TYPE_CHECKING:  # which would take any name for an attribute
        __getattr__ = missing_attribute

    def __repr__(self) -> str:
        score = f", score={self.score.mean:.6g}" if self.score else ""
        path = f", path={str(self.path)!r}" if self.path else ""
        return f"Run(status={self.status!r}, steps={self.steps}{score}{path})"


class _Carried(Run):
    """A learner cannot be pickled, and must not keep its exception from leaving a process pool."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
