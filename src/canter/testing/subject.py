"""An algorithm under test, with its options shrunk so that a run takes a moment."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.config.registry import algorithm_class, check_algorithm
from canter.core.errors import UsageError
from canter.core.gym_spaces import to_space
from canter.core.options import declared, idle_options
from canter.core.schedules import Linear
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.run.train import train
from canter.training.results import Run

QUIET: dict[str, Any] = {"progress": False, "eval_every": 0, "eval_episodes": 0, "workers": 0}
SMALL = {
    "hidden": (16,),
    "critic_hidden": None,
    "gamma": 0.9,
    "lr": 5e-3,
    "batch_size": 32,
    "rollout_steps": 64,
    "epochs": 2,
    "random_steps": 64,
    "learning_starts": 64,
    "updates_per_step": 1,
    "tau": 0.2,
    "epsilon": 0.3,
    "noise": 0.3,
    "initial_entropy_coef": 0.01,
    "memory_size": 8,
    "memory_window": 4,
    "sequence_length": 4,
    "burn_in": 2,
}
"""One idea has one name, so these apply to whichever algorithm has them."""
AT_MOST = {"actor_delay": 2, "n_critics": 3, "quantiles": 8, "action_samples": 3}
DISCRETE, CONTINUOUS = spaces.Discrete(2), spaces.Box(-1, 1, (1,))


def logged_pendulum() -> Dataset:
    obs = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    return Dataset.from_arrays(
        obs, np.tanh(obs[:, :1]), obs[:, 1], np.roll(obs, -1, 0), obs[:, 2] > 1
    )


class Subject:
    def __init__(self, algorithm: Any, options: Mapping[str, Any]) -> None:
        self.cls = algorithm_class(algorithm) if isinstance(algorithm, str) else algorithm
        if not isinstance(check_algorithm(self.cls), type):
            name = type(algorithm).__name__
            raise UsageError(f"give the class and any options apart: contract({name}, option=...).")
        self.options, self.fields = dict(options), declared(self.cls)
        self.offline, self.device = self.cls.family == "offline", "cpu"
        self.warm_up = 0 if self.offline else 64
        """The steps before its first update."""
        self.small()

    def small(self, **changes: Any) -> Any:
        """The algorithm, with those ``changes`` that it has. The options given come last."""
        fields = self.fields
        fewer = {k: min(most, fields[k].default) for k, most in AT_MOST.items() if k in fields}
        shrunk = {k: x for k, x in {**SMALL, **fewer, **changes}.items() if k in fields}
        algorithm = self.cls(**{**shrunk, **self.options})
        idle = [line.split()[0] for line in idle_options(algorithm)]
        usual = {name: fields[name].default for name in idle if name not in self.options}
        return dataclasses.replace(algorithm, **usual)

    def accepts(self, **changes: Any) -> bool:
        try:
            self.small(**changes)
        except UsageError:
            return False
        return True

    @functools.cached_property
    def action_spaces(self) -> list[Any]:
        """Those of a discrete and a continuous space that it takes."""
        taken, refusals = [], []
        for space in (DISCRETE, CONTINUOUS):
            try:
                self.small().build(EnvSpec(to_space(CONTINUOUS), to_space(space)), steps=1)
                taken.append(space)
            except UsageError as error:
                refusals.append(error)
        if not taken:
            raise refusals[0]
        return taken

    def inputs(self) -> dict[str, Any]:
        """What ``train`` needs beside the algorithm, for a short run on a classic task."""
        if self.offline and CONTINUOUS in self.action_spaces:
            return {"env": "Pendulum-v1", "data": logged_pendulum()}
        if self.offline:
            obs = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
            columns = obs, (obs[:, 0] > 0) * 1, obs[:, 1], np.roll(obs, -1, 0), obs[:, 2] > 1
            return {"env": "CartPole-v1", "data": Dataset.from_arrays(*columns)}
        return {"env": "CartPole-v1" if DISCRETE in self.action_spaces else "Pendulum-v1"}

    def short_run(self, changes: Mapping[str, Any] | None = None, **settings: Any) -> Run:
        options = {"normalize_obs": True, "lr": Linear(1e-3, 1e-4), **(changes or {})}
        given = {**self.inputs(), **QUIET, "steps": self.warm_up + 64, **settings}
        return train(self.small(**options), device=self.device, **given)

    def budget(self, updates: int) -> int:
        """The steps in which the small settings learn about as much as in that many updates."""
        if self.cls.family != "on_policy":
            return updates + 64
        return updates * (8 if "epochs" in self.fields else 16)

    def learn(
        self, env: Any, updates: int, settings: Mapping[str, Any] | None = None, **changes: Any
    ) -> Run:
        given = {**QUIET, "steps": self.budget(updates), **(settings or {})}
        return train(self.small(**changes), env, device=self.device, **given)
