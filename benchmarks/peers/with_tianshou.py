"""The workloads on Tianshou 2.

They run in a loop of ``collect`` and ``update``, which favours Tianshou: its trainers also search
the whole buffer for NaNs after every collection.
"""

from typing import Any

import gymnasium
import torch
from tianshou.algorithm import DQN, PPO, SAC, TD3
from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, SubprocVectorEnv
from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet
from tianshou.exploration import GaussianNoise
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import (
    ContinuousActorDeterministic,
    ContinuousActorProbabilistic,
    ContinuousCritic,
)
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch.distributions import Categorical, Independent, Normal

from peers import workloads
from peers.workloads import Stopwatch, Workload


def run(workload: Workload, stopwatch: Stopwatch, threads: int) -> int:
    """Train until the stopwatch has its reading. Returns the number of trained weights."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    heavy = workload.is_atari and workload.n_envs > 1
    envs = (SubprocVectorEnv if heavy else DummyVectorEnv)([workload.make_env] * workload.n_envs)
    envs.seed(0)
    build = {"ppo": _ppo, "dqn": _dqn, "sac": _sac, "td3": _td3}[workload.algorithm]
    wrapped = workload.make_env()  # its vector envs report the spaces from under the wrappers
    algorithm, optimizers = build(workload, wrapped.observation_space.shape, wrapped.action_space)
    on_policy = workload.algorithm == "ppo"
    size = workload.rollout_steps if on_policy else workload.buffer_size
    buffer = VectorReplayBuffer(size, workload.n_envs)
    collector = Collector(algorithm, envs, buffer, exploration_noise=not on_policy)
    collector.reset()

    def count_updates() -> int:
        return int(next(iter(optimizers[0].state_dict()["state"].values()))["step"])

    with policy_within_training_step(algorithm.policy):
        if not on_policy:
            collector.collect(n_step=workloads.LEARNING_STARTS, random=True)
        while not stopwatch.finished(collector.collect_step, count_updates):
            if on_policy:
                collector.collect(n_step=workload.rollout_steps)
                algorithm.update(buffer, batch_size=workload.batch_size, repeat=workload.epochs)
                collector.reset_buffer(keep_statistics=True)
            else:
                collector.collect(n_step=workload.update_every)
                algorithm.update(buffer, sample_size=workload.batch_size)
    states = [state for each in optimizers for state in each.state_dict()["state"].values()]
    return sum(state["exp_avg"].numel() for state in states)


def _adam() -> AdamOptimizerFactory:
    return AdamOptimizerFactory(lr=workloads.LR)


def _cnn(obs: tuple[int, ...], action: Any, **options: Any) -> Any:
    return ScaledObsInputActionReprNet(DQNet(*obs, int(action.n), **options))


def _ppo(workload: Workload, obs: tuple[int, ...], action: Any) -> tuple[Any, list[Any]]:
    features = {"features_only": True, "output_dim_added_layer": 512}
    shared = _cnn(obs, action, **features) if workload.is_atari else None

    def body() -> Any:
        activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[workload.activation]
        return shared or Net(state_shape=obs, hidden_sizes=workload.hidden, activation=activation)

    if isinstance(action, gymnasium.spaces.Discrete):
        policy = ProbabilisticActorPolicy(
            actor=DiscreteActor(
                preprocess_net=body(), action_shape=int(action.n), softmax_output=False
            ),
            dist_fn=lambda logits: Categorical(logits=logits),
            action_space=action,
            action_scaling=False,
        )
    else:
        policy = ProbabilisticActorPolicy(
            actor=ContinuousActorProbabilistic(
                preprocess_net=body(), action_shape=action.shape, unbounded=True
            ),
            dist_fn=lambda mean_and_std: Independent(Normal(*mean_and_std), 1),
            action_space=action,
        )
    algorithm = PPO(
        policy=policy,
        critic=(DiscreteCritic if shared else ContinuousCritic)(preprocess_net=body()),
        optim=_adam(),
        ent_coef=0.0,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        max_batchsize=workload.rollout_steps,
    )
    return algorithm, [algorithm.optim]


def _dqn(workload: Workload, obs: tuple[int, ...], action: Any) -> tuple[Any, list[Any]]:
    if workload.is_atari:
        model = _cnn(obs, action)
    else:
        model = Net(state_shape=obs, action_shape=int(action.n), hidden_sizes=workload.hidden)
    algorithm = DQN(
        policy=DiscreteQLearningPolicy(
            model=model, action_space=action, eps_training=workloads.EPSILON
        ),
        optim=_adam(),
        target_update_freq=workloads.TARGET_EVERY // workload.update_every,
        is_double=False,
        huber_loss_delta=1.0,
    )
    return algorithm, [algorithm.optim]


def _sac(workload: Workload, obs: tuple[int, ...], action: Any) -> tuple[Any, list[Any]]:
    actor = ContinuousActorProbabilistic(
        preprocess_net=Net(state_shape=obs, hidden_sizes=workload.hidden),
        action_shape=action.shape,
        unbounded=True,
        conditioned_sigma=True,
    )
    algorithm = SAC(
        policy=SACPolicy(actor=actor, action_space=action),
        alpha=AutoAlpha(-action.shape[0], 0.0, _adam()),
        **_twin_critics(workload, obs, action),
    )
    return algorithm, [algorithm.critic_optim, algorithm.critic2_optim, algorithm.policy_optim]


def _td3(workload: Workload, obs: tuple[int, ...], action: Any) -> tuple[Any, list[Any]]:
    actor = ContinuousActorDeterministic(
        preprocess_net=Net(state_shape=obs, hidden_sizes=workload.hidden), action_shape=action.shape
    )
    noise = GaussianNoise(sigma=workloads.ACTION_NOISE)
    algorithm = TD3(
        policy=ContinuousDeterministicPolicy(
            actor=actor, exploration_noise=noise, action_space=action
        ),
        **_twin_critics(workload, obs, action),
    )
    return algorithm, [algorithm.critic_optim, algorithm.critic2_optim, algorithm.policy_optim]


def _twin_critics(workload: Workload, obs: tuple[int, ...], action: Any) -> dict[str, Any]:
    def critic() -> ContinuousCritic:
        body = Net(
            state_shape=obs, action_shape=action.shape, hidden_sizes=workload.hidden, concat=True
        )
        return ContinuousCritic(preprocess_net=body)

    optimizers = {name: _adam() for name in ("policy_optim", "critic_optim", "critic2_optim")}
    return {"critic": critic(), "critic2": critic(), **optimizers}
