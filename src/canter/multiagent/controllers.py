"""What acts for some agents of a game: a policy, a function or chance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.actions import ActionLayout
from canter.core.batches import Decision
from canter.core.errors import StorageError, UsageError
from canter.core.protocols import State
from canter.core.seeds import stream
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec, Game, Scene, is_random, listed, team_of
from canter.multiagent.agent_ids import telling
from canter.multiagent.agent_rows import AgentRows, JointAction
from canter.multiagent.policy import MultiAgentPolicy, Role, with_keywords
from canter.multiagent.private_state import PrivateState
from canter.policies.acting import as_action
from canter.policies.behaviour import Behaviour
from canter.policies.policy import Policy
from canter.storage.trees import check_storable


class Controller:
    """One player for some agents. Only a policy can ``explore``, and takes a ``backend``."""

    def __init__(
        self,
        player: Any,
        rows: AgentRows,
        seed: int,
        explore: bool = False,
        backend: str = "traced",
    ) -> None:
        self.rows = rows
        self._behaviour = self._function = None
        self._layout = ActionLayout(rows.spec.action)
        self._rng = stream(seed, "chance")
        self._said: set[str] = set()
        if isinstance(player, Policy):
            backend = "eager" if player.backend == "eager" else backend
            self._behaviour = Behaviour(player, rows.count, seed, explore, backend)
            self._layout = player.layout
        elif callable(player):
            self._function = with_keywords(player)

    def move(self, scene: Scene, moving: Any, joint: JointAction) -> None:
        """Act for those of these agents that are ``moving`` [N, K]."""
        rows = self.rows
        if not (acting := rows.of(moving)).any():
            return
        obs, mask = rows.obs(scene), rows.mask(scene)
        if self._function:
            action = self._ask(self._function, obs, mask, acting)
        elif self._behaviour:
            action = self._layout.decode(self._behaviour.choose(obs, mask, acting=acting))
        else:
            action = self._layout.decode(self._layout.random(self._rng, rows.count, mask))
        rows.put(joint, action, acting)

    def pay(self, reward: Any) -> None:
        """What each agent was paid [N, K] at the last step."""
        if self._behaviour and self._behaviour.sees_reward:
            self._behaviour.pay(self.rows.of(reward))

    def restart(self, ended: Any) -> None:
        """The episodes of the agents that have ``ended`` [N, K] are over."""
        if self._behaviour:
            for row in np.flatnonzero(self.rows.of(ended)).tolist():
                self._behaviour.restart(row)

    def state_dict(self) -> State:
        behaviour = self._behaviour and self._behaviour.state_dict()
        return {"rng": self._rng.bit_generator.state, "behaviour": behaviour}

    def load_state_dict(self, state: State) -> None:
        self._rng.bit_generator.state = state["rng"]
        if self._behaviour:
            self._behaviour.load_state_dict(state["behaviour"])

    def _ask(self, function: Any, obs: Leaves, mask: Any, acting: Any) -> Leaves:
        spec, agents = self.rows.spec, self.rows.agents
        action = spec.action.zeros(len(acting))
        for row in np.flatnonzero(acting).tolist():
            seen = spec.obs.as_given([leaf[row].copy() for leaf in obs])
            legal = None if mask is None else spec.mask_layout.for_users(mask[row].copy())
            answer = function(seen, agent := agents[row % len(agents)], legal)
            try:
                parts = as_action(spec.action, answer, self._said)
            except UsageError as error:
                raise UsageError(f"for {agent!r}, {error}") from None
            for leaf, part in zip(action, parts, strict=True):
                leaf[row] = part
        return action


class LearningController:
    """A policy that explores, and whose learner is told what it decided."""

    def __init__(self, policy: Policy, rows: AgentRows, seed: int) -> None:
        self.policy, self.rows = policy, rows
        self.behaviour = Behaviour(policy, rows.count, seed)
        self._action = np.zeros((rows.count, policy.layout.size), np.float32)
        self._acting = np.zeros(rows.count, bool)

    def move(self, scene: Scene, moving: Any, joint: JointAction, random: bool) -> None:
        rows = self.rows
        self._acting = acting = rows.of(moving).copy()
        if acting.any():
            self._action = self.behaviour.choose(rows.obs(scene), rows.mask(scene), random, acting)
            rows.put(joint, self.policy.layout.decode(self._action), acting)

    def decision(self) -> Decision:
        return Decision(self._action, self.behaviour.recurrent_states(), None, self._acting)

    def pay(self, reward: Any) -> None:
        if self.behaviour.sees_reward:
            self.behaviour.pay(self.rows.of(reward))

    def restart(self, ended: Any) -> None:
        for row in np.flatnonzero(self.rows.of(ended)).tolist():
            self.behaviour.restart(row)

    def state_dict(self) -> State:
        last = {"action": self._action, "acting": self._acting}
        return {"behaviour": self.behaviour.state_dict(), **last}

    def load_state_dict(self, state: State) -> None:
        self.behaviour.load_state_dict(state["behaviour"])
        if state["acting"] is not None:
            self._action, self._acting = np.array(state["action"]), np.array(state["acting"])


class Opponent(Controller):
    """A fixed player in training, where nothing else may move what a function draws or keeps."""

    def __init__(self, player: Any, rows: AgentRows, seed: int) -> None:
        super().__init__(player, rows, seed)
        self._private = self._function and PrivateState(seed, player)
        try:
            check_storable(self._private and self._private.state_dict())
        except StorageError as error:
            whose = f"the fixed opponent for {listed(rows.agents)}"
            raise UsageError(f"the state_dict() of {whose} cannot be saved: {error}") from None

    def state_dict(self) -> State:
        return {**super().state_dict(), "private": self._private and self._private.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if self._private and state.get("private"):
            self._private.load_state_dict(state["private"])

    def _ask(self, function: Any, obs: Leaves, mask: Any, acting: Any) -> Leaves:
        assert self._private is not None
        with self._private.lent():
            return super()._ask(function, obs, mask, acting)


def roles_for(
    player: Any, agents: Sequence[str], game: Game, prefer_learned: bool = False
) -> list[Role]:
    """How ``player`` plays these agents. It is any kind of policy, a function or ``RANDOM``.

    A policy of several agents stands one of its learned policies in for an agent that it does not
    know, and with ``prefer_learned`` also for one that it had as a fixed opponent.
    """
    if not (callable(player) or is_random(player)):
        raise UsageError(
            f"{player!r:.60} cannot play. Give a policy, a function of an observation, or 'random'."
        )
    roles = []
    for group in game.alike(agents):
        by_player: dict[int, tuple[Any, list[str]]] = {}
        for agent in group.agents:
            own = player
            if isinstance(player, MultiAgentPolicy):
                own = _member(player, agent, group.spec, prefer_learned)
            by_player.setdefault(id(own), (own, []))[1].append(agent)
        for own, names in by_player.values():
            if misfit := _misfit(own, group.spec):
                raise UsageError(f"for {listed(names)}, {misfit}")
            roles.append(Role(names[0], tuple(names), group.spec, _fitted(own, group.spec)))
    return roles


def _member(policy: MultiAgentPolicy, agent: str, spec: EnvSpec, prefer_learned: bool) -> Any:
    role = policy.role_of(agent) if agent in policy.agents else None
    if role is None or (prefer_learned and not role.learned):
        fitting = [r for r in policy.roles if r.learned and not _misfit(r.player, spec)]
        mates = [r for r in fitting if team_of(agent) in map(team_of, r.agents)]
        if role is None and not mates and len({team_of(r.agents[0]) for r in fitting}) > 1:
            names = listed([role.name for role in fitting])
            raise UsageError(
                f"the policy does not know {agent!r}, and those of {names} all fit it. Give one of "
                f"them, as in policy[{fitting[0].agents[0]!r}]."
            )
        role = next(iter(mates or fitting), role)
    if role is None:
        raise UsageError(
            f"the policy acts for {listed(policy.agents)}, and none of them has the spaces of "
            f"{agent!r}. Use the env and env_kwargs that it was trained with."
        )
    return role.player


def _fitted(player: Any, spec: EnvSpec) -> Any:
    if not isinstance(player, Policy):
        return player
    fitted = player.fitted_to(telling(spec, player.spec.told_agents))
    if fitted.spec.action.choices != spec.action.choices:
        raise UsageError(
            f"the policy acts in {player.spec.action}, not in {spec.action}. Use its own game."
        )
    return fitted


def _misfit(player: Any, spec: EnvSpec) -> str | None:
    try:
        _fitted(player, spec)
    except UsageError as error:
        return str(error)
    return None
