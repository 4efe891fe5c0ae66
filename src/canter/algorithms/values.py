"""A critic's estimates in the env's reward units: for one observation, and in its metrics."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from canter.algorithms.sampling import critic_mean
from canter.core.batches import Batch
from canter.core.spaces import Leaves
from canter.engine import Engine
from canter.nets.ensembles import Ensemble
from canter.nets.networks import Network
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy

Reduction = Callable[[Tensor], Tensor]
"""From an ensemble's outputs [members, B, ...] to one value [B]."""


class HasPolicy(Protocol):
    engine: Engine
    normalization: Normalization

    @property
    def policy(self) -> Policy: ...


def least(values: Tensor) -> Tensor:
    return values.amin(0)


def mean(values: Tensor) -> Tensor:
    """Over the members, and over any quantiles."""
    return values.mean([0, *range(2, values.ndim)])


def critic_report(
    learner: HasPolicy, batch: Batch, loss: Tensor, error: Tensor, q: Tensor
) -> dict[str, Tensor]:
    """``critic_mean`` of the ``loss`` and ``error``, beside the mean of the values ``q``."""
    loss = critic_mean(batch, loss, error)
    return {"loss/critic": loss, "critic/value": learner.normalization.unscale(q.mean())}


def value_of_greedy_action(
    learner: HasPolicy, critics: Ensemble, obs: Any, reduce: Reduction = least, mask: Any = None
) -> float:
    """What ``reduce`` makes of the ``critics`` at the actor's action."""
    policy = learner.policy
    learner.engine.settle()
    with policy.looking_at(obs, mask) as (prepared, legal):
        action = policy.rule(policy.network(prepared), legal, None)
        return learner.normalization.in_env_units(reduce(critics(prepared, action)))


def state_value(learner: HasPolicy, critic: Network, obs: Any, mask: Any) -> float:
    """V(s), as at an episode's first step."""
    learner.engine.settle()
    with learner.policy.looking_at(obs, mask) as (prepared, _):
        return learner.normalization.in_env_units(critic_value(learner.policy, critic, prepared))


def critic_value(policy: Policy, critic: Network, obs: Leaves) -> Tensor:
    """V(s) [B] at prepared observations, for a critic that may read the policy's memory."""
    reads = critic.recalled and critic.memory is None
    return critic(obs, policy.network.torso(obs).recalled if reads else None).squeeze(1)


def best_q_value(learner: HasPolicy, obs: Any, mask: Any) -> float:
    """The largest legal output of a policy whose network is its Q-function."""
    policy = learner.policy
    with policy.looking_at(obs, mask) as (prepared, legal):
        q = policy.rule.q_values(policy.network(prepared))
        return learner.normalization.in_env_units(q.gather(1, policy.rule.best(q, legal)))
