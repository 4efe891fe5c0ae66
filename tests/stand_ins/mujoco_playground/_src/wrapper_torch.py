import torch


class RSLRLBraxWrapper:
    """No spaces, no seed at a reset, and flags as floats. A robot falls at an action of -1."""

    def __init__(self, env, num_actors, seed, episode_length, action_repeat, randomization_fn=None):
        self.env, self.seed, self.max_episode_length = env, seed, episode_length
        self.num_envs, self.num_actions = num_actors, 2

    def _observe(self):
        state = torch.stack([self.clock, torch.arange(self.num_envs) * 1.0], 1)
        more = {"privileged_state": state.repeat(1, 2)} if self.env.asymmetric else {}
        return {"state": state, **more}

    def reset(self):
        self.clock = torch.zeros(self.num_envs)
        return self._observe()

    get_observations = reset

    def step(self, action):
        action, self.clock = action.clip(-1, 1), self.clock + 1
        fallen = action[:, 0] == -1
        late = (self.clock >= self.max_episode_length) & ~fallen
        log = {"reward/height": self.clock.mean().item()}
        self.clock = self.clock * ~(fallen | late)
        extras = {"time_outs": late.float(), "observations": {"critic": None}, "log": log}
        return self._observe(), action[:, 1], (fallen | late).float(), extras
