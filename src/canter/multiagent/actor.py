"""Let every agent's player act, step the envs, and hand each learner what happened to it.

Legend: N envs, K agents.
"""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.core.protocols import History, State
from canter.core.seeds import derive
from canter.multiagent.agent_rows import AgentRows, JointAction
from canter.multiagent.controllers import Opponent
from canter.multiagent.learner import MultiAgentLearner, by_learner
from canter.multiagent.matches import scored_by
from canter.multiagent.self_play import SelfPlay
from canter.multiagent.transitions import Students


class GameCollector:
    def __init__(
        self,
        learner: MultiAgentLearner,
        students: Students,
        envs: Any,
        seed: int,
        self_play: SelfPlay | None = None,
    ) -> None:
        self.students, self.envs = students, envs
        self.seconds = {"acting": 0.0, "env": 0.0}
        self.on_episodes: Callable[[Sequence[Episode]], None] | None = None
        self.paused = False
        """Set this, as from a signal handler, to make ``collect`` return after the current step."""
        self._game, n_envs = envs.spec.game, envs.spec.n_envs
        self._engine, self._self_play = learner.engine, self_play
        self._opponents = [
            Opponent(
                role.player, AgentRows(self._game, role.agents, n_envs), derive(seed, role.name)
            )
            for role in learner.policy.roles
            if not role.learned
        ]
        learning = {agent for student in students for agent in student.agents}
        self._learns = np.array([agent in learning for agent in self._game.agents])
        self._joint = JointAction(self._game, n_envs)
        self._chosen = False  # whether the joint action is one that the envs have not yet taken

    def collect(self, until: int) -> None:
        """Step until the run's clock reaches ``until``."""
        if self._self_play and self._self_play.is_empty:
            self.end_round()
            self._draw(range(self.envs.spec.n_envs))
        while self._engine.clock.step < until and not self.paused:
            self._step()

    def end_round(self) -> None:
        """Snapshots are taken only here, so that a pause within a round changes nothing."""
        if self._self_play:
            self._self_play.keep_up(self._engine.clock.step)

    def metrics(self) -> dict[str, float]:
        own = by_learner({student.name: student.metrics() for student in self.students})
        return own | (self._self_play.metrics(self._engine.clock.step) if self._self_play else {})

    @property
    def histories(self) -> dict[str, History]:
        return {
            f"{name}-{number}": history
            for number, student in enumerate(self.students)
            for name, history in student.buffer.histories.items()
        }

    def checkpoint_state(self) -> State:
        return {
            "students": [student.state_dict() for student in self.students],
            "opponents": [mover.state_dict() for mover in self._opponents],
            "self_play": self._self_play and self._self_play.state_dict(),
            "chosen": self._chosen,
            "action": list(self._joint.leaves),
            "envs": self.envs.state_dict(),
        }

    def load_checkpoint_state(self, state: State) -> list[str]:
        """Returns the reasons, if any, why the envs could not be restored exactly."""
        parts: list[Any] = [*self.students, *self._opponents]
        for part, stored in zip(parts, state["students"] + state["opponents"], strict=True):
            part.load_state_dict(stored)
        if self._self_play:
            self._self_play.load_state_dict(state["self_play"])
        self._chosen = state["chosen"]
        for leaf, stored in zip(self._joint.leaves, state["action"], strict=True):
            leaf[...] = stored
        if reasons := self.envs.load_state_dict(state["envs"]):
            self._chosen = False
            for student in self.students:
                student.abandon()
            self._restart(np.ones((self.envs.spec.n_envs, len(self._learns)), bool))
        return reasons

    def _choose(self) -> None:
        scene, step = self._game.split(self.envs.obs), self._engine.clock.step
        moving = scene.acting
        if self._self_play:
            self._self_play.move(scene, self._joint)
            moving = moving & ~self._self_play.past
        for student in self.students:
            random = step < getattr(student.algorithm, "random_steps", 0)
            student.move(scene, moving, self._joint, random)
        for mover in self._opponents:
            mover.move(scene, moving, self._joint)

    def _step(self) -> None:
        began = perf_counter()
        if not self._chosen:
            self._choose()
            self._chosen = True
        acted = perf_counter()
        step = self.envs.step(self._joint.leaves)
        self._chosen = False
        self.seconds["acting"] += acted - began
        self.seconds["env"] += perf_counter() - acted
        self._engine.advance(self.envs.spec.n_envs)
        after = self._game.split(step.next_obs)
        for student in self.students:
            student.record(step, after)
        if self._opponents or self._self_play:
            over = (step.terminated | step.truncated)[:, None]
            self._restart(after.terminated | after.truncated | over)
        if step.episodes:
            if self.on_episodes:
                self.on_episodes([self._scored(episode) for episode in step.episodes])
            self._draw([episode.env for episode in step.episodes])

    def _restart(self, ended: Any) -> None:
        if ended.any():
            for mover in self._opponents:
                mover.restart(ended)
            if self._self_play:
                self._self_play.restart(ended)

    def _draw(self, envs: Sequence[int]) -> None:
        if self._self_play:
            for env in envs:
                self._self_play.draw(env)

    def _scored(self, episode: Episode) -> Episode:
        """An episode's return is that of the agents that learned from it."""
        own = self._learns & ~self._self_play.past[episode.env] if self._self_play else self._learns
        return scored_by(episode, [self._game.agents[k] for k in np.flatnonzero(own)])
