"""Playing a game at random, in envs of its own, to find out its agents' interests.

Legend: K agents, T steps.
"""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from canter.core.errors import EnvError
from canter.core.seeds import TRAINING_SEEDS, derive
from canter.core.spaces import Leaves
from canter.core.specs import RANDOM, Game
from canter.envs import EnvSource, EpisodeRunner
from canter.multiagent.agent_rows import AgentRows, JointAction
from canter.multiagent.controllers import Controller
from canter.multiagent.interests import Agents, Interests, Play

MAX_SEEDS = 512
MAX_STEPS = 10_000
"""Or rounds, where agents take turns."""
MAX_MOVES = 40_000
"""Of all agents together, so that a crowded game takes no longer."""
_LOOKS = (16, 32, 48, 64, 96, 128, 192, 256, 384)

_found: WeakKeyDictionary[EnvSource, dict[Agents, Interests]] = WeakKeyDictionary()


def interests_in(source: EnvSource, agents: Agents) -> Interests:
    """The same for any run and any player, since no seed here is theirs."""
    if agents not in (found := _found.setdefault(source, {})):
        with EpisodeRunner(source.changed(with_state=False), 2, same_episodes=False) as player:
            found[agents] = _find(player, agents)
    return found[agents]


def _find(player: EpisodeRunner, agents: Agents) -> Interests:
    game = player.spec.game
    assert game is not None
    moves = 1 if game.turn_based else len(game.agents)
    left = min(MAX_STEPS * len(game.agents), MAX_MOVES)
    longest = max(left // moves // 4, 1)
    pairs: list[tuple[Play, Play]] = []
    # Some envs raise at an illegal move and have no mask. A player may still know their rules.
    with suppress(EnvError):
        while left > 0 and len(pairs) < MAX_SEEDS:
            pairs.append(_play_twice(player, game, TRAINING_SEEDS[len(pairs)], longest))
            left -= moves * sum(play.length for play in pairs[-1])
            if len(pairs) in _LOOKS and (interests := Interests(game, agents, pairs)).are_clear:
                return interests
    return Interests(game, agents, pairs)


def _play_twice(player: EpisodeRunner, game: Game, seed: int, max_steps: int) -> tuple[Play, Play]:
    joint = JointAction(game, 2)
    controllers = [
        Controller(RANDOM, AgentRows(game, group.agents, 2), derive(seed, number))
        for number, group in enumerate(game.groups)
    ]
    seen: list[list[tuple[Any, Any]]] = [[], []]

    def act(obs: Leaves, mask: Any, active: Any) -> Leaves:
        scene = game.split(obs)
        for row in np.flatnonzero(active).tolist():
            seen[row].append((scene.reward[row], scene.acting[row]))
        for controller in controllers:
            controller.move(scene, scene.acting, joint)
        return joint.leaves

    plays = []
    episodes = player.play([seed, seed], act, max_steps=max_steps)
    for episode, steps in zip(episodes, seen, strict=True):
        paid, acting = (np.array(column) for column in zip(*steps, strict=True))  # [T, K]
        # No one acts on the last scene, so its pay is what the returns have beyond the others'.
        returns = np.array([episode.info[f"return/{agent}"] for agent in game.agents])
        paid = np.vstack([paid, returns - paid.cumsum(0)[-1]])
        if game.turn_based:  # a reward reaches each at its own turn, so a round is one step
            paid = np.add.reduceat(paid, range(0, len(paid), len(game.agents)))
            plays.append(Play(paid, np.ones(paid.shape, bool), episode.length))
        else:
            plays.append(Play(paid[1:], acting, episode.length))
    return plays[0], plays[1]
