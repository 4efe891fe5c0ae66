"""The policy that a run began with, and how firmly the learner is held to it.

The hold eases while training's episodes do as well as that policy's did, and tightens when they do
worse (Zhao et al., 2022).
"""

import copy

import torch
from torch import Tensor, nn

from canter.core.batches import Batch
from canter.engine import Engine
from canter.policies.policy import Policy
from canter.signals.sizes import Episodes

FIRST, FIRMEST = -0.3, -0.6
"""How far it has faded, where 0 is the weight that ``imitation`` gives and 1 is the end."""
TOLERANCE = 0.05
"""At this shortfall, as a share of the first return, the hold stays as it is."""
USUAL_EASING, FASTEST_EASING, FASTEST_TIGHTENING = 2.0, 3.0, 20.0
"""As multiples of the pace that would fade it in ``imitation_steps``."""
SMOOTHING = 0.02
"""The share of those steps over which returns are averaged."""


class Anchor(nn.Module):
    """Unless it ``guards`` the return, and until an episode ends, it fades at an even pace."""

    faded: Tensor
    record: Tensor

    def __init__(self, policy: Policy, warm_up: int, steps: int, guards: bool) -> None:
        super().__init__()
        self._warm_up, self._steps, self._guards = warm_up, steps, guards
        self.policy = copy.deepcopy(policy).requires_grad_(False)
        self.episodes = Episodes(policy.spec.n_envs)
        self.register_buffer("faded", torch.tensor(FIRST))
        self.register_buffer("record", torch.zeros(4, dtype=torch.float64))

    def follow(self, steps: Batch, engine: Engine) -> None:
        """Take in new steps, in their order."""
        first, counted, recent, then = self.record.tolist()
        mean, count = self.episodes(steps.reward, steps["first"], engine.ranks)
        now, pace = engine.clock.step, USUAL_EASING
        if not count and (now <= self._warm_up or (counted and self._guards)):
            return
        passed = (now - then) / self._steps
        if count and self._guards and (now <= self._warm_up or not counted):
            counted += count
            first = recent = first + (mean - first) * count / counted
            pace = 0.0
        elif count and self._guards:
            recent += (mean - recent) * min(passed / SMOOTHING, 1)
            shortfall = (first - recent) / (max(abs(first), abs(recent)) or 1)
            pace = USUAL_EASING * (1 - shortfall / TOLERANCE)
            pace = min(max(pace, -FASTEST_TIGHTENING), FASTEST_EASING)
        self.faded.add_(pace * passed).clamp_(FIRMEST, 1)
        self.record.copy_(self.record.new_tensor([first, counted, recent, now]))
        engine.log({"policy/anchor_faded": self.faded.clone()})
