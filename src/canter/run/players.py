"""Opening a player of a game that does not learn: an opponent, or an entrant of an arena."""

import os
from typing import Any

from canter.config.players import is_algorithm
from canter.core.errors import UsageError
from canter.core.names import resolve
from canter.core.specs import RANDOM, SELF
from canter.evaluation.evaluator import snapshot
from canter.run.loading import load_trusting
from canter.training.results import Run


def open_player(given: Any, where: str, **opening: Any) -> Any:
    """A policy, a function or ``RANDOM``, from one of those, a run, a path or an import name."""
    if isinstance(given, Run):
        given = given.policy
    if isinstance(given, str) and given in (RANDOM, SELF):
        return given
    if isinstance(given, str | os.PathLike):
        if os.path.exists(given):
            return load_trusting(given, **opening)
        if ":" not in str(given):
            raise UsageError(
                f"{where} is {str(given)!r}, which is neither 'random' nor a run folder, a policy "
                "file or module:function that exists. Check its spelling."
            )
        given = resolve(str(given))
    if not callable(given) or is_algorithm(given):
        raise UsageError(
            f"{where} is {given!r:.60}, which cannot play. Give a policy, a path, a function of "
            "an observation, or 'random'."
        )
    return snapshot(given)
