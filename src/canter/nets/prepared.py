"""Observations as networks take them, with what goes along to spare or to inform a network.

Legend: B batch, W steps of a window, Q sequences, S a cell's state, P feedback.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from canter.core.batches import Window
from canter.core.spaces import Leaves


class History(NamedTuple):
    """What came before a batch's rows. With none of it, they begin their episodes."""

    state: Tensor | None = None  # the policy's cell, [B, S], or [Q, S] as the window has it
    feedback: Tensor | None = None  # [B - steps, P] before each row that is no step of the window
    window: Window | None = None  # with its obs prepared
    window_feedback: Tensor | None = None  # [W * Q, P]
    steps: int = 0
    """So many rows are the window's steps after its burn-in. Any more follow its ``last``."""


class Prepared(tuple[Tensor, ...]):
    """Leaves [B, ...]. A plain tuple is the same, with neither of these."""

    history = History()
    features: Tensor | None = None
    """Of a shared encoder, which then need not run again.

    A target network takes those too, in place of its own encoder's (Yarats et al., 2022).
    """

    @classmethod
    def of(cls, leaves: Leaves, history: History, features: Tensor | None = None) -> "Prepared":
        prepared = cls(leaves)
        prepared.history, prepared.features = history, features
        return prepared


def history_of(prepared: Leaves) -> History:
    return prepared.history if isinstance(prepared, Prepared) else Prepared.history


def features_of(prepared: Leaves) -> Tensor | None:
    return prepared.features if isinstance(prepared, Prepared) else None


def joined(obs: Leaves, next_obs: Leaves) -> Leaves:
    """A batch's prepared obs, and then its next_obs, as one batch."""
    both = tuple(torch.cat(pair) for pair in zip(obs, next_obs, strict=True))
    features = [x for x in map(features_of, (obs, next_obs)) if x is not None]
    history = history_of(obs)._replace(feedback=history_of(next_obs).feedback)
    return Prepared.of(both, history, torch.cat(features) if features else None)


def live_mean(prepared: Leaves, values: Tensor) -> Tensor:
    """Of ``values`` [B, ...] at a batch's obs, but for those rows of sequences that are padding."""
    history = history_of(prepared)
    if history.window is None:
        return values.mean()
    live = history.window.live[history.window.burn_in :].flatten()[: history.steps]
    return (values.reshape(len(live), -1).mean(1) * live).sum() / live.sum()
