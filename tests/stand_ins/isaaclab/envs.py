"""A robot is a clock and a position. It falls where its action is below -5."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch

made = []


def settings(num_envs=16, **more):
    plain = {"length": 5, "is_finite_horizon": False, "rewards": {"effort": 0.0}}
    return SimpleNamespace(scene=SimpleNamespace(num_envs=num_envs), **plain | more)


class ManagerBasedRLEnv(gym.Env):
    """It declares no autoreset mode, and with ``compute_final_obs`` it is of version 3."""

    metadata = {"render_modes": [None]}

    def __init__(self, cfg, render_mode=None, **kwargs):
        if any(not each.is_closed for each in made):
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        made.append(self)
        self.cfg, self.num_envs, self.is_closed = cfg, cfg.scene.num_envs, False
        self.common_step_counter = self.steps = 0
        self.extras, self.starts = {}, []
        self.clock, self.place, self.earned = torch.zeros(3, self.num_envs)
        terrain = SimpleNamespace(terrain_levels=torch.zeros(self.num_envs, dtype=torch.long))
        self.scene = SimpleNamespace(terrain=terrain)
        groups = {"policy": 2, "critic": 3}
        boxes = [(name, gym.spaces.Box(-np.inf, np.inf, (n,))) for name, n in groups.items()]
        self.single_observation_space = gym.spaces.Dict(boxes)
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        batched = gym.vector.utils.batch_space
        self.observation_space = batched(self.single_observation_space, self.num_envs)
        self.action_space = batched(self.single_action_space, self.num_envs)

    @staticmethod
    def seed(seed):
        torch.manual_seed(seed)

    def observe(self):
        seen = torch.stack([self.clock, self.place], 1)
        return {"policy": seen, "critic": torch.cat([seen, self.earned[:, None]], 1)}

    def _reset_idx(self, rows):
        self.extras["log"] = {
            "Episode_Reward/reach": self.earned[rows].mean(),
            "Curriculum/steps": self.common_step_counter,
        }
        self.clock[rows], self.earned[rows], self.place[rows] = 0, 0, torch.rand(len(rows))
        self.starts += self.place[rows].tolist()

    def reset(self, seed=None, env_ids=None, options=None):
        if seed is not None:
            self.seed(seed)
        self._reset_idx(torch.arange(self.num_envs) if env_ids is None else env_ids)
        return self.observe(), self.extras

    def step(self, action):
        assert not self.is_closed
        self.common_step_counter, self.steps = self.common_step_counter + 1, self.steps + 1
        self.clock += 1
        reward = -((action[:, 0] - 3 * self.place) ** 2)
        self.earned += reward
        fallen, late = action[:, 0] < -5, self.clock >= self.cfg.length
        if len(rows := (fallen | late).nonzero()[:, 0]):
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = self.observe()
            self.scene.terrain.terrain_levels[rows] += 1
            self._reset_idx(rows)
        return self.observe(), reward, fallen, late, self.extras

    def close(self):
        self.is_closed = True


class RslRlVecEnvWrapper:
    def __init__(self, env, clip_actions):
        self.env, self.unwrapped, self.clip_actions = env, env.unwrapped, clip_actions
        self.num_envs, self.num_actions = self.unwrapped.num_envs, 1
        self.seed, self.close = self.unwrapped.seed, env.close
        self.unwrapped.single_action_space = gym.spaces.Box(-clip_actions, clip_actions, (1,))

    def get_observations(self):
        return self.unwrapped.observe()

    def reset(self):
        return self.env.reset()

    def step(self, actions):
        limit = self.clip_actions
        obs, reward, fallen, late, extras = self.env.step(actions.clamp(-limit, limit))
        extras["time_outs"] = late
        return obs, reward, (fallen | late).long(), extras
