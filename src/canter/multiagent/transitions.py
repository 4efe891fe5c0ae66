"""A learner in its seats of a game: how it acts there, and what it is given to learn from.

Legend: N envs, K agents, G agents in a learner's seats, C = N * G columns of its buffer.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.core.batches import Episode, Transition
from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.seeds import derive
from canter.core.spaces import Leaves
from canter.core.specs import AgentGroup, Game, Scene, listed
from canter.multiagent import central_critic as central
from canter.multiagent.agent_rows import AgentRows, JointAction
from canter.multiagent.critic_inputs import Views
from canter.multiagent.policy import Role
from canter.multiagent.rivalry import Usual
from canter.policies.behaviour import Behaviour
from canter.storage.migrations import with_shared_states

CONTESTS = 5
"""After this many episodes in which its agents' returns cancel, a team is known to be none."""


class Independent:
    """Agents that share one ordinary learner. Each of them, in each env, is a column of its buffer.

    A transition runs from an agent's move to its next turn or its end, with all the reward paid in
    between. Until then it is held here, and its column's rows are idle.
    """

    def __init__(
        self,
        algorithm: Any,
        name: str,
        group: AgentGroup,
        envs: Any,
        seed: int,
        **setup: Any,
    ) -> None:
        """``setup`` goes to ``algorithm.build``."""
        game = envs.spec.game
        self.name, self.algorithm, self.agents = name, algorithm, group.agents
        self._seats = seats = AgentRows(game, group.agents, envs.spec.n_envs)
        self._is_central = algorithm.needs.view == "central"
        spec = own = dataclasses.replace(group.spec, n_envs=seats.count)
        if self._is_central:
            spec = central.widened(own, game.overview, len(group.agents))
        self.learner = algorithm.build(spec, seed, **setup)
        spacing, policy = len(game.agents) if game.turn_based else 1, self.learner.policy
        self.buffer = algorithm.make_buffer(spec, setup["device"], None, spacing)
        self.buffer.reserve_state(policy.state_size)
        if self._is_central:
            policy = central.narrowed(policy, own, algorithm.encoder, algorithm.actor_keys)
        self._behaviour = Behaviour(policy, seats.count)
        self.roles = [Role(name, group.agents, group.spec, policy, learned=True)]
        self.stored = 0
        """How many transitions have been completed."""
        self._which = np.arange(seats.count) % len(group.agents)
        self._ends = [Episode(column, 0.0, 0) for column in range(seats.count)]
        self._held: dict[str, Any] = {
            "open": np.zeros(seats.count, bool),
            "obs": list(self.buffer.spec.obs.zeros(seats.count)),
            "mask": np.ones((seats.count, spec.mask_size), bool) if spec.mask else None,
            "action": np.zeros((seats.count, spec.action.size), np.float32),
            "reward": np.zeros(seats.count),
            "memory": [np.zeros_like(leaf) for leaf in self._behaviour.seen_with],
        }

    def move(self, scene: Scene, moving: Any, joint: JointAction, random: bool) -> None:
        seats, held, behaviour = self._seats, self._held, self._behaviour
        if not (acting := seats.of(moving)).any():
            return
        obs, mask = self._obs(scene), seats.mask(scene)
        action = behaviour.choose(
            obs[: len(seats.spec.obs.leaves)], mask, random=random, acting=acting
        )
        seats.put(joint, self.learner.policy.layout.decode(action), acting)
        rows = ... if acting.all() else acting
        pairs = zip((*held["obs"], *held["memory"]), (*obs, *behaviour.seen_with), strict=True)
        for kept, new in (*pairs, (held["mask"], mask), (held["action"], action)):
            if new is not None:
                kept[rows] = new[rows]
        held["reward"][rows], held["open"][rows] = 0.0, True

    def record(self, step: Transition, after: Scene) -> None:
        """``after`` is the scene that the step led to."""
        seats, held = self._seats, self._held
        terminated, truncated = seats.of(after.terminated), seats.of(after.truncated)
        ended = terminated | truncated
        held["reward"] += seats.of(after.reward)
        done = held["open"] & (ended | seats.of(after.acting))
        closed = done & ended
        if step.alive is not None:  # an env was lost with its worker, and nothing came of its step
            lost = np.repeat(~step.alive, len(self.agents))
            done, closed = done & ~lost, closed | lost
        count = int(np.count_nonzero(done))
        columns = np.flatnonzero(closed).tolist()
        transition = Transition(
            tuple(held["obs"]),
            (),
            held["reward"] * done,
            self._obs(after),
            terminated & done,
            closed & ~(terminated & done),
            held["mask"],
            seats.mask(after),
            [self._ends[column] for column in columns],
            tuple(held["memory"]),
            None if count == seats.count else done,
        )
        self.buffer.add(transition, held["action"])
        self.stored += count
        held["open"] &= ~(done | closed)
        for column in columns:
            self._behaviour.restart(column)

    def clear(self) -> None:
        """An on-policy round has been learned from. The moves that are held go on into the next."""
        self.buffer.clear()
        if self._is_central:
            obs, places = self._held["obs"], self.buffer.places
            numbers = self.buffer.keep_only(obs[places[0]])
            for place in places:
                obs[place][...] = numbers

    def abandon(self) -> None:
        """The episodes in progress are given up."""
        self._held["open"].fill(False)
        self.buffer.cut()
        for column in range(self._seats.count):
            self._behaviour.restart(column)

    def metrics(self) -> dict[str, float]:
        return self._behaviour.metrics()

    def value(self, obs: Any, agent: str | None, views: Views) -> float:
        if views.by_agent:
            if agent not in views.by_agent:
                raise UsageError(f"pass agent=, one of {listed(list(views.by_agent))}.")
            obs = views.by_agent[agent]
        mask = views.mask_of(agent or self.agents[0], obs)
        if self._is_central:
            which = self.agents.index(agent) if agent else 0
            obs = {central.OWN: obs, central.STATE: views.overview(), central.AGENT: which}
        return self.learner.value(obs, mask=mask)

    def state_dict(self) -> State:
        return {
            "held": self._held,
            "stored": self.stored,
            "behaviour": self._behaviour.state_dict(),
            "buffer": self.buffer.checkpoint_state(),
        }

    def load_state_dict(self, state: State) -> None:
        if self._is_central:
            state = with_shared_states(state, self.buffer.places)
        self._held = {name: _writable(part) for name, part in state["held"].items()}
        self.stored = state["stored"]
        self._behaviour.load_state_dict(state["behaviour"])
        self.buffer.load_checkpoint_state(state["buffer"])

    def _obs(self, scene: Scene) -> Leaves:
        own = self._seats.obs(scene)
        if not self._is_central:
            return own
        numbers = self.buffer.share(scene.overview).repeat(len(self.agents))
        return (*own, *[numbers] * len(self.buffer.places), self._which)


