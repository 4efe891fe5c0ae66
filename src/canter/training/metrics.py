"""A run's metric rows: its training episodes, its time, and what its learners report."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from canter.core.batches import Episode
from canter.core.protocols import State
from canter.core.scores import Score
from canter.diagnosis.evidence import OPENING_ENVS, OPENING_EPISODES, Opening
from canter.engine.distributed.ranks import Ranks
from canter.evaluation.periodic import episode_metrics
from canter.tracking import RunLog

RECENT_EPISODES = 20


class Metrics:
    """Of several ranks, each holds its episodes until the next row, where all are pooled."""

    def __init__(self, log: RunLog, ranks: Ranks, n_envs: int) -> None:
        self.log, self._ranks, self._first_env = log, ranks, ranks.rank * n_envs
        self.seconds = dict.fromkeys(("env", "acting", "update", "evaluation", "checkpoint"), 0.0)
        self.latest: dict[str, float] = {}
        self.logged_at = -1
        self.opening: list[Opening] = []
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._episodes: list[Episode] = []
        self._unpooled: list[dict[str, Any]] = []
        self.start(0)

    @property
    def recent_return(self) -> float | None:
        return sum(self._recent) / len(self._recent) if self._recent else None

    def start(self, step: int, elapsed: float = 0.0) -> None:
        self._origin = perf_counter() - elapsed
        self._mark = (perf_counter(), step)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = perf_counter()
        try:
            yield
        finally:
            self.seconds[part] += perf_counter() - began

    def add_episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        if self._ranks.size == 1:
            self._count(step, episodes)
        else:
            numbered = (dataclasses.replace(x, env=self._first_env + x.env) for x in episodes)
            self._unpooled.append(Score(tuple(numbered), step).to_json())

    def write_row(self, step: int, reported: Mapping[str, float]) -> None:
        """Everything since the last row, with the mean over the ranks of what is ``reported``."""
        if self._ranks.size > 1:
            reported = self._pooled(reported)
        row = episode_metrics("train", Score(tuple(self._episodes))) if self._episodes else {}
        row.update({f"time/{part}": seconds for part, seconds in self.seconds.items()})
        (then, before), now = self._mark, perf_counter()
        row["time/elapsed"] = now - self._origin
        row["time/steps_per_second"] = (step - before) / max(now - then, 1e-9)
        self._episodes, self._mark, self.logged_at = [], (now, step), step
        self.write(step, {**row, **reported})

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self.latest.update(metrics)
        self.log.metrics(step, metrics)

    def _count(self, step: int, episodes: Sequence[Episode]) -> None:
        self.log.episodes(step, episodes)
        self._episodes += episodes
        for episode in episodes:
            self._recent.append(episode.total_reward)
        if room := OPENING_EPISODES - len(self.opening):
            first = [x for x in episodes if x.env < OPENING_ENVS][:room]
            self.opening += [(step, int(x.env), float(x.total_reward)) for x in first]

    def _pooled(self, reported: Mapping[str, float]) -> dict[str, float]:
        everyone, self._unpooled = self._ranks.gather([self._unpooled, reported]), []
        scores = [Score.from_json(score) for held, _ in everyone for score in held]
        for score in sorted(scores, key=lambda score: score.step):
            self._count(score.step, score.episodes)
        values = {name: [own[name] for _, own in everyone if name in own] for name in reported}
        return {name: sum(x) / len(x) if len(set(x)) > 1 else x[0] for name, x in values.items()}

    def state_dict(self) -> State:
        return {
            "episodes": Score(tuple(self._episodes)).to_json(),
            "unpooled": list(self._unpooled),
            "opening": [*map(list, self.opening)],
            "seconds": dict(self.seconds),
            "elapsed": perf_counter() - self._origin,
        }

    def load_state_dict(self, state: State, step: int) -> None:
        self._episodes = list(Score.from_json(state["episodes"]).episodes)
        self._unpooled = list(state["unpooled"])
        self.opening = [(step, env, total) for step, env, total in state.get("opening", ())]
        self.seconds.update(state["seconds"])
        self.start(step, state["elapsed"])
