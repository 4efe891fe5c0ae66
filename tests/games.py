"""Tiny games with known answers. They have PettingZoo's interface, and need no PettingZoo."""

import numpy as np
from gymnasium import spaces


def one_hot(index, size):
    return np.eye(size, dtype=np.float32)[index]


class Spaces:
    observations = spaces.Box(0, 1, (1,))
    actions = spaces.Discrete(2)

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def info(self, agent):
        return {}

    def begin(self):
        pass


class Parallel(Spaces):
    """``move`` returns the rewards, who terminates and who is truncated."""

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        self.begin()
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(a).contains(x) for a, x in actions.items()), actions
        self.t += 1
        rewards, terminated, truncated = self.move(actions)
        shown = list(self.agents)
        self.agents = [a for a in shown if a not in (*terminated, *truncated)]
        return (
            {a: self.observe(a) for a in shown},
            {a: rewards.get(a, 0) for a in shown},
            {a: a in terminated for a in shown},
            {a: a in truncated for a in shown},
            {a: self.info(a) for a in shown},
        )


class Apart(Parallel):
    """Each agent is in its own one of ``envs``, for ``length`` steps, seeded below ``seeds``."""

    possible_agents = ["crew_0", "crew_1"]

    def begin(self):
        seeds = {agent: int(self.rng.integers(self.seeds)) for agent in self.envs}
        self.shown = {agent: env.reset(seed=seeds[agent])[0] for agent, env in self.envs.items()}

    def observe(self, agent):
        return self.shown[agent]

    def move(self, actions):
        steps = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.shown = {agent: step[0] for agent, step in steps.items()}
        rewards = {agent: step[1] for agent, step in steps.items()}
        return rewards, self.agents * (self.t == self.length), ()


class TurnBased(Spaces):
    """The agents take turns. ``move`` returns the rewards, and whether the game is over."""

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        self.owed, self.over = dict.fromkeys(self.agents, 0.0), False
        self.agent_selection = self.agents[0]
        self.begin()

    @property
    def infos(self):
        return {agent: self.info(agent) for agent in self.agents}

    def last(self):
        agent = self.agent_selection
        return self.observe(agent), self.owed[agent], self.over, False, self.info(agent)

    def step(self, action):
        agent = self.agent_selection
        if self.over:
            assert action is None
            self.agents.remove(agent)
            self.agent_selection = next(iter(self.agents), None)
            return
        assert self.action_space(agent).contains(action), action
        self.t, self.owed[agent] = self.t + 1, 0.0
        rewards, self.over = self.move(agent, action)
        for paid, reward in rewards.items():
            self.owed[paid] += reward
        self.agent_selection = self.agents[self.t % len(self.agents)]


class LateReward(TurnBased):
    """Six moves, in which every reward is paid during someone else's turn.

    With γ = 0.9, a's first turn is worth 1 + 2 + 0.9 * 1 and b's 0.5 - 0.9 * 1.
    """

    possible_agents = ["a", "b", "c"]
    observations = spaces.Box(0, 1, (7,))
    PAID = [{}, {"a": 1}, {"a": 2, "b": 0.5}, {}, {}, {"a": 1, "b": -1}]

    def observe(self, agent):
        return one_hot(self.t, 7)

    def move(self, agent, action):
        return self.PAID[self.t - 1], self.t == 6


class Unrepeatable(LateReward):
    """No replay reaches the same observation."""

    def observe(self, agent):
        return super().observe(agent) + np.float32(np.random.default_rng().random() / 1000)


class ComingAndGoing(Parallel):
    """Every step pays 1. With γ = 0.9, the first observations are worth 10, 1.9 and 1.

    One stays until it is truncated at step 5, one terminates at step 2, and one joins at step 3
    for a single step.
    """

    possible_agents = ["stays", "leaves", "joins"]
    observations = spaces.Box(0, 1, (4,))

    def begin(self):
        self.agents.remove("joins")

    def observe(self, agent):
        return one_hot({"stays": 0, "leaves": 1 + min(self.t, 1), "joins": 3}[agent], 4)

    def move(self, actions):
        if self.t == 3:
            self.agents.append("joins")
        terminated = {2: ["leaves"], 4: ["joins"]}.get(self.t, [])
        return dict.fromkeys(actions, 1), terminated, ["stays"] * (self.t == 5)


class TwoStep(Parallel):
    """Of Rashid et al. (2018). The first agent chooses a sure 7, or a game that pays 0, 1 or 8."""

    possible_agents = ["agent_0", "agent_1"]
    observations = spaces.Discrete(3)

    def begin(self):
        self.position = 0

    def observe(self, agent):
        return self.position

    def state(self):
        return one_hot(self.position, 3)

    def move(self, actions):
        first, second = actions.values()
        if self.t == 1:
            self.position = 1 + first
            return {}, [], []
        reward = 7 if self.position == 1 else [[0, 1], [1, 8]][first][second]
        return dict.fromkeys(actions, reward), self.agents, []


class Secret(Parallel):
    """Pays a coin that only the state shows, or with ``told`` only the second agent sees."""

    possible_agents = ["agent_0", "agent_1"]

    def __init__(self, told=False):
        self.told = told
        if not told:
            self.state = lambda: np.float32([self.coin])

    def begin(self):
        self.coin = int(self.rng.integers(2))

    def observe(self, agent):
        return np.float32([self.coin * (self.told and agent == "agent_1")])

    def move(self, actions):
        return dict.fromkeys(actions, self.coin), self.agents, []


