"""A robot with a camera and joints, from its env to an ONNX file. It needs the onnx extra.

python examples/camera_arm.py [--steps 30000] [--out runs/arm]

Kill it at any moment, and the same command goes on to the same result.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import canter

PIXELS, HOME = 24, np.array([0.0, 1.5])


def tip(angles):
    headings = np.cumsum(angles)
    return 0.5 * np.array([np.cos(headings).sum(), np.sin(headings).sum()])


class Arm(gym.Env):
    """Two joints reach for a target that the actor sees only in the picture."""

    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (PIXELS, PIXELS, 2), np.uint8),
        joints=gym.spaces.Box(-np.inf, np.inf, (2,)),
        offset=gym.spaces.Box(-2, 2, (2,)),  # only a simulator knows it, so only the critic sees it
    )
    action_space = gym.spaces.Box(-2, 2, (2,))  # radians a second
    difficulty = 1.0  # what evaluation has

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles, self.steps = HOME + self.np_random.uniform(-0.5, 0.5, 2), 0
        self.target = tip(HOME + self.difficulty * self.np_random.uniform(-1, 1, 2))
        return self.observe(), {}

    def step(self, action):
        self.angles, self.steps = self.angles + 0.1 * action, self.steps + 1
        distance = np.linalg.norm(self.target - tip(self.angles))
        reached = distance < 0.12
        return self.observe(), -distance, reached, self.steps == 20, {"is_success": reached}

    def observe(self):
        points = np.stack([self.target, tip(self.angles)], 1)
        across, down = np.linspace(-1, 1, PIXELS)[None, :, None] - points[:, None]
        camera = 255 * np.exp(-(across[None] ** 2 + down[:, None] ** 2) / 0.05)
        return {
            "camera": camera.astype(np.uint8),
            "joints": np.float32(self.angles),
            "offset": np.float32(points[:, 0] - points[:, 1]),
        }


class ByPart(nn.Module):
    def __init__(self, obs_spec):
        super().__init__()
        self.parts = nn.ModuleDict()
        for key, part in obs_spec.children.items():
            self.parts[key] = nn.Flatten()
            if key == "camera":
                conv = nn.Conv2d(part.shape[0], 16, 5, stride=2)
                self.parts[key] = nn.Sequential(conv, nn.ReLU(), nn.Flatten(), nn.LazyLinear(64))

    def forward(self, obs):
        return torch.cat([part(obs[key]) for key, part in self.parts.items()], 1)


class Curriculum:
    """Spreads the targets wider whenever most of 100 training episodes have reached theirs."""

    def __init__(self):
        self.difficulty, self.outcomes = 0.2, []

    def on_start(self, context):
        context.envs.set_attr("difficulty", self.difficulty)

    def on_round(self, context):
        self.outcomes += list(map(float, context.train_score.info.get("is_success", [])))
        if len(self.outcomes) >= 100:
            if np.mean(self.outcomes) > 0.7:
                self.difficulty = min(self.difficulty + 0.2, 1.0)
                context.envs.set_attr("difficulty", self.difficulty)
            self.outcomes = []
            context.log("curriculum/difficulty", self.difficulty)

    def state_dict(self):
        return {"difficulty": self.difficulty, "outcomes": self.outcomes}

    def load_state_dict(self, state):
        self.difficulty, self.outcomes = state["difficulty"], state["outcomes"]


PPO = canter.PPO(
    encoder=ByPart,
    actor_keys=["camera", "joints"],
    critic_keys=["joints", "offset"],
    lr=canter.Linear(5e-4, 0),
    gamma=0.9,
    rollout_steps=512,
    batch_size=128,
    epochs=4,
)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--out", type=Path, default=Path("runs/arm"))
    scoring = {"score_by": "is_success", "eval_episodes": 50}
    settings = {"callbacks": [Curriculum()], "if_exists": "resume", "threads": 1, **scoring}
    run = canter.train(PPO, Arm, **settings, **vars(parser.parse_args(argv)))
    if run.status == "finished":
        print(run.best_score)
        run.best_policy.export(run.path / "arm.onnx")
    return run


if __name__ == "__main__":
    main()
