"""A recurrent cell whose whole state is one tensor.

Legend: B batch, W steps of a window, F features, H the cell's width, S state: H, or 2H for an LSTM.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.batches import Window

Cell = Literal["gru", "lstm"]


class RecurrentCell(nn.Module):
    """``nn.GRU``'s or ``nn.LSTM``'s arithmetic, written out so that a state can be reset midway."""

    def __init__(self, cell: str, inputs: int, width: int) -> None:
        super().__init__()
        self.width, self.is_lstm = width, cell == "lstm"
        self.state_size = 2 * width if self.is_lstm else width
        gates = (4 if self.is_lstm else 3) * width
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(width, gates)
        with torch.no_grad():
            for block in self.from_state.weight.split(width):
                nn.init.orthogonal_(block)
            self.from_state.bias.zero_()
            self.from_input.bias.zero_()
            # In both cells the second gate says how much is kept. It starts out open.
            self.from_input.bias[width : 2 * width] = 1

    def forward(self, features: Tensor, state: Tensor | None = None) -> Tensor:
        """One step: [B, F] and [B, S] to [B, S]. An episode's first state is zero."""
        if state is None:
            state = features.new_zeros(features.shape[0], self.state_size)
        return self._advance(self.from_input(features), state)

    def read(self, state: Tensor) -> Tensor:
        """The cell's output, [B, H]."""
        return state[:, : self.width]

    def unroll(self, features: Tensor, window: Window) -> Tensor:
        """The state after each step, [W * B, S], from features [W * B, F] in the order of time.

        It starts from the state that was stored for the first live step. No gradient reaches the
        burn-in.
        """
        steps, count = window.live.shape
        start = window.live.float().argmax(0)
        state = window.state.gather(0, start[None, :, None].expand(1, count, self.state_size))[0]
        live, kept = window.live[:, :, None], ~(window.first & window.live)[:, :, None]
        states = []
        for step, drive in enumerate(self.from_input(features).view(steps, count, -1).unbind()):
            state = torch.where(live[step], self._advance(drive, state * kept[step]), state)
            state = state.detach() if step < window.burn_in else state
            states.append(state)
        return torch.cat(states)

    def _advance(self, drive: Tensor, state: Tensor) -> Tensor:
        if self.is_lstm:
            output, cell = state.chunk(2, 1)
            write, keep, new, show = (drive + self.from_state(output)).chunk(4, 1)
            cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
            return torch.cat([show.sigmoid() * cell.tanh(), cell], 1)
        ours, theirs = drive.chunk(3, 1), self.from_state(state).chunk(3, 1)
        reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
        new = (ours[2] + reset * theirs[2]).tanh()
        return new + keep * (state - new)
