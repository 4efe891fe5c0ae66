"""A stochastic policy beside a state-value critic, as policy gradients use them.

Legend: T time, N envs, B batch, S recurrent state.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.algorithms.options import PolicyGradientOptions
from canter.buffers.rollout import Rollout
from canter.core.batches import Window
from canter.core.errors import UsageError
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.networks import Architecture, Network
from canter.policies.heads import Stochastic
from canter.policies.policy import Policy

MAX_IMPORTANCE = 4.0


def make_policy(
    options: PolicyGradientOptions, spec: EnvSpec, engine: Engine, **more: Any
) -> Policy:
    actor = Architecture.of(options, "actor", last_gain=0.01, **more)
    noise = {"process": options.noise_process, "theta": options.noise_theta}
    return Policy.for_learner(
        options,
        spec,
        engine,
        Stochastic,
        actor,
        options.action_bound,
        log_std=options.log_std,
        **noise,
    )


def make_critic(options: PolicyGradientOptions, policy: Policy, share: bool | None) -> Network:
    """It reads the policy's memory, if there is one, and with ``share`` its encoder too."""
    alike = options.actor_keys == options.critic_keys
    if share and not alike:
        raise UsageError("share_encoder needs equal actor_keys and critic_keys. Turn it off.")
    if share is None:
        share = alike and any(kind != "vector" for kind in policy.prepare.kinds)
    recalled = policy.network.memory.width if policy.network.memory else 0
    critic = Architecture.of(options, "critic", last_gain=1.0)
    return policy.make_network(critic, 1, recalled, share_encoder=share)


def outputs(
    learner: Any, obs: Leaves, past: Tensor | Window | None = None
) -> tuple[Tensor, Tensor]:
    """The actor's output and the critic's value [B], at prepared observations.

    With a memory, ``past`` is the state [B, S] before each, or the window that they fill.
    """
    actor, critic = learner.policy.network, learner.critic
    features = actor.encoding(obs)
    if isinstance(past, Window):
        recalled = actor.memory.read(actor.memory.unroll(features, past))
    else:
        recalled = actor.recall(features, past)[0]
    output = actor.head(features, recalled)
    if critic.encoding is not actor.encoding:
        features = critic.encoding(obs)
    return output, critic.head(features, recalled).squeeze(1)


def assess(learner: Any, rollout: Rollout) -> dict[str, Tensor]:
    """Take a round into the statistics. Returns ``estimate``'s columns, and ``log_prob`` [T * N].

    Where an older policy acted, ``lag`` is how much that has risen since.
    """
    policy, seen = learner.policy, []
    # A picture's range is soon found, and then stays. Other statistics move in every round.
    steady = all(policy.prepare.kinds[leaf] == "picture" for leaf in policy.prepare.normalized)
    if learner.critic.encoding is policy.network.encoding and steady:

        def value(obs: Leaves, state: Tensor | None) -> Tensor:  # one pass serves the actor too
            seen.append(outputs(learner, obs, state))
            return seen[-1][1]

        learner.normalization.follow(rollout)
        columns = estimate(learner, rollout, value)
        output = torch.cat([output for output, _ in seen])[: len(rollout.action)]
        now = policy.rule.distribution(output, rollout.mask).log_prob(rollout.action)
    else:
        # The actions were chosen under the statistics as they still are.
        now = rollout.map(policy.log_prob, rollout.obs, rollout.action, rollout.mask, rollout.state)
        learner.normalization.follow(rollout)
        columns = estimate(learner, rollout)
    lag = {} if rollout.log_prob is None else {"lag": now - rollout.log_prob}
    return {**columns, "log_prob": now, **lag}


def lag_corrected(advantage: Tensor, batch: dict[str, Any]) -> Tensor:
    """Weighted from the policy that acted to the round's first (Hilton et al., 2022).

    The trust region stays around the latter. Around the former, it would halve each step.
    """
    return advantage * batch["lag"].exp().clamp(max=MAX_IMPORTANCE) if "lag" in batch else advantage


def estimate(learner: Any, rollout: Rollout, critic: Any = None) -> dict[str, Tensor]:
    """Each step's ``advantage``, and its ``target`` for the critic, both [T * N]."""
    options, critic = learner.options, critic or partial(_value, learner)
    value, next_value = rollout.values(
        lambda obs, mask, state: critic(learner.policy.prepare(obs), state)
    )
    reward = learner.normalization.scale(rollout.reward)
    advantage = rollout.advantages(reward, value, next_value, options.gamma, options.gae_lambda)
    return {"advantage": advantage.flatten(), "target": (value + advantage).flatten()}


def total_loss(learner: Any, losses: dict[str, Tensor]) -> Tensor:
    """The actor's loss, plus the critic's if it has one, less the entropy bonus."""
    loss = losses["loss/actor"] - learner.entropy_coef * losses["policy/entropy"]
    return loss + learner.value_coef * losses["loss/critic"] if "loss/critic" in losses else loss


def state_value(learner: Any, obs: Any, mask: Any) -> float:
    """V(s) for one of the env's observations, in the env's reward units."""
    learner.engine.settle()
    with learner.policy.looking_at(obs, mask) as (prepared, _):
        return learner.normalization.in_env_units(_value(learner, prepared, None))


def _value(learner: Any, obs: Leaves, state: Tensor | None) -> Tensor:
    if learner.policy.state_size:
        return outputs(learner, obs, state)[1]
    return learner.critic(obs).squeeze(1)
