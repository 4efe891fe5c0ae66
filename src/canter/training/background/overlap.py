"""Collecting the next round while a trainer learns from the last."""

import math
from collections.abc import Sequence
from typing import Any

from canter.policies.policy import Policy
from canter.training.background.async_collector import AsyncCollector


class Overlap:
    """An ``AsyncCollector`` in a trainer's hands. Between rounds it is always at rest."""

    def __init__(self, policy: Policy, envs: AsyncCollector, buffer: Any) -> None:
        self.policy, self.envs, self.buffer = policy, envs, buffer
        self.stride = envs.spec.n_envs * policy.clock.ranks
        self.on_episodes: Any = None
        self.paused = False
        """Not heeded: a round that has begun is finished."""
        buffer.reserve_state(policy.state_size)
        envs.push(policy)

    @property
    def seconds(self) -> dict[str, float]:
        return self.envs.seconds

    @seconds.setter
    def seconds(self, seconds: dict[str, float]) -> None:
        self.envs.seconds = seconds

    def start(self, ends: Sequence[tuple[int, bool]]) -> None:
        """Set off for each of those steps in turn, some at random."""
        step, plan = self.policy.clock.step, []
        for end, random in ends:
            if step < end:
                plan.append((end - step, random))
                step += math.ceil((end - step) / self.stride) * self.stride
        self.envs.push(self.policy)
        self.envs.start_plan(plan)

    def finish(self) -> None:
        clock = self.policy.clock
        began, steps = clock.step, self.envs.wait()
        steps.add_to(self.buffer)
        for row, episodes in enumerate(steps.endings or (), 1):
            if episodes:
                self.on_episodes(episodes, began + row * self.stride)

    def metrics(self) -> dict[str, float]:
        return self.envs.ask("collector", "metrics")

    def checkpoint_state(self) -> dict[str, Any]:
        actor = self.envs.ask("collector", "checkpoint_state")
        return {"actor": actor, "buffer": self.buffer.checkpoint_state()}

    def load_checkpoint_state(self, state: dict[str, Any]) -> list[str]:
        self.buffer.load_checkpoint_state(state["buffer"])
        return self.envs.ask("collector", "load_checkpoint_state", state["actor"])
