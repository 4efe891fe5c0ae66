"""A recurrence with gradients, in a graph whose size does not depend on its length.

One loop finds the states. All the steps are then taken again as one batch, each from its known
state, and autograd follows that to the weights and the inputs. What it would miss is how each step
affects the later ones, and a second loop adds that to the gradient, backwards in time.

Legend: T time, B batch, S state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from canter.engine.trace.repeats import repeat

Step = Callable[..., Tensor]


def scan(step: Step, start: Tensor, *inputs: Tensor, burn_in: int = 0) -> Tensor:
    """The states [T - burn_in, B, S] of ``state = step(state, *inputs[t])``, from ``start`` [B, S].

    Inputs are [T, B, ...]. ``step`` treats each row by itself, and draws no random number. No
    gradient reaches ``start`` or the burn-in.
    """
    with torch.no_grad():
        state = start.clone(memory_format=torch.contiguous_format)
        states = state.new_empty(len(inputs[0]), *state.shape)
        given = [x.detach() for x in inputs]

        def forward(turn: Tensor) -> None:
            state.copy_(step(state, *_at(turn, given)))
            states.index_copy_(0, turn, state[None])

        repeat(len(states), forward, state.device)
    if not torch.is_grad_enabled():
        return states[burn_in:]
    before = states[burn_in - 1 : -1] if burn_in else torch.cat([start.detach()[None], states[:-1]])
    again = step(before.flatten(0, 1), *(x[burn_in:].flatten(0, 1) for x in inputs))
    chain = _Chain(step, before, [x[burn_in:] for x in given])
    return _Chained.apply(again.view_as(before), chain)


def _at(turn: Tensor, columns: Sequence[Tensor]) -> list[Tensor]:
    return [x.index_select(0, turn)[0] for x in columns]


class _Chain:
    """The Jacobians J of each step's state by the state ``before`` it."""

    def __init__(self, step: Step, before: Tensor, inputs: Sequence[Tensor]) -> None:
        self._step, self._columns = step, [before, *inputs]

    def _pulled_back(self, turn: Tensor, vector: Tensor, create_graph: bool = False) -> Tensor:
        """``Jᵀ vector``."""
        state, *inputs = _at(turn, self._columns)
        with torch.enable_grad():
            state = state.detach().requires_grad_()
            after = self._step(state, *inputs)
            return torch.autograd.grad(after, state, vector, create_graph=create_graph)[0]

    def backward(self, own: Tensor) -> Tensor:
        """``total[t] = own[t] + Jᵀ[t + 1] total[t + 1]``, [T, B, S]."""
        totals, carried = own.new_empty(own.shape), own.new_zeros(own.shape[1:])

        def body(turn: Tensor) -> None:
            turn = len(own) - 1 - turn
            total = own.index_select(0, turn) + carried
            totals.index_copy_(0, turn, total)
            carried.copy_(self._pulled_back(turn, total[0]))

        repeat(len(own), body, own.device)
        return totals

    def forward(self, own: Tensor) -> Tensor:
        """Its transpose: ``total[t] = own[t] + J[t] total[t - 1]``."""
        totals, carried = own.new_empty(own.shape), own.new_zeros(own.shape[1:])

        def body(turn: Tensor) -> None:
            vector = torch.zeros_like(carried).requires_grad_()
            pulled = self._pulled_back(turn, vector, create_graph=True)
            (pushed,) = torch.autograd.grad(pulled, vector, carried)
            carried.copy_(own.index_select(0, turn)[0] + pushed)
            totals.index_copy_(0, turn, carried[None])

        repeat(len(own), body, own.device)
        return totals


class _Chained(torch.autograd.Function):
    """The states as they are, with a gradient that runs back through time."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, chain: _Chain) -> Tensor:
        ctx.chain = chain
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Backward.apply(*gradients, ctx.chain), None


class _Backward(torch.autograd.Function):
    """Its own derivative holds the Jacobians fixed.

    A Hessian through a scan is thus exact where the gradient by the states is 0, as a KL's is
    between equal policies: that is the Fisher matrix.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, chain: _Chain) -> Tensor:
        ctx.chain = chain
        return chain.backward(gradient.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.chain.forward(gradients[0].detach()), None
