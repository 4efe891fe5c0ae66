"""Act, step the envs, and hand on what happened."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from canter.core.batches import Block, Decision, Episode, Transition, host_copy
from canter.core.errors import UsageError
from canter.core.protocols import Actor, BlockWriter, State, VectorEnv, Writer
from canter.core.schedules import Clock
from canter.core.scores import Score
from canter.core.specs import EnvSpec
from canter.engine.undisturbed import undisturbed
from canter.policies.actor import PolicyActor
from canter.policies.policy import Policy
from canter.policies.protocols import Buffer


class Router:
    """Counts each step on the run's clock, and gives it to each learner's writer."""

    def __init__(self, clock: Clock, writers: Sequence[Writer]) -> None:
        self.clock, self.writers = clock, writers
        self.listener: Callable[[Sequence[Episode], Mapping[str, Any]], None] | None = None
        """Hears the episodes and the step keys of each step that has either."""
        self.takes_blocks = all(isinstance(writer, BlockWriter) for writer in writers)
        """If not, ``add_block`` hands each step to ``add``."""

    def add(self, step: Transition, decisions: Sequence[Decision]) -> None:
        clock, writers = self.clock, self.writers
        clock.step += len(step.reward) * clock.ranks
        if len(writers) == 1:
            writers[0].add(step, decisions[0])
        else:
            for writer, decision in zip(writers, decisions, strict=False):
                writer.add(step, decision)
        if (step.episodes or step.extras) and self.listener:
            self.listener(step.episodes, step.extras)

    def add_block(self, block: Block, decisions: Sequence[Decision]) -> None:
        """Has the effect of ``add`` on each of its steps, of which there is at least one."""
        if not self.takes_blocks:
            for step, decided in block.steps(decisions):
                self.add(step, decided)
            return
        for writer, decision in zip(self.writers, decisions, strict=False):
            writer.add_block(block, decision)  # type: ignore[attr-defined]
        clock = self.clock
        began, stride = clock.step, block.reward.shape[1] * clock.ranks
        if self.listener and (block.episodes or block.extras):
            extras = {name: host_copy(x[: block.count]) for name, x in block.extras.items()}
            for row in range(block.count) if extras else block.episodes:
                clock.step = began + (row + 1) * stride
                self.listener(block.episodes.get(row, ()), {k: x[row] for k, x in extras.items()})
        clock.step = began + block.count * stride

    def cut(self) -> None:
        for writer in self.writers:
            writer.cut()


class Collector:
    """Plays ``policy``, with its exploration, in ``envs``. Episodes run on from call to call."""

    def __init__(self, policy: Policy, envs: VectorEnv, buffer: Buffer | None = None) -> None:
        if not isinstance(policy, Policy):
            raise UsageError(
                f"a collector plays a policy, not a {type(policy).__name__}. Pass learner.policy."
            )
        if not isinstance(getattr(envs, "spec", None), EnvSpec):
            raise UsageError(
                f"a collector cannot step a {type(envs).__name__}. Pass what canter.make_envs "
                "makes of your env."
            )
        if (times := policy.spec.action_repeat) != envs.spec.action_repeat:
            raise UsageError(f"the policy has action_repeat={times}. Make its envs with that too.")
        actor = PolicyActor(policy, envs.spec)
        if buffer is None:  # only stored steps count as training, so this moves no schedule
            router = Router(Clock(ranks=policy.clock.ranks), ())
        elif buffer.spec == envs.spec:
            buffer.reserve_state(policy.state_size)
            router = Router(policy.clock, [buffer])
        else:
            raise UsageError("the buffer was made for other envs. Make it from envs.spec.")
        self.policy, self.buffer = policy, buffer
        self._wire(actor, envs, router)

    @classmethod
    def of(cls, actor: Actor, envs: VectorEnv, router: Router) -> "Collector":
        """For any actor, and any number of learners."""
        collector = cls.__new__(cls)
        collector._wire(actor, envs, router)
        return collector

    def _wire(self, actor: Actor, envs: VectorEnv, router: Router) -> None:
        self.actor, self.envs, self.router = actor, envs, router
        self.seconds: dict[str, float] = defaultdict(float)
        self.paused = False
        """Set this, as from a signal handler, to stop collecting after the current step."""

    def collect(
        self, steps: int | None = None, *, episodes: int | None = None, random: bool = False
    ) -> Score:
        """Take ``steps``, rounded up to whole vector steps, or finish ``episodes``.

        Episodes are shared out among the envs beforehand, so that short ones are not favoured, and
        exactly that many are returned. All envs step until the last is done, and all their steps
        go into the buffer. ``random`` acts uniformly over the legal actions.
        """
        amount = episodes if steps is None else steps
        if (steps is None) == (episodes is None) or amount is None or amount < 0:
            raise UsageError("collect takes steps= or episodes=, one of them, and at least 0.")
        self._start_round()
        clock, n_envs = self.router.clock, self.envs.spec.n_envs
        began, random_steps = clock.step, [math.inf if random else 0]
        finished: list[Episode] = []
        if episodes is not None:
            quotas = [len(range(env, int(episodes), n_envs)) for env in range(n_envs)]
            with undisturbed():
                while any(quotas) and not self.paused:
                    for episode in self._step(random_steps):
                        if quotas[episode.env]:
                            quotas[episode.env] -= 1
                            finished.append(episode)
        elif amount > n_envs:
            with undisturbed():
                while clock.step - began < amount and not self.paused:
                    finished += self._step(random_steps)
        elif amount and not self.paused:
            finished += self._step(random_steps)
        return Score(tuple(finished), self.actor.clock.step, clock.step - began)

    def start(self, end: int, random_steps: Sequence[float]) -> bool:
        self._start_round()
        clock = self.router.clock
        while clock.step < end and not self.paused:
            self._step(random_steps)
        return clock.step >= end

    def _start_round(self) -> None:
        if not self.envs.take_back():
            self.reset()
        self.actor.start_round()

    def finish(self) -> None:
        self.actor.end_round()

    def _step(self, random_steps: Sequence[float]) -> Sequence[Episode]:
        envs, actor, seconds = self.envs, self.actor, self.seconds
        began = perf_counter()
        action = actor.act(envs.obs, envs.mask, random_steps)
        acted = perf_counter()
        step = envs.step(action)
        seconds["acting"] += acted - began
        seconds["env"] += perf_counter() - acted
        decisions = actor.observe(step)
        if envs.spec.clip_reward:
            reward = step.reward
            step.reward = reward.sign() if isinstance(reward, torch.Tensor) else np.sign(reward)
        self.router.add(step, decisions)
        return step.episodes

    def reset(self) -> None:
        """Abandon the episodes in progress and begin new ones."""
        self.envs.reset()
        self._forget_episodes()

    def _forget_episodes(self) -> None:
        self.actor.restart()
        self.router.cut()

    def metrics(self) -> dict[str, float]:
        return self.actor.metrics() | self.envs.metrics()

    def state_dict(self) -> State:
        """A copy of all that it takes to go on: the envs, the exploration, and the buffer."""
        buffer = None if self.buffer is None else self.buffer.state_dict()
        return {**copy.deepcopy(self.checkpoint_state()), "buffer": buffer}

    def load_state_dict(self, state: State) -> list[str]:
        """Returns the reasons, if any, why the envs could not be restored exactly."""
        if "buffer" not in state or (state["buffer"] is None) != (self.buffer is None):
            raise UsageError(
                "the saved state does not fit this collector. Pass what state_dict() gave on a "
                "collector with the same kind of buffer."
            )
        if self.buffer is not None:
            self.buffer.load_state_dict(state["buffer"])
        return self.load_checkpoint_state(state)

    def checkpoint_state(self) -> State:
        return {**self.actor.state_dict(), "envs": self.envs.state_dict()}

    def load_checkpoint_state(self, state: State) -> list[str]:
        self.actor.load_state_dict(state)
        if reasons := self.envs.load_state_dict(state["envs"]):
            self._forget_episodes()
        return reasons
