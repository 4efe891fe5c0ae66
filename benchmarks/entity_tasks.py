"""Envs whose observations are sets of things, and the rules that a policy is compared with."""

import itertools
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import canter

Step = tuple[Any, float, bool, bool, dict]
WORK, DUE, WEIGHT, READY, CHANGE = range(5)


class Dispatch(gym.Env):
    """Pick the mill's next job, and its speed. Lateness and power cost euros.

    Half to all of the slots hold a job, and the episode lasts until they are done. A job is its
    minutes at speed 1, its minutes until due, its cost for each minute late, the minutes until it
    has its material and can start, and those that changing to its tool would take.
    """

    TOOLS, TOOL_CHANGE, POWER = 4, 10.0, 2.0

    def __init__(self, slots: int = 12) -> None:
        self.slots = slots
        jobs = spaces.Box(-np.inf, np.inf, (slots, 5))
        self.observation_space = spaces.Dict(jobs=jobs, present=spaces.MultiBinary(slots))
        self.action_space = spaces.Dict(job=spaces.Discrete(slots), speed=spaces.Box(0.5, 2.5))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        rng, slots = self.np_random, self.slots
        self.present = rng.permutation(slots) < rng.integers(slots // 2, slots + 1)
        self.jobs = rng.uniform((5, 30, 0.5, -30, 0), (40, 180, 5, 30, 0), (slots, 5))
        self.jobs[:, READY] = np.maximum(self.jobs[:, READY], 0)
        self.tools, self.tool = rng.integers(self.TOOLS, size=slots), 0
        self._wait_for_material()
        return self._obs(), {}

    def action_masks(self) -> Any:
        return self.present & (self.jobs[:, READY] == 0)

    def step(self, action: dict[str, Any]) -> Step:
        job, speed = int(action["job"]), float(action["speed"][0])
        cutting = self.jobs[job, WORK] / speed
        minutes = cutting + self.jobs[job, CHANGE]
        cost = self._pass(minutes) + self.POWER * cutting * speed**3
        self.present[job], self.tool = False, self.tools[job]
        if self.present.any():
            cost += self._wait_for_material()
        return self._obs(), -cost, not self.present.any(), False, {}

    def _pass(self, minutes: float) -> float:
        late = np.clip(minutes - self.jobs[:, DUE], 0, minutes)
        self.jobs[:, DUE] -= minutes
        self.jobs[:, READY] = np.maximum(self.jobs[:, READY] - minutes, 0)
        return float(late @ (self.jobs[:, WEIGHT] * self.present))

    def _wait_for_material(self) -> float:
        return self._pass(self.jobs[self.present, READY].min())

    def _obs(self) -> dict[str, Any]:
        self.jobs[:, CHANGE] = self.TOOL_CHANGE * (self.tools != self.tool)
        jobs = np.float32(self.jobs * self.present[:, None])
        return {"jobs": jobs, "present": np.int8(self.present)}


def atcs(look_ahead: float, setup: float, speed: float, rush: float, obs: Any) -> dict[str, Any]:
    """Apparent tardiness cost with setups (Lee, Bhaskaran and Pinedo, 1997).

    The speed is ``speed`` with six jobs waiting, and grows as their number to the power ``rush``.
    """
    rows = np.flatnonzero(obs["present"])
    jobs = obs["jobs"][rows]
    slack = np.maximum(jobs[:, DUE] - jobs[:, WORK], 0) / (look_ahead * jobs[:, WORK].mean())
    index = np.log(jobs[:, WEIGHT] / jobs[:, WORK]) - slack - jobs[:, CHANGE] / setup
    job = rows[np.where(jobs[:, READY] > 0, -np.inf, index).argmax()]
    return {"job": job, "speed": np.float32([np.clip(speed * (len(rows) / 6) ** rush, 0.5, 2.5)])}


def tuned_atcs(slots: int) -> partial:
    """By a search of one setting at a time, on 200 episodes that no score is taken on."""

    @cache
    def score(*settings: float) -> float:
        return canter.evaluate(partial(atcs, *settings), Dispatch(slots), seeds=range(200)).mean

    best = [3.0, 10.0, 1.5, 0.3]
    for step, place in itertools.product((1.5, 1.2, 1.1, 1.04), range(len(best))):
        for factor in (step, 1 / step):
            while score(
                *(tried := [x * factor ** (i == place) for i, x in enumerate(best)])
            ) > score(*best):
                best = tried
    return partial(atcs, *best)


class Route(gym.Env):
    """Walk to a goal on a new random graph in each episode. Nodes show no place on a map.

    A node says whether the walker, or the goal, is there, and an edge gives its length. Each step
    costs its share of the shortest route's length, so the best return is -1.
    """

    NODES, FEWEST, EXTRA_ROADS = 12, 8, 6
    observation_space = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Box(0, 100, (1,)))
    action_space = spaces.Discrete(NODES)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        rng, self.steps = self.np_random, 0
        count = int(rng.integers(self.FEWEST, self.NODES + 1))
        order, self.roads = rng.permutation(count), np.full((count, count), np.inf)
        tree = np.stack([order[1:], order[rng.integers(np.arange(1, count))]])
        starts, ends = np.hstack([tree, rng.integers(count, size=(2, self.EXTRA_ROADS))])
        self.roads[np.minimum(starts, ends), np.maximum(starts, ends)] = rng.uniform(
            10, 100, len(starts)
        )
        self.roads = np.minimum(self.roads, self.roads.T)
        np.fill_diagonal(self.roads, np.inf)
        distance = self.roads.copy()
        for via in range(count):
            distance = np.minimum(distance, distance[:, via, None] + distance[via])
        apart = np.argwhere(np.isinf(self.roads) & ~np.eye(count, dtype=bool))
        self.here, self.goal = rng.choice(apart)
        self.shortest = distance[self.here, self.goal]
        self.links = np.argwhere(np.triu(np.isfinite(self.roads)))
        return self._obs(), {}

    def action_masks(self) -> Any:
        return np.isin(np.arange(self.NODES), np.flatnonzero(np.isfinite(self.roads[self.here])))

    def step(self, action: int) -> Step:
        cost = self.roads[self.here, action] / self.shortest
        self.here, self.steps = action, self.steps + 1
        return self._obs(), -cost, bool(self.here == self.goal), self.steps == self.NODES, {}

    def _obs(self) -> Any:
        nodes = np.arange(len(self.roads))[:, None] == (self.here, self.goal)
        lengths = self.roads[*self.links.T][:, None]
        return spaces.GraphInstance(np.float32(nodes), np.float32(lengths), self.links)


class RouteAsMatrix(Route):
    """The same as arrays, as one would give it to a library that takes no graph."""

    observation_space = spaces.Box(0, 100, (Route.NODES * (Route.NODES + 2),))

    def _obs(self) -> Any:
        count, shown = len(self.roads), np.zeros((self.NODES, self.NODES + 2), np.float32)
        shown[:count, :count] = np.where(np.isfinite(self.roads), self.roads, 0)
        shown[self.here, -2] = shown[self.goal, -1] = 1
        return shown.ravel()


def fewest_roads(graph: Any) -> int:
    """A breadth-first search, which is blind to the lengths."""
    here, goal = graph.nodes.argmax(0)
    links, reached = np.vstack([graph.edge_links, graph.edge_links[:, ::-1]]), [goal]
    while not len(next_ones := links[(links[:, 0] == here) & np.isin(links[:, 1], reached), 1]):
        reached = [*reached, *links[np.isin(links[:, 0], reached), 1]]
    return int(next_ones[0])
