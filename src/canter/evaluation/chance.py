"""The random policy of an env with one agent."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.specs import EnvSpec
from canter.envs.masks import random_legal


@dataclass(frozen=True)
class Chance:
    """Uniform over the legal actions. Each episode seeds the global generator that this uses."""

    spec: EnvSpec

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        legal = None if mask is None else self.spec.mask_layout.flat([np.asarray(mask)[None]])
        leaves = random_legal(self.spec.action, legal, 1, np.random)  # type: ignore[arg-type]
        return self.spec.action.unflatten([leaf[0] for leaf in leaves])
