"""Opens the policy file of several agents: who acts for whom, and each one's own policy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError, UsageError, first_line
from canter.core.names import is_allowed, resolve
from canter.core.schedules import Clock
from canter.core.specs import RANDOM, EnvSpec
from canter.multiagent.policy import MultiAgentPolicy, Role, Unopened
from canter.nets.architecture import Factory
from canter.policies.files import build_policy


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
