"""Running statistics of observations and returns. Only a learner's update moves them."""

from typing import Any

import torch
from torch import Tensor, nn

from canter.core.specs import Leaves, Space
from canter.data.datasets import Dataset
from canter.data.replay import ReplayBuffer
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
        self.count += len(batch)
        share, shift = len(batch) / self.count, mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())
        self.mean.add_(share * shift)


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
        self.returns = Moments()
        self.register_buffer("reward_scale", torch.ones(()))
        self._progress: dict[str, Any] = {"carried": None, "position": 0}

    @classmethod
    def of(cls, policy: Any, options: Any) -> "Normalization":
        """As an online algorithm's ``options`` ask."""
        return cls(policy.prepare, options.normalize_reward, options.gamma)

    def scale(self, reward: Tensor) -> Tensor:
        return reward / self.reward_scale if self._settings[1] else reward

    def in_env_units(self, value: Tensor) -> float:
        return float(value * self.reward_scale if self._settings[1] else value)

    def observe(
        self, obs: Leaves, reward: Tensor, first: Tensor, alive: Tensor | None = None
    ) -> None:
        """Take in consecutive steps: ``obs`` [T * N, ...], and the others [T, N]."""
        prepare, rewards, gamma = self._settings
        if not (rewards or prepare.normalized):
            return
        if alive is not None and not alive.any():
            return
        rows: Any = slice(None) if alive is None or alive.all() else alive.flatten()
        prepare.observe(tuple(leaf[rows] for leaf in obs))
        if not rewards:
            return
        carried = self._progress["carried"]
        if carried is None or len(carried) != reward.shape[1]:
            carried = torch.zeros(reward.shape[1], dtype=torch.float64)
        carried = torch.as_tensor(carried).to(reward.device)
        returns = running_returns(reward, first, carried, gamma, alive)
        self._progress["carried"] = returns[-1].clone()
        self.returns.observe(returns.flatten()[rows])
        # Where every return is alike, the deviation says nothing about their size.
        size = self.returns.variance.sqrt().maximum(0.1 * self.returns.mean.abs())
        self.reward_scale.copy_(torch.where(size > 1e-12, size, 1.0))

    def follow(self, replay: ReplayBuffer) -> None:
        """Take in what a replay buffer has gained since the last time."""
        prepare, rewards, _ = self._settings
        if not (rewards or prepare.normalized):
            return
        position = self._progress["position"]
        if position == 0 or replay.added - position >= REFRESH_STEPS:
            for steps in replay.since(position):
                self.observe(*steps)
            self._progress["position"] = replay.added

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
