"""The script that a Stable-Baselines3 user would write: train PPO and save it.

python benchmarks/peers/sb3_ppo.py SETTINGS_AS_JSON FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def train(settings: dict[str, Any], folder: Path) -> None:
    torch.set_num_threads(settings["threads"])
    env = make_vec_env(settings["env"], settings["n_envs"], seed=settings["seed"])
    if any(settings["normalize"].values()):
        env = VecNormalize(env, gamma=settings["ppo"]["gamma"], **settings["normalize"])
    options = {
        name: LinearSchedule(**value) if isinstance(value, dict) else value
        for name, value in settings["ppo"].items()
    }
    network = {"net_arch": settings["hidden"], "activation_fn": ACTIVATIONS[settings["activation"]]}
    model = PPO(
        "MlpPolicy", env, policy_kwargs=network, seed=settings["seed"], device="cpu", **options
    )
    model.learn(settings["steps"])
    model.save(folder / "model.zip")
    if isinstance(env, VecNormalize):
        env.save(str(folder / "normalizer.pkl"))


def load(folder: Path, env_id: str) -> Any:
    """The saved policy, as a function from an observation to its greedy action."""
    model, path = PPO.load(folder / "model.zip", device="cpu"), folder / "normalizer.pkl"
    scale = VecNormalize.load(str(path), make_vec_env(env_id)) if path.exists() else None
    return lambda obs: model.predict(
        scale.normalize_obs(obs) if scale else obs, deterministic=True
    )[0]


if __name__ == "__main__":
    train(json.loads(sys.argv[1]), Path(sys.argv[2]))
