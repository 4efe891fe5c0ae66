"""What an algorithm of your own is built from. The built-in ones use the same parts."""

from canter.algorithms.dqn import DQNLearner, QLearner, QOptions, make_q_policy, td_errors
from canter.algorithms.options import OfflineOptions, OffPolicyOptions, OnPolicyOptions
from canter.algorithms.ppo import PPOLearner
from canter.algorithms.sac import SACLearner
from canter.algorithms.sampling import Sampler, critic_mean
from canter.buffers.minibatches import Minibatches
from canter.core.options import Option, options
from canter.engine import Engine
from canter.nets.architecture import Architecture
from canter.policies.heads import Deterministic, Greedy, Squashed, Stochastic
from canter.policies.normalizers import Normalization
from canter.signals.rewards import Reward

__all__ = [
    "Architecture",
    "DQNLearner",
    "Deterministic",
    "Engine",
    "Greedy",
    "Minibatches",
    "Normalization",
    "OffPolicyOptions",
    "OfflineOptions",
    "OnPolicyOptions",
    "Option",
    "PPOLearner",
    "QLearner",
    "QOptions",
    "Reward",
    "SACLearner",
    "Sampler",
    "Squashed",
    "Stochastic",
    "critic_mean",
    "make_q_policy",
    "options",
    "td_errors",
]
