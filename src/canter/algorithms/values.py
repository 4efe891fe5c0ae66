"""A critic's estimate for one of the env's observations, in the env's reward units."""

from typing import Any


def state_value(learner: Any, obs: Any, mask: Any) -> float:
    """V(s), from ``learner.critic``."""
    with learner.policy.looking_at(obs, mask) as (prepared, _):
        return learner.normalization.in_env_units(learner.critic(prepared))


def value_of_greedy_action(learner: Any, obs: Any) -> float:
    """The least of ``learner.critics`` at the actor's action."""
    policy = learner.policy
    with policy.looking_at(obs) as (prepared, _):
        action = policy.rule(policy.network(prepared), None, None)
        return learner.normalization.in_env_units(learner.critics(prepared, action).amin(0))


def best_q_value(learner: Any, obs: Any, mask: Any) -> float:
    """The largest legal output of a policy whose network is its Q-function."""
    policy = learner.policy
    with policy.looking_at(obs, mask) as (prepared, legal):
        q = policy.rule.q_values(policy.network(prepared))
        return learner.normalization.in_env_units(q.gather(1, policy.rule.best(q, legal)))
