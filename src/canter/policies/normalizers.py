"""Running statistics of observations and returns. Only a learner's update moves them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.specs import Leaves, Space
from canter.data.datasets import Dataset
from canter.data.replay import ReplayBuffer
from canter.data.rollout import Rollout
from canter.engine.ranks import Ranks
from canter.nets.features import converter, is_continuous
from canter.ops.returns import running_returns

CLIP = 10.0
REFRESH_STEPS = 256
"""Off-policy, the statistics take in new transitions once there are this many."""


class Moments(nn.Module):
    """The mean and variance of all that was seen, merged in float64 (Chan et al., 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def observe(self, batch: Tensor) -> None:
        variance, mean = torch.var_mean(batch.double(), 0, correction=0)
        self.merge(len(batch), mean, variance)

    def merge(self, count: Any, mean: Tensor, variance: Tensor) -> None:
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())
        self.mean.add_(share * shift)

    @contextmanager
    def shared_by(self, ranks: Ranks) -> Iterator[None]:
        """What any rank observes inside reaches them all, merged in the order of the ranks."""
        parts = (self.count, self.mean, self.variance)
        before = [part.clone() for part in parts]
        for part in parts:
            part.zero_()
        yield
        seen = ranks.stack(torch.stack([part.expand_as(self.mean) for part in parts]))
        for part, saved in zip(parts, before, strict=True):
            part.copy_(saved)
        for count, mean, variance in seen:
            self.merge(count.max(), mean, variance)


class Standardizer(nn.Module):
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.moments = Moments(shape)
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def observe(self, batch: Tensor) -> None:
        self.moments.observe(batch)
        self.refresh()

    def refresh(self) -> None:
        self.shift.copy_(self.moments.mean)
        self.scale.copy_((self.moments.variance + 1e-8).rsqrt())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.shift) * self.scale).clamp(-CLIP, CLIP)


class Preparation(nn.Module):
    """The env's leaves [B, ...] to the leaves that encoders receive."""

    def __init__(self, space: Space, normalize: bool) -> None:
        super().__init__()
        converters = [converter(leaf) for leaf in space.leaves]
        output = space.with_leaves([each.output for each in converters])
        assert output is not None
        self.raw, self.output = space, output
        self.leaves = nn.ModuleList(
            nn.Sequential(each, Standardizer(each.output.shape))
            if normalize and is_continuous(leaf)
            else each
            for each, leaf in zip(converters, space.leaves, strict=True)
        )
        self.normalized = [
            i for i, leaf in enumerate(self.leaves) if isinstance(leaf, nn.Sequential)
        ]

    def forward(self, obs: Leaves) -> Leaves:
        return tuple(prepare(x) for prepare, x in zip(self.leaves, obs, strict=True))

    def observe(self, obs: Leaves) -> None:
        for index in self.normalized:
            steps: Any = self.leaves[index]
            steps[1].observe(steps[0](obs[index]))


class Normalization(nn.Module):
    """Keeps a policy's observation statistics current, and scales rewards for its learner.

    Rewards are divided by the deviation of the discounted return so far in each episode, and never
    shifted or clipped, so the best policy is unchanged and values convert back exactly.
    """

    reward_scale: Tensor

    def __init__(self, prepare: Preparation, rewards: bool = False, gamma: float = 0.0) -> None:
        super().__init__()
        self._settings = (prepare, rewards, gamma)
        self._in_use, self._ranks = bool(rewards or prepare.normalized), Ranks.current()
        self.returns = Moments()
        self.register_buffer("reward_scale", torch.ones(()))
        self._progress: dict[str, Any] = {"carried": None, "position": 0}

    @classmethod
    def of(cls, policy: Any, options: Any) -> "Normalization":
        """As an algorithm's ``options`` ask. Offline, rewards are left as they are."""
        if options.family == "offline":
            return cls(policy.prepare)
        return cls(policy.prepare, options.normalize_reward, options.gamma)

    def scale(self, reward: Tensor) -> Tensor:
        return reward / self.reward_scale if self._settings[1] else reward

    def in_env_units(self, value: Tensor) -> float:
        return float(value * self.reward_scale if self._settings[1] else value)

    def observe(
        self, obs: Leaves, reward: Tensor, first: Tensor, alive: Tensor | None = None
    ) -> None:
        """Take in consecutive steps: ``obs`` [T * N, ...], and the others [T, N]."""
        if self._in_use:
            self._take([(obs, reward, first, alive)])

    def follow(self, data: Rollout | ReplayBuffer) -> None:
        """Take in a round, or what a replay buffer has gained since the last time."""
        if not self._in_use:
            return
        position = self._progress["position"]
        if isinstance(data, Rollout):
            self.observe(data.obs, data.reward, data.first, data.alive)
        elif position == 0 or data.added - position >= REFRESH_STEPS:
            self._take(data.since(position))
            self._progress["position"] = data.added

    def _take(self, chunks: Iterable[tuple[Leaves, Tensor, Tensor, Tensor | None]]) -> None:
        prepare, rewards, _ = self._settings
        standardizers = [each for each in prepare.modules() if isinstance(each, Standardizer)]
        with ExitStack() as stack:
            if self._ranks.size > 1:
                for moments in [x.moments for x in standardizers] + [self.returns] * rewards:
                    stack.enter_context(moments.shared_by(self._ranks))
            for obs, reward, first, alive in chunks:
                rows: Any = slice(None) if alive is None or alive.all() else alive.flatten()
                returns = self._returns(reward, first, alive).flatten()[rows] if rewards else None
                if alive is None or alive.any():
                    prepare.observe(tuple(leaf[rows] for leaf in obs))
                    if returns is not None:
                        self.returns.observe(returns)
        for standardizer in standardizers if self._ranks.size > 1 else ():
            standardizer.refresh()
        if rewards:
            # Where every return is alike, the deviation says nothing about their size.
            size = self.returns.variance.sqrt().maximum(0.1 * self.returns.mean.abs())
            self.reward_scale.copy_(torch.where(size > 1e-12, size, 1.0))

    def _returns(self, reward: Tensor, first: Tensor, alive: Tensor | None) -> Tensor:
        carried = self._progress["carried"]
        if carried is None or len(carried) != reward.shape[1]:
            carried = torch.zeros(reward.shape[1], dtype=torch.float64)
        carried = torch.as_tensor(carried).to(reward.device)
        returns = running_returns(reward, first, carried, self._settings[2], alive)
        self._progress["carried"] = returns[-1].clone()
        return returns

    def fit(self, dataset: Dataset) -> None:
        """Take in a dataset's observations, the first time only."""
        if not self._progress["position"]:
            device = self.reward_scale.device
            for obs in dataset.obs_chunks() if self._settings[0].normalized else ():
                self._settings[0].observe(tuple(torch.tensor(x, device=device) for x in obs))
            self._progress["position"] = len(dataset)

    def get_extra_state(self) -> dict[str, Any]:
        return dict(self._progress)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._progress = dict(state)
