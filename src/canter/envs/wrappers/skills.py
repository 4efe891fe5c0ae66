"""An env that also shows a skill, which it draws for each episode."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.seeds import derive
from canter.core.spaces import SKILL


class WithSkill(gym.ObservationWrapper[Any, Any, Any]):
    """The skill is the last key. An observation that is no ``Dict`` goes under ``obs``."""

    def __init__(self, env: Any, count: int) -> None:
        if not isinstance(env, gym.Env):
            raise UsageError(
                "DIAYN takes one agent's env, and no vector env. Pass an id or a factory."
            )
        super().__init__(env)
        own = env.observation_space
        self._is_dict, self._count, self._skill = isinstance(own, spaces.Dict), count, 0
        parts = own.spaces if isinstance(own, spaces.Dict) else {"obs": own}
        if SKILL in parts:
            raise UsageError(f"the observation has a {SKILL!r} already. Give that another name.")
        self.observation_space = spaces.Dict([*parts.items(), (SKILL, spaces.Discrete(count))])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._skill = (self._skill + 1 if seed is None else derive(seed, SKILL)) % self._count
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        if observation is None:
            return None
        return {**(observation if self._is_dict else {"obs": observation}), SKILL: self._skill}
