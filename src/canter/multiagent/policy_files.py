"""The policy file of several agents: who plays whom, and each one's own policy."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter import storage
from canter.core.errors import StorageError, UsageError, first_line
from canter.core.names import import_name, is_allowed, resolve
from canter.core.schedules import Clock
from canter.core.specs import RANDOM, EnvSpec, listed
from canter.multiagent.policy import MultiAgentPolicy, Role
from canter.nets.networks import Factory
from canter.policies.files import UNNAMED, build_policy, describe
from canter.policies.policy import Policy
from canter.storage.migrations import POLICY_VERSION


@dataclass(frozen=True)
class Unopened:
    """Stands for an opponent's function that was not imported. Only calling it is an error."""

    name: str
    agents: tuple[str, ...]

    def __call__(self, obs: Any) -> Any:
        if self.name == UNNAMED:
            cause = "a function that had no import name. Evaluate with opponent="
        else:
            module = self.name.partition(":")[0]
            cause = (
                f"{self.name!r}, and opening a policy imports nothing unasked. If you trust it, "
                f"load with allow={module!r} (--allow {module}), or evaluate with opponent="
            )
        raise UsageError(f"the fixed opponent for {listed(self.agents)} is {cause}.")


def save_policies(policy: MultiAgentPolicy, path: str | os.PathLike[str]) -> None:
    roles = [
        {**vars(role), "spec": role.spec.to_json(), "player": _stored(role.player)}
        for role in policy.roles
    ]
    tree = {"roles": roles, "step": policy.clock.step, "budget": policy.clock.budget}
    storage.save(Path(path), tree, kind="policy", version=POLICY_VERSION)


def _stored(player: Any) -> Any:
    if isinstance(player, Policy):
        return describe(player)
    return player.name if isinstance(player, Unopened) else import_name(player) or UNNAMED


def build_policies(
    tree: Mapping[str, Any], path: Path, factories: Mapping[str, Factory], allow: Sequence[str]
) -> MultiAgentPolicy:
    try:
        roles = []
        for stored in tree["roles"]:
            player, agents = stored["player"], tuple(stored["agents"])
            if not isinstance(player, str):
                player = build_policy(player, path, factories, allow)
            elif player != RANDOM:
                player = resolve(player) if is_allowed(player, allow) else Unopened(player, agents)
            spec = EnvSpec.from_json(stored["spec"])
            roles.append(Role(stored["name"], agents, spec, player, stored["learned"]))
        clock = Clock(tree["budget"])
        clock.step = tree["step"]
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(
            f"{path} does not describe policies that this version can build ({first_line(error)})."
        ) from error
    return MultiAgentPolicy(roles, clock)
