"""SAC's actor, for continuous actions or for those with discrete choices beside them.

The critics' gradient moves the continuous part. Each choice moves by the exact expectation over
its own values, with the rest of the action as it was drawn. The two parts have an entropy weight
each (Delalleau et al., 2019).

Legend: B batch, A action scalars, M values of all the choices.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.algorithms.entropy import Temperature
from canter.algorithms.values import Reduction, least
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.engine.optimizers import Optimizer
from canter.nets.ensembles import Ensemble
from canter.nets.prepared import live_mean
from canter.policies.heads import Hybrid, Squashed
from canter.policies.policy import Policy


def make_policy(options: Any, spec: EnvSpec, engine: Engine) -> Policy:
    head = Hybrid if spec.action.choices else Squashed
    settings = {"process": options.noise_process, "theta": options.noise_theta}
    settings |= {"dependent": True} if spec.dependent_mask else {}
    return Policy.for_learner(options, spec, engine, head, **settings)


def make_temperature(options: Any, policy: Policy, engine: Engine) -> Temperature:
    share = options.target_entropy_share if policy.layout.choices else None
    given = options.entropy_coef, options.initial_entropy_coef, options.lr
    return Temperature(engine, *given, choices_share=share)


def actor_loss(
    policy: Policy,
    critics: Ensemble,
    alpha: Temperature,
    obs: Leaves,
    noise: Tensor,
    reduce: Reduction = least,
) -> dict[str, Tensor]:
    """``α log π(a | s) - min Q(s, a)``, at the action that ``noise`` draws from π."""
    head, output, mean = policy.rule, policy.network(obs), partial(live_mean, obs)
    action, log_prob = head.sample(output, noise)
    loss = alpha.weigh(log_prob) - reduce(critics(obs, action))
    if not policy.layout.choices:
        return {"loss/actor": mean(loss), "policy/entropy": -mean(log_prob.detach())}
    with torch.no_grad():
        q = reduce(critics.at_many(obs, head.alternatives(action)).flatten(1, 2))
    probs, most_entropy = head.choice_probs(output, noise)  # [B, M] and [B]
    expected = (probs * q.view(-1, len(probs)).T).sum(1)
    entropy, of_choices = map(mean, -log_prob.detach().T)
    return {
        "loss/actor": mean(loss - (expected - expected.detach())),
        "policy/entropy": entropy,
        "policy/choice_entropy": of_choices,
        "policy/most_choice_entropy": mean(most_entropy),
    }


def improve_actor(
    optimizer: Optimizer, alpha: Temperature, losses: dict[str, Tensor], target: float | Tensor
) -> dict[str, Tensor]:
    """A step of the actor, and one of α towards the ``target`` entropy."""
    report = {"grad_norm/actor": optimizer.minimize(losses["loss/actor"])}
    report["policy/entropy_coef"] = alpha()
    alpha.adapt(losses["policy/entropy"] - target)
    if alpha.of_choices is not None:
        report["policy/choice_entropy_coef"] = alpha.of_choices()
        wanted = alpha.choices_share * losses["policy/most_choice_entropy"]
        alpha.of_choices.adapt(losses["policy/choice_entropy"] - wanted)
    return losses | report
