"""What learned rewards have in common. Legend: B batch, F features, A action scalars."""

from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.nets.architecture import Architecture
from canter.nets.encoding import Encoding
from canter.nets.layers import mlp, one_hot
from canter.nets.pointer import with_picked_rows
from canter.policies.policy import Policy


@options
class Reward:
    """The options of a reward that is added in training. ``build`` makes its model.

    A model is an ``nn.Module`` whose ``reward(steps)`` gives a number for each step. If it has
    ``loss(steps)``, that is minimised. One that is ``in_order`` sees each step once, when new.
    """

    in_order: ClassVar[bool] = False

    weight: Annotated[Rate, Option("Its size beside the env's reward, whose own is 1.")] = 1.0
    lr: Annotated[Rate, Option("The learning rate of its model.", low=0)] = 1e-3
    hidden: Annotated[tuple[int, ...], Option("Widths of its model's layers.", low=1)] = (64, 64)
    keys: Annotated[
        tuple[str, ...] | None, Option("The parts of a Dict observation that it sees.")
    ] = None

    def build(self, policy: Policy) -> nn.Module:
        raise UsageError(f"{type(self).__name__} needs a build(policy) that returns its model.")

    def demonstrations(self, given: Any, spec: EnvSpec) -> Dataset:
        """What an option named ``data`` stands for, by the time of ``build``."""
        return (given if isinstance(given, Dataset) else Dataset.load(given)).for_spec(spec)

    def network(self, policy: Policy, outputs: int, *, beside: str = "") -> "RewardNetwork":
        """A new network of observations, ``beside`` their ``"action"`` or their ``"next_obs"``."""
        if beside not in ("", "action", "next_obs"):
            raise UsageError(f"beside is 'action' or 'next_obs', not {beside!r}.")
        return RewardNetwork(self, policy, outputs, beside)


class RewardNetwork(nn.Module):
    """It sees observations as the policy prepares them, through an encoder of its own."""

    def __init__(self, options: Reward, policy: Policy, outputs: int, beside: str) -> None:
        super().__init__()
        role, own = type(options).__name__, policy.description.architecture
        shape = Architecture(role, options.hidden, "relu", own.encoder, keys=options.keys)
        self._policy, self._beside = (policy,), beside  # in a tuple, so that it is not a submodule
        self.encoding = encoding = Encoding(shape, policy.prepare)
        inputs = encoding.size * (2 if beside == "next_obs" else 1)
        if beside == "action":
            inputs += policy.layout.continuous + sum(policy.layout.choices)
            inputs += sum(encoding.row_sizes) - sum(table.rows for table in encoding.picked)
        self.body = mlp(inputs, options.hidden, outputs, "relu")

    def inputs(self, obs: Leaves, other: Any = None) -> Tensor:
        """What its ``body`` takes, [B, F]."""
        (policy,), encoding = self._policy, self.encoding
        features = encoding(policy.prepare(tuple(obs)))
        summary = encoding.summary(features)
        if self._beside == "next_obs":
            later = encoding.summary(encoding(policy.prepare(tuple(other))))
            return torch.cat([summary, later - summary], 1)
        if not self._beside:
            return summary
        action, choices = one_hot(other, policy.layout.choices), policy.layout.choices
        if encoding.picked:
            action = with_picked_rows(action, encoding.picked, encoding.rows(features), choices)
        return torch.cat([summary, action], 1)

    def forward(self, obs: Leaves, other: Any = None) -> Tensor:
        return self.body(self.inputs(obs, other))


def one_for_each(name: str, given: Any, steps: Batch) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != steps.reward.shape:
        found = (
            f"shape {[*given.shape]}" if isinstance(given, Tensor) else f"a {type(given).__name__}"
        )
        raise UsageError(
            f"{name}'s reward gave {found}, for {len(steps.reward)} steps. Return a tensor with "
            "one number for each."
        )
    return given.float()
