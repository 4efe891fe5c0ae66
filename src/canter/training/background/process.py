"""What lives in the collecting process: the envs, a copy of the policy, and a ``Collector``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from canter.core.batches import Decision, Transition, each_array
from canter.core.launch import WORKER_TIMEOUT
from canter.core.protocols import Actor
from canter.core.scores import Score
from canter.core.specs import EnvSpec
from canter.envs import EnvSource, make_envs
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.policy import Policy
from canter.processes.remote import KeepAlive
from canter.training.background.steps import Steps, copied, stacked
from canter.training.collector import Router
from canter.training.native.collector import collector_for

Result = tuple[Steps, dict[str, float]]
"""With the seconds that were spent on acting and in the envs."""


class Tape(Router):
    """Keeps the steps, for the learners' process to route."""

    def __init__(self, actor: Actor, keep_alive: KeepAlive) -> None:
        super().__init__(actor.clock, ())
        self._keep_alive, self.takes_blocks = keep_alive, False
        self.rows: list[Any] = []
        self.endings: list[Any] = []
        self.follows_on = True

    def add(self, step: Transition, decisions: Sequence[Decision]) -> None:
        super().add(step, decisions)
        self.rows.append(copied(step, decisions))
        self.endings.append(tuple(step.episodes))
        self._keep_alive()

    def cut(self) -> None:
        self.follows_on = False


class CollectingProcess:
    """Its methods are what the other process may ask for."""

    def __init__(self, source: EnvSource, settings: Mapping[str, Any]) -> None:
        torch.set_num_threads(1)
        self.envs = make_envs(source, **settings)
        self.close = self.envs.close
        self._timeout = settings.get("worker_timeout", WORKER_TIMEOUT)
        self._has_played = False

    def describe(self) -> tuple[EnvSpec, float | None]:
        """Its spec, and how long it may be silent at work. Workers have a timeout of their own."""
        return self.envs.spec, None if self.envs.workers else 1.25 * self._timeout

    def ask(self, whom: str, method: str, args: Any, kwargs: Any) -> Any:
        return getattr(getattr(self, whom), method)(*args, **kwargs)

    def adopt(self, make_actor: Callable[..., Any], policy: Policy | MultiAgentPolicy) -> None:
        self._policy, self._actor = policy, make_actor(policy, self.envs.spec)
        self._tape = Tape(self._actor, KeepAlive(self._timeout / 4))
        self.collector = collector_for(self._actor, self.envs, self._tape)

    def explore(self, levels: Any) -> None:
        self._actor.behaviour.exploration.levels = levels

    def play(self, weights: Any, clock: Mapping[str, int], method: str, *arguments: Any) -> Result:
        if weights is not None:
            self._policy.load_weights(weights)
        vars(self._policy.clock).update(clock)
        self.collector.seconds.clear()
        return getattr(self, method)(*arguments), dict(self.collector.seconds)

    def collect_until(self, end: int, random_steps: Sequence[float], lagging: list[int]) -> Steps:
        self._actor.start_round()
        self.collector.finish()  # the round before, now that its updates have come
        self.collector.start(end, random_steps)
        return self._take(Score(()), lagging)

    def collect(self, steps: int | None, episodes: int | None, random: bool) -> Steps:
        if episodes and self._has_played:
            self.collector.reset()
        self._has_played = True
        score = self.collector.collect(steps, episodes=episodes, random=random)
        has_log_prob = hasattr(self._actor.policy.rule, "distribution") and not random
        taken = self._take(score, [0] * has_log_prob)
        if not episodes:
            return taken
        self._tape.cut()
        return taken.whole_episodes()

    def _take(self, score: Score, lagging: Sequence[int]) -> Steps:
        tape = self._tape
        steps = stacked(tape.rows, self.envs.spec, score, tape.endings, tape.follows_on)
        tape.rows, tape.endings, tape.follows_on = [], [], True
        for learner in lagging:
            log_prob = self._log_prob(learner, steps)
            steps.decisions[learner] = steps.decisions[learner]._replace(log_prob=log_prob)
        return steps

    @torch.no_grad()
    def _log_prob(self, learner: int, steps: Steps) -> Any:
        spec, (action, state, *_) = steps.spec, steps.decisions[learner]
        columns = spec.obs.flatten(steps.obs), steps.mask, action, state[0] if state else None
        chunk, parts = max(2**22 // (spec.obs.size * spec.n_envs), 1), []
        for start in range(0, len(action), chunk):
            obs, mask, taken, before = each_array(
                lambda x, start=start: torch.tensor(x[start : start + chunk]).flatten(0, 1), columns
            )
            policy, obs, mask = self._actor.view(learner, obs, mask)
            parts.append(policy.log_prob(obs, taken, mask, before))
        return torch.cat(parts).view(action.shape[:2]).numpy()
