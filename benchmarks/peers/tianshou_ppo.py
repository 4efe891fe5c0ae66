"""Tianshou's PPO with the settings of a Canter ``PPO``, for an env with continuous actions."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn
from torch.distributions import Independent, Normal


class TianshouPPO:
    """It trains up to a step, and acts greedily when called."""

    def __init__(self, ours: Any, env: str, n_envs: int, steps: int, seed: int) -> None:
        assert ours.activation == "tanh" and ours.normalize_obs and ours.lr.end == 0
        torch.manual_seed(seed)
        np.random.seed(seed)  # Tianshou shuffles with the global generator
        self.ours = ours
        self.envs = VectorEnvNormObs(DummyVectorEnv([partial(gymnasium.make, env)] * n_envs))
        obs, action = self.envs.observation_space[0], self.envs.action_space[0]
        actor, critic = _networks(ours, obs.shape, action.shape)
        decay = LRSchedulerFactoryLinear(1, ours.lr.steps or steps, ours.rollout_steps)
        self.algorithm = PPO(
            policy=ProbabilisticActorPolicy(
                actor=actor,
                dist_fn=lambda mean_and_std: Independent(Normal(*mean_and_std), 1),
                action_space=action,
                action_bound_method=ours.action_bound,
                deterministic_eval=True,
            ),
            critic=critic,
            optim=AdamOptimizerFactory(lr=ours.lr.start).with_lr_scheduler_factory(decay),
            eps_clip=ours.clip,
            advantage_normalization=ours.normalize_advantage,
            recompute_advantage=ours.recompute_advantage,
            vf_coef=ours.value_coef,
            ent_coef=ours.entropy_coef,
            max_grad_norm=ours.max_grad_norm,
            gae_lambda=ours.gae_lambda,
            gamma=ours.gamma,
            return_scaling=ours.normalize_reward,
            max_batchsize=ours.rollout_steps,
        )
        self.buffer = VectorReplayBuffer(ours.rollout_steps, n_envs)
        self.collector = Collector(self.algorithm, self.envs, self.buffer)
        self.envs.seed(seed * n_envs)  # env i takes this + i, so no two runs share a stream
        self.collector.reset()

    def train_to(self, step: int) -> None:
        ours = self.ours
        with policy_within_training_step(self.algorithm.policy):
            while self.collector.collect_step < step:
                self.collector.collect(n_step=ours.rollout_steps)
                self.algorithm.update(self.buffer, batch_size=ours.batch_size, repeat=ours.epochs)
                self.collector.reset_buffer(keep_statistics=True)

    @torch.no_grad()
    def __call__(self, obs: Any) -> Any:
        policy, seen = self.algorithm.policy, self.envs.get_obs_rms().norm(obs)
        return policy.map_action(policy(Batch(obs=seen[None], info={})).act.numpy())[0]


def _networks(ours: Any, obs: tuple[int, ...], action: tuple[int, ...]) -> tuple[Any, Any]:
    body = partial(Net, state_shape=obs, hidden_sizes=ours.hidden, activation=nn.Tanh)
    actor = ContinuousActorProbabilistic(preprocess_net=body(), action_shape=action, unbounded=True)
    critic = ContinuousCritic(preprocess_net=body())
    last = [*actor.mu.modules()][-1]
    for layer in (*actor.modules(), *critic.modules()):
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, 2**0.5 * (0.01 if layer is last else 1))
            nn.init.zeros_(layer.bias)
    nn.init.constant_(actor.sigma_param, ours.log_std)
    return actor, critic
