import gymnasium as gym
from isaaclab import app

assert app.launches, "no task can be imported before the app runs"
gym.register(
    "Isaac-Reach-v0",
    "isaaclab.envs:ManagerBasedRLEnv",
    disable_env_checker=True,
    kwargs={"env_cfg_entry_point": "isaaclab.envs:settings"},
)