def _writable(part: Any) -> Any:
    if isinstance(part, list):
        return [np.array(leaf) for leaf in part]
    return None if part is None else np.array(part)


class Cooperative:
    """Agents whose one learner takes their joint transitions, with the mean of their rewards.

    With ``usual``, it is not yet known that they are on one side, and their episodes are watched.
    """

    def __init__(
        self,
        algorithm: Any,
        name: str,
        groups: Mapping[str, AgentGroup],
        envs: Any,
        seed: int,
        usual: Usual | None = None,
        **setup: Any,
    ) -> None:
        game, n_envs = envs.spec.game, envs.spec.n_envs
        state = game.overview if algorithm.needs.state else None
        self._team = team = Game(tuple(groups.values()), game.turn_based, state)
        self.name, self.algorithm, self.agents = name, algorithm, team.agents
        spec = team.spec(n_envs)
        self.learner = algorithm.build(spec, seed, **setup)
        self.buffer = algorithm.make_buffer(spec, setup["device"])
        self._seats = [AgentRows(game, group.agents, n_envs) for group in team.groups]
        self._places = [game.agents.index(agent) for agent in team.agents]
        self.roles = [
            Role(label, group.agents, group.spec, policy, learned=True)
            for (label, group), policy in zip(groups.items(), self.learner.policies, strict=True)
        ]
        self._behaviours = [
            Behaviour(role.player, seats.count, derive(seed, role.name), backend=setup["compile"])
            for role, seats in zip(self.roles, self._seats, strict=True)
        ]
        self._game, self._usual = game, usual
        self._suspicion = 0
        self._action = np.zeros((n_envs, spec.action.size), np.float32)
        self.stored = 0

    def move(self, scene: Scene, moving: Any, joint: JointAction, random: bool) -> None:
        actions = []
        for role, seats, behaviour in zip(self.roles, self._seats, self._behaviours, strict=True):
            acting = seats.of(moving)
            action = behaviour.choose(seats.obs(scene), seats.mask(scene), random, acting)
            seats.put(joint, role.player.layout.decode(action), acting)
            actions.append(action.reshape(len(moving), -1))
        self._action = np.concatenate(actions, 1)

    def record(self, step: Transition, after: Scene) -> None:
        self._check_one_side(step.episodes)
        ours = self._view(after)
        over = step.terminated | step.truncated
        goes_on = (ours.truncated & ~ours.terminated).any(1)
        transition = Transition(
            self._team.join(self._view(self._game.split(step.obs))),
            (),
            ours.reward.mean(1),
            self._team.join(ours),
            over & ~goes_on,
            over & goes_on,
            episodes=step.episodes,
            alive=step.alive,
        )
        self.buffer.add(transition, self._action)
        self.stored += len(over)
        for seats, behaviour in zip(self._seats, self._behaviours, strict=True):
            for row in np.flatnonzero(seats.of(after.terminated | after.truncated)).tolist():
                behaviour.restart(row)

    def abandon(self) -> None:
        self.buffer.cut()

    def metrics(self) -> dict[str, float]:
        return self._behaviours[0].metrics()

    def value(self, obs: Any, agent: str | None, views: Views) -> float:
        if not views.by_agent:
            raise UsageError(
                f"{type(self.algorithm).__name__} values the team as a whole. Pass the "
                "observations of all agents that are present, as a dict by name."
            )
        scene = self._view(views.scene(self._team.state is not None))
        return self.learner.value(tuple(leaf[0] for leaf in self._team.join(scene)))

    def state_dict(self) -> State:
        return {
            "action": self._action,
            "stored": self.stored,
            "behaviours": [behaviour.state_dict() for behaviour in self._behaviours],
            "buffer": self.buffer.checkpoint_state(),
        }

    def load_state_dict(self, state: State) -> None:
        self._action, self.stored = np.array(state["action"]), state["stored"]
        for behaviour, stored in zip(self._behaviours, state["behaviours"], strict=True):
            behaviour.load_state_dict(stored)
        self.buffer.load_checkpoint_state(state["buffer"])

    def _check_one_side(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if self._usual is None or not episode.info:
                continue
            # Allies' returns can cancel too, but only now and then.
            if (contest := self._usual.is_contest(episode, self.agents)) is not None:
                self._suspicion += 1 if contest else -CONTESTS
            if self._suspicion >= CONTESTS:
                name = type(self.algorithm).__name__
                raise UsageError(
                    f"{listed(self.agents)} turn out to win what others of them lose, which random "
                    f"play never showed, and as one team they would collude. Give each team a key "
                    f"in policies, as in policies={{{self.agents[0]!r}: {name.lower()!r}, ...}}."
                )

    def _view(self, scene: Scene) -> Scene:
        """The team's part of the game's scene."""
        n_envs = len(scene.acting)

        def by_agent(rows: Any) -> Any:
            return None if rows is None else rows.reshape(n_envs, -1, *rows.shape[1:])

        obs = [tuple(map(by_agent, seats.obs(scene))) for seats in self._seats]
        masks = [by_agent(seats.mask(scene)) for seats in self._seats]
        acting, reward, terminated, truncated = (x[:, self._places] for x in scene[2:6])
        state = scene.overview if self._team.state else ()
        return Scene(obs, masks, acting, reward, terminated, truncated, state)


Student = Independent | Cooperative
Students = Sequence[Student]
