"""The policies of several agents, as one policy that acts for any of them."""

import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from canter import storage
from canter.core.actions import ActionLayout
from canter.core.errors import UsageError, refuse_habit, unknown
from canter.core.names import import_name
from canter.core.schedules import Clock
from canter.core.seeds import stream
from canter.core.signatures import argument_names
from canter.core.specs import EnvSpec, listed
from canter.multiagent.agent_ids import with_agent_id
from canter.policies.description import UNNAMED
from canter.policies.inputs import host_mask, shown_mask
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


@dataclass(frozen=True)
class Role:
    """Agents with the same spaces, and the one player that acts for them all."""

    name: str
    agents: tuple[str, ...]
    spec: EnvSpec
    player: Any
    """A ``Policy``, a function or ``RANDOM``."""
    learned: bool = False
    """False for a fixed opponent."""

    def seen(self, obs: Any, agent: Any) -> Any:
        """That agent's observation, as a ``Policy`` that plays this role takes it."""
        return with_agent_id(self.player.spec, self.spec, obs, agent)

    def contents(self) -> dict[str, Any]:
        """What a policy file holds of it."""
        stored: Any
        if isinstance(self.player, Policy):
            stored = self.player.contents()
        elif isinstance(self.player, Unopened):
            stored = self.player.name
        else:
            stored = import_name(self.player) or UNNAMED
        return {**vars(self), "spec": self.spec.to_json(), "player": stored}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Role":
        """A function is shared, since it may hold what cannot be copied."""
        if not isinstance(self.player, Policy):
            return self
        return replace(self, player=copy.deepcopy(self.player, memo))


class MultiAgentPolicy(nn.Module):
    """``act(obs, agent=name)`` acts for one agent, and ``policy[name]`` is its own ``Policy``."""

    def __init__(self, roles: Sequence[Role], clock: Clock | None = None) -> None:
        super().__init__()
        self.roles = tuple(roles)
        self.clock = clock or Clock()
        self.members = nn.ModuleList(r.player for r in roles if isinstance(r.player, Policy))
        self._by_agent = {agent: role for role in roles for agent in role.agents}
        self._rng = stream(0, "act")
        for role in roles:
            if role.learned:
                role.player.clock = self.clock
        self.eval()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            refuse_habit("MultiAgentPolicy", name)
            raise

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(self._by_agent)

    def role_of(self, agent: Any) -> Role:
        """``agent`` may be left out where only one policy was learned."""
        if agent is None:
            learned = [role for role in self.roles if role.learned]
            if len(learned) > 1:
                names = listed(self.agents)
                raise UsageError(
                    f"the agents have different policies. Pass agent=, one of {names}."
                )
            return learned[0]
        if str(agent) not in self._by_agent:
            raise unknown("agent", str(agent), self._by_agent)
        return self._by_agent[str(agent)]

    def __getitem__(self, agent: Any) -> Policy:
        role = self.role_of(agent)
        if not isinstance(role.player, Policy):
            raise UsageError(f"{agent!r} is a fixed opponent with no network. Name another agent.")
        return role.player

    def forward(self, *args: Any, agent: Any = None, **kwargs: Any) -> Any:
        return self[agent](*args, **kwargs)

    def act(
        self, obs: Any, deterministic: bool = True, mask: Any = None, *, agent: Any = None
    ) -> Any:
        """As ``Policy.act``, for one agent's own observation."""
        role = self._role_to_act(obs, agent)
        if isinstance(role.player, Policy):
            return role.player.act(role.seen(obs, agent), deterministic, mask)
        return self.step(obs, None, deterministic, mask, agent=agent)[0]

    def step(
        self,
        obs: Any,
        state: Any = None,
        deterministic: bool = True,
        mask: Any = None,
        *,
        agent: Any = None,
        reward: Any = None,
    ) -> tuple[Any, Any]:
        """As ``Policy.step``. Each agent needs a state of its own."""
        role = self._role_to_act(obs, agent)
        if isinstance(role.player, Policy):
            seen = role.seen(obs, agent)
            return role.player.step(seen, state, deterministic, mask, reward=reward)
        if mask is None and (not callable(role.player) or "mask" in argument_names(role.player)):
            mask = shown_mask(role.spec, obs)
        if callable(role.player):
            return with_keywords(role.player)(obs, str(agent), mask), None
        if mask is None and role.spec.has_own_mask:
            raise UsageError(f"{agent!r} picks among its legal actions. Pass mask=.")
        space, layout = role.spec.action, ActionLayout(role.spec.action)
        leaves = layout.decode(layout.random(self._rng, 1, host_mask(role.spec, mask, obs)))
        return space.unflatten([leaf[0] for leaf in leaves]), None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that ``canter.load`` opens."""
        roles = [role.contents() for role in self.roles]
        tree = {"roles": roles, "step": self.clock.step, "budget": self.clock.budget}
        storage.save(Path(path), tree, kind="policy", version=POLICY_VERSION)

    def export(self, path: str | os.PathLike[str], agent: Any = None) -> list[Path]:
        """As ``Policy.export``, with one file for each learned policy. Returns their paths."""
        files = self.export_files(path, agent)
        for file, policy in files.items():
            policy.export(file)
        return list(files)

    def export_files(self, path: str | os.PathLike[str], agent: Any = None) -> dict[Path, Policy]:
        """``path`` for one policy. For several, ``a.onnx`` becomes ``a-NAME.onnx``."""
        path, learned = Path(path), [role for role in self.roles if role.learned]
        if agent is not None or len(learned) == 1:
            return {path: self[agent]}
        names = [re.sub(r"[^\w-]+", "_", role.name, flags=re.ASCII)[:60] for role in learned]
        if len({name.lower() for name in names}) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names)]
        return {
            path.with_name(f"{path.stem}-{name}{path.suffix}"): role.player
            for name, role in zip(names, learned, strict=True)
        }

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """``load_state_dict``, from arrays or tensors."""
        self.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})

    def _role_to_act(self, obs: Any, agent: Any) -> Role:
        role, keys = self.role_of(agent), list(obs) if isinstance(obs, Mapping) else []
        if keys and all(str(k) in self._by_agent and k not in role.spec.obs.children for k in keys):
            raise UsageError("act takes one agent's observation, as in act(obs[name], agent=name).")
        return role


def with_keywords(function: Callable[..., Any]) -> Callable[[Any, str, Any], Any]:
    """``function(obs)``, which is also given ``agent`` and ``mask`` if it names them."""
    named = argument_names(function)

    def call(obs: Any, agent: str, mask: Any) -> Any:
        offered = {"agent": agent, "mask": mask}
        return function(obs, **{name: x for name, x in offered.items() if name in named})

    return call
