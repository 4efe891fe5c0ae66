"""Statistics over a set of finished episodes."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from canter.core.batches import Episode
from canter.core.errors import UsageError


@dataclass(frozen=True, repr=False)
class Score:
    """The episodes that a collector or an evaluation played."""

    episodes: tuple[Episode, ...]
    step: int = 0
    """The training step at which the policy was taken."""
    steps: int = 0
    """The env steps that were taken to play them."""

    @property
    def returns(self) -> NDArray[np.float64]:
        return np.array([episode.total_reward for episode in self.episodes], np.float64)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.array([episode.length for episode in self.episodes], np.int64)

    @property
    def seeds(self) -> list[int | None]:
        return [episode.seed for episode in self.episodes]

    @property
    def mean(self) -> float:
        """The mean return, or NaN with no episodes."""
        return float(self.returns.mean()) if self.episodes else float("nan")

    @property
    def std(self) -> float:
        return float(self.returns.std()) if self.episodes else float("nan")

    @property
    def capped(self) -> int:
        """How many episodes were cut off at the step cap."""
        return sum(episode.capped for episode in self.episodes)

    @property
    def info(self) -> dict[str, NDArray[np.float64]]:
        """Each recorded ``info`` entry by episode. Where one lacks it, NaN, or for a sum 0."""
        keys = dict.fromkeys((key for episode in self.episodes for key in episode.info), np.nan)
        keys |= {key: 0.0 for episode in self.episodes for key in episode.summed}
        return {
            key: np.array([episode.info.get(key, absent) for episode in self.episodes])
            for key, absent in keys.items()
        }

    @property
    def transitions(self) -> list[dict[str, Any]]:
        """For each episode whose steps were kept, its arrays and its ``seed``."""
        return [{"seed": e.seed, **e.transitions} for e in self.episodes if e.transitions]

    def value(self, key: str = "return") -> float:
        """The mean of the return, or of an ``info`` entry. NaN with no episodes."""
        if key == "return" or not self.episodes:
            return self.mean
        # Many envs report success only when there is one.
        if key == "is_success":
            return float(np.mean([episode.info.get(key, 0.0) for episode in self.episodes]))
        if key not in self.info:
            raise UsageError(
                f"no episode has {key!r} to score by. The env must give it in its last info, and "
                "info_keys or score_by must name it. For a sum, name it in full in step_keys."
            )
        return float(np.nanmean(self.info[key]))

    def to_json(self) -> dict[str, Any]:
        rows = [
            [e.env, e.total_reward, e.length, e.seed, dict(e.info), e.capped, *e.summed]
            for e in self.episodes
        ]
        return {"episodes": rows, "step": self.step, "steps": self.steps}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Score":
        episodes = tuple(replace(Episode(*x[:6]), summed=tuple(x[6:])) for x in stored["episodes"])
        return cls(episodes, stored["step"], stored["steps"])

    def __iter__(self) -> NoReturn:
        raise TypeError("a Score is not a pair. Use score.mean and score.std, or score.returns.")

    def __repr__(self) -> str:
        parts = [f"mean={self.mean:.6g}", f"std={self.std:.4g}"]
        parts += [f"{key}={self.value(key):.4g}" for key in self.info]
        parts += [f"episodes={len(self.episodes)}", *[f"step={self.step}"] * bool(self.step)]
        return f"Score({', '.join(parts)})"
