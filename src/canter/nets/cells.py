"""The kinds of memory. Each one's whole state is one tensor, which is zero before an episode.

Legend: B batch, F inputs, H a cell's width, S its state, W steps of a transformer's window.
"""

import math
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError, first_line
from canter.nets.distributions import masked


class Cell(Protocol):
    """Only ``advance`` runs step by step. The other two take all the steps of a batch at once."""

    width: int
    state_size: int

    def drive(self, inputs: Tensor) -> Tensor:
        """From [B, F], all that follows from the inputs alone."""

    def advance(self, drive: Tensor, state: Tensor) -> Tensor:
        """The next state, [B, S]."""

    def read(self, state: Tensor) -> Tensor:
        """The output, [B, H]."""


class Gated(nn.Module):
    """The arithmetic of ``nn.GRU`` or ``nn.LSTM``. An LSTM's state is its output and its cell."""

    def __init__(self, inputs: int, width: int, is_lstm: bool) -> None:
        super().__init__()
        self.width, self.is_lstm = width, is_lstm
        self.state_size = 2 * width if is_lstm else width
        gates = (4 if is_lstm else 3) * width
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(width, gates)
        with torch.no_grad():
            for block in self.from_state.weight.split(width):
                nn.init.orthogonal_(block)
            self.from_state.bias.zero_()
            self.from_input.bias.zero_()
            # In both cells the second gate says how much is kept. It starts out open.
            self.from_input.bias[width : 2 * width] = 1

    def drive(self, inputs: Tensor) -> Tensor:
        return self.from_input(inputs)

    def advance(self, drive: Tensor, state: Tensor) -> Tensor:
        if self.is_lstm:
            output, cell = state.chunk(2, 1)
            write, keep, new, show = (drive + self.from_state(output)).chunk(4, 1)
            cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
            return torch.cat([show.sigmoid() * cell.tanh(), cell], 1)
        ours, theirs = drive.chunk(3, 1), self.from_state(state).chunk(3, 1)
        reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
        new = (ours[2] + reset * theirs[2]).tanh()
        return new + keep * (state - new)

    def read(self, state: Tensor) -> Tensor:
        return state[:, : self.width]


class MinGRU(nn.Module):
    """A linear recurrence, whose gate and candidate ignore the state (Feng et al., 2024)."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = self.state_size = width
        self.embedding, self.gates = nn.Linear(inputs, width), nn.Linear(width, 2 * width)
        with torch.no_grad():  # at first its units forget within one step, up to a thousand
            self.gates.bias[:width] = torch.linspace(-1, 7, width)

    def drive(self, inputs: Tensor) -> Tensor:
        logit, candidate = self.gates(self.embedding(inputs).relu()).chunk(2, 1)
        # Written at the root of the usual share, a slow unit varies as much as a quick one.
        return torch.cat([logit.sigmoid(), ((-logit).sigmoid() + 1e-8).sqrt() * candidate], 1)

    def advance(self, drive: Tensor, state: Tensor) -> Tensor:
        keep, written = drive.chunk(2, 1)
        return keep * state + written

    def read(self, state: Tensor) -> Tensor:
        return state.tanh()


class Transformer(nn.Module):
    """One block, in which the latest step attends to the last W, itself among them.

    Its state is their tokens, latest first, and then a 1 for each that lies in the episode. A token
    is both key and value. A step's age is told by a score of the query's own.
    """

    def __init__(self, inputs: int, width: int, window: int) -> None:
        super().__init__()
        self.width, self.state_size = width, window * (width + 1)
        self._window, self._heads = window, math.gcd(width, 4)
        self.embedding, self.norm = nn.Linear(inputs, width), nn.LayerNorm(width)
        self.query, self.by_age = nn.Linear(width, width), nn.Linear(width, self._heads * window)
        self.output = nn.Linear(width, width)
        layers = nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)
        with torch.no_grad():  # at first the heads range from even to short-sighted
            slopes = torch.tensor([0, 1, 1 / 4, 1 / 16][: self._heads])
            self.by_age.bias.copy_(-slopes.outer(torch.arange(window)).flatten())

    def drive(self, inputs: Tensor) -> Tensor:
        return self.embedding(inputs)

    def advance(self, drive: Tensor, state: Tensor) -> Tensor:
        end = self._window * self.width
        tokens, present = state[:, : end - self.width], state[:, end:-1]
        return torch.cat([drive, tokens, torch.ones_like(drive[:, :1]), present], 1)

    def read(self, state: Tensor) -> Tensor:
        flat, present = state.split([self._window * self.width, self._window], 1)
        tokens = flat.unflatten(1, (self._window, self._heads, -1))
        normed = self.norm(latest := flat[:, : self.width])
        query = self.query(normed).unflatten(1, (1, self._heads, -1)) * tokens.shape[3] ** -0.5
        scores = self.by_age(normed).unflatten(1, (self._heads, -1))  # [B, heads, W]
        scores = scores + (query * tokens).sum(3).transpose(1, 2)
        weights = masked(scores, present[:, None] > 0).softmax(2).transpose(1, 2)
        mixed = latest + self.output((weights[:, :, :, None] * tokens).sum(1).flatten(1))
        return mixed + self.mlp(mixed)


class OwnCell(nn.Module):
    """The user's ``cell(inputs, state) -> state``, whose first ``width`` numbers are its output."""

    def __init__(self, cell: nn.Module, inputs: int, width: int) -> None:
        super().__init__()
        self.cell, self.width = cell.cpu().eval(), width
        self.state_size = size = getattr(cell, "state_size", width)
        remedy = (
            f"As nn.GRUCell does, it takes [batch, {inputs}] and a state [batch, {size}], and "
            f"returns the next state. For one longer than {width}, give it a state_size."
        )
        try:
            with torch.no_grad():
                state = self.advance(torch.zeros(2, inputs), torch.zeros(2, size))
        except Exception as error:
            raise UsageError(f"the memory failed: {first_line(error)}. {remedy}") from error
        if not isinstance(state, Tensor) or state.shape != (2, size) or size < width:
            found = list(state.shape) if isinstance(state, Tensor) else f"a {type(state).__name__}"
            raise UsageError(f"for a batch of 2 the memory returned {found}. {remedy}")

    def train(self, mode: bool = True) -> Self:
        """A scan takes each step more than once, so dropout and batch statistics stay off."""
        return self

    def drive(self, inputs: Tensor) -> Tensor:
        return inputs

    def advance(self, drive: Tensor, state: Tensor) -> Tensor:
        return self.cell(drive.clone(), state.clone())  # which it may change in place

    def read(self, state: Tensor) -> Tensor:
        return state[:, : self.width]


def built_in(kind: str, inputs: int, width: int, window: int) -> Cell:
    if kind == "transformer":
        return Transformer(inputs, width, window)
    return MinGRU(inputs, width) if kind == "mingru" else Gated(inputs, width, kind == "lstm")
