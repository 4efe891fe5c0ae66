"""From the joint steps of a game to the rows of one learner's buffer.

Legend: N envs, G agents of one learner, C = N * G columns of its buffer.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.batches import Decision, Episode, Transition, each_array
from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.core.specs import Game, Scene, listed
from canter.multiagent.agent_rows import AgentRows, TeamView
from canter.multiagent.rivalry import Usual
from canter.multiagent.shared_states import SharedStateBuffer
from canter.policies.policy import Policy
from canter.policies.protocols import Buffer
from canter.storage.migrations import with_shared_states

CONTESTS = 5
"""After this many episodes in which its agents' returns cancel, a team is known to be none."""


class AgentTransitions:
    """Agents that share one ordinary learner. Each of them, in each env, is a column of its buffer.

    A transition runs from an agent's move to its next turn or its end, with all the reward paid in
    between. Until then it is held here, and its column's rows are idle.
    """

    def __init__(self, game: Game, rows: AgentRows, buffer: Buffer, policy: Policy) -> None:
        self._game, self._rows, self._buffer = game, rows, buffer
        state_size, self._sees_reward = policy.state_size, policy.sees_reward
        self._shared = buffer if isinstance(buffer, SharedStateBuffer) else None
        count, spec = rows.count, buffer.spec
        self._which = np.arange(count) % len(rows.agents)
        self._ends = [Episode(column, 0.0, 0) for column in range(count)]
        self._held: dict[str, Any] = {
            "open": np.zeros(count, bool),
            "obs": list(spec.obs.zeros(count)),
            "mask": np.ones((count, spec.mask_size), bool) if spec.mask else None,
            "action": np.zeros((count, spec.action.size), np.float32),
            "memory": [np.zeros((count, state_size), np.float32) for _ in range(2) if state_size],
            "log_prob": np.zeros(count, np.float32),
            "reward": np.zeros(count),
            "extras": {},
        }

    def add(self, step: Transition, decision: Decision) -> None:
        if decision.acting.any():
            self._hold(self._game.split(step.obs), decision)
        rows, held, after = self._rows, self._held, self._game.split(step.next_obs)
        terminated = rows.of(after.terminated)
        ended = terminated | rows.of(after.truncated)
        held["reward"] += rows.of(after.reward)
        if self._sees_reward:
            held["memory"][1][:, -1] = held["reward"]
        for name, by_agent in step.extras.items():
            held["extras"][name] = held["extras"].get(name, 0.0) + rows.of(by_agent)
        done = held["open"] & (ended | rows.of(after.acting))
        closed = done & ended
        if step.alive is not None:  # an env was lost with its worker, and nothing came of its step
            lost = np.repeat(~step.alive, len(rows.agents))
            done, closed = done & ~lost, closed | lost
        transition = Transition(
            obs=tuple(held["obs"]),
            action=(),
            reward=held["reward"] * done,
            next_obs=self._obs(after),
            terminated=terminated & done,
            truncated=closed & ~(terminated & done),
            mask=held["mask"],
            next_mask=rows.mask(after),
            episodes=[self._ends[column] for column in np.flatnonzero(closed).tolist()],
            alive=None if done.all() else done,
            extras={name: total * done for name, total in held["extras"].items()},
        )
        log_prob = None if decision.log_prob is None else held["log_prob"]
        self._buffer.add(transition, Decision(held["action"], tuple(held["memory"]), log_prob))
        held["open"] &= ~(done | closed)

    def _hold(self, scene: Scene, decision: Decision) -> None:
        held, where = self._held, ... if decision.acting.all() else decision.acting
        kept = (*held["obs"], *held["memory"], held["mask"], held["action"], held["log_prob"])
        seen = (*self._obs(scene), *decision.state, self._rows.mask(scene))
        for column, new in zip(kept, (*seen, decision.action, decision.log_prob), strict=True):
            if new is not None:
                column[where] = new[where]
        for total in (held["reward"], *held["extras"].values()):
            total[where] = 0.0
        held["open"][where] = True

    def _obs(self, scene: Scene) -> Leaves:
        own = self._rows.obs(scene)
        if self._shared is None:
            return own
        numbers = self._shared.share(scene.overview).repeat(len(self._rows.agents))
        return (*own, *[numbers] * len(self._shared.places), self._which)

    def clear(self) -> None:
        """The moves that are held go on into the next rollout."""
        self._buffer.clear()
        if self._shared is not None:
            obs, places = self._held["obs"], self._shared.places
            numbers = self._shared.keep_only(obs[places[0]])
            for place in places:
                obs[place][...] = numbers

    def cut(self) -> None:
        self._held["open"].fill(False)
        self._buffer.cut()

    def checkpoint_state(self) -> State:
        return {"held": self._held, "buffer": self._buffer.checkpoint_state()}

    def load_checkpoint_state(self, state: State) -> None:
        if self._shared is not None:
            state = with_shared_states(state, self._shared.places)
        self._held |= each_array(np.array, state["held"])
        self._buffer.load_checkpoint_state(state["buffer"])


class TeamTransitions:
    """Agents whose one learner takes their joint transitions, with the mean of their rewards.

    With ``usual``, it is not yet known that they are on one side, and their episodes are watched.
    """

    def __init__(
        self, game: Game, team: Game, buffer: Buffer, usual: Usual | None, algorithm: str
    ) -> None:
        self._game, self._team, self._buffer = game, team, buffer
        self._usual, self._suspicion, self._algorithm = usual, 0, algorithm
        self.clear, self.cut = buffer.clear, buffer.cut
        self.checkpoint_state = buffer.checkpoint_state
        self.load_checkpoint_state = buffer.load_checkpoint_state
        self.part = TeamView(game, team)

    def add(self, step: Transition, decision: Decision) -> None:
        self._check_one_side(step.episodes)
        ours = self.part(self._game.split(step.next_obs))
        over = step.terminated | step.truncated
        goes_on = (ours.truncated & ~ours.terminated).any(1)
        transition = Transition(
            obs=self._team.join(self.part(self._game.split(step.obs))),
            action=(),
            reward=ours.reward.mean(1),
            next_obs=self._team.join(ours),
            terminated=over & ~goes_on,
            truncated=over & goes_on,
            episodes=step.episodes,
            alive=step.alive,
            extras={name: x[:, self.part.places].mean(1) for name, x in step.extras.items()},
        )
        self._buffer.add(transition, Decision(self.part.encode(step.action)))

    def _check_one_side(self, episodes: Sequence[Episode]) -> None:
        agents = self._team.agents
        for episode in episodes:
            if self._usual is None or not episode.info:
                continue
            # Allies' returns can cancel too, but only now and then.
            if (contest := self._usual.is_contest(episode, agents)) is not None:
                self._suspicion += 1 if contest else -CONTESTS
            if self._suspicion >= CONTESTS:
                raise UsageError(
                    f"{listed(agents)} turn out to win what others of them lose, which random "
                    f"play never showed, and as one team they would collude. Give each team a key "
                    f"in policies, as in policies={{{agents[0]!r}: {self._algorithm!r}, ...}}."
                )
