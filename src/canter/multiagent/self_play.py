"""A pool of the learners' past selves, and who plays whom in each episode.

Legend: N envs, K agents.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.seeds import derive, stream
from canter.core.specs import Game, Scene
from canter.multiagent.agent_rows import AgentRows, JointAction
from canter.multiagent.controllers import Controller
from canter.multiagent.policy import Role


class SelfPlay:
    """In a ``share`` of the episodes, the learners take one side and a snapshot takes the others.

    The first snapshot stays for good. Once the pool is full, each new one replaces another at
    random, so the recent past is dense and the distant past thin.
    """

    def __init__(
        self,
        roles: Sequence[Role],
        game: Game,
        n_envs: int,
        seed: int,
        *,
        size: int,
        every: int,
        share: float,
    ) -> None:
        learned = {agent for role in roles for agent in role.agents}
        self._learned = np.array([agent in learned for agent in game.agents])
        sides = [np.isin(game.agents, agents) & self._learned for agents in game.sides.values()]
        self._sides = [side for side in sides if side.any()]
        if len(self._sides) < 2:
            raise UsageError(
                "self_play needs learning agents on two sides of the game, and there is one. "
                "Leave it out, or leave the fixed opponents out of policies."
            )
        self._policies = [role.player for role in roles]
        self._pool = [copy.deepcopy(self._policies) for _ in range(size)]
        self._controllers = [
            [
                Controller(
                    policy,
                    AgentRows(game, role.agents, n_envs, policy),
                    derive(seed, slot, role.name),
                    True,
                )
                for role, policy in zip(roles, snapshot, strict=True)
            ]
            for slot, snapshot in enumerate(self._pool)
        ]
        self._every, self._share = every, share
        self._rng = stream(seed, "matchmaking")
        self._taken_at: list[int] = []  # the step of each snapshot in the pool
        self._slots = np.zeros(n_envs, np.int64)
        self.past = np.zeros((n_envs, len(game.agents)), bool)
        """[N, K] Which agents a snapshot plays in the episodes in progress."""

    @property
    def is_empty(self) -> bool:
        return not self._taken_at

    def keep_up(self, step: int) -> None:
        """Take a snapshot if one is due."""
        taken = self._taken_at
        if taken and step // self._every == max(taken) // self._every:
            return
        if len(taken) < len(self._pool):
            slot = len(taken)
            taken.append(step)
        else:
            slot = int(self._rng.integers(len(taken) > 1, len(taken)))
            taken[slot] = step
        for old, new in zip(self._pool[slot], self._policies, strict=True):
            old.load_state_dict(new.state_dict())
            old.clock.step, old.clock.budget = step, new.clock.budget

    def draw(self, env: int) -> None:
        """Decide who plays the episode that begins in that env."""
        chance, side, slot = self._rng.random(3).tolist()
        self.past[env] = False
        if chance < self._share:
            self.past[env] = self._learned & ~self._sides[int(side * len(self._sides))]
            self._slots[env] = int(slot * len(self._taken_at))

    def move(self, scene: Scene, joint: JointAction) -> None:
        moving = scene.acting & self.past
        for slot in np.unique(self._slots[moving.any(1)]).tolist():
            for controller in self._controllers[slot]:
                controller.move(scene, moving & (self._slots == slot)[:, None], joint)

    def pay(self, reward: Any) -> None:
        for controllers in self._controllers:
            for controller in controllers:
                controller.pay(reward)

    def restart(self, ended: Any) -> None:
        ended = ended & self.past
        for slot in np.unique(self._slots[ended.any(1)]).tolist():
            for controller in self._controllers[slot]:
                controller.restart(ended & (self._slots == slot)[:, None])

    def metrics(self, step: int) -> dict[str, float]:
        ages = [step - taken for taken in self._taken_at] or [0]
        return {"self_play/snapshots": len(self._taken_at), "self_play/age": sum(ages) / len(ages)}

    def state_dict(self) -> State:
        return {
            "pool": [[dict(policy.state_dict()) for policy in each] for each in self._pool],
            "budgets": [each[0].clock.budget for each in self._pool],
            "movers": [
                [controller.state_dict() for controller in controllers]
                for controllers in self._controllers
            ],
            "rng": self._rng.bit_generator.state,
            "taken_at": list(self._taken_at),
            "slots": self._slots,
            "past": self.past,
        }

    def load_state_dict(self, state: State) -> None:
        self._rng.bit_generator.state, self._taken_at = state["rng"], list(state["taken_at"])
        self._slots[...], self.past[...] = state["slots"], state["past"]
        for slot, step in enumerate(self._taken_at):
            for number, policy in enumerate(self._pool[slot]):
                policy.load_weights(state["pool"][slot][number])
                policy.clock.step, policy.clock.budget = step, state["budgets"][slot]
                self._controllers[slot][number].load_state_dict(state["movers"][slot][number])
