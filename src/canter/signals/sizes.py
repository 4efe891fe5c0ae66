"""How large a stream of rewards or costs is. Legend: T time, N envs."""

import torch
from torch import Tensor, nn

from canter.engine.distributed.ranks import Ranks
from canter.nets.statistics import Moments
from canter.ops.returns import running_returns


class Sums(nn.Module):
    """Each env's discounted sum so far in its episode."""

    carried: Tensor
    own_to_rank = True

    def __init__(self, n_envs: int, gamma: float) -> None:
        super().__init__()
        self._gamma = gamma
        self.register_buffer("carried", torch.zeros(n_envs, dtype=torch.float64))

    def forward(self, values: Tensor, first: Tensor) -> Tensor:
        """[1 + T, N], from before the next ``values`` [T * N] on."""
        before = self.carried
        values, first = (x.view(-1, len(before)) for x in (values, first))
        sums = torch.cat([before[None], running_returns(values, first, before, self._gamma)])
        self.carried.copy_(sums[-1])
        return sums


class Episodes(nn.Module):
    def __init__(self, n_envs: int) -> None:
        super().__init__()
        self.sums, self.lengths = Sums(n_envs, 1.0), Sums(n_envs, 1.0)

    def forward(self, values: Tensor, first: Tensor, ranks: Ranks) -> tuple[float, int]:
        """The mean sum of ``values`` [T * N] in the episodes that have ended, and their number."""
        sums, lengths = self.sums(values, first)[:-1], self.lengths(torch.ones_like(values), first)
        ended = first.view_as(sums) & (lengths[:-1] > 0)
        total, count = ranks.stack(torch.stack([sums[ended].sum(), ended.sum()])).sum(0).tolist()
        return total / max(count, 1), int(count)


class Size(nn.Module):
    def __init__(self, n_envs: int, gamma: float) -> None:
        super().__init__()
        self.steps, self.returns, self.sums = Moments(), Moments(), Sums(n_envs, gamma)

    def observe(self, values: Tensor, first: Tensor, ranks: Ranks) -> None:
        with self.steps.shared_by(ranks), self.returns.shared_by(ranks):
            self.steps.observe(values)
            self.returns.observe(self.sums(values, first)[1:].flatten())

    def to_match(self, env: "Size", usual_step: float) -> float:
        """The factor that makes its returns spread as the env's do.

        Until the env has paid, it gives its steps the size that a learner's defaults suit.
        """
        wanted, own = env.returns.spread(), self.returns.spread()
        if not wanted:
            wanted, own = usual_step, self.steps.root_mean_square()
        return wanted / own if own else 0.0
