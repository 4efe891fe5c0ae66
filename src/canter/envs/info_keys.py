"""Telling a mistyped entry of ``info_keys`` from one that the env gives only now and then."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from canter.core.batches import Episode
from canter.core.errors import UsageError, notice
from canter.core.scores import Score
from canter.envs.sources import as_source

EPISODES = 10
"""How many training episodes are waited for."""


class InfoCheck:
    """A key that no episode has had is refused, unless the env's code spells it."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._lacking = [key for key in keys if key != "is_success"]
        self._count = 0
        self._are_spelled = False

    def look(
        self, ended: Sequence[Episode], score: Score | None, envs: Iterable[Any], is_last: bool
    ) -> None:
        if not self._lacking:
            return
        episodes = [*ended, *(score.episodes if score else ())]
        self._lacking = [key for key in self._lacking if all(key not in x.info for x in episodes)]
        self._count += len(ended)
        is_due = self._count >= EPISODES or (is_last and (self._count or score))
        if self._lacking and is_due and not self._are_spelled:
            sources = [as_source(env, None, ()) for env in envs if env is not None]
            self._refuse_unspelled({text for each in sources for text in each.reach().strings})
            self._are_spelled = True
        if self._lacking and is_last and self._are_spelled:
            notice(f"no episode ended with {self._lacking[0]!r} in its info.")

    def _refuse_unspelled(self, strings: set[str]) -> None:
        for key in (key for key in self._lacking if key not in strings):
            near = difflib.get_close_matches(key, strings, 1, 0.75)
            remedy = f"Did you mean {near[0]!r}?" if near else "Correct info_keys or score_by."
            raise UsageError(f"no episode has {key!r} in its last info. {remedy}")
