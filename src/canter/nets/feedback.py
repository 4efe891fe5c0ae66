"""The last action and reward, as a policy's state holds them and as its memory sees them.

Legend: B batch, A action scalars.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout, Bound
from canter.core.specs import EnvSpec
from canter.nets.statistics import CLIP, Standardizer


class Feedback(nn.Module):
    """The end of a state holds ``size`` numbers, which a memory sees as ``width``.

    They are the action in the policy's units, with choices counted from 1, and then the env's own
    reward. So zeros say that nothing has happened yet.
    """

    squashed: Tensor
    limits: Tensor
    columns: Tensor
    codes: Tensor

    def __init__(
        self, inputs: Collection[str], spec: EnvSpec, bound: Bound, normalize: bool
    ) -> None:
        super().__init__()
        layout, self._clips = ActionLayout(spec.action), spec.clip_reward
        self.has_action, self.has_reward = "action" in inputs, "reward" in inputs
        self._continuous = count = layout.continuous
        self.size = layout.size * self.has_action + self.has_reward
        self.width = (count + sum(layout.choices)) * self.has_action + self.has_reward
        scaled = torch.tensor(layout.scaled[:count])
        pairs = [(i, k + 1) for i, n in enumerate(layout.choices, count) for k in range(n)]
        columns, codes = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T.contiguous()
        tables = {"squashed": scaled & (bound == "tanh"), "limits": torch.where(scaled, 1, CLIP)}
        for name, values in (tables | {"columns": columns, "codes": codes.float()}).items():
            self.register_buffer(name, values.clone(), persistent=False)
        self.scaler = None
        if normalize and self.has_reward:
            self.scaler = Standardizer((1,), torch.float32, torch.finfo(torch.float32).eps)

    def of(self, action: Tensor, reward: Tensor | None = None) -> Tensor:
        """[B, size] after ``action`` [B, A] and ``reward`` [B], which is 0 until it is known."""
        parts = []
        if self.has_action:
            parts += [action[:, : self._continuous], action[:, self._continuous :] + 1]
        if self.has_reward:
            paid = torch.zeros_like(action[:, 0]) if reward is None else reward.float()
            parts.append(paid[:, None])
        return torch.cat([part for part in parts if part.shape[1]], 1)

    def forward(self, held: Tensor) -> Tensor:
        """[B, size] to [B, width]."""
        parts = []
        if self.has_action and self._continuous:
            action = held[:, : self._continuous]
            parts.append(
                action.tanh().where(self.squashed, action).clamp(-self.limits, self.limits)
            )
        if self.has_action and len(self.codes):
            parts.append((held[:, self.columns] == self.codes).float())
        if self.has_reward:
            reward = self._as_learned(held[:, -1:])
            parts.append(self.scaler(reward) if self.scaler else reward)
        return torch.cat(parts, 1)

    def observe(self, reward: Tensor) -> None:
        """Take rewards [B] into the statistics."""
        if self.scaler:
            self.scaler.observe(self._as_learned(reward[:, None]))

    def _as_learned(self, reward: Tensor) -> Tensor:
        return reward.sign() if self._clips else reward
