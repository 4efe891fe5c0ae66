"""Several discrete choices as one. Legend: B batch, G choices, M mask entries, J combinations."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.core.masks import combinations_in


class Combinations(nn.Module):
    table: Tensor  # [J, G]
    columns: Tensor  # [J, G] the mask entry of each choice
    strides: Tensor  # [G]

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.choices = tuple(choices)
        table = torch.tensor(list(itertools.product(*map(range, choices))))
        tables = {
            "table": table.float(),
            "columns": table + torch.tensor([0, *itertools.accumulate(choices[:-1])]),
            "strides": torch.tensor([math.prod(choices[g + 1 :]) for g in range(len(choices))]),
        }
        for name, values in tables.items():
            self.register_buffer(name, values, persistent=False)

    def legal(self, mask: Tensor | None) -> Tensor | None:
        """A flat mask to [B, J]."""
        if (given := combinations_in(mask, self.choices)) is not None:
            return given
        return mask[:, self.columns].all(2) if mask is not None and self.choices[1:] else mask

    def index(self, action: Tensor) -> Tensor:
        """An action [B, G] to its column [B, 1] among the combinations."""
        index = action.long()
        return (index * self.strides).sum(1, keepdim=True) if self.choices[1:] else index

    def action(self, index: Tensor) -> Tensor:
        """[B, 1] to [B, G]."""
        return self.table[index[:, 0]] if self.choices[1:] else index.float()
