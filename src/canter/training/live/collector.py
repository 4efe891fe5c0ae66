"""The collector of a live agent: it takes one call at a time, and pauses when it has none."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from canter.core.batches import Episode
from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.specs import EnvSpec
from canter.envs.step_keys import StepKeys, StepSums
from canter.training.collector import Router
from canter.training.live.actor import LiveActor
from canter.training.live.sequencer import Sequencer
from canter.training.live.steps import Call, Step
from canter.training.live.streams import Streams, Trajectory


class CallersEnvs:
    """All that a run knows of them is their spaces."""

    source = None

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec

    def seeds_used(self, seeds: Sequence[int]) -> list[int]:
        return []

    def call(self, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("a live agent has no envs to call. Reach your system directly.")

    def set_attr(self, name: str, value: Any) -> None:
        self.call(name)

    def close(self) -> None:
        pass


class LiveCollector:
    """A step counts once its reward is in, though it may reach the buffer later."""

    def __init__(
        self, envs: CallersEnvs, actor: LiveActor, sequencer: Sequencer, step_keys: Sequence[str]
    ) -> None:
        self.envs, self.actor, self._sequencer = envs, actor, sequencer
        self.router, self.paused = Router(actor.policy.clock, ()), False
        self.seconds: dict[str, float] = defaultdict(float)
        self.streams = Streams(actor.layout)
        self.sums = StepSums(StepKeys(step_keys), envs.spec, 1, ())
        self.call: Call | None = None
        """The next to take."""

    def start(self, end: int, random_steps: Sequence[float]) -> bool:
        clock, call, self.call = self.router.clock, self.call, None
        if call is not None:
            self._take(call)
        is_last = clock.step == clock.budget
        self._sequencer.write(clock.step, is_last)
        # Steps that wait fill no rollout, so there the step at which one is due is not known.
        return is_last or (self._sequencer.is_full if self.actor.on_policy else clock.step >= end)

    def _take(self, call: Call) -> None:
        paid, complete, closed = self.streams.apply(call)
        if call.has_mask:
            self.actor.require_masks()
        if paid is not None:
            self._count(paid, closed)
        if complete is not None:
            self._sequencer.add(complete)
        if closed is not None:
            self._sequencer.close(closed.latest.episode)

    def _count(self, step: Step, closed: Trajectory | None) -> None:
        self.router.clock.step += 1
        # Its sums are those of one episode at a time, so this only has it name the columns.
        names = self.sums.add(dict.fromkeys(step.extras, 0.0))
        step.extras = {name: step.extras.get(name, 0.0) for name in names}
        episodes = [self._episode(closed)] if closed and closed.is_whole else []
        if (episodes or names) and self.router.listener:
            self.router.listener(episodes, {k: np.array([x]) for k, x in step.extras.items()})

    def _episode(self, ended: Trajectory) -> Episode:
        self.sums.add(ended.sums)
        (sums, summed), length = self.sums.end(0), ended.latest.index + 1
        env = ended.key if isinstance(ended.key, int) else 0
        return Episode(env, ended.total_reward, length, info=ended.info | sums, summed=summed)

    def finish(self) -> None:
        pass

    def metrics(self) -> dict[str, float]:
        return self.actor.behaviour.metrics()

    def checkpoint_state(self) -> State:
        return {
            "behaviour": self.actor.behaviour.state_dict(),
            "streams": self.streams.state_dict(),
            "sequencer": self._sequencer.state_dict(),
            "sums": self.sums.state_dict(),
        }

    def load_checkpoint_state(self, state: State) -> list[str]:
        self.actor.behaviour.load_state_dict(state["behaviour"])
        self.streams.load_state_dict(state["streams"])
        self._sequencer.load_state_dict(state["sequencer"])
        self.sums.load_state_dict(state["sums"])
        if self.streams.has_masks:
            self.actor.require_masks()
        return []
