"""Telling a mistyped key from one that the env gives only now and then."""

import difflib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from canter.core.batches import Episode
from canter.core.errors import CanterError, UsageError, notice
from canter.core.scores import Score
from canter.core.seeds import stream
from canter.envs.make import make_envs
from canter.envs.masks import random_action
from canter.envs.sources import EnvSource, as_source
from canter.envs.step_keys import SUM, StepKeys, matches
from canter.usercode.contents import atoms

EPISODES = 10
"""How many training episodes are waited for."""
_TRIAL_STEPS = 50


class InfoCheck:
    """Refuses those of ``keys``, and of the envs' step keys, that never appear, but for ``known``.

    One that the env's code spells may just be rare. It is let be, or if it is a step key of
    training, waited for until the end, unless a pattern that has appeared matches it too.
    """

    def __init__(self, keys: Iterable[str], known: Iterable[str] = ()) -> None:
        self._known = {"is_success", *known}
        self._lacking = [key for key in keys if key not in self._known]
        self._unseen: list[str] | None = None
        """The step keys that have not appeared."""
        self._count = 0

    def look(
        self, ended: Sequence[Episode], score: Score | None, envs: Iterable[Any], is_last: bool
    ) -> None:
        if not self._lacking and self._unseen == []:
            return
        given = [env for env in envs if env is not None]
        sources = [env for env in given if isinstance(env, EnvSource)]
        if self._unseen is None:
            self._unseen = sorted({key for x in sources for key in x.step_keys} - self._known)
        episodes = [*ended, *(score.episodes if score else ())]
        self._lacking = [key for key in self._lacking if all(key not in x.info for x in episodes)]
        seen = {name for episode in episodes for name in episode.summed}
        seen |= {name.removeprefix(SUM) for name in seen}
        stepped = [each.given_keys for each in sources if each.given_keys is not None]
        seen.update(*stepped)
        self._unseen = [key for key in self._unseen if not any(matches(key, x) for x in seen)]
        is_due = self._count < EPISODES <= self._count + len(ended)
        self._count += len(ended)
        if self._lacking and (is_due or (is_last and (self._count or score))):
            self._judge_info_keys([as_source(env) for env in given], is_last)
        if self._unseen and (is_due or (is_last and (self._count or score or stepped))):
            patterns = {key for x in sources for key in x.step_keys} - {*self._unseen}
            for key in self._unseen:
                is_needed = bool(self._count or stepped) and not any(
                    matches(x, key) for x in patterns
                )
                _judge_step_key(key, sources, is_last, trains=is_needed)

    def _judge_info_keys(self, sources: Sequence[EnvSource], is_last: bool) -> None:
        strings = {text for each in sources for text in each.reach().strings}
        for key in (key for key in self._lacking if key not in strings):
            near = difflib.get_close_matches(key, strings, 1, 0.75)
            remedy = f"Did you mean {near[0]!r}?" if near else "Correct info_keys or score_by."
            raise UsageError(f"no episode has {key!r} in its last info. {remedy}")
        if is_last:
            notice(f"no episode ended with {self._lacking[0]!r} in its info.")


def _judge_step_key(key: str, sources: Sequence[EnvSource], is_last: bool, trains: bool) -> None:
    problem = f"no step has had a number in its info for the step key {key!r}"
    is_final, is_spelled = is_last and trains, _is_spelled(key, sources)
    if is_final or not is_spelled:
        names = _names_given(sources[0])
        is_spelled = _is_spelled(key, sources)  # making an env may have shown more of its code
        parents = {f"{name.rpartition('/')[0]}/*" for name in names if "/" in name}
        strings = {text for each in sources for text in each.reach().strings} - {key}
        near = (
            [name for name in names if name.endswith(f"/{key}")]
            or difflib.get_close_matches(key, {*names, *parents} - {key}, 1, 0.75)
            or ([] if is_spelled else difflib.get_close_matches(key, strings, 1, 0.75))
        )
        is_sure = is_last or near or all(each.is_readable for each in sources)
        if is_final or (is_sure and not is_spelled):
            remedy = f"Did you mean {near[0]!r}?" if near else "Correct step_keys, or limits."
            if is_spelled:
                remedy = (
                    "The run is saved. If it is only rare, add a pattern that matches others too."
                )
            listed = f" The env gives {', '.join(map(repr, names[:12]))}." if names else ""
            raise UsageError(f"{problem}. {remedy}{listed}")
    notice(f"{problem}, so its sum is 0." + " If none ever has, the run will fail." * trains)


def _is_spelled(key: str, sources: Sequence[EnvSource]) -> bool:
    """Whether each part of it is in the envs' code or arguments, or begins as ``f"cost_{i}"``."""
    words: set[str] = set()
    for reach in (each.reach() for each in sources):
        values = (atom for each in reach.variables.values() for atom in atoms(each.value))
        texts = (x.strip("'") for x in values if isinstance(x, str))
        words.update(reach.strings, reach.names, texts)
    words |= {part for word in words for part in word.split("/")}
    stems = tuple(word for word in words if re.fullmatch(r"\w+[_.-]", word))
    return all(
        part.startswith(stems) or any(matches(part, word) for word in words)
        for part in key.split("/")
    )


def _names_given(source: EnvSource) -> list[str]:
    """The numbers in the infos of a spare env's first steps."""
    spare, rng = source.for_scores().changed(step_keys=StepKeys(["*"])), stream(0, "step keys")
    names: list[str] = []
    if source.repeatable:
        with suppress(CanterError), make_envs(spare, workers=0) as envs:
            for _ in range(_TRIAL_STEPS):
                names = list(envs.step(random_action(envs, rng)).extras)
    return names
