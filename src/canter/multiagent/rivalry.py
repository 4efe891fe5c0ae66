"""What a score needs to know of a game: whether its players' returns cancel, and on which sides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.multiagent.interests import Agents, Interests


@dataclass(frozen=True)
class Usual:
    """What random play earned, in a game in which it seldom got to a reward."""

    returns: Mapping[str, float]
    length: float

    def is_contest(self, episode: Episode, agents: Sequence[str]) -> bool | None:
        """Whether some of these agents won what others lost. ``None`` if all fared alike."""
        returns = np.array([episode.info[f"return/{agent}"] for agent in agents])
        usual = np.array([self.returns[agent] for agent in agents])
        if np.allclose(returns - usual, (returns - usual).mean(), rtol=1e-6, atol=1e-12):
            return None
        # What is usual may be paid for a draw, or for each step.
        gains = [returns - usual * x for x in (1, episode.length / self.length)]
        return any(map(_cancel, [returns, *gains])) or all(map(_diverge, gains))


def _diverge(gains: Any) -> bool:
    return bool(min(gains.max(), -gains.min()) > 0.1 * np.abs(gains).max())


def _cancel(gains: Any) -> bool:
    """In sum, or as where each winner gets what each loser pays."""
    slack = 1e-4 * np.abs(gains).max()
    each_in_full = np.ptp(np.abs(gains)) <= slack and gains.min() < 0 < gains.max()
    return bool(slack and (abs(math.fsum(gains)) <= slack or each_in_full))


@dataclass(frozen=True)
class Rivalry:
    """With no ``sides``, the agents do not compete. With ``usual``, each episode has to tell."""

    sides: tuple[Agents, ...] = ()
    usual: Usual | None = None

    @classmethod
    def of(cls, interests: Interests) -> "Rivalry":
        if interests.compete:
            return cls(tuple(interests.teams()))
        if not (interests.are_unknown and interests.were_seen):
            return cls()
        teams = interests.teams()
        sides = teams if teams[1:] else [(agent,) for agent in interests.agents]
        return cls(tuple(sides), Usual(interests.returns, interests.length))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Rivalry":
        return cls(tuple(map(tuple, stored["sides"])), stored["usual"] and Usual(**stored["usual"]))
