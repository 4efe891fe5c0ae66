"""Several Q-functions as one module. Legend: E members, B batch, S actions for each row."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from canter.core.spaces import Leaves
from canter.nets.encoding import SHARED
from canter.nets.layers import beside, one_hot
from canter.nets.networks import Network


class Ensemble(nn.ModuleList):
    """Gives [E, B], or with several outputs [E, B, outputs].

    An action's last scalars may be indices among ``choices``, which members see one-hot. If the
    first member has a memory, the others read it too.
    """

    def __init__(self, members: Iterable[nn.Module], choices: Sequence[int] = ()) -> None:
        super().__init__(members)
        self._choices = tuple(choices)

    def encoded(self, prepared: Leaves) -> Leaves:
        """The same leaves. If the actor shares the members' encoder, with its features, once."""
        encoding: Any = self[0].encoding
        return encoding.attached(prepared) if encoding.role == SHARED else prepared

    def forward(self, prepared: Leaves, action: Tensor | None = None) -> Tensor:
        first, *others = cast(list[Network], [*self])
        action = None if action is None else one_hot(action, self._choices)
        if first.memory is None:
            return torch.stack([member(prepared, action).squeeze(1) for member in self])
        features, recalled, _ = first.torso(prepared)
        extra = beside(recalled, action)
        values = [first.from_features(features, extra), *(x(prepared, extra) for x in others)]
        return torch.stack(values).squeeze(2)

    def at_many(self, prepared: Leaves, actions: Tensor) -> Tensor:
        """[E, S, B, ...] for actions [S, B, A], encoding each observation only once."""
        first, *others = members = cast(list[Network], [*self])
        (own, recalled, _), values, actions = (
            first.torso(prepared),
            [],
            one_hot(actions, self._choices),
        )
        encoded = [own, *(member.encoding(prepared) for member in others)]
        extra = beside(None if recalled is None else recalled.expand(len(actions), -1, -1), actions)
        for member, features in zip(members, encoded, strict=True):
            seen = features.expand(len(actions), -1, -1).flatten(0, 1)
            values.append(member.from_features(seen, extra.flatten(0, 1)))
        return torch.stack(values).view(len(self), *actions.shape[:2], -1).squeeze(3)
