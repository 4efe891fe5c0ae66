"""Rewards for steps that a discriminator takes for those of a dataset. Legend: B batch."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.envs.values import filler
from canter.policies.policy import Policy
from canter.signals.rewards import Reward


@options
class _Adversarial(Reward):
    by_position: ClassVar[str] = "data"
    beside: ClassVar[str]
    """The column of the data that it compares, beside the observation."""

    data: Annotated[Any, Option("The demonstrations: a Dataset, a path or a Minari id.")] = None
    gradient_penalty: Annotated[float, Option("Keeps the discriminator smooth.", low=0)] = 0.1


@options
class GAIL(_Adversarial):
    """Pays for acting as the demonstrations do (Ho and Ermon, 2016)."""

    beside: ClassVar[str] = "action"

    def build(self, policy: Policy) -> "Classifier":
        return Classifier(self, policy)


@options
class AMP(_Adversarial):
    """Pays for moving as the demonstrations do, which need no actions (Peng et al., 2021)."""

    beside: ClassVar[str] = "next_obs"

    def demonstrations(self, given: Any, spec: EnvSpec) -> Dataset:
        """A dataset, or else a list of clips: each the observations [T, ...] of one episode."""
        if isinstance(given, list | tuple | np.ndarray):
            return from_clips(given, spec)
        data = super().demonstrations(given, spec)
        return data.with_next_obs() if data.next_obs is None else data

    def build(self, policy: Policy) -> "LeastSquares":
        return LeastSquares(self, policy)


class Classifier(nn.Module):
    """Its reward is positive, which favours long episodes, unless the demonstrations terminate."""

    def __init__(self, options: _Adversarial, policy: Policy) -> None:
        super().__init__()
        self._beside, self._penalty = options.beside, options.gradient_penalty
        self.network = options.network(policy, 1, beside=options.beside)
        self._ends_soon = is_about_ending(options.data)

    def score(self, steps: Batch) -> Tensor:
        return self.network(steps.obs, steps[self._beside]).squeeze(1)

    def reward(self, steps: Batch) -> Tensor:
        return -softplus(-self.score(steps)) if self._ends_soon else softplus(self.score(steps))

    def errors(self, own: Tensor, shown: Tensor) -> Tensor:
        return softplus(own) + softplus(-shown)

    def loss(self, steps: Batch) -> Tensor:
        """The penalty is on the slope halfway between a step and a demonstrated one."""
        sides = steps, Batch(steps["demonstrations"])
        own, shown = (self.network.inputs(x.obs, x[self._beside]) for x in sides)
        between = ((own + shown) / 2).detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.network.body(between).sum(), between, create_graph=True)
        errors = self.errors(*(self.network.body(x).squeeze(1) for x in (own, shown)))
        return errors + self._penalty * slope.square().sum(1)


class LeastSquares(Classifier):
    """It learns 1 for the demonstrations and -1 for the policy's steps."""

    def reward(self, steps: Batch) -> Tensor:
        return (1 - (self.score(steps) - 1).square() / 4).clamp(min=0) - self._ends_soon

    def errors(self, own: Tensor, shown: Tensor) -> Tensor:
        return (own + 1).square() + (shown - 1).square()


def from_clips(given: Any, spec: EnvSpec) -> Dataset:
    """One array is one clip. The actions are placeholders."""
    try:
        clips = [spec.obs.flatten(x) for x in ([given] if isinstance(given, np.ndarray) else given)]
        obs, later = (
            spec.obs.unflatten(
                [np.concatenate([x[rows] for x in leaf]) for leaf in zip(*clips, strict=True)]
            )
            for rows in (slice(-1), slice(1, None))
        )
    except (KeyError, IndexError, TypeError, ValueError, StopIteration):
        raise UsageError(
            f"give a list of clips, each with the steps of {spec.obs} along its first axis."
        ) from None
    count = len(spec.obs.flatten(obs)[0])
    action = spec.action.unflatten(filler(spec.action, count))
    return Dataset.from_arrays(obs, action, next_obs=later, spec=replace(spec, mask=None))


def is_about_ending(data: Any) -> int:
    """Whether most of a dataset's episodes terminate, as at a goal."""
    return int(data.terminated is not None and 2 * data.terminated.sum() > data.ends.sum())
