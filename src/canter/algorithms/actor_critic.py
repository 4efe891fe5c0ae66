"""A stochastic policy beside a state-value critic, as policy gradients use them.

Legend: T time, N envs, B batch, S recurrent state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from canter.algorithms.options import OnPolicyOptions
from canter.algorithms.values import HasPolicy, critic_value
from canter.buffers.rounds import Rollout
from canter.core.actions import Bound
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.engine.optimizers import Optimizer
from canter.nets.architecture import Architecture
from canter.nets.networks import Network
from canter.policies.exploration import Process
from canter.policies.heads import Stochastic
from canter.policies.policy import Policy


class GaussianOptions(Protocol):
    """How a policy samples continuous actions."""

    log_std: float
    action_bound: Bound
    noise_process: Process
    noise_theta: float


class ActorCritic(HasPolicy, Protocol):
    critic: Network


def _architecture(options: Any, role: str, last_gain: float) -> Architecture:
    is_orthogonal = getattr(options, "orthogonal_init", True)
    return Architecture.of(options, role, last_gain=last_gain if is_orthogonal else None)


def make_policy(options: GaussianOptions, spec: EnvSpec, engine: Engine) -> Policy:
    actor = _architecture(options, "actor", last_gain=0.01)
    noise = {"process": options.noise_process, "theta": options.noise_theta}
    bound, log_std = options.action_bound, options.log_std
    return Policy.for_learner(
        options, spec, engine, Stochastic, actor, bound, log_std=log_std, **noise
    )


def make_critic(options: OnPolicyOptions, policy: Policy, share: bool | None) -> Network:
    """It reads the policy's memory, if there is one, and with ``share`` its encoder too."""
    critic = _architecture(options, "critic", last_gain=1.0)
    return policy.make_network(critic, 1, share_encoder=share, _recalled=policy.network.recalled)


def make_optimizer(
    options: Any,
    engine: Engine,
    policy: Policy,
    *critics: nn.Module,
    clip_apart: bool = False,
    **settings: Any,
) -> Optimizer:
    """One for all, in one backward pass. What the critics share with the policy is the policy's."""
    optimizer = engine.optimizer(policy, *critics, **options.optimizer_settings, **settings)
    if options.critic_lr is not None or clip_apart:
        lr = None if options.critic_lr is None else engine.scalar("critic_lr", options.critic_lr)
        optimizer.set_apart({*optimizer.owned} - {*policy.parameters()}, lr, clip_apart)
    return optimizer


def outputs(learner: ActorCritic, obs: Leaves) -> tuple[Tensor, Tensor]:
    """The actor's output and the critic's value [B] at prepared observations, from one torso."""
    return _outputs(learner.policy.network, learner.critic, obs)


def _outputs(actor: Network, critic: Network, obs: Leaves) -> tuple[Tensor, Tensor]:
    features, recalled, _ = actor.torso(obs)
    output = actor.from_features(features, recalled)
    if critic.encoding is not actor.encoding:
        features = critic.encoding(obs)
    return output, critic.from_features(features, recalled).squeeze(1)


def _value(policy: Policy, critic: Network, obs: Leaves, _: Any, state: Tensor | None) -> Tensor:
    return critic_value(policy, critic, policy.prepare(obs, state))


def _both(policy: Policy, critic: Network, obs: Leaves, _: Any, state: Tensor | None) -> Tensor:
    """The actor's output, and then the value as one more column."""
    output, value = _outputs(policy.network, critic, policy.prepare(obs, state))
    return torch.cat([output, value[:, None]], 1)


def _frozen(policy: Policy, obs: Leaves, state: Tensor | None) -> Tensor:
    return policy.rule.frozen(policy.output(obs, state)[0])


def value_pass(learner: HasPolicy, critic: Network) -> Callable[..., Tensor]:
    """That critic, as ``Rollout.values`` takes it."""
    return learner.engine.over_rows(_value, learner.policy, critic)


def gae(
    learner: HasPolicy,
    rollout: Rollout,
    critic: Callable[..., Tensor],
    reward: Tensor,
    gamma: float,
    gae_lambda: float,
) -> dict[str, Tensor]:
    """Each step's ``advantage`` in ``reward`` [T, N], and the critic's ``target``, both [T * N]."""
    reward, (value, next_value) = learner.normalization.scale(reward), rollout.values(critic)
    advantage = rollout.advantages(reward, value, next_value, gamma, gae_lambda)
    return {"advantage": advantage.flatten(), "target": (value + advantage).flatten()}


def offer_fit(learner: HasPolicy, rollout: Rollout, columns: dict[str, Tensor]) -> None:
    """Let the run ask how well the critic foresaw the targets among ``gae``'s columns."""
    fit = partial(_explained_variance, columns["advantage"], columns["target"], rollout.alive)
    learner.engine.diagnostics.on_request["critic/explained_variance"] = fit


def _explained_variance(error: Tensor, target: Tensor, alive: Tensor) -> float:
    error, target = (x.flatten()[alive.flatten()].double() for x in (error, target))
    return 1 - (error.var(correction=0) / target.var(correction=0)).item()


def distributions(learner: HasPolicy, rollout: Rollout) -> Tensor:
    """The policy at each step [T * N, ...], as its head freezes it."""
    frozen = learner.engine.over_rows(_frozen, learner.policy)
    return rollout.map(frozen, rollout.obs, rollout.state)


def assess(
    learner: ActorCritic, rollout: Rollout, gamma: float, gae_lambda: float
) -> dict[str, Tensor]:
    """Take a round into the statistics. Returns ``gae``'s columns, and ``log_prob`` [T * N].

    Where an older policy acted, ``lag`` is how much that has risen since.
    """
    policy, over_rows, seen = learner.policy, learner.engine.over_rows, []
    # A picture's range is soon found, and then stays. Other statistics move in every round.
    steady = all(policy.prepare.kinds[leaf] == "picture" for leaf in policy.prepare.normalized)
    if learner.critic.encoding is policy.network.encoding and steady:

        def value(*rows: Any) -> Tensor:  # one pass serves the actor too
            seen.append(over_rows(_both, policy, learner.critic)(*rows))
            return seen[-1][:, -1]

        learner.normalization.follow(rollout)
        columns = gae(learner, rollout, value, rollout.reward, gamma, gae_lambda)
        output = torch.cat(seen)[: len(rollout.action), :-1].contiguous()
        now = policy.rule.distribution(output, rollout.mask).log_prob(rollout.action)
    else:
        # The actions were chosen under the statistics as they still are.
        log_prob = over_rows(type(policy).log_prob, policy)
        now = rollout.map(log_prob, rollout.obs, rollout.action, rollout.mask, rollout.state)
        learner.normalization.follow(rollout)
        critic = value_pass(learner, learner.critic)
        columns = gae(learner, rollout, critic, rollout.reward, gamma, gae_lambda)
    offer_fit(learner, rollout, columns)
    lag = {} if rollout.log_prob is None else {"lag": now - rollout.log_prob}
    return {**columns, "log_prob": now, **lag}


def total_loss(losses: dict[str, Tensor], value_coef: Tensor, entropy_coef: Tensor) -> Tensor:
    """The actor's loss, plus the critic's if it has one, less the entropy bonus."""
    loss = losses["loss/actor"] - entropy_coef * losses["policy/entropy"]
    return loss + value_coef * losses["loss/critic"] if "loss/critic" in losses else loss
