"""A loop that a graph holds once, however often it turns."""

from collections.abc import Callable

import torch
from torch import Tensor

from canter.engine import internals

_library = torch.library.Library("canter", "FRAGMENT")
for _name in ("begin_loop_", "end_loop_"):
    _library.define(f"{_name}(Tensor(a!) turn, int times) -> ()")
    _library.impl(_name, lambda turn, times: None, "CompositeExplicitAutograd")
BEGIN, END = torch.ops.canter.begin_loop_.default, torch.ops.canter.end_loop_.default
"""They do nothing, but for showing where a loop's body lies in a recorded step."""


def repeat(times: int, body: Callable[[Tensor], None], device: torch.device) -> None:
    """``body(turn)`` for each turn from 0, given as a tensor [1].

    The body must leave all its results in tensors that were made before, and hold no other loop.
    """
    turn = torch.zeros(1, dtype=torch.int64, device=device)

    def take_turn() -> None:
        body(turn)
        turn.add_(1).remainder_(times)  # so that a GPU's warm-up runs stay within bounds

    BEGIN(turn, times)
    take_turn()
    END(turn, times)
    with internals.unrecorded():
        for _ in range(times - 1):
            take_turn()
