"""A PettingZoo env as one Gymnasium env, which workers, replay and evaluation take like any other.

One step is one move of everyone in a parallel game, and one agent's move in a turn-based one.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from canter.core.entities import Entities
from canter.core.entity_tables import shows
from canter.core.errors import UsageError, first_line
from canter.core.frames import stacked_space
from canter.core.gym_spaces import to_gymnasium, to_space
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import AgentGroup, EnvSpec, Game, listed
from canter.envs import masks, values
from canter.envs.faults import Fault
from canter.envs.layers import layers
from canter.envs.step_keys import StepKeys, gather
from canter.envs.wrappers.frame_stack import Stacker


class _GroupRows:
    """One group's rows of the joint observation."""

    def __init__(self, group: AgentGroup, obs: Leaves, mask: Any, one: Space, frames: int) -> None:
        """``one`` is the space of an observation as the env gives it."""
        self.agents, self.spec = group.agents, group.spec
        self.obs, self.mask, self.one = obs, mask, one
        self.blank = [leaf[0] for leaf in values.filler(group.spec.obs, 1)]
        self.names = [values.field("observation", path) for path, _ in one.named_leaves]
        self.stacker = Stacker(one, frames) if frames > 1 else None
        self.latest = one.zeros(len(group.agents)) if self.stacker else obs
        self.is_blank = np.ones(len(group.agents), bool)
        self.observations = values.ObservationGuard(group.spec.obs)
        self.actions = values.ActionGuard(group.spec.action)
        self.reader = masks.MaskReader(group.spec)

    def show(self, row: int, obs: Any, info: Any, live: bool) -> None:
        spec = self.spec
        leaves = values.split(row, self.one, obs)
        for name, rows, leaf in zip(self.names, self.latest, leaves, strict=True):
            shape, dtype = rows.shape[1:], rows.dtype
            if type(leaf) is not np.ndarray or leaf.shape != shape or leaf.dtype != dtype:
                leaf = values.conform(row, name, leaf, shape, dtype)
            rows[row] = leaf
        if self.stacker:
            old = None if self.is_blank[row] else [stacks[row] for stacks in self.obs]
            pushed = self.stacker.push(old, [rows[row, ...] for rows in self.latest])
            for stacks, new in zip(self.obs, pushed, strict=True):
                stacks[row] = new
            self.is_blank[row] = False
        given = info.get(MASK_KEY) if info else None
        if spec.mask:
            mask = obs[MASK_KEY] if spec.mask == "obs" else given
            # Where masks come in the info, an agent that is given none may do anything.
            live = live and (mask is not None or spec.mask == "present")
            self.reader.write(row, mask, self.mask[row], live, tuple(x[row] for x in self.obs))
        if not spec.has_own_mask and given is not None and spec.action.choices:
            raise Fault(
                row, f"step() gave info[{MASK_KEY!r}], but reset() did not. Give it in both."
            )

    def is_void(self, obs: Any) -> bool:
        return any(map(values.is_void, values.split(None, self.one, obs)))

    def clear(self, rows: Any) -> None:
        for leaf, blank in zip(self.obs, self.blank, strict=True):
            leaf[rows] = blank
        self.is_blank[rows] = True
        if self.mask is not None:
            self.mask[rows] = True


