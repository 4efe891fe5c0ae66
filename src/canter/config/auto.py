"""What ``"auto"`` chooses, from the spaces, the episodes' length and the budget.

It sees a ``Problem``, and so never an env's name. Loads without PyTorch.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from canter.config.many_envs import FEW_ENVS
from canter.config.registry import AUTO, algorithm_class
from canter.core.actions import ActionLayout
from canter.core.options import Declared, check_names, declared
from canter.core.rhythms import LEAST_DEPTH
from canter.core.schedules import Linear
from canter.core.specs import EnvSpec

CANDIDATES = ("dqn", "xqc", "sac", "ppo", "pqn", "mappo", "iql", "cql", "bc")
"""Where several have one option, the first has its widest range."""
LONG_EPISODE = 200
"""From this length on, γ no longer grows."""
MOST_REPLAYED = 1_000_000
"""The largest budget at which steps are taken to cost more than updates."""
MOST_UPDATES = 200_000
FEW_VALUES = 32
"""Of all the choices in a mixed action, for each of which the critics are asked."""
FEW_ACTIONS = 256
"""Combinations of choices, for each of which DQN and PQN learn a value."""
CAMERA_SIDE = 48
"""From this size on, an image is taken to show the same when it is moved by a few pixels."""
REPLAY_BYTES = 2 * 10**9

FOLLOWS = {"weight_decay": "optimizer", "bottleneck": "encoder"}
"""Choices that lapse when the user gives that other option."""

Actions = Literal["continuous", "mixed", "discrete", "other"]


@dataclass(frozen=True)
class Auto:
    """Stands for the algorithm until the env has been seen. The ``given`` options override."""

    given: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        valid = options_of(AUTO)
        check_names("option of auto:", self.given, valid)
        for name, value in self.given.items():
            valid[name].convert(value)


def is_auto(algorithm: Any) -> bool:
    return isinstance(algorithm, str) and algorithm.strip().lower() == AUTO


def options_of(algorithm: str | type) -> dict[str, Declared]:
    """Those of ``auto`` are its candidates', with no defaults."""
    if not is_auto(algorithm):
        return declared(algorithm_class(algorithm))
    every: dict[str, Declared] = {}
    for candidate in CANDIDATES:
        for name, item in declared(algorithm_class(candidate)).items():
            every.setdefault(name, Declared(name, item.type, item.option, None))
    return every


@dataclass(frozen=True)
class Problem:
    spec: EnvSpec
    budget: int
    episode_length: int | None = None
    """Where episodes are known to end before ``LONG_EPISODE``."""
    n_envs: int | None = None
    """Where that is not for ``auto`` to choose."""
    logged: Literal["actions", "rewards"] | None = None
    """Offline, whether the data has rewards too."""
    has_init: bool = False

    @property
    def actions(self) -> Actions:
        kinds = {_kind_of(ActionLayout(each.action)) for each in self.spec.agent_specs}
        return kinds.pop() if len(kinds) == 1 else "other"

    @property
    def image_side(self) -> int:
        """The shorter side of the smallest image, or 0 with none."""
        leaves = [leaf for each in self.spec.agent_specs for leaf in each.obs.leaves]
        return min((sorted(leaf.shape)[-2] for leaf in leaves if leaf.is_image), default=0)

    @property
    def gamma(self) -> float:
        """It looks ahead for half an episode, and for 20 to 100 steps."""
        return round(1 - 1 / max((self.episode_length or LONG_EPISODE) / 2, 20), 3)

    def _other(self) -> str:
        layouts = [ActionLayout(each.action) for each in self.spec.agent_specs]
        if not all(x.scaled[: x.continuous].all() for x in layouts):
            return "unbounded"
        return "many" if "other" in map(_kind_of, layouts) else "unlike"

    def __str__(self) -> str:
        facts = [f"{len(self.spec.game.agents)} agents"] if self.spec.game else []
        facts += [f"{self._other() if self.actions == 'other' else self.actions} actions"]
        facts += ["images"] * bool(self.image_side)
        facts += [f"episodes of {self.episode_length} steps"] * bool(self.episode_length)
        if self.logged:
            facts.append(f"data with{'' if self.logged == 'rewards' else 'out'} rewards")
        return f"{', '.join(facts)} and {self.budget:,} {'updates' if self.logged else 'steps'}"


def _kind_of(layout: ActionLayout) -> Actions:
    if not layout.continuous:
        return "discrete" if math.prod(layout.choices) <= FEW_ACTIONS else "other"
    if not layout.scaled[: layout.continuous].all() or sum(layout.choices) > FEW_VALUES:
        return "other"
    return "mixed" if layout.choices else "continuous"


class Choice(NamedTuple):
    algorithm: str
    options: dict[str, Any]
    n_envs: int | None = None


