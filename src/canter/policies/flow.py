"""A head that turns noise into the next few actions, along a learned flow (Lipman et al., 2023).

Legend: B batch, C the network's outputs, H steps of a chunk, A action scalars, K candidates.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout
from canter.nets.layers import mlp
from canter.policies.exploration import Exploration

CONTEXT, CANDIDATES = 64, 8


class Flow(nn.Module):
    """With a ``chunk`` of several steps, its state is the actions left to play, and their count."""

    starts: Tensor  # [K, H * A]

    def __init__(
        self, layout: ActionLayout, chunk: int = 1, steps: int = 10, hidden: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.outputs, self.chunk, self._steps, self._size = CONTEXT, chunk, steps, layout.size
        self.width = chunk * layout.size
        self.state_size = (self.width - layout.size + 1) * (chunk > 1)
        self.body = mlp(CONTEXT + self.width + 1, hidden, self.width, "relu")
        half = np.random.default_rng(0).standard_normal((CANDIDATES // 2, self.width))
        self.register_buffer("starts", torch.tensor(np.vstack([half, -half])).float())

    @staticmethod
    def misfit(layout: ActionLayout) -> tuple[str, str] | None:
        return None if layout.scaled.all() else ("bounded continuous actions for flow", "Use plain")

    def velocity(self, context: Tensor, x: Tensor, time: Tensor) -> Tensor:
        return self.body(torch.cat([context, x, 2 * time - 1], 1))

    def _carried(self, context: Tensor, x: Tensor) -> Tensor:
        for step in range(self._steps):
            time = torch.full_like(x[:, :1], step / self._steps)
            x = x + self.velocity(context, x, time) / self._steps
        return x.clamp(-1, 1)

    def plan(self, output: Tensor, noise: Tensor | None) -> Tensor:
        """[B, H * A]. Greedy, it takes that of K fixed draws which has the most others close by.

        Noise of zero would lead to the very border between two modes.
        """
        if noise is not None:
            return self._carried(output, noise)
        context = output[:, None].expand(-1, CANDIDATES, -1).flatten(0, 1)
        starts = self.starts.expand(output.shape[0], -1, -1).flatten(0, 1)
        plans = self._carried(context, starts).view(-1, CANDIDATES, self.width)
        apart = (plans[:, :, None] - plans[:, None]).square().sum(3)
        density = (-4 * apart / (apart.mean((1, 2), keepdim=True) + 1e-12)).exp().sum(2)
        return plans.gather(1, density.argmax(1)[:, None, None].expand(-1, 1, self.width))[:, 0]

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.plan(output, noise)[:, : self._size]

    def play(
        self, output: Tensor, state: Tensor | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The next action of the chunk in hand or of a new one, and the state after it."""
        plan = self.plan(output, noise)
        left = torch.full_like(plan[:, :1], self.chunk)
        if state is not None:
            goes_on = state[:, -1:] > 0.5
            rest = torch.cat([state[:, :-1], torch.zeros_like(plan[:, : self._size])], 1)
            plan, left = rest.where(goes_on, plan), state[:, -1:].where(goes_on, left)
        return plan[:, : self._size], torch.cat([plan[:, self._size :], left - 1], 1)

    def exploration(self, count: int) -> Exploration:
        return Exploration(count, self.width, "gaussian", 1)
