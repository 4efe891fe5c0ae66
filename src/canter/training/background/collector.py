"""The collector of a run with overlap: it takes the next round while the learners update."""

from collections.abc import Callable, Sequence

from canter.core.protocols import Actor, State
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.policy import Policy
from canter.training.background.async_collector import AsyncCollector
from canter.training.collector import Router


class BackgroundCollector:
    """Between rounds it is always at rest. ``lagging`` numbers the on-policy learners."""

    def __init__(
        self,
        make_actor: Callable[..., Actor],
        policy: Policy | MultiAgentPolicy,
        envs: AsyncCollector,
        router: Router,
        lagging: Sequence[int],
    ) -> None:
        self.envs, self.router, self._lagging = envs, router, lagging
        self.seconds: dict[str, float] = {}
        self.paused = False
        """Not heeded: a round that has begun is finished."""
        envs.adopt(make_actor, policy)

    def start(self, end: int, random_steps: Sequence[float]) -> bool:
        self.envs.take_weights()
        self.envs.begin("collect_until", end, random_steps, self._lagging)
        return True

    def finish(self) -> None:
        steps, seconds = self.envs.receive()
        for name, spent in seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + spent
        for step, decisions in steps.rows():
            self.router.add(step, decisions)

    def metrics(self) -> dict[str, float]:
        return self.envs.ask("collector", "metrics")

    def checkpoint_state(self) -> State:
        return self.envs.ask("collector", "checkpoint_state")

    def load_checkpoint_state(self, state: State) -> list[str]:
        if reasons := self.envs.ask("collector", "load_checkpoint_state", state):
            self.router.cut()
        return reasons
