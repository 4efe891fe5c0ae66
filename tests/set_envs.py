"""Probes whose observations are sets, graphs or text, or whose choices depend on each other."""

import numpy as np
import torch
from games import Apart, Parallel
from gymnasium import spaces
from probes import Probe

import canter
from canter import Entities

ROW = spaces.Box(-np.inf, np.inf, (2,))
THINGS = Entities("things", present="present", picked_by="pick")


def entities_of(form):
    return [THINGS if form == "table" else Entities("things", picked_by="pick")]


class Pick(Probe):
    """Pays 1 for the thing with the largest first number, or the least where ``sign`` is -1.

    Things come in any ``form``. Absent rows of a table hold what would win. With ``dial``, up to 1
    more is paid for turning that to the sign.
    """

    def __init__(self, form="table", rows=4, dial=False):
        self.form, self.rows, self.dial = form, rows, dial
        things = {
            "table": spaces.Box(-np.inf, np.inf, (rows, 2)),
            "full": spaces.Box(-np.inf, np.inf, (rows, 2)),
            "sequence": spaces.Sequence(spaces.Dict(worth=ROW, kind=spaces.Discrete(3))),
            "stacked": spaces.Sequence(ROW, stack=True),
            "graph": spaces.Graph(ROW, None),
        }
        flags = {"present": spaces.MultiBinary(rows)} if form == "table" else {}
        self.observation_space = spaces.Dict(things=things[form], sign=spaces.Box(-1, 1), **flags)
        turn = {"dial": spaces.Box(-2, 2)} if dial else {}
        self.action_space = spaces.Dict(pick=spaces.Discrete(rows), **turn)

    def begin(self):
        rng, form = self.np_random, self.form
        count = self.rows if form == "full" else rng.integers(2, self.rows + 1)
        self.sign, worth = rng.choice([-1.0, 1.0]), rng.permutation(np.linspace(-1, 1, count))
        things = np.float32(np.stack([100 + 10 * worth, rng.normal(size=count)], 1))
        self.places, obs = np.arange(count), {"things": things, "sign": np.float32([self.sign])}
        if form == "table":
            self.places = rng.permutation(self.rows)[:count]
            obs["things"] = np.full((self.rows, 2), 1e6 * self.sign, np.float32)
            obs["things"][self.places] = things
            obs["present"] = np.int8(np.isin(np.arange(self.rows), self.places))
        elif form == "sequence":
            obs["things"] = tuple({"worth": x, "kind": int(rng.integers(3))} for x in things)
        elif form == "graph":
            obs["things"] = spaces.GraphInstance(things, None, rng.integers(count, size=(3, 2)))
        self.best = self.places[(self.sign * worth).argmax()]
        return obs, {}

    def move(self, action):
        assert action["pick"] in self.places, "an absent row was picked"
        paid = float(action["pick"] == self.best)
        paid += 1 - abs(action["dial"][0] - self.sign) if self.dial else 0
        return self.begin()[0], float(paid), self.t == 2, False, {}


class Total(Probe):
    """No action picks a row. The one to make is the mean of the things, in hundreds."""

    observation_space = spaces.Sequence(spaces.Box(-100, 100), stack=True)
    action_space = spaces.Box(-1, 1)

    def begin(self):
        rng = self.np_random
        self.things = rng.choice([-50, 50]) + rng.uniform(-20, 20, (rng.integers(1, 6), 1))
        return np.float32(self.things), {}

    def move(self, action):
        error = abs(action[0] - self.things.mean() / 100)
        return np.zeros((0, 1), np.float32), -float(error), True, False, {}


class Neighbour(Probe):
    """Pays 1 for the node that the marked one's longer edge points to. Only edges tell which."""

    observation_space = spaces.Graph(spaces.Discrete(2), spaces.Box(0, 9))
    action_space = spaces.Discrete(5)

    def begin(self):
        marked, self.best, near, before = self.np_random.permutation(5)[:4]
        links = np.array([[marked, self.best], [marked, near], [before, marked]])
        nodes, lengths = (np.arange(5) == marked) * 1, np.float32([[8], [2], [8]])
        return spaces.GraphInstance(nodes, lengths, links), {}

    def move(self, action):
        paid = float(action == self.best)
        return self.begin()[0], paid, True, False, {}


class Machines(Probe):
    """Pick a machine, and then a job that it can take. Machine 1 pays 1, and job ``j`` pays j / 2.

    The best pair, and one other, are never legal. ``given`` is the form of the mask.
    """

    TABLE = np.array([[0, 1, 1], [1, 1, 0]], bool)

    def __init__(self, given="table", dial=False):
        self.given, parts = given, [spaces.Discrete(2), spaces.Discrete(3)]
        self.action_space = spaces.Tuple(parts + [spaces.Box(-1, 1)] * dial)
        if given == "dict":
            self.action_space = spaces.Dict(machine=parts[0], job=parts[1])
        if given == "obs":
            mask = spaces.MultiBinary((2, 3))
            self.observation_space = spaces.Dict(action_mask=mask, clock=self.observation_space)

    def begin(self):
        parts = {"machine": np.ones(2, bool), "job": self.TABLE}
        masks = {"table": self.TABLE, "parts": tuple(parts.values()), "dict": parts}
        if self.given == "obs":
            return {"action_mask": np.int8(self.TABLE), "clock": np.float32([0])}, {}
        return np.float32([0]), {"action_mask": masks[self.given]}

    def move(self, action):
        machine, job = (action["machine"], action["job"]) if self.given == "dict" else action[:2]
        assert self.TABLE[machine, job], f"machine {machine} cannot take job {job}"
        obs, info = self.begin()
        return obs, machine + job / 2, True, False, info


