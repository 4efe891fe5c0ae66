"""Whether each row of a ``TorchEnv`` goes its own way, whatever is beside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canter.core.batches import each_array
from canter.core.seeds import stream
from canter.envs.faults import Fault
from canter.envs.tensor.dynamics import Dynamics, where
from canter.envs.tensor.purity import PROBED_ENVS, call_twice, is_close, tensors_of
from canter.envs.tensor.rng import Rng, key_of

STEPS = 50
_OTHER_ORDER = [3, 1, 4]


def _compare(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, which some of the rows must give in another order too, but for rounding."""
    whole = call_twice(name, method, *arguments)
    part = method(*each_array(lambda x: x[_OTHER_ORDER], arguments))
    for ours, theirs in zip(tensors_of(whole), tensors_of(part), strict=False):
        if ours.shape[:1] == (PROBED_ENVS,) and not is_close(ours[_OTHER_ORDER], theirs):
            raise Fault(
                None,
                f"{name}() gives a row other results among other rows. Look for a sum, mean, max "
                "or norm that runs over the first axis, and name the axis that it should take.",
            )
    return whole


@torch.no_grad()
def check_rows(dynamics: Dynamics) -> None:
    """Over some random steps, which also try each method for purity. Raises ``Fault``."""
    methods, rng = dynamics.methods, stream(0, "check")
    key, steps = key_of(torch.arange(PROBED_ENVS)), torch.zeros(PROBED_ENVS, dtype=torch.int64)
    state = first = _compare("reset", lambda key: methods.reset(Rng(key)), key)

    def step(state: Any, action: Any, key: Tensor, steps: Tensor) -> Any:
        return methods.step(state, action, Rng(key, steps))

    for _ in range(STEPS):
        mask = _compare("mask", methods.mask, state, _compare("observe", methods.observe, state))
        action, steps = dynamics.random_action(mask, PROBED_ENVS, rng), steps + 1
        after, _, ended, _ = _compare("step", step, state, action, key, steps)
        ended = ended | (steps % (dynamics.env.max_steps or STEPS) == 0)
        state = {name: where(ended, first[name], x) for name, x in after.items()}
