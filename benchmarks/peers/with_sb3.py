"""The workloads on Stable-Baselines3."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv

from peers import workloads
from peers.workloads import Stopwatch, Workload

ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def run(workload: Workload, stopwatch: Stopwatch, threads: int) -> int:
    """Train until the stopwatch has its reading. Returns the number of trained weights."""
    torch.set_num_threads(threads)
    model = build(stable_baselines3, workload, ACTIVATIONS[workload.activation])
    trained = [model.critic, model.actor] if hasattr(model, "critic") else [model.policy]
    optimizers = [part.optimizer for part in trained]
    learn(model, stopwatch, lambda: int(next(iter(optimizers[0].state.values()))["step"]))
    return sum(weight.numel() for optimizer in optimizers for weight in optimizer.state)


def build(library: ModuleType, workload: Workload, activation: Any) -> Any:
    """The model, from Stable-Baselines3 or a library with its interface."""
    in_processes = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    heavy = workload.is_atari and workload.n_envs > 1
    env = make_vec_env(workload.make_env, workload.n_envs, seed=0, **in_processes if heavy else {})
    options: dict[str, Any] = {
        "learning_rate": workloads.LR,
        "batch_size": workload.batch_size,
        "policy_kwargs": {"net_arch": list(workload.hidden)},
    }
    if workload.is_atari and (library.__name__, workload.algorithm) == ("sbx", "dqn"):
        options["policy_kwargs"] = {"net_arch": [512]}  # here it names the CNN's last layer
    if workload.algorithm == "ppo" and workload.hidden:
        options["policy_kwargs"]["activation_fn"] = activation
    if workload.algorithm == "ppo":
        options.update(
            n_steps=workload.rollout_steps // workload.n_envs,
            n_epochs=workload.epochs,
            max_grad_norm=workloads.MAX_GRAD_NORM,
        )
    else:
        options.update(
            buffer_size=workload.buffer_size,
            learning_starts=workloads.LEARNING_STARTS,
            train_freq=workload.update_every,
            gradient_steps=1,
        )
    if workload.algorithm == "dqn":
        options.update(
            exploration_initial_eps=workloads.EPSILON,
            exploration_final_eps=workloads.EPSILON,
            target_update_interval=workloads.TARGET_EVERY,
        )
    if workload.algorithm == "td3":
        zeros = np.zeros(env.action_space.shape or ())
        options.update(action_noise=NormalActionNoise(zeros, zeros + workloads.ACTION_NOISE))
    algorithm = getattr(library, workload.algorithm.upper())
    return algorithm(
        "CnnPolicy" if workload.is_atari else "MlpPolicy", env, seed=0, device="cpu", **options
    )


def learn(model: Any, stopwatch: Stopwatch, count_updates: Callable[[], int]) -> None:
    class Timing(BaseCallback):
        is_over = False

        def _on_rollout_start(self) -> None:
            self.is_over = stopwatch.finished(self.model.num_timesteps, count_updates)

        def _on_step(self) -> bool:
            return not self.is_over

    model.learn(workloads.ENDLESS, callback=Timing(), log_interval=None)
