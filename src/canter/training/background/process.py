"""The process behind an ``AsyncCollector``: it holds the envs and a copy of the policy."""

from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

import torch

from canter.core.errors import CanterError, EnvError, UsageError, first_line
from canter.core.launch import WORKER_TIMEOUT
from canter.core.scores import Score
from canter.core.specs import EnvSpec
from canter.envs import EnvSource, make_envs
from canter.policies.policy import Policy
from canter.training.background.steps import Steps, Tape
from canter.training.collector import Collector

Plan = Sequence[tuple[int, bool]]
"""Stretches of steps, each with whether its actions are uniformly random."""
ALIVE = "alive"
"""Sent now and then while it steps."""


class Actor:
    """Its methods are what the other process may ask for."""

    collector: Collector

    def __init__(
        self, connection: Connection, source: EnvSource, settings: Mapping[str, Any]
    ) -> None:
        self.envs: Any = make_envs(source, **settings)
        self._tape = Tape(self.envs.spec, self._show_life)
        self._connection, self._due = connection, 0.0
        self._timeout = settings.get("worker_timeout", WORKER_TIMEOUT)

    def _show_life(self) -> None:
        if monotonic() >= self._due:
            self._due = monotonic() + self._timeout / 4
            self._connection.send(ALIVE)

    def describe(self) -> tuple[EnvSpec, float | None]:
        """Its spec, and how long it may be silent at work. Workers have a timeout of their own."""
        if self.envs.spec.tensor_device or self.envs.spec.game:
            raise UsageError(
                "an env of tensors, or of several agents, cannot collect in the background. Turn "
                "overlap off, or use a Collector."
            )
        return self.envs.spec, None if self.envs.workers else 1.25 * self._timeout

    def ask(self, whom: str, method: str, args: Any, kwargs: Any) -> Any:
        return getattr(getattr(self, whom), method)(*args, **kwargs)

    def adopt(self, policy: Policy) -> None:
        self.collector = Collector(policy, self.envs, self._tape)  # type: ignore[arg-type]

    def explore(self, levels: Any) -> None:
        self.collector.behaviour.exploration.levels = levels  # type: ignore[union-attr]

    def play(
        self, weights: Any, clock: Mapping[str, Any], plan: Plan, episodes: bool
    ) -> tuple[Steps, dict[str, float]]:
        """With ``episodes``, the plan counts those. Also returns the seconds that it took."""
        collector, policy = self.collector, self.collector.policy
        if weights is not None:
            policy.load_weights(weights)
        vars(policy.clock).update(clock)
        collector.seconds = dict.fromkeys(collector.seconds, 0.0)
        if episodes and collector.steps:
            collector.reset()
        unit = "episodes" if episodes else "steps"
        scores = [collector.collect(**{unit: count}, random=random) for count, random in plan]
        ended = tuple(episode for score in scores for episode in score.episodes)
        steps = self._tape.take(Score(ended, policy.clock.step, sum(x.steps for x in scores)))
        if hasattr(policy.rule, "distribution") and not any(random for _, random in plan):
            steps.log_prob = _log_prob(policy, steps)
        if episodes:
            self._tape.cut()
        return steps.whole_episodes() if episodes else steps, collector.seconds


def _log_prob(policy: Policy, steps: Steps) -> Any:
    def rows(array: Any, start: int) -> Any:
        return None if array is None else torch.tensor(array[start : start + chunk]).flatten(0, 1)

    chunk, parts = max(2**22 // (steps.spec.obs.size * steps.spec.n_envs), 1), []
    others = steps.chosen, steps.mask, steps.state[0] if steps.state else None
    with torch.no_grad():
        for start in range(0, len(steps.reward), chunk):
            obs = tuple(rows(leaf, start) for leaf in steps.spec.obs.flatten(steps.obs))
            parts.append(policy.log_prob(obs, *(rows(x, start) for x in others)))
    return torch.cat(parts).view(steps.reward.shape).numpy()


def serve(connection: Connection, source: EnvSource, settings: Mapping[str, Any]) -> None:
    """Answers each request with its result, or with an error."""
    torch.set_num_threads(1)
    actor = None
    try:
        while True:
            method, arguments = connection.recv()
            try:
                actor = actor or Actor(connection, source, settings)
                answer = getattr(actor, method)(*arguments)
            except CanterError as error:
                answer = type(error)(*error.args)
            except Exception as error:
                answer = EnvError(f"the collecting process failed: {first_line(error)}")
            connection.send(answer)
    finally:
        if actor is not None:
            actor.envs.close()
