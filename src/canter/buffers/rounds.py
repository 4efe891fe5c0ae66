"""One on-policy round, as tensors. Legend: T time, N envs, F breaks, S recurrent state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from canter.core.batches import Batch, Extras
from canter.core.spaces import Leaves
from canter.engine.precision import using_precision
from canter.ops.returns import generalized_advantages

_CHUNK_SCALARS = 2**23
_GPU_CHUNK_SCALARS = 2**26


@dataclass(frozen=True)
class Rollout:
    """A round as tensors."""

    obs: Leaves  # [T * N, ...]
    action: Tensor  # [T * N, A]
    mask: Tensor | None  # [T * N, M]
    reward: Tensor  # [T, N]
    env_reward: Tensor  # [T, N] the same, unless a learner has relabeled that
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]
    first: Tensor  # [T, N] whether the step began an episode
    alive: Tensor  # [T, N] false where nothing acted
    state: Tensor | None  # [T * N, S] before each step
    final_obs: Leaves  # [N + F, ...] what followed the last row, then each episode's end or pause
    final_mask: Tensor | None  # [N + F, M]
    final_state: Tensor | None  # [N + F, S]
    final_at: Tensor  # [F] the steps, in T * N, after which those ends and pauses came
    extras: dict[str, Tensor]  # [T, N] each
    log_prob: Tensor | None = None  # [T * N] of each action, where an older policy chose them
    added: Mapping[str, Any] = field(default_factory=dict)  # more for the batches, [T * N, ...]
    mirrors: tuple[dict[str, Any], ...] = ()  # the columns that differ in each mirror image

    @property
    def columns(self) -> dict[str, Any]:
        """What losses read, for ``Minibatches.load``."""
        columns = {"obs": self.obs, "action": self.action, "mask": self.mask, **self.added}
        columns |= {"mirrors": self.mirrors} if self.mirrors else {}
        if self.state is not None:
            by_time = {"first": self.first, "env_reward": self.env_reward}
            columns |= {"state": self.state, **{k: x.flatten() for k, x in by_time.items()}}
        return {**columns, "extras": {k: x.flatten() for k, x in self.extras.items()}}

    def transitions(self, gamma: float) -> Batch:
        """Every row, also where nothing acted."""
        return Batch(
            self.columns,
            reward=self.reward.flatten(),
            next_obs=tuple(map(self._following, self.obs, self.final_obs)),
            discount=gamma * ~self.terminated.flatten(),
            first=self.first.flatten(),
            alive=self.alive.flatten(),
        )

    def labeled(self, columns: Mapping[str, Tensor]) -> "Rollout":
        """With these columns [T * N] as its extras, or under that name as its reward."""
        extras = {name: x.view_as(self.reward) for name, x in columns.items()}
        reward = extras.pop("reward", self.reward)
        return replace(self, reward=reward, extras=Extras(self.extras | extras))

    def map(self, function: Callable[..., Tensor], obs: Leaves, *others: Tensor | None) -> Tensor:
        """``function(obs, *others)`` over many rows, in chunks that bound the memory taken."""
        scalars = _GPU_CHUNK_SCALARS if obs[0].is_cuda else _CHUNK_SCALARS
        chunk = max(scalars // max(sum(leaf[0].numel() for leaf in obs), 256), 1)
        results = []
        with using_precision("float32", obs[0].device):  # cuDNN's own default is TF32
            for start in range(0, len(obs[0]), chunk):
                rows = slice(start, start + chunk)
                rest = [None if other is None else other[rows] for other in others]
                results.append(function(tuple(leaf[rows].clone() for leaf in obs), *rest))
        return torch.cat(results)

    def values(self, critic: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        """``critic(obs, mask, state)`` at each obs and each next_obs, both [T, N].

        It is called on the round's rows in their order, and then on the final observations.
        """
        value = self.map(critic, self.obs, self.mask, self.state)
        final = self.map(critic, self.final_obs, self.final_mask, self.final_state)
        return value.view_as(self.reward), self._following(value, final).view_as(self.reward)

    def _following(self, rows: Tensor, final: Tensor) -> Tensor:
        """From something at each obs and each final_obs, the same at each next_obs."""
        n_envs = self.reward.shape[1]
        following = torch.cat([rows[n_envs:], final[:n_envs]])
        following[self.final_at] = final[n_envs:]
        return following

    def advantages(
        self, reward: Tensor, value: Tensor, next_value: Tensor, gamma: float, gae_lambda: float
    ) -> Tensor:
        """GAE over [T, N]. It runs across the rows that are not alive."""
        ends, alive = (self.terminated, self.truncated), None
        if not self.alive.all():  # an episode may also end while its row is idle
            ends, alive = (ends[0], ends[1] | self.first.roll(-1, 0)), self.alive
        return generalized_advantages(reward, value, next_value, *ends, gamma, gae_lambda, alive)
