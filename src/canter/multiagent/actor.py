"""The actor of a game: the controllers of all its agents. Legend: N envs, K agents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.batches import Decision, Episode, Transition
from canter.core.protocols import State
from canter.core.seeds import derive
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.multiagent.agent_rows import AgentRows, JointAction
from canter.multiagent.controllers import Controller, LearningController, Opponent
from canter.multiagent.learner import by_learner
from canter.multiagent.matches import scored_by
from canter.multiagent.policy import MultiAgentPolicy, Role
from canter.multiagent.self_play import SelfPlay
from canter.policies.policy import Policy


@dataclass(frozen=True)
class Lineup:
    """All that an actor needs beside the policy, so that another process can make one."""

    learners: Mapping[str, Mapping[str, int]]
    """By each learner's name, its roles, and the seed that each explores with."""
    seed: int
    self_play: Mapping[str, Any] | None = None
    """The settings of ``SelfPlay``."""


class MultiAgentActor:
    def __init__(self, lineup: Lineup, policy: MultiAgentPolicy, spec: EnvSpec) -> None:
        assert spec.game is not None
        game, n_envs, self.clock = spec.game, spec.n_envs, policy.clock
        learned = {role.name: role for role in policy.roles if role.learned}

        def rows_of(role: Role) -> AgentRows:
            return AgentRows(game, role.agents, n_envs, role.player)

        self._learners = {
            name: [
                LearningController(learned[role].player, rows_of(learned[role]), seed)
                for role, seed in roles.items()
            ]
            for name, roles in lineup.learners.items()
        }
        self._learning = [each for own in self._learners.values() for each in own]
        seed = derive(lineup.seed, "opponents")
        self._opponents = [
            Opponent(role.player, rows_of(role), derive(seed, role.name))
            for role in policy.roles
            if not role.learned
        ]
        self._self_play = None
        if lineup.self_play:
            seed = derive(lineup.seed, "self_play")
            self._self_play = SelfPlay([*learned.values()], game, n_envs, seed, **lineup.self_play)
        self._paid: list[Any] = []  # as a rule, no memory sees rewards
        if any(isinstance(x.player, Policy) and x.player.sees_reward for x in policy.roles):
            self._paid = [*self._learning, *self._opponents, *filter(None, [self._self_play])]
        self._game, self._n_envs = game, n_envs
        self._learns = np.isin(game.agents, [x for role in learned.values() for x in role.agents])
        self._joint = JointAction(game, n_envs)
        self._chosen = False  # whether the joint action is one that the envs have not yet taken

    def start_round(self) -> None:
        if self._self_play and self._self_play.is_empty:
            self.end_round()
            for env in range(self._n_envs):
                self._self_play.draw(env)

    def act(self, obs: Leaves, mask: Any, random_steps: Sequence[float]) -> Leaves:
        if not self._chosen:
            scene = self._game.split(obs)
            moving = scene.acting
            if self._self_play:
                self._self_play.move(scene, self._joint)
                moving = moving & ~self._self_play.past
            for own, until in zip(self._learners.values(), random_steps, strict=True):
                for controller in own:
                    controller.move(scene, moving, self._joint, self.clock.step < until)
            for opponent in self._opponents:
                opponent.move(scene, moving, self._joint)
            self._chosen = True
        return self._joint.leaves

    def observe(self, step: Transition) -> Sequence[Decision]:
        """It also makes each episode's return that of the agents that learned from it."""
        self._chosen = False
        decisions = [own[0].decision() for own in self._learners.values()]
        after, over = self._game.split(step.next_obs), step.terminated | step.truncated
        if step.alive is not None:
            over = over | ~step.alive
        for player in self._paid:
            player.pay(after.reward)
        self._restart(after.terminated | after.truncated | over[:, None])
        step.episodes = [self._scored(episode) for episode in step.episodes]
        if self._self_play:
            for episode in step.episodes:
                self._self_play.draw(episode.env)
        return decisions

    def end_round(self) -> None:
        """Snapshots are taken only here, so that a pause within a round changes nothing."""
        if self._self_play:
            self._self_play.keep_up(self.clock.step)

    def restart(self) -> None:
        self._chosen = False
        self._restart(np.ones((self._n_envs, len(self._learns)), bool))

    def view(self, learner: int, obs: Leaves, mask: Any) -> tuple[Policy, Leaves, Any]:
        (controller,), scene = [*self._learners.values()][learner], self._game.split(obs)
        return controller.policy, controller.rows.obs(scene), controller.rows.mask(scene)

    def metrics(self) -> dict[str, float]:
        own = by_learner({name: x[0].behaviour.metrics() for name, x in self._learners.items()})
        return own | (self._self_play.metrics(self.clock.step) if self._self_play else {})

    def state_dict(self) -> State:
        return {
            "learning": [controller.state_dict() for controller in self._learning],
            "opponents": [opponent.state_dict() for opponent in self._opponents],
            "self_play": self._self_play and self._self_play.state_dict(),
            "chosen": self._chosen,
            "action": list(self._joint.leaves),
        }

    def load_state_dict(self, state: State) -> None:
        controllers: list[Controller | LearningController] = [*self._learning, *self._opponents]
        for each, own in zip(controllers, state["learning"] + state["opponents"], strict=True):
            each.load_state_dict(own)
        if self._self_play:
            self._self_play.load_state_dict(state["self_play"])
        self._chosen = state["chosen"]
        for leaf, stored in zip(self._joint.leaves, state["action"], strict=True):
            leaf[...] = stored

    def _restart(self, ended: Any) -> None:
        if ended.any():
            for controller in self._learning:
                controller.restart(ended)
            for opponent in self._opponents:
                opponent.restart(ended)
            if self._self_play:
                self._self_play.restart(ended)

    def _scored(self, episode: Episode) -> Episode:
        own = self._learns & ~self._self_play.past[episode.env] if self._self_play else self._learns
        return scored_by(episode, [self._game.agents[k] for k in np.flatnonzero(own)])
