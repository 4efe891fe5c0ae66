"""Robot simulators give a group of observations that no real robot has, for the critic alone."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from canter.config.config import Config
from canter.core.errors import UsageError, notice
from canter.core.specs import EnvSpec
from canter.run.warm_start import WarmStart

PRIVILEGED = {"critic": ("policy", "actor"), "privileged_state": ("state",)}
"""Each such group, with what the actor's is called beside it."""


def actor_groups(config: Config, spec: EnvSpec) -> list[str]:
    """Those that a new run's policy sees. Empty for all, or where the user has chosen."""
    groups, options = [str(key) for key in spec.obs.children or ()], vars(config.algorithm)
    hidden = [name for name in groups if {*PRIVILEGED.get(name, ())} & {*groups}]
    algorithm, shown = config.algorithm, [name for name in groups if name not in hidden]
    if not hidden or spec.game or options.get("actor_keys", shown) or options.get("encoder"):
        return []
    if algorithm.needs.offline and algorithm.needs.transitions and spec.action.choices:
        return []  # only building it would tell whether it has an actor
    if config.init is not None:
        return list(WarmStart(config.init).keys or ())
    notice(
        f"the policy sees {', '.join(map(repr, shown))} and not {hidden[0]!r}, which is for "
        "critics. To choose otherwise, give actor_keys."
    )
    return shown


def seeing(algorithm: Any, groups: Sequence[str]) -> Any:
    """Where the critic is the policy, or shares its encoder, it cannot see more."""
    if not groups:
        return algorithm
    keys = {"actor_keys": tuple(groups)}
    both = {"critic_keys": algorithm.critic_keys or tuple(groups)}
    with suppress(UsageError):  # it has no actor
        shares = vars(algorithm).get("share_encoder")
        return dataclasses.replace(algorithm, **keys, **both if shares else {})
    return dataclasses.replace(algorithm, **both)
