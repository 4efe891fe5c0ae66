"""A batch of a team's joint steps as the rows of each group's agents.

Legend: B batch, W steps of a window, Q sequences, G agents of a group.
"""

import torch

from canter.core.batches import InWindow, Window
from canter.core.spaces import Leaves
from canter.core.specs import Game


def by_group(team: Game, joint: Leaves) -> list[Leaves]:
    """Each group's observations, [B * G, ...]. In a window, each agent has sequences of its own."""
    own = [_flat(obs) for obs in team.split(joint).obs]
    if not isinstance(joint, InWindow):
        return own
    pairs = zip(own, _windows(team, joint.window), strict=True)
    return [InWindow.of(obs, window, joint.is_next) for obs, window in pairs]


def _flat(obs: Leaves) -> Leaves:
    return tuple(leaf.flatten(0, 1) for leaf in obs)


def _windows(team: Game, window: Window) -> list[Window]:
    scene, sizes = team.split(window.obs), [len(group.agents) for group in team.groups]
    live, steps = window.live.flatten()[:, None], len(window.live)
    first = window.first.flatten()[:, None] | (live & (scene.terminated | scene.truncated))
    actions = window.action.split([len(x.agents) * x.spec.action.size for x in team.groups], 1)
    flags = first.split(sizes, 1), (live & scene.acting).split(sizes, 1)
    windows = []
    for count, obs, action, *own in zip(sizes, scene.obs, actions, *flags, strict=True):
        last = window.last[:, None] * count + torch.arange(count, device=live.device)
        begins, acts = (x.reshape(steps, -1) for x in own)
        taken = action.reshape(len(action) * count, -1)
        windows.append(
            Window(_flat(obs), taken, None, begins, acts, None, window.burn_in, last.flatten())
        )
    return windows
