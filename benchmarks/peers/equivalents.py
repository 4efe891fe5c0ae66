"""The Stable-Baselines3 or sb3-contrib model with the settings of a Canter algorithm."""

from importlib import import_module
from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import canter


def equivalent(ours: Any, env: Any, n_envs: int, steps: int, seed: int, **more: Any) -> Any:
    """Refuses what the peer cannot do alike. ``more`` goes to the model's policy."""
    assert not getattr(ours, "prioritized", False)
    name, envs = type(ours).__name__, make_vec_env(env, n_envs, seed=seed)
    if ours.normalize_obs or ours.normalize_reward:
        switches = {"norm_obs": ours.normalize_obs, "norm_reward": ours.normalize_reward}
        envs = VecNormalize(envs, gamma=ours.gamma, **switches)
    policy: dict[str, Any] = {
        "net_arch": list(ours.hidden),
        "activation_fn": {"tanh": nn.Tanh, "relu": nn.ReLU}[ours.activation],
        **more,
    }
    settings = {"gamma": ours.gamma, "learning_rate": _schedule(ours.lr), "policy_kwargs": policy}
    kind = "MlpPolicy"
    if ours.family == "on_policy":
        settings |= _on_policy(name, ours, n_envs, policy)
    else:
        settings |= _off_policy(name, ours, n_envs, steps, policy)
    if name in ("DDPG", "TD3"):
        assert ours.noise_process == "gaussian"
        zeros = np.zeros(envs.action_space.shape)
        settings["action_noise"] = NormalActionNoise(zeros, zeros + ours.noise)
    if getattr(ours, "hindsight", False):
        goals = round(ours.hindsight_share / (1 - ours.hindsight_share))
        kind, settings["replay_buffer_class"] = "MultiInputPolicy", sb3.HerReplayBuffer
        settings["replay_buffer_kwargs"] = {"n_sampled_goal": goals}
    if getattr(ours, "memory", None):
        assert (name, ours.memory) == ("PPO", "lstm")
        name, kind = "RecurrentPPO", "MlpLstmPolicy"
        # Its own default, a second LSTM for the critic. A shared one gets no gradient from it.
        policy["lstm_hidden_size"] = ours.memory_size
    algorithm = getattr(sb3, name, None) or getattr(import_module("sb3_contrib"), name)
    return algorithm(kind, envs, seed=seed, device="cpu", **settings)


def _schedule(rate: Any) -> Any:
    if not isinstance(rate, canter.Linear):
        return rate
    return lambda remaining: rate.end + max(remaining, 0) * (rate.start - rate.end)


def _on_policy(name: str, ours: Any, n_envs: int, policy: dict[str, Any]) -> dict[str, Any]:
    policy["log_std_init"] = ours.log_std
    settings = {
        "n_steps": ours.rollout_steps // n_envs,
        "gae_lambda": ours.gae_lambda,
        "normalize_advantage": ours.normalize_advantage,
    }
    if name == "TRPO":
        assert ours.max_grad_norm is None
        solver = {"cg_max_steps": ours.cg_iterations, "cg_damping": ours.damping}
        critic = {"batch_size": ours.batch_size, "n_critic_updates": ours.epochs}
        return {**settings, **solver, **critic, "target_kl": ours.target_kl}
    settings |= {"ent_coef": ours.entropy_coef, "vf_coef": ours.value_coef}
    settings["max_grad_norm"] = ours.max_grad_norm
    if name == "PPO":
        settings |= {"batch_size": ours.batch_size, "n_epochs": ours.epochs}
        settings["clip_range"] = _schedule(ours.clip)
    return settings


def _off_policy(
    name: str, ours: Any, n_envs: int, steps: int, policy: dict[str, Any]
) -> dict[str, Any]:
    assert ours.random_steps == ours.learning_starts
    period = max(ours.update_every, n_envs)
    settings = {
        "batch_size": ours.batch_size,
        "buffer_size": ours.buffer_size,
        "learning_starts": ours.learning_starts,
        "train_freq": period // n_envs,
        "gradient_steps": round(period * ours.updates_per_step),
        "n_steps": ours.n_step,
    }
    if name in ("DQN", "QRDQN"):
        assert not (ours.double or ours.dueling or ours.tau)
        if name == "QRDQN":
            policy |= {"n_quantiles": ours.quantiles, "optimizer_kwargs": {"eps": 1e-8}}
        return settings | {
            "max_grad_norm": ours.max_grad_norm or np.inf,
            "target_update_interval": ours.target_every,
            "exploration_initial_eps": ours.epsilon.start,
            "exploration_final_eps": ours.epsilon.end,
            "exploration_fraction": (ours.epsilon.steps or steps) / steps,
        }
    policy["net_arch"] = {"pi": list(ours.hidden), "qf": list(ours.critic_hidden or ours.hidden)}
    if name == "TD3":
        settings["policy_delay"] = ours.actor_delay
        settings["target_policy_noise"] = ours.target_noise
        settings["target_noise_clip"] = ours.target_noise_clip
    elif name != "DDPG":
        settings["ent_coef"] = f"auto_{ours.initial_entropy_coef}"
    if name == "CrossQ":
        return settings | {"policy_delay": ours.actor_delay}
    if name == "TQC":
        policy["n_quantiles"] = ours.quantiles
        settings["top_quantiles_to_drop_per_net"] = ours.dropped_quantiles
    return settings | {"tau": ours.tau}


class Acting:
    """A model as a callable for ``canter.evaluate``. ``watch`` wraps the env, to see its resets."""

    def __init__(self, model: Any) -> None:
        self.model, self.state = model, None

    def __call__(self, obs: Any) -> Any:
        if statistics := self.model.get_vec_normalize_env():
            obs = statistics.normalize_obs(obs)
        action, self.state = self.model.predict(obs, self.state, deterministic=True)
        return action

    def watch(self, env: Any) -> Any:
        reset = env.reset

        def forgetting(**arguments: Any) -> Any:
            self.state = None
            return reset(**arguments)

        env.reset = forgetting
        return env
