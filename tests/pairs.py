"""Runs that combine features, and the check that each trains and resumes exactly.

As a script, under torchrun, it checks those of ``ranks``, and leaves what each rank saw in a file.
"""

import itertools
import json
import sys
import traceback
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from games import Parallel
from gymnasium import spaces
from probes import QUIET, StopAt

import canter
from canter.engine.distributed.ranks import Ranks
from canter.testing.comparing import assert_same_bits, assert_same_files

FEATURES = (
    *("games", "overlap", "ranks", "workers", "vector"),
    *("frame_stack", "hindsight", "data", "memory", "priorities"),
)
REFUSED = {
    # The stored recurrent states are functions of the goals that were seen, and none exists for
    # a goal that was swapped in.
    ("hindsight", "memory"): "recurrent state follows from the goals",
}
# Gymnasium's vector envs have one agent, and PettingZoo has no vector form. A game is vectorised
# by n_envs and workers, as in every case here.
NO_SUCH_ENV = [("games", "vector")]
PAIRS = [x for x in itertools.combinations(FEATURES, 2) if x not in NO_SUCH_ENV]
POLICY_GRADIENT = [("games", x) for x in ("overlap", "ranks", "workers", "frame_stack", "memory")]
CASES = [
    *(("dqn", pair) for pair in PAIRS if pair not in REFUSED),
    *((name, pair) for name in ("ppo", "mappo") for pair in POLICY_GRADIENT),
    *(("qmix", ("games", x)) for x in ("overlap", "ranks", "frame_stack", "data", "priorities")),
    *(("iql", ("data", x)) for x in ("games", "ranks", "frame_stack", "priorities")),
    ("mappo", ("games", "overlap", "ranks", "memory", "frame_stack", "self_play")),
    ("dqn", ("games", "overlap", "frame_stack", "hindsight", "data", "priorities", "self_play")),
]
PLACE = spaces.Box(-5, 5, (1,))
SEEN = spaces.Dict(observation=PLACE, achieved_goal=PLACE, desired_goal=PLACE)


class Walk(gym.Env):
    """A step left or right, for five steps, towards a goal. Each step to the right has a cost."""

    observation_space = SEEN

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired)[..., 0] > 0.5).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = np.zeros(1, np.float32), 0
        self.goal = self.np_random.integers(-3, 4, 1).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        right = float(np.squeeze(action))
        self.place, self.t = self.place + np.float32(2 * right - 1), self.t + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self.observe(), reward, False, self.t == 5, {"cost": right}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}


class Walkers(Parallel):
    possible_agents = ["walker_0", "walker_1"]
    observations = SEEN
    compute_reward = Walk.compute_reward

    def __init__(self, continuous=False):
        self.walks = {agent: Walk(continuous) for agent in self.possible_agents}
        self.actions = self.walks["walker_0"].action_space

    def begin(self):
        self.infos = {a: x.reset(seed=int(self.rng.integers(99)))[1] for a, x in self.walks.items()}

    def observe(self, agent):
        return self.walks[agent].observe()

    def info(self, agent):
        return self.infos[agent]

    def move(self, actions):
        steps = {agent: self.walks[agent].step(action) for agent, action in actions.items()}
        self.infos = {agent: step[4] for agent, step in steps.items()}
        return {agent: step[1] for agent, step in steps.items()}, (), self.agents * (self.t == 5)


def walks():
    return gym.vector.SyncVectorEnv([Walk, Walk])


def run_of(name, features):
    """``train``, with all but its folder and callbacks given."""
    env = Walkers if "games" in features else Walk
    options = {"hidden": (4,), "batch_size": 8}
    if name in ("ppo", "mappo"):
        options |= {"rollout_steps": 14, "epochs": 1}
    elif name != "iql":
        options |= {"random_steps": 8, "learning_starts": 8, "update_every": 6, "buffer_size": 64}
        options |= {"updates_per_step": 0.25, "n_step": 2, "hindsight": "hindsight" in features}
    if "memory" in features:
        options |= {"memory": "gru", "memory_size": 4, "sequence_length": 2}
    if "priorities" in features:
        options["prioritized"] = True
    settings = {**QUIET, "steps": 64, "n_envs": 2, "compile": False, "step_keys": ["cost"]}
    settings |= {"log_every": 16, "eval_every": 0, "workers": 0}
    settings["eval_episodes"] = int("frame_stack" in features)  # the one that evaluation sees
    if "ranks" in features:
        settings["checkpoint_every"] = 8  # at which they vote on stopping
    if name == "iql":
        settings |= {"steps": 20, "n_envs": None, "env_kwargs": {"continuous": True}}
    if "data" in features:
        rule = (
            (lambda obs: [0.7]) if name == "iql" else (lambda obs: int(obs["desired_goal"][0] > 0))
        )
        recording = {key: settings.get(key) for key in ("env_kwargs", "step_keys")}
        settings["data"] = canter.record(rule, env, steps=15, **recording)
    if "self_play" in features:
        settings |= {"self_play": True, "snapshot_every": 10, "keep_snapshots": 2}
    if "games" in features and settings["eval_episodes"]:
        settings["eval_opponent"] = "self"
    values = {"overlap": True, "workers": 1, "frame_stack": 2}
    settings |= {key: value for key, value in values.items() if key in features}
    algorithm = canter.preset(name, None, **options)
    if name == "qmix" and {"data", "priorities"} & {*features}:
        # Finding the teams takes seconds, and sees neither of these. The other cases do it.
        settings["policies"] = {"*": algorithm}
    return partial(canter.train, algorithm, walks if "vector" in features else env, **settings)


def check(name, features, folder):
    train = run_of(name, features)
    whole = train(out=folder / "whole")
    part = train(out=folder / "parts", callbacks=[StopAt(10 if name == "iql" else 30)])
    assert part.status == "stopped" and part.learner.engine.updates > 0
    assert part.learner.engine.updates < whole.learner.engine.updates
    assert whole.status == "finished"
    if name != "iql":
        assert 0 < max(cost for _, cost in whole.metrics["train/cost"]) <= 5
    if "frame_stack" in features:
        assert 0 <= whole.score.value("cost") <= 5
    assert_same_bits(whole.learner, canter.resume(part, callbacks=[]).learner)
    Ranks.current().gather(None)
    assert_same_files(folder / "whole", folder / "parts")
    return whole


def label(name, features):
    return "-".join((name, *features))


def main(folder):
    ranks, seen = Ranks.join(60), {}
    for name, features in (case for case in CASES if "ranks" in case[1]):
        try:
            learner = check(name, features, folder / label(name, features)).learner
            weights = [x for x in learner.policy.state_dict().values() if torch.is_tensor(x)]
            seen[label(name, features)] = [x.tolist() for x in weights]
        except Exception:
            seen[label(name, features)] = traceback.format_exc()
    (folder / f"rank-{ranks.rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