class Depot(Probe):
    """Everything at once, for three steps. The action may also be -1, to wait."""

    ENTITIES = (
        Entities("jobs", present="used", picked_by="job", encoder="attention", width=8),
        Entities("roads", max_rows=3, max_edges=4, width=4, layers=2),
        Entities("tools", max_rows=2, width=4, layers=2),
    )

    def __init__(self, rows=3, dial=False):
        self.rows = rows
        jobs = spaces.Dict(
            hours=spaces.Box(0, 9, (rows,), float),
            kind=spaces.MultiDiscrete([3] * rows),
            used=spaces.MultiBinary(rows),
        )
        self.observation_space = spaces.Dict(
            jobs=jobs,
            roads=spaces.Graph(ROW, spaces.Discrete(2)),
            tools=spaces.Sequence(spaces.Discrete(4, start=1)),
            order=spaces.Text(12),
            yard=spaces.MultiDiscrete(np.full((5, 5), 4)),
        )
        choices = {"job": spaces.Discrete(rows + 1, start=-1), "van": spaces.Discrete(2)}
        self.action_space = spaces.Dict(**choices, **({"dial": spaces.Box(2, 6)} if dial else {}))

    def begin(self):
        rng, rows = self.np_random, self.rows
        self.legal = np.vstack([[True, False], rng.random((rows, 2)) < 0.6])
        self.jobs = {"hours": rng.uniform(0, 9, rows), "kind": rng.integers(3, size=rows)}
        self.jobs["used"] = np.int8(rng.random(rows) < 0.7)
        nodes, edges = rng.integers(1, 4), rng.integers(5)
        graph = rng.normal(size=(nodes, 2)), rng.integers(2, size=edges)
        obs = {
            "jobs": dict(self.jobs),
            "roads": spaces.GraphInstance(
                np.float32(graph[0]), graph[1], rng.integers(nodes, size=(edges, 2))
            ),
            "tools": tuple(rng.integers(1, 5, rng.integers(3)).tolist()),
            "order": str(rng.choice(["take the van", "wait", "go on, go!"])),
            "yard": rng.integers(4, size=(5, 5)),
        }
        return obs, {}

    def action_masks(self):
        return self.legal

    def move(self, action):
        job = action["job"]
        assert self.legal[job + 1, action["van"]] and (job < 0 or self.jobs["used"][job])
        paid = self.jobs["hours"][job] * (job >= 0) + action.get("dial", [0])[0]
        return self.begin()[0], float(paid), self.t == 3 and job > 0, self.t == 3, {}


class TorchPick(canter.TorchEnv):
    """Pays 1 for the largest thing that is present, taken by the hand that can, and else ends."""

    max_steps = 3

    def __init__(self, rows=4):
        self.rows, things = rows, spaces.Box(0, 1, (rows, 2))
        self.observation_space = spaces.Dict(things=things, present=spaces.MultiBinary(rows))
        self.action_space = spaces.Dict(hand=spaces.Discrete(2), pick=spaces.Discrete(rows))

    def reset(self, rng):
        drawn = rng.uniform(self.rows)
        return {"things": rng.uniform(self.rows, 2), "present": drawn >= drawn.mean(1, True)}

    def observe(self, state):
        return state

    def mask(self, state):
        return torch.stack([state["things"][:, :, 1] < 0.5, state["things"][:, :, 1] >= 0.5], 1)

    def step(self, state, action, rng):
        picked = action["pick"][:, None] == torch.arange(self.rows)
        best = (state["things"][:, :, 0] * state["present"]).argmax(1)
        fits = (state["things"][:, :, 1] >= 0.5) == (action["hand"][:, None] == 1)
        is_legal = (picked & fits & state["present"]).any(1)
        return self.reset(rng), (action["pick"] == best).float(), ~is_legal


class Pickers(Apart):
    """Each agent has a ``Pick`` of its own."""

    length, seeds = 2, 10**6

    def __init__(self, form="table", rows=4):
        self.envs = {agent: Pick(form, rows) for agent in self.possible_agents}
        self.observations = self.envs["crew_0"].observation_space
        self.actions = self.envs["crew_0"].action_space


class Twins(Parallel):
    """All see the same, and each is paid 1 for giving its own number."""

    possible_agents, actions = ["twin_0", "twin_1", "twin_2"], spaces.Discrete(3)

    def observe(self, agent):
        return np.zeros(1, np.float32)

    def move(self, actions):
        return {a: float(x == int(a[-1])) for a, x in actions.items()}, self.agents, ()
