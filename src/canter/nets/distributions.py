"""Action distributions as plain tensor code. Noise is always passed in.

Legend: B batch, C continuous scalars, G discrete scalars, M values of all the choices, J
combinations of them.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from canter.core.masks import combinations_in

ILLEGAL = -1e30
"""Finite, so that an illegal action's zero probability times its logarithm is still zero."""
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, ILLEGAL)


class Gaussian:
    """Independent normals: ``mean`` [B, C], and ``log_std`` [C] or [B, C]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def choose(self, noise: Tensor | None = None) -> Tensor:
        """The mode, or a sample from standard normal noise [B, C]."""
        return self.mean if noise is None else self.mean + self.log_std.exp() * noise

    def log_prob(self, action: Tensor) -> Tensor:
        deviation = (action - self.mean) * (-self.log_std).exp()
        return (-0.5 * deviation.square() - (self.log_std + _HALF_LOG_2PI)).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_2PI)).sum(-1).expand(len(self.mean))

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self ‖ other), [B]."""
        shift, log_ratio = self.mean - other.mean, self.log_std - other.log_std
        spread = (2 * log_ratio).exp() + (shift * (-other.log_std).exp()).square()
        return (0.5 * (spread - 1) - log_ratio).sum(1)


class Categoricals:
    """G independent choices, from logits [B, M]."""

    def __init__(self, logits: Tensor, choices: Sequence[int], mask: Tensor | None = None) -> None:
        self.choices = choices
        self.logits = masked(logits, mask)

    def _by_group(self, scores: Tensor) -> Tensor:
        """[B, M] to [B, G, most choices], padded with illegal entries."""
        most = max(self.choices)
        if min(self.choices) == most:
            return scores.reshape(-1, len(self.choices), most)
        groups = scores.split(list(self.choices), 1)
        padded = [functional.pad(g, (0, most - g.shape[1]), value=ILLEGAL) for g in groups]
        return torch.stack(padded, 1)

    def choose(self, noise: Tensor | None = None) -> Tensor:
        """The mode [B, G], or a sample from Gumbel noise [B, M]."""
        scores = self.logits if noise is None else self.logits + noise
        return self._by_group(scores).argmax(2).float()

    @functools.cached_property
    def log_probs(self) -> Tensor:
        return self._by_group(self.logits).log_softmax(2)

    @functools.cached_property
    def joint_log_probs(self) -> Tensor:
        """[B, J]."""
        total = self.log_probs[:, 0, : self.choices[0]]
        for group, count in enumerate(self.choices[1:], 1):
            total = (total[:, :, None] + self.log_probs[:, group, None, :count]).flatten(1)
        return total

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(2, action.long()[:, :, None]).sum((1, 2))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((1, 2))

    def kl(self, other: "Categoricals") -> Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum((1, 2))


class Ordered(Categoricals):
    """G choices made in turn, each among the values that still lead to a ``legal`` combination.

    ``legal`` is [B, J].
    """

    def __init__(self, logits: Tensor, choices: Sequence[int], legal: Tensor) -> None:
        self.logits, self.choices, self._legal = logits, choices, legal

    def choose(self, noise: Tensor | None = None) -> Tensor:
        scores = self.logits if noise is None else self.logits + noise
        left, values = self._legal, []
        for count, own in zip(self.choices, scores.split(list(self.choices), 1), strict=True):
            left = left.unflatten(1, (count, -1))
            value = masked(own, left.any(2)).argmax(1, keepdim=True)
            is_chosen = value == torch.arange(count, device=value.device)
            left = (left & is_chosen[:, :, None]).any(1)
            values.append(value)
        return torch.cat(values, 1).float()

    @functools.cached_property
    def joint_log_probs(self) -> Tensor:
        total = torch.zeros_like(self.logits[:, :1])
        for count, own in zip(self.choices, self.logits.split(list(self.choices), 1), strict=True):
            allowed = self._legal.unflatten(1, (total.shape[1], count, -1)).any(3)
            total = (total[:, :, None] + masked(own[:, None], allowed).log_softmax(2)).flatten(1)
        return total

    @functools.cached_property
    def log_probs(self) -> Tensor:
        """[B, 1, J]: as of one choice among all the combinations."""
        return self.joint_log_probs[:, None]

    def log_prob(self, action: Tensor) -> Tensor:
        index = action[:, :1]
        for column, count in enumerate(self.choices[1:], 1):
            index = index * count + action[:, column, None]
        return super().log_prob(index)


def categoricals(logits: Tensor, choices: Sequence[int], mask: Tensor | None) -> Categoricals:
    """Under a flat mask of either kind."""
    legal = combinations_in(mask, choices)
    return Categoricals(logits, choices, mask) if legal is None else Ordered(logits, choices, legal)


class Mixed:
    """A Gaussian over the first C scalars of an action, and categoricals over the rest."""

    def __init__(self, gaussian: Gaussian, categoricals: Categoricals) -> None:
        self.gaussian = gaussian
        self.categoricals = categoricals
        self._split = gaussian.mean.shape[1]

    def choose(self, noise: Tensor | None = None) -> Tensor:
        normal, gumbel = (None, None) if noise is None else noise.tensor_split([self._split], 1)
        return torch.cat([self.gaussian.choose(normal), self.categoricals.choose(gumbel)], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        continuous, discrete = action.tensor_split([self._split], 1)
        return self.gaussian.log_prob(continuous) + self.categoricals.log_prob(discrete)

    def entropy(self) -> Tensor:
        return self.gaussian.entropy() + self.categoricals.entropy()

    def kl(self, other: "Mixed") -> Tensor:
        return self.gaussian.kl(other.gaussian) + self.categoricals.kl(other.categoricals)


def squashed_sample(gaussian: Gaussian, noise: Tensor) -> tuple[Tensor, Tensor]:
    """``tanh`` of a sample [B, C], and its log-density [B] (Haarnoja et al., 2018, appendix C)."""
    sample = gaussian.choose(noise)
    log_density = -0.5 * noise.square() - gaussian.log_std - _HALF_LOG_2PI
    # log(1 - tanh(x) ** 2), in a form that stays finite where tanh saturates
    log_slope = 2 * (math.log(2) - sample - functional.softplus(-2 * sample))
    return sample.tanh(), (log_density - log_slope).sum(1)
