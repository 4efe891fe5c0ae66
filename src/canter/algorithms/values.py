"""A critic's estimate for one of the env's observations, in the env's reward units."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Pool = Callable[[Tensor], Tensor]
"""From an ensemble's outputs [members, B, ...] to one value [B]."""


def least(values: Tensor) -> Tensor:
    return values.amin(0)


def mean(values: Tensor) -> Tensor:
    """Over the members, and over any quantiles."""
    return values.mean([0, *range(2, values.ndim)])


def value_of_greedy_action(learner: Any, obs: Any, pool: Pool = least) -> float:
    """What ``pool`` makes of ``learner.critics`` at the actor's action."""
    policy = learner.policy
    learner.engine.settle()
    with policy.looking_at(obs) as (prepared, _):
        action = policy.rule(policy.network(prepared), None, None)
        return learner.normalization.in_env_units(pool(learner.critics(prepared, action)))


def best_q_value(learner: Any, obs: Any, mask: Any) -> float:
    """The largest legal output of a policy whose network is its Q-function."""
    policy = learner.policy
    with policy.looking_at(obs, mask) as (prepared, legal):
        q = policy.rule.q_values(policy.network(prepared))
        return learner.normalization.in_env_units(q.gather(1, policy.rule.best(q, legal)))
