"""How a network's output becomes an action. A policy keeps its head as ``policy.rule``.

Each has ``outputs``, the width that it needs from the network; ``forward(output, mask,
noise)``, which is greedy without noise; and ``exploration(count)``, the source of that noise.

Legend: B batch, A action scalars, M values of all the choices, J combinations of them, K atoms or
quantiles.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout
from canter.core.errors import UsageError
from canter.core.masks import MAX_COMBINATIONS
from canter.core.schedules import Rate
from canter.nets.combinations import Combinations
from canter.nets.distributions import (
    Categoricals,
    Gaussian,
    Mixed,
    categoricals,
    masked,
    squashed_sample,
)
from canter.nets.layers import dueling
from canter.nets.pointer import ActionUse
from canter.policies.exploration import ActionNoise, EpsilonGreedy, Exploration, Process, Sampling
from canter.policies.flow import Flow

MAX_ALTERNATIVES = 1000
Misfit = tuple[str, str] | None
"""What a head needs that a space lacks, and what to do, up to the name of another algorithm."""


class Stochastic(nn.Module):
    """Any action space: a Gaussian with a learned deviation, and masked categoricals."""

    def __init__(
        self,
        layout: ActionLayout,
        log_std: float = 0.0,
        process: Process = "gaussian",
        theta: float = 0.15,
    ) -> None:
        super().__init__()
        self.layout = layout
        self.outputs = layout.continuous + sum(layout.choices)
        self._noise = (process, theta)
        if layout.continuous:
            self.log_std = nn.Parameter(torch.full((layout.continuous,), log_std))
        elif process != "gaussian":
            raise UsageError(
                f"noise_process is for continuous actions, but the env's are {layout.space}. "
                "Leave it out."
            )

    @staticmethod
    def misfit(layout: ActionLayout) -> Misfit:
        return None

    def distribution(self, output: Tensor, mask: Tensor | None) -> Any:
        """A ``Gaussian``, ``Categoricals`` or ``Mixed``, from an output or from its ``frozen``."""
        continuous, choices = self.layout.continuous, self.layout.choices
        if not continuous:
            return categoricals(output, choices, mask)
        log_std: Tensor = self.log_std
        if output.shape[1] > self.outputs:
            output, log_std = output.tensor_split([self.outputs], 1)
        if not choices:
            return Gaussian(output, log_std)
        mean, logits = output.tensor_split([continuous], 1)
        return Mixed(Gaussian(mean, log_std), categoricals(logits, choices, mask))

    def frozen(self, output: Tensor) -> Tensor:
        """The output with today's deviations after it: all of a distribution, to keep."""
        if not self.layout.continuous:
            return output
        return torch.cat([output, self.log_std.expand(len(output), -1)], 1)

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.distribution(output, mask).choose(noise)

    def exploration(self, count: int) -> Exploration:
        return Sampling(count, self.layout.continuous, sum(self.layout.choices), *self._noise)


def _needs_bounded_actions(layout: ActionLayout) -> Misfit:
    if layout.choices:
        return "continuous actions", "Use"
    return _needs_a_bounded_part(layout)


def _needs_a_bounded_part(layout: ActionLayout) -> Misfit:
    if not layout.continuous:
        return "continuous actions", "Use"
    if not layout.scaled[: layout.continuous].all():
        return (
            "bounded actions",
            "Set a simulator's action_limit, give the Box finite bounds, or use",
        )
    if sum(layout.choices) > MAX_ALTERNATIVES:
        return f"at most {MAX_ALTERNATIVES:,} values in all its discrete choices", "Use"
    return None


def _needs_discrete_actions(layout: ActionLayout) -> Misfit:
    if layout.continuous:
        return "discrete actions", "Use"
    if math.prod(layout.choices) > MAX_COMBINATIONS:
        return f"at most {MAX_COMBINATIONS:,} combinations of actions", "Use"
    return None