def choices(problem: Problem) -> Iterator[Choice]:
    """The best first. The rest are for a user who gives an option that only they have."""
    actions, game = problem.actions, problem.spec.game
    if problem.logged:
        if problem.logged == "rewards" and actions in ("continuous", "discrete"):
            yield Choice("iql" if actions == "continuous" else "cql", {"gamma": problem.gamma})
        yield Choice("bc", {"lr": Linear(1e-3, 0)})
        return
    soft = _sac if problem.image_side else _xqc
    replaying = {"continuous": soft, "mixed": soft, "discrete": _dqn}.get(actions)
    if game:
        is_central = not (game.turn_based or problem.image_side)
        yield _ppo(problem)._replace(algorithm="mappo" if is_central else "ppo")
    elif replaying and problem.budget <= MOST_REPLAYED:
        yield replaying(problem)
    elif actions == "discrete" and problem.image_side:
        yield _pqn(problem)
    yield _ppo(problem)
    if replaying:
        yield replaying(problem)


def _replay(problem: Problem, updates_per_step: float) -> dict[str, Any]:
    """What the off-policy choices share."""
    leaves = [leaf for each in problem.spec.agent_specs for leaf in each.obs.leaves]
    # A frame is stored once, and anything else as an observation and as the next one.
    scalars = [leaf.size // leaf.frames if leaf.is_image else 2 * leaf.size for leaf in leaves]
    size = sum(x * np.dtype(leaf.dtype).itemsize for x, leaf in zip(scalars, leaves, strict=True))
    warm_up = min(max(problem.budget // 10, 1), 1000)
    options = {
        "gamma": problem.gamma,
        "random_steps": 0 if problem.has_init else warm_up,
        "learning_starts": warm_up,
        "updates_per_step": min(updates_per_step, MOST_UPDATES / problem.budget),
        "buffer_size": min(MOST_REPLAYED, REPLAY_BYTES // max(size, 1)),
    }
    is_camera = problem.image_side >= CAMERA_SIDE
    return options | ({"random_shift": problem.image_side // 20} if is_camera else {})


def _epsilon(problem: Problem, steps: int) -> float | Linear:
    return 0.05 if problem.has_init else Linear(1.0, 0.05, max(steps, 1))


def _xqc(problem: Problem) -> Choice:
    options: dict[str, Any] = {
        "hidden": (128, 128, 128),
        "critic_hidden": None,
        "lr": 1e-3,
        "batch_size": 128,
        "actor_delay": 2,
    }
    options |= {"critic_network": "unit_norm"} if problem.has_init else {}
    return Choice("xqc", options | _replay(problem, 1.0), problem.n_envs or 1)


def _sac(problem: Problem) -> Choice:
    """For images, where XQC's gradient would pass through the encoder twice."""
    options = {
        "bottleneck": 50,
        "lr": 1e-3,
        "batch_size": 64,
        "tau": 0.01,
        "n_step": 3,
        "initial_entropy_coef": 0.1,
        "actor_delay": 2,
    }
    return Choice("sac", options | _replay(problem, 1.0), problem.n_envs or 1)


def _dqn(problem: Problem) -> Choice:
    options = {
        "network": "layer_norm",
        "lr": Linear(1e-3, 0),
        "batch_size": 32 if problem.image_side else 128,
        "dueling": True,
        "munchausen": 0.9,
        "epsilon": _epsilon(problem, min(problem.budget // 5, 10_000)),
        # Where rewards are mostly noise, the network would otherwise learn the noise.
        "optimizer": "adamw",
        "weight_decay": 0.2,
    }
    options |= _replay(problem, 0.25 if problem.image_side else 0.5)
    return Choice("dqn", options, problem.n_envs or 1)


def _pqn(problem: Problem) -> Choice:
    n_envs = problem.n_envs or 128
    options = {
        "gamma": problem.gamma,
        "hidden": (),
        "lr": Linear(5e-4, 0),
        "rollout_steps": 32 * n_envs,
        "batch_size": max(n_envs, 32),
        "epochs": 2,
        "epsilon": _epsilon(problem, problem.budget // 10),
    }
    return Choice("pqn", options, n_envs)


def _ppo(problem: Problem) -> Choice:
    is_long = problem.budget > MOST_REPLAYED
    n_envs = problem.n_envs or (32 if is_long else 8)
    usual = 4096 if is_long else 2048 if problem.budget > 100_000 else 1024
    rollout = max(
        min(usual, problem.budget // 16), (LEAST_DEPTH if n_envs > FEW_ENVS else 16) * n_envs
    )
    lr = 3e-4 if problem.image_side else 6e-4
    options = {
        "gamma": problem.gamma,
        "hidden": (128, 128) if is_long else (64, 64),
        "lr": Linear(lr, 0) if problem.budget >= 4 * rollout else lr,  # the last round is at 0
        "rollout_steps": rollout,
        "batch_size": rollout // 8,
        "epochs": 4 if problem.image_side else 10,
    }
    return Choice("ppo", options, n_envs)
