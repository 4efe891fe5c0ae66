"""What ``policies/exploration.py`` and ``ActionLayout.random`` draw on the host, drawn in a graph.

Legend: N envs, K rows of a block, A action scalars, P parts of a noise that is correlated in time.
"""

import math
from typing import Any

import torch
from torch import Tensor

from canter.core.masks import combinations_in, unravelled
from canter.core.schedules import Clock, Linear
from canter.envs.tensor.dynamics import where
from canter.envs.tensor.rng import Rng
from canter.policies.exploration import ActionNoise, EpsilonGreedy, Exploration, Sampling
from canter.policies.policy import Policy

KINDS = (Exploration, Sampling, EpsilonGreedy, ActionNoise)
Carried = dict[str, Tensor]
_NO_SUMMARY = [math.inf, 0.0, -math.inf, 0.0]


class Noise:
    """For an ``exploration`` of one of the ``KINDS``, whose settings it reads."""

    def __init__(self, exploration: Any, policy: Policy, n_envs: int, rows: int) -> None:
        self._kind, device, layout = type(exploration), policy.device, policy.layout
        self._size, self._gumbels = layout.continuous, sum(layout.choices)
        self._combinations = math.prod(layout.choices)
        self._shares = torch.tensor(exploration.shares[:, 0, 0], device=device).float()  # [P]
        self._name = ""
        self._rate: Any = 0.0
        self.carried: Carried = {}
        """What goes on from step to step."""
        if self._kind is EpsilonGreedy:
            self._name, self._rate = "exploration/epsilon", exploration.epsilon
        if self._kind is ActionNoise:
            self._name, self._rate = "exploration/scale", exploration.scale
            self.carried["summary"] = torch.tensor(_NO_SUMMARY, dtype=torch.float64, device=device)
        if len(self._shares):
            self.carried["parts"] = torch.zeros(
                n_envs, self._size, len(self._shares), device=device
            )
            self.carried["running"] = torch.zeros(n_envs, device=device)
        self.is_scheduled = isinstance(self._rate, Linear)
        self._levels = torch.full(
            (rows,), 0.0 if self.is_scheduled else float(self._rate), device=device
        )
        self._view = self._levels.numpy().data if self._levels.is_cpu else None

    def schedule(self, clock: Clock, count: int, stride: int) -> None:
        """Set the level, ε or the scale, for each step of the coming block."""
        at, view = self._rate.at, self._view
        if count == 1 and view is not None:
            view[0] = at(clock.step, clock.budget)
            return
        levels = [at(clock.step + row * stride, clock.budget) for row in range(count)]
        if view is None:
            self._levels[:count] = torch.tensor(levels)
        else:
            view.obj[:count] = levels  # type: ignore[index]

    def draw(self, rng: Rng, cursor: Tensor, counts: Tensor | None) -> tuple[Tensor, Carried]:
        """The head's noise, and what to carry on. It is only summarised where it ``counts``."""
        level = self._levels.index_select(0, cursor)
        if self._kind is EpsilonGreedy:
            explores = rng.uniform(1) < level
            return (1 + rng.uniform(self._combinations)) * explores, {}
        noise, carried = self._normals(rng)
        if self._kind is Sampling and self._gumbels:
            gumbels = -(-rng.uniform(self._gumbels).clamp(min=2.0**-25).log()).log()
            noise = gumbels if noise is None else torch.cat([noise, gumbels], 1)
        if self._kind is ActionNoise:
            noise, old = noise * level, self.carried["summary"]
            (low, total, high, count), wide = old.unbind(), noise.double()
            new = low.minimum(wide.amin()), total + wide.sum(), high.maximum(wide.amax())
            summary = torch.stack([*new, count + noise.numel()])
            carried["summary"] = summary if counts is None else where(counts, summary, old)
        return noise, carried

    def _normals(self, rng: Rng) -> tuple[Any, Carried]:
        if not (self._size and len(self._shares)):
            return rng.normal(self._size) if self._size else None, {}
        kept = self._shares * self.carried["running"][:, None, None]
        fresh = rng.normal(self._size, len(self._shares))
        parts = kept * self.carried["parts"] + (1 - kept * kept).sqrt() * fresh
        return parts.sum(2) / math.sqrt(len(self._shares)), {"parts": parts}

    def metrics(self, clock: Clock) -> dict[str, float]:
        """Since the last call."""
        metrics = {self._name: clock.read(self._rate)} if self._name else {}
        if (summary := self.carried.get("summary")) is not None:
            low, total, high, count = summary.tolist()
            summary.copy_(torch.tensor(_NO_SUMMARY))
            if count:
                found = {"min": low, "mean": total / count, "max": high}
                metrics |= {f"exploration/noise_{name}": x for name, x in found.items()}
        return metrics


class RandomActions:
    """Uniform over the legal actions, in the policy's units. An unbounded scalar is normal."""

    def __init__(self, policy: Policy) -> None:
        self._layout, self._is_squashed = policy.layout, policy.description.bound == "tanh"
        self._bounded = self._layout.scaled[: self._layout.continuous]
        self._is_bounded = torch.tensor(self._bounded, device=policy.device)

    def draw(self, rng: Rng, mask: Tensor | None) -> Tensor:
        """[N, A]."""
        parts, choices = [], list(self._layout.choices)
        if size := self._layout.continuous:
            values = 2 * rng.uniform(size) - 1
            values = values.clamp(-0.999999, 0.999999).atanh() if self._is_squashed else values
            if not self._bounded.all():
                values = torch.where(self._is_bounded, values, rng.normal(size))
            parts.append(values)
        if mask is None:
            parts += [rng.integers(count, 1).float() for count in choices]
        elif (legal := combinations_in(mask, choices)) is not None:
            drawn = ((1 + rng.uniform(legal.shape[1])) * legal).argmax(1)
            parts.append(unravelled(drawn, choices).float())
        else:
            scores = (1 + rng.uniform(sum(choices))) * mask
            parts += [group.argmax(1, keepdim=True).float() for group in scores.split(choices, 1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