class JointEnv(gym.Env[Any, Any]):
    """Observes and acts as ``game`` says. Its reward is the mean over all agents.

    Each agent's observations are stacked over its own turns, ``frames`` of them.
    It returns the same arrays at every step. With ``state`` false, the env is never asked for one.
    """

    def __init__(
        self, env: Any, state: bool, keys: StepKeys, frames: int, entities: Sequence[Entities]
    ) -> None:
        self.env, self._keys = env, keys
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        # Only an episode shows whether there are masks and a state. The seed keeps copies alike.
        first = env.reset(seed=0)
        turn_based = callable(getattr(env, "last", None)) and hasattr(env, "agent_selection")
        infos = env.infos if turn_based else _pair(first)[1]
        ids = list(getattr(env, "possible_agents", None) or env.agents)
        if not ids or len(set(map(str, ids))) < len(ids):
            raise UsageError(f"the env's possible_agents are {ids}. List each agent once.")
        groups = plain = _groups(env, ids, infos, entities)
        if frames > 1:
            specs = (replace(x.spec, obs=stacked_space(x.spec.obs, frames)) for x in plain)
            groups = tuple(map(AgentGroup, (x.agents for x in plain), specs))
        self.game = Game(groups, turn_based, _state_space(env) if state else None)
        self.observation_space = to_gymnasium(self.game.obs)
        self.action_space = to_gymnasium(self.game.action)
        self._leaves = self.game.obs.zeros()
        self._scene = scene = self.game.split(self._leaves)
        parts = zip(groups, scene.obs, scene.mask, (x.spec.obs for x in plain), strict=True)
        self._groups = [_GroupRows(*each, frames) for each in parts]
        by_name = {str(agent): agent for agent in ids}
        rows = [(g, row) for g, x in enumerate(self.game.groups) for row in range(len(x.agents))]
        self._places = {by_name[name]: (k, *rows[k]) for k, name in enumerate(self.game.agents)}
        """Each agent's place on the agent axis, its group, and its row in that."""
        position = {agent: k for k, agent in enumerate(self.game.agents)}
        self._scored = {
            key: [position[agent] for agent in agents]
            for key, agents in self.game.return_keys.items()
        }
        if self.game.state is not None:
            self._state_guard = values.ObservationGuard(self.game.state)
        self._returns = np.zeros(len(ids))
        self._playing: dict[Any, None] = {}  # an ordered set: who has been shown, and not ended
        self._left: list[Any] = []
        self._infos: dict[Any, Any] = {}
        self.numbers: dict[str, Any] = {}
        """The step keys of the latest step, [K] each. An agent's come along with its reward."""
        self._counts = False
        self._from_reset: dict[Any, dict[str, float]] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        first = self.env.reset(seed=seed)
        for group in self._groups:
            group.clear(...)
        self._playing, self._left, self._infos = {}, [], {}
        self._scene.acting.fill(False)
        self._clear_outcomes()
        self._counts = False
        if self.game.turn_based:
            self._advance_turn()
            self._note_first_infos()
        else:
            obs, infos = _pair(first)
            self._show_all(obs, {}, {}, {}, infos)
        self._counts = bool(self._keys)
        if not self._scene.acting.any():
            raise Fault(None, "reset() left no agent to act. Put at least one in env.agents.")
        self._returns[...] = self._scene.reward  # such as a blind that the first to move has paid
        self._clear_outcomes()
        self._check()
        return self._leaves, {}

    def step(self, action: Leaves) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env, scene, places = self.env, self._scene, self._places
        parts = self.game.split_action(action)
        rows = [group.actions.rows(x) for group, x in zip(self._groups, parts, strict=True)]
        acting = [env.agent_selection] if self.game.turn_based else env.agents
        chosen = {agent: rows[places[agent][1]][places[agent][2]] for agent in acting}
        while self._left:
            _, group, row = places[self._left.pop()]
            self._groups[group].clear(row)
        scene.acting.fill(False)
        self._clear_outcomes()
        if self.game.turn_based:
            env.step(*chosen.values())
            self._advance_turn()
        else:
            self._show_all(*_five(env.step(chosen)))
        over = not scene.acting.any()
        if over or not self.game.turn_based or len(env.agents) < len(self._playing):
            self._end_the_missing()
        self._check()
        self._returns += scene.reward
        cut_short = over and bool((scene.truncated & ~scene.terminated).any())
        reward = float(scene.reward.sum()) / len(places)
        return self._leaves, reward, over and not cut_short, cut_short, {}

    def summary(self, index: int, keys: Sequence[str]) -> dict[str, float]:
        """Each agent's and team's return, and the mean of the ``keys`` in agents' last infos."""
        found: dict[str, list[float]] = {}
        for info in self._infos.values():
            for key, value in values.numbers(index, info, keys).items():
                found.setdefault(key, []).append(value)
        returns = self._returns.tolist()
        found |= {key: [returns[k] for k in agents] for key, agents in self._scored.items()}
        return {key: math.fsum(numbers) / len(numbers) for key, numbers in found.items()}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _note_first_infos(self) -> None:
        """A reset is no step, but an agent may still be shown its info at its first turn."""
        self._from_reset = {}
        for agent, info in self.env.infos.items() if self._keys else ():
            if agent not in self._playing:
                with suppress(Fault):
                    self._from_reset[agent] = self._keys.read(0, info)

    def _clear_outcomes(self) -> None:
        self.numbers = {}
        for outcome in (self._scene.reward, self._scene.terminated, self._scene.truncated):
            outcome.fill(0)

    def _show_all(
        self, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> None:
        staying = dict.fromkeys(self.env.agents)
        for agent in {**staying, **self._playing, **rewards}:
            flags = terminated.get(agent, False), truncated.get(agent, False)
            if agent in staying and any(flags):
                # An env that forgets to remove its agents would otherwise never end.
                del staying[agent]
            seen, reward, info = obs.get(agent), rewards.get(agent, 0.0), infos.get(agent)
            self._show(agent, seen, reward, *flags, info, live=agent in staying)
        self._show_state()

    def _advance_turn(self) -> None:
        """To the next agent that has a move to make. Those whose episode has ended are let go."""
        env = self.env
        self._show_state()
        for _ in range(2 * len(self._places) + 1):
            if not env.agents:
                return
            obs, reward, terminated, truncated, info = env.last()
            live = not (terminated or truncated)
            self._show(env.agent_selection, obs, reward, terminated, truncated, info, live)
            if live:
                return
            env.step(None)
        raise Fault(
            None,
            f"{env.agent_selection!r} has ended, but step(None) does not remove it from "
            "env.agents. Call self._was_dead_step(action) there.",
        )

    def _show(
        self,
        agent: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        live: bool,
    ) -> None:
        if agent not in self._places:
            raise Fault(
                None,
                f"the agent {agent!r} is not one of {listed(self.game.agents)}. List every agent "
                "that can ever appear in possible_agents.",
                usage=True,
            )
        (k, group, row), scene = self._places[agent], self._scene
        try:
            if obs is not None and not (terminated and self._groups[group].is_void(obs)):
                self._groups[group].show(row, obs, info, live)
            elif live:
                raise Fault(None, "it must act, but has no observation. Return one.")
            if type(reward) is not float:
                reward = values.scalar(row, "reward", reward)
            if not math.isfinite(reward):
                raise values.not_finite(row, "reward", reward)
            if self._counts:
                found = self._keys.read(row, info)
                if found != self._from_reset.pop(agent, None):
                    gather(found, k, len(self._places), self.numbers)
        except Fault as fault:
            raise Fault(None, f"for {agent!r}, {fault.text}", fault.usage) from None
        scene.reward[k] += reward
        if info:
            self._infos[agent] = info
        if live:
            scene.acting[k] = True
            self._playing[agent] = None
        elif terminated or truncated:
            self._end(agent, bool(terminated), bool(truncated))

    def _end(self, agent: Any, terminated: bool, truncated: bool) -> None:
        if agent in self._playing:
            del self._playing[agent]
            k = self._places[agent][0]
            self._scene.terminated[k], self._scene.truncated[k] = terminated, truncated
        self._left.append(agent)

    def _end_the_missing(self) -> None:
        """An agent that is taken out of ``env.agents`` without a word has terminated."""
        present = set(self.env.agents)
        for agent in [agent for agent in self._playing if agent not in present]:
            self._end(agent, True, False)

    def _show_state(self) -> None:
        if (space := self.game.state) is None:
            return
        try:
            state = self.env.state()
        except Exception:
            if self.env.agents:
                raise
            return  # Not every env has a state past its end, so the one before stands in.
        try:
            for row, leaf in zip(self._scene.state, values.split(None, space, state), strict=True):
                row[...] = values.conform(None, "the state", leaf, row.shape, row.dtype)
            self._state_guard.check(tuple(leaf[None] for leaf in self._scene.state))
        except Fault as fault:
            raise Fault(None, f"in state(), {fault.text}") from None

    def _check(self) -> None:
        for group in self._groups:
            try:
                group.observations.check(group.obs)
            except Fault as fault:
                agent = group.agents[fault.env or 0]
                raise Fault(None, f"for {agent!r}, {fault.text}") from None


def _pair(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
        raise UsageError(
            f"the env's reset() returned {values.brief(result)}. A parallel PettingZoo env returns "
            "(observations, infos), each a dict by agent."
        )
    return result[0], result[1] or {}


def _five(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 5):
        text = "step() must return observations, rewards, terminations, truncations and infos."
        raise Fault(None, text, usage=True)
    return *result[:4], result[4] or {}


def _groups(
    env: Any, ids: Sequence[Any], infos: Mapping[Any, Any], entities: Sequence[Entities]
) -> tuple[AgentGroup, ...]:
    # One agent's mask stands for all, since those who join or move later have shown none yet.
    masked = next((x for x in infos.values() if x and x.get(MASK_KEY) is not None), None)
    by_spec: dict[EnvSpec, list[str]] = {}
    for agent in ids:
        obs, action = (_space(env, name, agent) for name in ("observation_space", "action_space"))
        in_obs, in_info = (masks.find_source(action, obs, False, info) for info in (None, masked))
        spec, given = EnvSpec(obs, action, mask=in_obs or in_info), masked and masked[MASK_KEY]
        if in_obs:
            given = obs[MASK_KEY].unflatten([x[0] for x in obs[MASK_KEY].zeros(1)])
        spec = replace(spec, dependent_mask=masks.is_dependent(given, action))
        spec = spec.with_entities([each for each in entities if shows(obs, each)])
        by_spec.setdefault(spec, []).append(str(agent))
    for each in entities:
        if not any(shows(spec.obs, each) for spec in by_spec):
            next(iter(by_spec)).with_entities([each])  # which says what keys there are
    return tuple(AgentGroup(tuple(agents), spec) for spec, agents in by_spec.items())


def _space(env: Any, name: str, agent: Any) -> Space:
    if not callable(getattr(env, name, None)):
        raise UsageError(f"a PettingZoo env needs the method {name}(agent). Add it.")
    return to_space(getattr(env, name)(agent), f"{name}({agent!r})", pads="obs" in name)


def _state_space(env: Any) -> Space | None:
    try:
        state = env.state()
    except NotImplementedError:
        return None
    except (AttributeError, TypeError) as error:
        if not callable(getattr(layers(env)[-1], "state", None)):  # a wrapper only passed it on
            return None
        raise UsageError(
            f"the env's state() raised {first_line(error)}. Mend it, or for critics that see all "
            "observations instead, raise NotImplementedError there."
        ) from error
    if (declared := getattr(env, "state_space", None)) is not None:
        return to_space(declared, "state_space")
    if state is None:
        return None
    if (array := values.as_array(state)) is None:
        raise UsageError("the env's state() is not one array. Describe it in env.state_space.")
    return Space("box", array.shape)
