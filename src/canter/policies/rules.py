"""How a network's output becomes an action.

Each rule has ``outputs``, the width that it needs from the network; ``forward(output, mask,
noise)``, which is greedy without noise; and ``exploration(count)``, the source of that noise.
"""

import itertools
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout
from canter.core.errors import UsageError
from canter.core.schedules import Rate
from canter.nets.distributions import Categoricals, Gaussian, Mixed, masked, squashed_sample
from canter.nets.layers import dueling
from canter.policies.exploration import ActionNoise, EpsilonGreedy, Exploration, Process, Sampling

MAX_COMBINATIONS = 100_000


class Stochastic(nn.Module):
    """Any action space: a Gaussian with a learned deviation, and masked categoricals."""

    def __init__(self, layout: ActionLayout, log_std: float = 0.0) -> None:
        super().__init__()
        self.layout = layout
        self.outputs = layout.continuous + sum(layout.choices)
        if layout.continuous:
            self.log_std = nn.Parameter(torch.full((layout.continuous,), log_std))

    @staticmethod
    def misfit(layout: ActionLayout) -> str | None:
        return None

    def distribution(self, output: Tensor, mask: Tensor | None) -> Gaussian | Categoricals | Mixed:
        continuous, choices = self.layout.continuous, self.layout.choices
        if not choices:
            return Gaussian(output, self.log_std)
        if not continuous:
            return Categoricals(output, choices, mask)
        mean, logits = output.tensor_split([continuous], 1)
        return Mixed(Gaussian(mean, self.log_std), Categoricals(logits, choices, mask))

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.distribution(output, mask).choose(noise)

    def exploration(self, count: int) -> Exploration:
        return Sampling(count, self.layout.continuous, sum(self.layout.choices))


def _needs_bounded_actions(layout: ActionLayout) -> str | None:
    if layout.choices:
        other = "PPO" if layout.continuous else "DQN or PPO"
        return f"needs continuous actions, but the env's are {layout.space}. Use {other}."
    if not layout.scaled.all():
        return (
            f"needs bounded actions, but the env's are {layout.space}. Give the Box finite bounds, "
            "or use PPO."
        )
    return None


class Squashed(nn.Module):
    """Bounded continuous actions: ``tanh`` of a Gaussian whose deviation the network gives."""

    misfit = staticmethod(_needs_bounded_actions)

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        self.outputs = 2 * layout.size

    def gaussian(self, output: Tensor) -> Gaussian:
        mean, log_std = output.chunk(2, 1)
        return Gaussian(mean, log_std.clamp(-20, 2))

    def sample(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action [B, A] and its log-density [B]."""
        return squashed_sample(self.gaussian(output), noise)

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.gaussian(output).choose(noise).tanh()

    def exploration(self, count: int) -> Exploration:
        return Sampling(count, self.outputs // 2, 0)


class Deterministic(nn.Module):
    """Bounded continuous actions: ``tanh`` of the output, plus noise, clipped to the bounds."""

    misfit = staticmethod(_needs_bounded_actions)

    def __init__(
        self,
        layout: ActionLayout,
        process: Process = "gaussian",
        scale: Rate = 0.1,
        theta: float = 0.15,
    ) -> None:
        super().__init__()
        self.outputs = layout.size
        self._noise = (process, scale, theta)

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return output.tanh() if noise is None else (output.tanh() + noise).clamp(-1, 1)

    def exploration(self, count: int) -> Exploration:
        return ActionNoise(count, self.outputs, *self._noise)


class Greedy(nn.Module):
    """Discrete actions: the largest of J Q-values, one for each combination of the choices."""

    combinations: Tensor  # [J, G]
    mask_columns: Tensor  # [J, G]
    strides: Tensor  # [G]

    def __init__(self, layout: ActionLayout, epsilon: Rate = 0.0, dueling: bool = False) -> None:
        super().__init__()
        choices = layout.choices
        self.actions = math.prod(choices)
        self.outputs = self.actions + dueling
        self._settings = (epsilon, dueling, len(choices) > 1)
        combinations = torch.tensor(list(itertools.product(*map(range, choices))))
        tables = {
            "combinations": combinations.float(),
            "mask_columns": combinations + torch.tensor([0, *itertools.accumulate(choices[:-1])]),
            "strides": torch.tensor([math.prod(choices[g + 1 :]) for g in range(len(choices))]),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    @staticmethod
    def misfit(layout: ActionLayout) -> str | None:
        if layout.continuous:
            other = "PPO" if layout.choices or not layout.scaled.all() else "SAC, TD3 or PPO"
            return f"needs discrete actions, but the env's are {layout.space}. Use {other}."
        if math.prod(layout.choices) > MAX_COMBINATIONS:
            return (
                f"needs a value for each combination of {layout.space}, and there are over "
                f"{MAX_COMBINATIONS:,}. Use PPO."
            )
        return None

    def q_values(self, output: Tensor) -> Tensor:
        return dueling(output) if self._settings[1] else output

    def legal(self, mask: Tensor | None) -> Tensor | None:
        """[B, M] to [B, J]."""
        return mask[:, self.mask_columns].all(2) if mask is not None and self._settings[2] else mask

    def index(self, action: Tensor) -> Tensor:
        """[B, G] to a column of the Q-values, [B, 1]."""
        index = action.long()
        return (index * self.strides).sum(1, keepdim=True) if self._settings[2] else index

    def best(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """The column [B, 1] of the largest legal score."""
        return masked(scores, self.legal(mask)).argmax(1, keepdim=True)

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        scores = self.q_values(output)
        if noise is not None:
            scores = torch.where(noise.bool(), noise, scores)
        best = self.best(scores, mask)
        return self.combinations[best[:, 0]] if self._settings[2] else best.float()

    def exploration(self, count: int) -> Exploration:
        return EpsilonGreedy(count, self.actions, self._settings[0])


RULES: dict[str, Any] = {
    rule.__name__: rule for rule in (Stochastic, Squashed, Deterministic, Greedy)
}


def check_fit(algorithm: object, rule: Any, layout: ActionLayout) -> None:
    if reason := rule.misfit(layout):
        if getattr(algorithm, "family", None) == "offline":
            other = "BC" if layout.continuous else "CQL or BC"
            reason = re.sub(r"([Uu]se) [\w, ]+\.$", rf"\1 {other}.", reason)
        raise UsageError(f"{type(algorithm).__name__} {reason}")
