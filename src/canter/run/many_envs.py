"""Fit a run's algorithms to its envs, once it is known how many there are."""

import math
from collections.abc import Mapping
from typing import Any

from canter.config.config import Config
from canter.config.many_envs import SIZES, fitted
from canter.config.players import is_algorithm
from canter.core.errors import notice
from canter.core.specs import EnvSpec
from canter.engine.distributed.ranks import Ranks
from canter.run.warm_start import usual_warm_up

FEW_ROUNDS = 20


def fitted_to_envs(config: Config, spec: EnvSpec) -> Config:
    n_envs, steps = spec.n_envs, (config.steps or 0) // Ranks.current().size
    has_images = any(leaf.is_image for each in spec.agent_specs for leaf in each.obs.leaves)
    lines = []

    def fit(before: Any) -> Any:
        now = fitted(before, n_envs, steps, has_images)
        sizes = {k: getattr(now, k) for k in SIZES if getattr(now, k, 0) != getattr(before, k, 0)}
        if sizes:
            listed = " and ".join(f"{name}={size}" for name, size in sizes.items())
            line = f"for {n_envs:,} envs, {type(now).__name__} takes {listed}."
            if (rounds := math.ceil(steps / now.rollout_steps)) < FEW_ROUNDS:
                line += f" The budget ends in round {rounds}: raise steps, or use fewer envs."
            lines.append(line)
        return now

    policies = config.policies
    if isinstance(policies, Mapping):
        policies = {key: fit(x) if is_algorithm(x) else x for key, x in policies.items()}
    new = config.replace(n_envs=n_envs, algorithm=fit(config.algorithm), policies=policies)
    if lines and config.critic_warm_up and config.critic_warm_up == usual_warm_up(config):
        new = new.replace(critic_warm_up=usual_warm_up(new))  # it is a number of rounds
    for line in dict.fromkeys(lines):
        notice(line)
    return new
