"""What a user hands to ``value`` in a game, put together as the critics saw it in training."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from canter.core.errors import UsageError
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import Game, Scene
from canter.envs.values import brief, filler
from canter.policies.inputs import batch_obs, host_mask

_CPU = torch.device("cpu")


class CriticInputs:
    """``obs`` is one agent's observation, or a dict of them by agent. So is ``mask``."""

    def __init__(self, game: Game, obs: Any, mask: Any, state: Any) -> None:
        self._game, self._mask, self._state = game, mask, state
        self._specs = {agent: group.spec for group in game.groups for agent in group.agents}
        self.by_agent = self._by_agent(obs)
        """Empty where ``obs`` is one agent's."""

    def mask_of(self, agent: str, obs: Any) -> Any:
        masks = self._by_agent(self._mask)
        mask = masks.get(agent) if masks else self._mask
        if mask is None and self._specs[agent].mask == "obs" and isinstance(obs, Mapping):
            return obs.get(MASK_KEY)
        return mask

    def overview(self) -> Any:
        """One value of ``Game.overview``."""
        return self._game.overview.unflatten([leaf[0] for leaf in self.scene(True).overview])

    def scene(self, with_state: bool) -> Scene:
        """A batch of one, in which the agents that were given are those that act."""
        game = self._game
        scene = game.split(filler(game.obs, 1))
        if with_state and game.state:
            if self._state is None:
                raise UsageError("this critic sees the game's state. Pass state=env.state().")
            scene = scene._replace(state=_state(game.state, self._state))
        elif with_state and not self.by_agent:
            raise UsageError("this critic sees all observations. Pass them as a dict by agent.")
        for group, leaves, masks in zip(game.groups, scene.obs, scene.mask, strict=True):
            for row, agent in enumerate(group.agents):
                if (obs := self.by_agent.get(agent)) is None:
                    continue
                scene.acting[0, game.agents.index(agent)] = True
                for leaf, part in zip(leaves, _arrays(group.spec.obs, obs), strict=True):
                    leaf[:, row] = part
                if masks is not None:
                    legal = host_mask(group.spec, self.mask_of(agent, obs), obs)
                    masks[:, row] = True if legal is None else legal
        return scene

    def _by_agent(self, given: Any) -> dict[str, Any]:
        named = {str(key): x for key, x in given.items()} if isinstance(given, Mapping) else {}
        return named if named.keys() <= self._specs.keys() else {}


def _arrays(space: Space, value: Any) -> Leaves:
    return tuple(leaf.numpy() for leaf in batch_obs(space, value, _CPU)[0])


def _state(space: Space, state: Any) -> Leaves:
    with suppress(UsageError):  # its words are about an observation
        if len((leaves := _arrays(space, state))[0]) == 1:
            return leaves
    raise UsageError(
        f"state is {brief(state)}, but the game's is one finite value of {space}. Pass "
        "state=env.state()."
    )