class Mixed(Parallel):
    """Two teams with different spaces. Each agent is paid for copying what it sees.

    The action that the red team's mask forbids would pay more.
    """

    def __init__(self, names=("red_0", "blue_0", "red_1"), continuous=True):
        self.possible_agents, self.continuous = list(names), continuous

    def is_blue(self, agent):
        return agent == self.possible_agents[1]

    def observation_space(self, agent):
        return (
            spaces.Dict(cue=spaces.Discrete(2)) if self.is_blue(agent) else spaces.Box(0, 1, (2,))
        )

    def action_space(self, agent):
        if self.is_blue(agent):
            return spaces.Box(2, 6, (1,)) if self.continuous else spaces.Discrete(2, start=4)
        return spaces.Discrete(3)

    def begin(self):
        self.cues = {agent: int(self.rng.integers(2)) for agent in self.agents}

    def observe(self, agent):
        return {"cue": self.cues[agent]} if self.is_blue(agent) else one_hot(self.cues[agent], 2)

    def info(self, agent):
        mask = [1, 1] if self.is_blue(agent) else [1, 1, 0]
        return {"action_mask": mask, "cue": self.cues[agent]}

    def move(self, actions):
        rewards = {}
        for agent, action in actions.items():
            assert self.is_blue(agent) or action != 2
            wanted = self.cues[agent] + 4 * self.is_blue(agent)
            rewards[agent] = 1 - abs(np.asarray(action).item() - wanted)
        self.begin()
        return rewards, [], self.agents * (self.t == 3)


class Nim(TurnBased):
    """Take one or two stones, and win with the last. Leaving a multiple of three always wins."""

    possible_agents = ["player_0", "player_1"]
    observations = spaces.Dict(stones=spaces.Discrete(9), action_mask=spaces.MultiBinary(2))

    def __init__(self, stones=None):
        self.first = stones

    def begin(self):
        self.stones = self.first or int(self.rng.integers(4, 9))

    def observe(self, agent):
        return {"stones": self.stones, "action_mask": np.int8([self.stones > 0, self.stones > 1])}

    def move(self, agent, action):
        self.stones -= action + 1
        assert self.stones >= 0
        paid = {each: 1 if each == agent else -1 for each in self.agents}
        return ({}, False) if self.stones else (paid, True)


def perfect(obs):
    return int(obs["stones"] % 3 == 2)


def timid(obs):
    return 0


class Recall(TurnBased):
    """Each agent sees its own coin on its first turn, and is paid for naming it on its second."""

    possible_agents = ["a", "b"]
    observations = spaces.Box(0, 1, (3,))

    def begin(self):
        self.coins = {agent: int(self.rng.integers(2)) for agent in self.agents}

    def observe(self, agent):
        return one_hot(self.coins[agent] if self.t < 2 else 2, 3)

    def move(self, agent, action):
        return {agent: float(self.t > 2 and action == self.coins[agent])}, self.t == 4


class Teams(Parallel):
    """By default those that are named alike are a side. ``sides`` gives each agent's number."""

    def __init__(self, names=("player_0", "player_1"), sides=None):
        self.possible_agents = list(names)
        self.side = dict(zip(names, sides or [name.split("_")[0] for name in names], strict=True))

    def observe(self, agent):
        return np.float32([0])


class Dilemma(Teams):
    """Playing 1 gains one's side 1 and costs the others 3, so only those who collude play 0."""

    def move(self, actions):
        def paid(agent):
            return sum(
                x * (1 if self.side[a] == self.side[agent] else -3) for a, x in actions.items()
            )

        return {agent: float(paid(agent)) for agent in actions}, self.agents, []


class Race(Teams):
    """The side that plays 1 most often wins. It must lead by ``margin``, or all draw."""

    def __init__(self, names=("player_0", "player_1"), sides=(0, 1), length=1, margin=1, **pay):
        super().__init__(names, sides)
        self.length, self.margin = length, margin
        self.pay = {"win": 1, "draw": 0, "loss": -1, "step": 0, **pay}

    def begin(self):
        self.points = dict.fromkeys(self.side.values(), 0)

    def move(self, actions):
        for agent, action in actions.items():
            self.points[self.side[agent]] += action
        if self.t < self.length:
            return dict.fromkeys(actions, self.pay["step"]), [], []
        return {a: self.pay["step"] + self.pay[self.outcome(a)] for a in actions}, self.agents, []

    def outcome(self, agent):
        second, best = sorted(self.points.values())[-2:]
        if best - second < self.margin:
            return "draw"
        return "win" if self.points[self.side[agent]] == best else "loss"


class Lock(Race):
    """A race that only a side which plays 1 at every step can win, as random play never does."""

    def __init__(self, names=("player_0", "player_1"), sides=(0, 1), shared=False, **pay):
        super().__init__(names, sides, 16, **pay)
        self.shared = shared

    def outcome(self, agent):
        full = 16 * len(self.possible_agents) // len(self.points)
        opened = [side for side, points in self.points.items() if points == full]
        if self.shared or len(opened) != 1:
            return "win" if self.shared and opened else "draw"
        return "win" if self.side[agent] in opened else "loss"


class Crowd(Parallel):
    """Many agents, and no state."""

    observations = spaces.Box(0, 1, (8,))

    def __init__(self, count):
        self.possible_agents = [f"agent_{number}" for number in range(count)]

    def observe(self, agent):
        return self.rng.random(8, np.float32)

    def move(self, actions):
        return dict.fromkeys(actions, float(actions["agent_0"])), [], self.agents * (self.t == 4)
