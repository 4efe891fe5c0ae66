"""Implicit quantile networks (Dabney et al., 2018): QR-DQN's loss, at levels drawn at random."""

from functools import partial
from typing import Annotated, Any

import numpy as np

from canter.algorithms import hyperparameters as hp
from canter.algorithms.dqn import EPSILON, QLearner, QOptions, make_q_policy
from canter.algorithms.qrdqn import losses
from canter.algorithms.sampling import batch_rows
from canter.core.options import Option, options
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.policies.heads import Quantiles


@options
class IQN(QOptions):
    """Off-policy, for discrete actions. Its network gives any quantile of the return."""

    lr = 5e-4
    hidden = (128, 128)
    activation = "relu"
    optimizer = "adam"
    batch_size = 64
    gamma = 0.99
    buffer_size = 1_000_000
    random_steps = 1000
    learning_starts = 1000
    update_every = 1
    updates_per_step = 1.0
    normalize_obs = True
    normalize_reward = True
    reward_scaling = "step"
    double = True
    target_every = 250
    epsilon = EPSILON
    quantiles: Annotated[
        int, Option("Even quantiles whose mean ranks the actions.", low=1, high=1000)
    ] = 16
    quantile_samples: Annotated[
        int, Option("Levels drawn for each transition, and for its target.", low=1, high=1000)
    ] = 8
    match_mean: hp.MatchMean = True

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> QLearner:
        return Engine(seed, **setup).build(_learner, self, spec)


def _learner(options: IQN, spec: EnvSpec, engine: Engine) -> QLearner:
    network = {"implicit_quantiles": options.quantiles}
    policy = make_q_policy(options, spec, engine, Quantiles, network, count=options.quantiles)

    def draw_levels() -> tuple[Any, ...]:
        count = options.quantile_samples
        levels = engine.stream("noise").random((2, batch_rows(options), count), np.float32)
        if options.match_mean:  # one from each equal part, so that their mean varies little
            levels[:] = (levels + np.arange(count)) / count
        return (levels,)

    return QLearner(
        options, policy, engine, partial(losses, match_mean=options.match_mean), draw_levels
    )
