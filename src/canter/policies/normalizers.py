"""Keeps a learner's statistics current. Only its update moves them."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from canter.buffers.replay import Chunk, ReplayBuffer
from canter.buffers.rounds import Rollout
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.spaces import Leaves
from canter.datasets.dataset import Dataset
from canter.engine.distributed.ranks import Ranks
from canter.nets.preparation import Preparation
from canter.nets.statistics import Moments
from canter.ops.returns import running_returns

REFRESH_STEPS = 256
"""Off-policy, the statistics take in new transitions once there are this many."""
HEADROOM = 1.25
"""How far a bounded critic's range reaches beyond the largest return so far."""
ROOM_FOR_MORE = 3.0


class Normalization(nn.Module):
    """Keeps a policy's observation statistics current, and scales rewards for its learner.

    Rewards are divided by one number, and never shifted or clipped, so the best policy is unchanged
    and values convert back exactly. By ``reward_scaling``, it is the deviation of the discounted
    return so far in each episode, or the root mean square of a step's reward.
    """

    reward_scale: Tensor

    def __init__(self, prepare: Preparation, options: Any) -> None:
        super().__init__()
        self._prepare = (prepare,)  # in a tuple, so that it is not a submodule
        self._scales = getattr(options, "normalize_reward", False)
        self._by_return = getattr(options, "reward_scaling", "step") == "return"
        self._gamma = getattr(options, "gamma", 0.0)
        self._in_use, self._ranks = bool(self._scales or prepare.scalers()), Ranks.current()
        self._limits: tuple[float, float] | None = None
        self._valued: list[Any] = []
        self._share_of_env: float | None = None
        self._held = [False]
        self.returns = Moments()
        """Of returns, or of single rewards."""
        self.register_buffer("reward_scale", torch.ones(()))
        self._progress: dict[str, Any] = {"carried": None, "position": 0}

    @classmethod
    def of(cls, policy: Any, options: Any) -> "Normalization":
        """As an algorithm's ``options`` ask. Without ``normalize_reward``, it scales no reward."""
        return cls(policy.prepare, options)

    def preserve(self, *parts: nn.Module) -> None:
        """When the reward scale moves, rescale these critics and targets to keep their values.

        Otherwise a first large reward would inflate all that they have learned (van Hasselt et
        al., 2016). It tells the outermost modules that have ``rescale(factor)``.
        """
        for part in parts:
            if hasattr(part, "rescale"):
                self._valued.append(part)
            else:
                self.preserve(*part.children())

    def keep_within(self, low: float, high: float) -> None:
        """Scale rewards down further where returns would otherwise leave this range."""
        self._limits = (low, high)

    def go_by_env(self, is_paid: bool, has_more: bool) -> None:
        """Take the scale from the env's own rewards alone, or unless it ``is_paid``, from none.

        Where the learner ``has_more`` to collect than those, a bounded critic leaves room for that.
        """
        self._share_of_env = float(is_paid)
        if self._limits and has_more:
            self._limits = self._limits[0] / ROOM_FOR_MORE, self._limits[1] / ROOM_FOR_MORE

    def usual_step(self, gamma: float) -> float:
        """The size of a steady reward that the learner's defaults suit, with no scaling."""
        return 2 * max(1 - gamma, 0.01) if self._by_return or self._limits else 1.0

    def hold(self, is_held: bool) -> None:
        """While they are held, the statistics of observations stay as they are."""
        self._held[0] = is_held

    @property
    def pace(self) -> float | None:
        """The weight of new observations, if a learner has set one to go with its own steps' size.

        A good policy keeps to few states. As their spread shrinks, every other state reads as more
        extreme, which changes the policy as surely as a gradient step does.
        """
        return self._progress.get("pace")

    @pace.setter
    def pace(self, share: float) -> None:
        self._progress["pace"] = share

    @torch.no_grad()
    def take_over_values(self) -> None:
        """The critics and these statistics are another learner's, whose unit may differ."""
        self._progress["inherited"] = True
        if not self._scales:
            self._rescale(1.0, True)

    def scale(self, reward: Tensor) -> Tensor:
        return reward / self.reward_scale if self._scales else reward

    def unscale(self, value: Tensor) -> Tensor:
        return value * self.reward_scale if self._scales else value

    def in_env_units(self, value: Tensor) -> float:
        return float(self.unscale(value))

    def follow(self, data: Rollout | ReplayBuffer) -> None:
        """Take in a round, or what a replay buffer has gained since the last time."""
        if isinstance(data, Rollout):
            flags = data.first, data.alive, data.terminated
            steps = Chunk(data.obs, data.reward, *flags, data.env_reward)
            self._take([steps], mirrored=[image["obs"] for image in data.mirrors])
        elif self.is_due(data):
            if data.kept is not None and not self._progress["position"]:
                self._take(data.kept.since(0))
            self._take(data.since(self._progress["position"]))
            self._progress["position"] = data.added

    def is_due(self, replay: ReplayBuffer) -> bool:
        position = self._progress["position"]
        return self._in_use and (position == 0 or replay.added - position >= REFRESH_STEPS)

    def fit(self, dataset: Dataset) -> None:
        """Take in a dataset, the first time only."""
        if self._progress["position"]:
            return
        device, (prepare,) = self.reward_scale.device, self._prepare
        for obs in dataset.obs_chunks() if prepare.normalized else ():
            prepare.observe(tuple(torch.tensor(x, device=device) for x in obs))
        if prepare.feedback and prepare.feedback.has_reward:
            if dataset.reward is None:
                raise UsageError(
                    "the memory is to see rewards, and the data has none. Add them, or take reward "
                    "out of memory_inputs."
                )
            prepare.feedback.observe(torch.tensor(dataset.reward, device=device))
        if self._scales:
            dataset.require_transitions()
            had_size = self._has_unit()
            reward = torch.tensor(dataset.reward, device=device)
            self.returns.observe(reward.sign() if dataset.spec.clip_reward else reward)
            self._rescale(self._size(), had_size)
        self._progress["position"] = len(dataset)

    def include(self, batch: Batch) -> None:
        """Take in transitions that no env gave, such as relabelled ones, each as an episode."""
        each = torch.ones_like(batch.reward[None], dtype=torch.bool)
        reward, terminated = batch.reward[None], batch.discount[None] == 0
        self._take([Chunk(batch.obs, reward, each, each, terminated, reward)], False)

    def _take(
        self, chunks: Iterable[Chunk], consecutive: bool = True, mirrored: Sequence[Leaves] = ()
    ) -> None:
        if not self._in_use:
            return
        (prepare,), had_size = self._prepare, self._has_unit()
        with ExitStack() as stack:
            if self._ranks.size > 1:
                shared: Any = prepare.scalers()
                for statistics in shared + [self.returns] * self._scales:
                    stack.enter_context(statistics.shared_by(self._ranks))
            for steps in chunks:
                if self._share_of_env is not None:
                    steps = steps._replace(reward=self._share_of_env * steps.env_reward)
                alive = steps.alive
                rows: Any = slice(None) if alive.all() else alive.flatten()
                returns = steps.reward
                if self._scales and self._by_return and consecutive:
                    returns = self._returns(steps)
                if alive.any():
                    for obs in () if self._held[0] else (steps.obs, *mirrored):
                        prepare.observe(tuple(leaf[rows] for leaf in obs), self.pace or 1.0)
                    if prepare.feedback and not self._held[0]:
                        prepare.feedback.observe(steps.env_reward.flatten()[rows])
                    if self._scales:
                        self.returns.observe(returns.flatten()[rows])
                    if self._scales and self._limits:
                        self._note_extremes(returns[alive], steps)
        if self._scales:
            self._rescale(max(self._size(), self._size_that_fits()), had_size)

    def _has_unit(self) -> bool:
        """Whether the critics' outputs are in units of ``reward_scale``, or as yet in none."""
        return self._progress.get("inherited", False) or self._size() > 0

    def _size(self) -> float:
        """The unit of reward that the statistics give, or 0 while every reward has been 0."""
        return self.returns.spread() if self._by_return else self.returns.root_mean_square()

    @torch.no_grad()
    def _rescale(self, size: float, had_size: bool) -> None:
        if size < torch.finfo(torch.float32).tiny:
            return
        before = float(self.reward_scale)
        self.reward_scale.fill_(size)
        if had_size and (factor := before / float(self.reward_scale)) != 1:
            for part in self._valued:
                part.rescale(factor)

    def _returns(self, steps: Chunk) -> Tensor:
        carried, reward = self._progress["carried"], steps.reward
        if carried is None or len(carried) != reward.shape[1]:
            carried = torch.zeros(reward.shape[1], dtype=torch.float64)
        carried = torch.as_tensor(carried).to(reward.device)
        returns = running_returns(reward, steps.first, carried, self._gamma, steps.alive)
        self._progress["carried"] = returns[-1].clone()
        return returns

    def _note_extremes(self, returns: Tensor, steps: Chunk) -> None:
        reward, ended = steps.reward[steps.alive].double(), steps.terminated[steps.alive]
        both = torch.cat([returns.double(), reward])
        low, high, *totals = self._progress.get("extremes", [0.0] * 5)
        sums = (len(reward), float(reward.sum()), float(ended.sum()))
        self._progress["extremes"] = [
            *(min(low, float(both.min())), max(high, float(both.max()))),
            *(total + more for total, more in zip(totals, sums, strict=True)),
        ]

    def _size_that_fits(self) -> float:
        if not self._limits:
            return 0.0
        low, high, count, paid, ends = self._progress.get("extremes", [0.0] * 5)
        # Values run on past a time limit, and so can exceed every return that was seen.
        stops = count - self._gamma * (count - ends)
        usual = 2 * paid / stops if stops else 0.0
        reach = min(HEADROOM * low, usual), max(HEADROOM * high, usual)
        size = max(x / limit if limit else 0 for x, limit in zip(reach, self._limits, strict=True))
        return max(self._ranks.gather(size))

    def get_extra_state(self) -> dict[str, Any]:
        return dict(self._progress)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._progress = dict(state)