class Squashed(nn.Module):
    """Bounded continuous actions: ``tanh`` of a Gaussian whose deviation the network gives."""

    misfit = staticmethod(_needs_bounded_actions)

    def __init__(
        self, layout: ActionLayout, process: Process = "gaussian", theta: float = 0.15
    ) -> None:
        super().__init__()
        self.outputs = 2 * layout.size
        self._size, self._noise = layout.continuous, (process, theta)

    def draw(self, rng: np.random.Generator, *shape: int) -> Any:
        """Noise for ``sample``, with those leading axes."""
        return rng.standard_normal((*shape, self._size), np.float32)

    def obeying(self, noise: Tensor, mask: Tensor | None) -> Tensor:
        """That noise, such that it draws only legal actions."""
        return noise

    def gaussian(self, output: Tensor) -> Gaussian:
        mean, log_std = output.chunk(2, 1)
        return Gaussian(mean, log_std.clamp(-20, 2))

    def sample(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action [B, A] and its log-density [B]."""
        return squashed_sample(self.gaussian(output), noise)

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.gaussian(output).choose(noise).tanh()

    def exploration(self, count: int) -> Exploration:
        return Exploration(count, self._size, *self._noise)


class Hybrid(Squashed):
    """Mixed actions: ``Squashed``'s outputs, and then the logits of each choice.

    Its noise is the normals, and then a Gumbel for each value. Once it is ``obeying``, the mask
    follows. Choices that are ``dependent`` have their combinations for alternatives, so M is J.
    """

    misfit = staticmethod(_needs_a_bounded_part)
    columns: Tensor  # [M, 1, A] true at the choices that each alternative sets
    values: Tensor  # [M, 1, 1 or A]

    def __init__(
        self,
        layout: ActionLayout,
        process: Process = "gaussian",
        theta: float = 0.15,
        dependent: bool = False,
    ) -> None:
        super().__init__(layout, process, theta)
        self._choices, self._dependent = layout.choices, dependent
        self.outputs = 2 * self._size + sum(layout.choices)
        pairs = [(i, k) for i, count in enumerate(layout.choices, self._size) for k in range(count)]
        column, values = torch.tensor(pairs).T[:, :, None, None]
        columns = column == torch.arange(layout.size)
        if dependent:
            if math.prod(layout.choices) > MAX_ALTERNATIVES:
                raise UsageError(
                    f"where one choice depends on another, SAC takes at most {MAX_ALTERNATIVES:,} "
                    f"combinations, and {layout.space} has more. Use PPO."
                )
            values = nn.functional.pad(Combinations(layout.choices).table, (self._size, 0))[:, None]
            columns = (torch.arange(layout.size) >= self._size).expand_as(values).clone()
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("values", values.float(), persistent=False)

    def draw(self, rng: np.random.Generator, *shape: int) -> Any:
        gumbels = rng.gumbel(size=(*shape, sum(self._choices))).astype(np.float32)
        return np.concatenate([super().draw(rng, *shape), gumbels], -1)

    def obeying(self, noise: Tensor, mask: Tensor | None) -> Tensor:
        return noise if mask is None else torch.cat([noise, mask.float()], 1)

    def _parts(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        normals, gumbels, mask = noise.tensor_split([self._size, self.outputs - self._size], 1)
        return normals, gumbels, mask > 0 if mask.shape[1] else None

    def gaussian(self, output: Tensor) -> Gaussian:
        return super().gaussian(output[:, : 2 * self._size])

    def _categoricals(self, output: Tensor, mask: Tensor | None) -> Categoricals:
        return categoricals(output[:, 2 * self._size :], self._choices, mask)

    def sample(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action [B, A], and [B, 2]: the continuous log-density, and the choices' mean one."""
        normals, gumbels, mask = self._parts(noise)
        continuous, log_prob = super().sample(output, normals)
        choices = self._categoricals(output, mask)
        action = torch.cat([continuous, choices.choose(gumbels)], 1)
        return action, torch.stack([log_prob, -choices.entropy()], 1)

    def choice_probs(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The chance [B, M] of each alternative, and the entropy [B] of a policy with no liking."""
        mask = self._parts(noise)[2]
        probs = self._categoricals(output, mask).log_probs.exp()
        counts = [len(self.values)] if self._dependent else self._choices
        flat = torch.cat([probs[:, group, :count] for group, count in enumerate(counts)], 1)
        return flat, self._categoricals(torch.zeros_like(output), mask).entropy()

    def alternatives(self, action: Tensor) -> Tensor:
        """[M, B, A] The action with each alternative in turn in its place."""
        return torch.where(self.columns, self.values, action)

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        normals, gumbels = (None, None) if noise is None else noise.tensor_split([self._size], 1)
        continuous = super().forward(output, None, normals)
        return torch.cat([continuous, self._categoricals(output, mask).choose(gumbels)], 1)

    def exploration(self, count: int) -> Exploration:
        return Sampling(count, self._size, sum(self._choices), *self._noise)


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


class Greedy(Combinations):
    """Discrete actions: the largest of J Q-values, one for each combination of the choices."""

    misfit = staticmethod(_needs_discrete_actions)

    def __init__(self, layout: ActionLayout, epsilon: Rate = 0.0, dueling: bool = False) -> None:
        super().__init__(layout.choices)
        self.actions = len(self.table)
        self.outputs = self.actions + dueling
        self._settings = (epsilon, dueling)

    @property
    def use(self) -> ActionUse:
        each = self.outputs // (self.actions + self._settings[1])
        return ActionUse("combinations", self.choices, each)

    def q_values(self, output: Tensor) -> Tensor:
        """[B, J]."""
        return dueling(output) if self._settings[1] else output

    def by_action(self, output: Tensor) -> Tensor:
        """An output of K numbers for each action, as [B, J, K]."""
        numbers = output.unflatten(1, (self.actions + self._settings[1], -1))
        return dueling(numbers) if self._settings[1] else numbers

    def best(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """The column [B, 1] of the largest legal score."""
        return masked(scores, self.legal(mask)).argmax(1, keepdim=True)

    def forward(self, output: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        scores = self.q_values(output)
        if noise is not None:
            scores = torch.where(noise.bool(), noise, scores)
        return self.action(self.best(scores, mask))

    def exploration(self, count: int) -> Exploration:
        return EpsilonGreedy(count, self.actions, self._settings[0])


class Quantiles(Greedy):
    """Greedy in the mean of K quantiles of each action's return."""

    def __init__(self, layout: ActionLayout, count: int, **settings: Any) -> None:
        super().__init__(layout, **settings)
        self.outputs *= count

    def q_values(self, output: Tensor) -> Tensor:
        return self.by_action(output).mean(2)


class Atoms(Greedy):
    """Greedy in the mean of each action's distribution over K even returns, given as logits."""

    support: Tensor

    def __init__(
        self, layout: ActionLayout, count: int, low: float, high: float, **settings: Any
    ) -> None:
        super().__init__(layout, **settings)
        self.outputs *= count
        self.register_buffer("support", torch.linspace(low, high, count), persistent=False)

    def q_values(self, output: Tensor) -> Tensor:
        return (self.by_action(output).softmax(2) * self.support).sum(2)


def use_of(head: Any, layout: ActionLayout) -> ActionUse:
    """How its outputs follow the action's choices."""
    return head.use if isinstance(head, Greedy) else ActionUse("values", layout.choices)


def of_action(numbers: Tensor, index: Tensor) -> Tensor:
    """From [B, J, K], the numbers [B, K] of the actions ``index`` [B, 1]."""
    return numbers.gather(1, index[:, :, None].expand(-1, 1, numbers.shape[2])).squeeze(1)


HEADS: dict[str, Any] = {
    head.__name__: head
    for head in (Stochastic, Squashed, Hybrid, Deterministic, Greedy, Quantiles, Atoms, Flow)
}


def check_fit(algorithm: Any, head: Any, layout: ActionLayout) -> None:
    """Refuse actions that ``head`` cannot give, and name the algorithms that can."""
    if misfit := head.misfit(layout):
        offline = algorithm.needs.offline
        others = "BC" if offline else "PPO"
        if not Greedy.misfit(layout):
            others = "CQL or BC" if offline else "DQN or PPO"
        elif not Squashed.misfit(layout) and not offline:
            others = "SAC, TD3 or PPO"
        elif not Hybrid.misfit(layout) and not offline:
            others = "SAC or PPO"
        raise UsageError(
            f"{type(algorithm).__name__} needs {misfit[0]}, but the env's are {layout.space}. "
            f"{misfit[1]} {others}."
        )
