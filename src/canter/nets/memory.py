"""Running a cell: for one step from a known state, or through the window that a batch lies in.

Legend: B batch, W steps of a window, Q sequences, F features, S state.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from canter.core.batches import InWindow, Window
from canter.core.spaces import Leaves
from canter.engine.scan import scan
from canter.nets.cells import Cell
from canter.nets.feedback import Feedback
from canter.nets.layers import beside
from canter.nets.prepared import History


def history_at(feedback: Feedback | None, state: Tensor | None, like: Tensor) -> History:
    """Of rows, as many as ``like`` has, for which a policy's ``state`` is known or is fresh."""
    if feedback is None:
        return History(state)
    if state is None:
        return History(None, feedback(like.new_zeros(like.shape[0], feedback.size).float()))
    return History(state[:, : -feedback.size], feedback(state[:, -feedback.size :]))


def history_in(feedback: Feedback | None, obs: InWindow, seen: Leaves) -> History:
    """Of a batch's obs or next_obs. ``seen`` is their window's obs, prepared."""
    window, steps = obs.window._replace(obs=seen), 0 if obs.is_next else len(obs[0])
    if feedback is None:
        return History(window.state, None, window, None, steps)
    after = feedback.of(window.action, window.reward)
    state, start = None, after.new_zeros(window.live.shape[1], feedback.size)
    if window.state is not None:
        state, start = window.state.tensor_split([-feedback.size], 1)
    held = _through(lambda new, _: new, start, after, window, 0)
    before = torch.cat([start[None], held[:-1]]) * ~window.first[:, :, None]
    following = None
    if obs.is_next:
        following = feedback(after[window.burn_in * len(start) :].index_select(0, window.last))
    return History(state, following, window, feedback(before.flatten(0, 1)), steps)


def states_after(cell: Cell, features: Tensor, seen: Tensor | None, history: History) -> Tensor:
    """[B, S], from the rows' ``features`` [B, F], and those ``seen`` in any window [W * Q, F]."""
    window, steps, state = history.window, history.steps, history.state
    if state is None:
        count = features.shape[0] if window is None else window.live.shape[1]
        state = features.new_zeros(count, cell.state_size)
    if window is None:
        return cell.advance(_drive(cell, features, history.feedback), state)
    assert seen is not None
    drive = _drive(cell, seen, history.window_feedback)
    states = _through(cell.advance, state, drive, window, window.burn_in).flatten(0, 1)
    if steps == len(features):
        return states[:steps]
    # One more step from each state, and not the next in the window: an episode may end there.
    drive = _drive(cell, features[steps:], history.feedback)
    following = cell.advance(drive, states.index_select(0, window.last))
    return torch.cat([states[:steps], following]) if steps else following


def _drive(cell: Cell, features: Tensor, feedback: Tensor | None) -> Tensor:
    return cell.drive(beside(features, feedback))


def _through(
    advance: Callable[[Tensor, Tensor], Tensor],
    start: Tensor,
    drive: Tensor,
    window: Window,
    burn_in: int,
) -> Tensor:
    """[W - burn_in, Q, S]. A state is zeroed before an episode, and waits where nothing acts."""

    def step(state: Tensor, drive: Tensor, kept: Tensor, live: Tensor) -> Tensor:
        state = state * kept
        return torch.where(live > 0, advance(drive, state), state)

    flags = (x[:, :, None].float() for x in (~window.first, window.live))
    return scan(step, start, drive.unflatten(0, window.live.shape), *flags, burn_in=burn_in)
