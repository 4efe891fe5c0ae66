"""Act, step the envs, and store what happened. Legend: N envs, A action scalars."""

import copy
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.core.batches import Episode, Transition
from canter.core.errors import UsageError
from canter.core.protocols import State, VectorEnv
from canter.core.scores import Score
from canter.core.specs import EnvSpec
from canter.policies.acting import check_spaces
from canter.policies.behaviour import Behaviour
from canter.policies.policy import Policy


class Collector:
    """Plays ``policy``, with its exploration, in ``envs``. Episodes run on from call to call."""

    def __init__(
        self, policy: Policy, envs: VectorEnv, buffer: RolloutBuffer | ReplayBuffer | None = None
    ) -> None:
        if not isinstance(policy, Policy):
            raise UsageError(
                f"a collector plays a policy, not a {type(policy).__name__}. Pass learner.policy."
            )
        if not isinstance(getattr(envs, "spec", None), EnvSpec):
            raise UsageError(
                f"a collector cannot step a {type(envs).__name__}. Pass what canter.make_envs "
                "makes of your env."
            )
        check_spaces(policy, envs.spec)
        if buffer is not None and buffer.spec != envs.spec:
            raise UsageError("the buffer was made for other envs. Make it from envs.spec.")
        self.policy, self.envs, self.buffer = policy, envs, buffer
        self.steps = 0
        """All the env steps that this collector has taken, and its like on any other ranks."""
        self.stride = envs.spec.n_envs * policy.clock.ranks
        """The steps that one vector step counts for."""
        self.seconds = {"acting": 0.0, "env": 0.0}
        self.on_episodes: Callable[[Sequence[Episode]], None] | None = None
        self.paused = False
        """Set this, as from a signal handler, to make ``collect`` return after the current step."""
        self.behaviour = Behaviour(
            policy, envs.spec.n_envs, on_device=bool(envs.spec.tensor_device)
        )
        if buffer is not None:
            buffer.reserve_state(policy.state_size)
        self._chosen: Any = None  # [N, A] an action that the envs have not yet taken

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
        self.behaviour.follow_policy()
        n_envs, began = self.envs.spec.n_envs, self.steps
        finished: list[Episode] = []
        if episodes is None:
            while self.steps - began < amount and not self.paused:
                finished += self._step(random)
        else:
            quotas = [len(range(env, int(episodes), n_envs)) for env in range(n_envs)]
            while any(quotas) and not self.paused:
                for episode in self._step(random):
                    if quotas[episode.env]:
                        quotas[episode.env] -= 1
                        finished.append(episode)
        return Score(tuple(finished), self.policy.clock.step, self.steps - began)

    def reset(self) -> None:
        """Abandon the episodes in progress and begin new ones."""
        self.envs.reset()
        self._forget_episodes()

    def metrics(self) -> dict[str, float]:
        return self.behaviour.metrics()

    def state_dict(self) -> State:
        """A copy of all that it takes to go on: the envs, the exploration, and the buffer."""
        buffer = None if self.buffer is None else self.buffer.state_dict()
        return {**copy.deepcopy(self._own_state()), "buffer": buffer}

    def load_state_dict(self, state: State) -> list[str]:
        """Returns the reasons, if any, why the envs could not be restored exactly."""
        if "buffer" not in state or (state["buffer"] is None) != (self.buffer is None):
            raise UsageError(
                "the saved state does not fit this collector. Pass what state_dict() gave on a "
                "collector with the same kind of buffer."
            )
        if self.buffer is not None:
            self.buffer.load_state_dict(state["buffer"])
        return self._load_own_state(state)

    def checkpoint_state(self) -> State:
        """All but a replay's rows, which a checkpoint saves bit by bit."""
        buffer = None if self.buffer is None else self.buffer.checkpoint_state()
        return {**self._own_state(), "buffer": buffer}

    def load_checkpoint_state(self, state: State) -> list[str]:
        if self.buffer is not None:
            self.buffer.load_checkpoint_state(state["buffer"])
        return self._load_own_state(state)

    def _own_state(self) -> State:
        return {
            "steps": self.steps,
            "behaviour": self.behaviour.state_dict(),
            "chosen": self._chosen,
            "envs": self.envs.state_dict(),
        }

    def _load_own_state(self, state: State) -> list[str]:
        self.steps, self._chosen = state["steps"], state["chosen"]
        self.behaviour.load_state_dict(state["behaviour"])
        if reasons := self.envs.load_state_dict(state["envs"]):
            self._forget_episodes()
        return reasons

    def _forget_episodes(self) -> None:
        self._chosen = None
        for env in range(self.envs.spec.n_envs):
            self.behaviour.restart(env)
        if self.buffer is not None:
            self.buffer.cut()

    def _step(self, random: bool) -> Sequence[Episode]:
        spec, began = self.envs.spec, perf_counter()
        if self._chosen is None:
            self._chosen = self.behaviour.choose(self.envs.obs, self.envs.mask, random)
        action = self._chosen
        if spec.tensor_device:
            action = torch.as_tensor(action, device=spec.tensor_device)
        decoded, acted = self.policy.layout.decode(action), perf_counter()
        transition = self.envs.step(decoded)
        self._chosen = None
        self.seconds["acting"] += acted - began
        self.seconds["env"] += perf_counter() - acted
        self.steps += self.stride
        if self.buffer is not None:
            # Only stored steps count as training, so a collector for testing moves no schedule.
            self.policy.clock.step += self.stride
            transition.state = self.behaviour.seen_with
            self.buffer.add(_clipped(transition) if spec.clip_reward else transition, action)
        if transition.episodes:
            for episode in transition.episodes:
                self.behaviour.restart(episode.env)
            if self.on_episodes:
                self.on_episodes(transition.episodes)
        return transition.episodes


def _clipped(transition: Transition) -> Transition:
    reward = transition.reward
    transition.reward = reward.sign() if isinstance(reward, torch.Tensor) else np.sign(reward)
    return transition
