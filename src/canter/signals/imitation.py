"""A loss that draws a policy towards other actions, and fades. Legend: T time, N envs, B batch."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.buffers.rounds import Rollout
from canter.core.actions import ActionLayout
from canter.core.batches import TEACHER, Batch, Window, each_array
from canter.datasets.dataset import Dataset
from canter.datasets.windows import require_order
from canter.nets.distributions import categoricals, masked
from canter.policies.heads import Greedy
from canter.policies.policy import Policy
from canter.signals.anchor import Anchor
from canter.signals.teachers import play_along

MARGIN = 0.1
"""By which the Q-value of an action to copy should lead, in scaled units (Hester et al., 2018)."""
LAST_SHARE = 1e-3
"""Of its first weight. It fades by factors, since a policy strays as the weight's inverse, and a
weight that ran straight down to 0 would let go of it all at once."""
DEMONSTRATIONS = "demonstrations"


def _greedy(policy: Policy, output: Tensor, mask: Tensor | None) -> Tensor:
    action, split = policy.rule(output, mask, None), policy.layout.continuous
    return (
        torch.cat([policy.layout.bounded(action[:, :split]), action[:, split:]], 1)
        if split
        else action
    )


def distance(
    policy: Policy,
    output: Tensor,
    mask: Tensor | None,
    action: Tensor,
    theirs: Tensor | None = None,
) -> Tensor:
    """[B], from an ``action`` whose bounded parts run from -1 to 1.

    With the output of a like policy, ``theirs``, choices keep to its chances, and not to its best.
    """
    head, split, choices = policy.rule, policy.layout.continuous, policy.layout.choices
    if isinstance(head, Greedy):
        q, index = head.q_values(output), head.index(action)
        others = torch.arange(q.shape[1], device=q.device) != index
        return masked(q + MARGIN * others, head.legal(mask)).amax(1) - q.gather(1, index)[:, 0]
    loss: Any = 0
    if split:
        loss = (_greedy(policy, output, mask)[:, :split] - action[:, :split]).square().sum(1)
    if choices:
        own, *other = (
            categoricals(x[:, -sum(choices) :], choices, mask)
            for x in (output, theirs)
            if x is not None
        )
        loss = loss + (other[0].kl(own) if other else -own.log_prob(action[:, split:]))
    return loss


class Imitation(nn.Module):
    """Of a teacher's labels, a round's demonstrations, and any ``anchor``."""

    def __init__(self, policy: Policy, weight: float, faded: Tensor, anchor: Anchor | None) -> None:
        super().__init__()
        self._policy, self._weight, self._faded, self.anchor = (policy,), weight, faded, anchor

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        (policy,), losses = self._policy, {}
        if TEACHER in batch or self.anchor:
            output = policy.output(batch.obs)[0]
        if TEACHER in batch:
            losses["loss/teacher"] = distance(policy, output, batch.mask, batch[TEACHER])
        if self.anchor:
            first = self.anchor.policy.output(batch.obs)[0]
            action = _greedy(self.anchor.policy, first, batch.mask)
            losses["loss/anchor"] = distance(policy, output, batch.mask, action, first)
        if DEMONSTRATIONS in batch:
            shown = _in_window(Batch(batch[DEMONSTRATIONS]), batch.window)
            output = policy.output(shown.obs)[0]
            losses["loss/cloning"] = distance(policy, output, shown.mask, shown["label"])
        means = {name: batch.mean(values) for name, values in losses.items()}
        faded = {"loss/anchor": self.anchor.faded} if self.anchor else {}
        weighted = (_share(faded.get(name, self._faded)) * x for name, x in means.items())
        return self._weight * sum(weighted, torch.zeros_like(self._faded)), means


def _share(faded: Tensor) -> Tensor:
    return (math.log(LAST_SHARE) * faded).exp()


def _in_window(shown: Batch, like: Window | None) -> Batch:
    if like is None:
        return shown
    first, state = shown["first"].view_as(like.first), shown["state"][: like.first.shape[1]]
    return shown.within(Window(shown.obs, shown.action, shown.reward, first, like.live, state))


class Demonstrations(nn.Module):
    """As many of a dataset's rows as a round has. For a memory, they come in order."""

    rows: Tensor
    state: Tensor
    own_to_rank = True

    def __init__(self, data: Dataset, policy: Policy, rng: np.random.Generator) -> None:
        super().__init__()
        self._data, self._policy, self._rng = data.in_order, (policy,), rng
        count, starts = policy.spec.n_envs, np.flatnonzero(np.roll(self._data.ends, 1))
        if policy.state_size:
            require_order(self._data)
        self.register_buffer("rows", torch.tensor(rng.choice(starts, count)))
        self.register_buffer("state", torch.zeros(count, policy.state_size))

    def beside(self, rollout: Rollout) -> dict[str, Any]:
        data, (policy,), (length, count) = self._data, self._policy, rollout.reward.shape
        if policy.state_size:
            rows = (self.rows.cpu().numpy() + np.arange(length)[:, None]).ravel() % len(data)
            self.rows.add_(length).remainder_(len(data))
        else:
            rows = self._rng.integers(len(data), size=length * count)
        shown = {k: x for k, x in data.batch(rows, policy.layout).items() if k != "extras"}
        shown["label"] = data.actions_at(rows, ActionLayout(policy.spec.action))
        if policy.state_size:
            paid = np.zeros(len(rows)) if data.reward is None else data.reward[rows]
            shown |= {"first": data.ends[rows - 1], "reward": np.float32(paid)}
        shown = each_array(lambda x: torch.tensor(x, device=self.state.device), shown)
        if policy.state_size:
            shown["state"] = play_along(policy, self.state, Batch(shown))[1]
        return shown
