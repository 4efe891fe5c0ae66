"""Some of a dataset's rows as a dataset of their own, with no copy of its large columns."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import UsageError, notice
from canter.datasets.columns import Picked
from canter.datasets.transitions import Transitions


def with_next_obs(dataset: Transitions) -> Transitions:
    """Where no row follows, the row's own observation stands in, and is never learned from."""
    if dataset.next_obs is not None:
        return dataset.sure_of("next_obs")
    dataset = dataset.in_order
    ends = dataset.ends
    following = np.arange(len(dataset)) + ~ends
    paired = replace(
        dataset,
        next_obs=tuple(Picked(leaf, following) for leaf in dataset.obs),
        next_mask=None if dataset.mask is None else Picked(dataset.mask, following),
        truncated=dataset.flag("truncated"),
        cut=ends & ~dataset.finished,
        incomplete=ends,
    )
    paired = without_incomplete(paired.sure_of("next_obs"))
    if dropped := len(dataset) - len(paired):
        notice(
            f"dropped {dropped:,} of the {len(dataset):,} rows of {dataset.origin.name}, whose "
            "next observation is unknown: each is the last of an episode that did not terminate."
        )
    return paired


def without_incomplete(dataset: Transitions) -> Transitions:
    """Where an episode loses its last row, the one before takes over its ending and its reward."""
    incomplete = dataset.flag("incomplete") & ~dataset.flag("terminated")
    undecided = incomplete & dataset.flag("done")  # it is kept if it turns out to have terminated
    dataset = replace(dataset, incomplete=undecided if undecided.any() else None)
    if not (lost := incomplete & ~undecided).any():
        return dataset
    if lost.all():
        raise UsageError(
            f"no row of {dataset.origin.name} is followed by its next step, so no transition is "
            "complete. Log the next observations, or check the columns that end an episode."
        )
    now_last = np.roll(lost, -1) & ~dataset.ends
    timed_out = now_last & np.roll(dataset.flag("truncated"), -1)
    changes: dict[str, Any] = {"truncated": dataset.flag("truncated") | timed_out}
    if dataset.reward is not None and timed_out.any():
        earlier = 0 if dataset.final_reward is None else dataset.final_reward
        changes["final_reward"] = np.where(timed_out, np.roll(dataset.reward, -1), earlier)
    changes["cut"] = dataset.flag("cut") | (now_last & ~timed_out)
    return replace(dataset, **changes).pick(np.flatnonzero(~lost))


def split(
    dataset: Transitions, share: float, rng: np.random.Generator
) -> tuple[Transitions, Transitions]:
    if not (isinstance(share, Real) and 0 < share < 1) or len(dataset) < 2:
        raise UsageError(
            f"cannot hold out a share of {share!s:.40} from {len(dataset):,} rows. Give a share "
            "between 0 and 1, and at least 2 rows."
        )
    wanted = min(max(round(share * len(dataset)), 1), len(dataset) - 1)
    lengths = np.diff(np.flatnonzero(dataset.ends), prepend=-1)
    order = rng.permutation(len(lengths))
    count = np.abs(lengths[order].cumsum() - wanted).argmin() + 1
    held = np.repeat(order.argsort() < count, lengths)
    rest = len(dataset) - wanted
    if not (wanted / 2 <= held.sum() <= wanted * 2 and (~held).sum() >= rest / 2):
        start = rng.integers(rest + 1)
        held[:] = False
        held[start : start + wanted] = True
    return _part(dataset, np.flatnonzero(~held)), _part(dataset, np.flatnonzero(held))


def _part(dataset: Transitions, rows: NDArray[np.intp]) -> Transitions:
    """These rows, in rising order, with a break wherever some are left out."""
    gaps = np.r_[np.diff(rows) > 1, False] & ~dataset.finished[rows]
    return replace(dataset.pick(rows), cut=dataset.flag("cut")[rows] | gaps)
