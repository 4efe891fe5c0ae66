"""What an offline run has in place of collecting, and of an env to be scored in."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from canter.core.protocols import State
from canter.core.schedules import Clock
from canter.core.seeds import stream
from canter.datasets.dataset import Dataset
from canter.multiagent.learner import by_learner
from canter.training.collector import Router
from canter.training.loop import Trainee

HOLDOUT = 0.1
HELD_OUT_BATCHES = 16


class NoCollector:
    """A round is one step, in which each learner updates once."""

    envs = None

    def __init__(self, clock: Clock) -> None:
        self.router, self.paused = Router(clock, ()), False
        self.seconds: dict[str, float] = defaultdict(float)

    def start(self, end: int, random_steps: Sequence[float]) -> bool:
        return True

    def finish(self) -> None:
        self.router.clock.step += 1

    def metrics(self) -> dict[str, float]:
        return {}

    def checkpoint_state(self) -> State:
        return {}

    def load_checkpoint_state(self, state: State) -> list[str]:
        return []


class HeldOut:
    """Takes a ``share`` of each trainee's dataset. By default, only if nothing else scores."""

    def __init__(self, trainees: Sequence[Trainee], share: float | None, is_scored: bool) -> None:
        self._parts: list[tuple[Trainee, Dataset]] = []
        for trainee in trainees:
            if isinstance(data := trainee.data, Dataset):
                usual = HOLDOUT if not is_scored and len(data) >= 100 else 0.0
                if own := usual if share is None else share:
                    trainee.data, held_out = data.split(own, stream(0, "holdout"))
                    self._parts.append((trainee, held_out))

    def losses(self) -> dict[str, float]:
        found = {}
        for trainee, data in self._parts:
            if (engine := trainee.learner.engine).updates:
                means = engine.rehearse(partial(trainee.learner.update, data), HELD_OUT_BATCHES)
                losses = {f"holdout/{k}": x for k, x in means.items() if k.startswith("loss/")}
                found[trainee.name] = losses
        return by_learner(found)
