"""Training episodes and time spent, summed up between metric rows."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from canter.core.batches import Episode
from canter.core.protocols import State
from canter.core.scores import Score
from canter.evaluation.periodic import episode_metrics

RECENT_EPISODES = 20


class Meter:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("env", "acting", "update", "evaluation", "checkpoint"), 0.0)
        self.recent_return: float | None = None
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._episodes: list[Episode] = []
        self._origin = perf_counter()
        self._mark = (self._origin, 0)

    def start(self, step: int, elapsed: float = 0.0) -> None:
        self._origin = perf_counter() - elapsed
        self._mark = (perf_counter(), step)

    @property
    def elapsed(self) -> float:
        return perf_counter() - self._origin

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = perf_counter()
        try:
            yield
        finally:
            self.seconds[part] = self.seconds.get(part, 0.0) + perf_counter() - began

    def add(self, episodes: Sequence[Episode]) -> None:
        self._episodes += episodes
        self._recent.extend(episode.total_reward for episode in episodes)
        self.recent_return = sum(self._recent) / len(self._recent)

    def drain(self, step: int) -> dict[str, float]:
        metrics = episode_metrics("train", Score(tuple(self._episodes))) if self._episodes else {}
        metrics.update({f"time/{part}": seconds for part, seconds in self.seconds.items()})
        (then, before), now = self._mark, perf_counter()
        metrics["time/elapsed"] = self.elapsed
        metrics["time/steps_per_second"] = (step - before) / max(now - then, 1e-9)
        self._episodes, self._mark = [], (now, step)
        return metrics

    def state_dict(self) -> State:
        episodes = Score(tuple(self._episodes)).to_json()
        return {"episodes": episodes, "seconds": dict(self.seconds), "elapsed": self.elapsed}

    def load_state_dict(self, state: State, step: int) -> None:
        self._episodes = list(Score.from_json(state["episodes"]).episodes)
        self.seconds.update(state["seconds"])
        self.start(step, state["elapsed"])
