"""The class that an env in PyTorch derives from. Legend: N envs, M mask entries."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from canter.envs.tensor.gymnasium_form import GymnasiumForm, open_as_gymnasium
from canter.envs.tensor.rng import Rng

State = dict[str, Tensor]
"""Tensors [N, ...] of any dtype, by name."""


class _AsGymnasium:
    """A method of an env, and of its class too, where it takes the constructor's arguments."""

    def __get__(self, env: Any, kind: type) -> Callable[..., GymnasiumForm]:
        return partial(open_as_gymnasium, kind) if env is None else partial(GymnasiumForm, env)


class TorchEnv:
    """An env as pure tensor code, which Canter compiles together with the policy.

    Every tensor has a leading axis of N envs, and no row may depend on another. The methods change
    neither their arguments nor the env, and draw only from ``rng``. Canter does the resets, final
    observations, seeds and checkpoints.

    Two more methods are optional. ``mask(state)`` gives the legal actions, as bool [N, M], and
    ``render(state)`` gives pictures, as uint8 [N, height, width, 3].
    """

    observation_space: Any
    """The Gymnasium space of one env, as is ``action_space``."""
    action_space: Any
    max_steps: int | None = None
    """Episodes are truncated at this length."""

    as_gymnasium = _AsGymnasium()
    """``Boat().as_gymnasium()`` or ``Boat.as_gymnasium(**kwargs)``: one env of Gymnasium's kind."""

    def reset(self, rng: Rng) -> State:
        """The state in which an episode begins."""
        raise NotImplementedError

    def observe(self, state: State) -> Any:
        """A tensor [N, ...], or a dict or tuple of them, as ``observation_space`` lays it out."""
        raise NotImplementedError

    def step(self, state: State, action: Any, rng: Rng) -> tuple[Any, ...]:
        """The next state, the reward [N], and whether the episode has terminated, as bool [N].

        A fourth value may be a dict of step keys, [N] each.
        """
        raise NotImplementedError
