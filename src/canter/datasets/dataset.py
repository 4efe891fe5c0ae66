"""Logged transitions, in the env's own layout and units. Legend: D transitions, B batch."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.actions import ActionLayout
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.seeds import check_generator
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.datasets import fitting, games, stacking, views
from canter.datasets.columns import Picked, chunks, spans
from canter.datasets.concatenation import concatenate
from canter.datasets.formats import folders, loading, minari_store
from canter.datasets.transitions import Transitions
from canter.datasets.validation import Origin
from canter.storage.files import FilePath

_HASHED_SCALARS = 2**24
_NOT_LEARNED_FROM = ("first", "final_reward")


class Dataset(Transitions):
    """Make one with ``load``, ``from_arrays``, ``from_table`` or ``from_minari``."""

    @classmethod
    def from_arrays(
        cls,
        obs: Any,
        action: Any,
        reward: Any = None,
        next_obs: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        mask: Any = None,
        next_mask: Any = None,
        extras: Mapping[str, Any] | None = None,
        spec: EnvSpec | None = None,
        clip_actions: bool = False,
    ) -> "Dataset":
        """One row for each transition. ``obs`` and ``action`` may be dicts or tuples of arrays.

        Without ``spec``, or an env in ``train``, the spaces are inferred: integers of one column
        are discrete, and float actions are bounded by their own range. ``extras`` holds further
        columns by name, with one number a row.
        """
        columns = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        columns |= {"terminated": terminated, "truncated": truncated, "extras": extras}
        columns |= {"mask": None if mask is True else mask, "next_mask": next_mask}
        logged = fitting.from_columns(columns, Origin(), spec)
        logged = replace(logged, clip_actions=bool(clip_actions), all_legal=mask is True)
        return as_dataset(fitting.fit(logged, fitting.spec_for(logged, spec)))

    @classmethod
    def load(cls, source: Any, **options: Any) -> "Dataset":
        """A Canter dataset folder, an NPZ, HDF5, CSV or Parquet file, a local Minari id, a
        DataFrame, or a dict of arrays.

        All take ``spec``, ``clip_actions``, ``step_keys`` and ``mask=True``. Tables and arrays take
        the options of ``from_table``, and Minari those of ``from_minari``.
        """
        return as_dataset(loading.load(source, options))

    @classmethod
    def from_table(cls, path: Any, **options: Any) -> "Dataset":
        """A CSV or Parquet file, or a DataFrame, with a row for each step.

        Columns are found by their usual names. To say otherwise, give ``obs``, ``action``,
        ``next_obs``, ``mask`` or ``next_mask`` a name, a pattern such as ``"joint_*"`` or a list,
        and ``reward``, ``terminated``, ``truncated``, ``episode``, ``env`` or ``step`` a name.
        ``step_keys`` has the names or patterns of columns to keep as ``extras``. The other options
        are ``time_limit``, ``n_envs``, ``clip_actions``, ``discrete``, ``decimal`` and ``spec``.
        """
        return as_dataset(loading.load_table(path, options))

    @classmethod
    def from_minari(cls, dataset: Any, *, spec: EnvSpec | None = None, **options: Any) -> "Dataset":
        """A local Minari dataset, by its id or as a ``MinariDataset``. Nothing is downloaded.

        ``text`` says whether to keep ``Text`` spaces, or is a function from a string to numbers.
        ``step_keys`` has the names or patterns of infos to keep as ``extras``. The other options
        are ``clip_actions`` and ``mask=True``.
        """
        return as_dataset(loading.load_minari(dataset, {**options, "spec": spec}))

    @classmethod
    def concatenate(cls, datasets: Iterable["Dataset"]) -> "Dataset":
        """One after another. No episode runs on from one part into the next."""
        return as_dataset(concatenate(list(datasets)))

    def save(self, path: FilePath) -> "Dataset":
        """Write a new folder, whole or not at all, and return the dataset as mapped from it."""
        folders.write_folder(self, path)
        return as_dataset(folders.read_folder(path))

    def to_minari(self, dataset_id: str, **metadata: Any) -> Any:
        """Write a local Minari dataset. ``metadata`` goes to ``create_dataset_from_buffers``."""
        return minari_store.write_minari(self, dataset_id, metadata)

    def __repr__(self) -> str:
        if self.spec.game:
            return f"Dataset({len(self):,} joint steps, in which {self.spec.game})"
        return f"Dataset({len(self):,} transitions, obs={self.spec.obs}, action={self.spec.action})"

    def for_spec(self, spec: EnvSpec) -> "Dataset":
        """The same rows, checked against an env's spaces and laid out in their order.

        Where the env stacks frames and the data does not, they are stacked.
        """
        fitting.require_repeat(self, spec.action_repeat)
        return as_dataset(fitting.fit(self, spec))

    def for_agents(self, *names: str) -> "Dataset":
        """The transitions of some agents or teams of a game that have the same spaces, or of all.

        Each runs from a move to that agent's next turn or its end, with all that is paid between.
        """
        return as_dataset(games.for_agents(self.in_order, names))

    def stacked(self, frames: int) -> "Dataset":
        """The same rows as an env with that ``frame_stack`` shows them. No frame is copied."""
        return as_dataset(replace(stacking.stacked(self, frames), source=None))

    def with_next_obs(self) -> "Dataset":
        """Take each row's next observation from the row after it, within its episode.

        A terminal row needs none and keeps its own. The last row of any other episode has no
        known successor, so it is dropped and the row before it ends the episode.
        """
        return as_dataset(views.with_next_obs(self))

    def sample(
        self,
        batch_size: int,
        rng: np.random.Generator,
        gamma: float | None = None,
        *,
        layout: ActionLayout,
    ) -> Batch:
        """A uniform batch as arrays, with actions in the units of the policy that has ``layout``.

        Without ``gamma`` it holds only ``obs``, ``action``, ``mask`` and any ``extras``.
        """
        check_generator(rng)
        data = self if gamma is None or self.incomplete is None else self.complete
        return data.batch(rng.integers(len(data), size=batch_size), layout, gamma)

    def batch(self, rows: Any, layout: ActionLayout, gamma: float | None = None) -> Batch:
        """The given rows, in the form of ``sample``."""
        if "text" in self.doubts:  # a clone too may need it
            raise UsageError(f"{self.doubts['text']}.")
        batch = Batch(
            obs=self._read(self.obs, rows),
            action=self.actions_at(rows, layout),
            mask=None if self.mask is None else self.mask[rows],
        )
        if self.extras:
            batch["extras"] = {k: np.asarray(x[rows], np.float32) for k, x in self.extras.items()}
        if gamma is None:
            return batch
        if self.doubts or self.reward is None or self.next_obs is None or self.terminated is None:
            self.require_transitions()
        reward = self.reward[rows].astype(np.float32, copy=False)
        batch.update(
            reward=np.sign(reward) if self.spec.clip_reward else reward,
            next_obs=self._read(self.next_obs or (), rows),
            discount=np.float32(gamma) * ~self.terminated[rows],
            next_mask=None if self.next_mask is None else self.next_mask[rows],
        )
        return batch

    def actions_at(self, rows: Any, layout: ActionLayout) -> Any:
        return layout.encode(tuple(leaf[rows] for leaf in self.action))

    def obs_at(self, rows: Any, later: bool = False) -> Leaves:
        return self._read((self.next_obs or ()) if later else self.obs, rows)

    def obs_chunks(self) -> Iterator[Leaves]:
        return (self._read(self.obs, span) for span in spans(*self.obs, most=65_536))

    def split(self, share: float, rng: np.random.Generator) -> tuple["Dataset", "Dataset"]:
        """The training rows, and about ``share`` of the rows held out. Neither part is a copy.

        Neighbouring steps are nearly alike, so whole episodes are held out, unless there are too
        few to come within a factor of two of ``share``. Then one unbroken stretch is.
        """
        check_generator(rng)
        train, held_out = views.split(self.in_order, share, rng)
        return as_dataset(train), as_dataset(held_out)

    @cached_property
    def complete(self) -> "Dataset":
        """The rows from which values can be learned, episode by episode."""
        self.require_transitions()
        return as_dataset(views.without_incomplete(self.in_order))

    @property
    def returns(self) -> NDArray[np.float64]:
        """The sum of rewards of each episode that is known to be here whole.

        That leaves out one that stops unfinished, and the next, which may be the rest of it.
        """
        if self.reward is None:
            raise UsageError("the dataset has no rewards, so it has no returns. Add reward.")
        # Among shuffled rows, the one after an episode's end need not begin another.
        if (data := self.in_order).is_shuffled:
            return np.zeros(0)
        reward = np.asarray(data.reward, np.float64)
        if data.final_reward is not None:
            reward = reward + data.final_reward
        lasts = np.flatnonzero(data.ends)
        firsts = np.r_[0, lasts[:-1] + 1]
        return np.add.reduceat(reward, firsts)[data.finished[lasts] & data.begins[firsts]]

    def fingerprint(self) -> str:
        """A digest of the values. Of a column above 16 million scalars, it reads spaced rows."""
        digest = hashlib.sha256(json.dumps([*self.extras]).encode() if self.extras else b"")
        for name, column in self.columns().items():
            if name in _NOT_LEARNED_FROM or (name == "cut" and not np.any(column)):
                continue
            scalars = math.prod(column.shape)
            digest.update(f"{name} {len(column)} {scalars}".encode())
            if scalars > _HASHED_SCALARS:
                count = max(min(len(column) * _HASHED_SCALARS // scalars, 4096), 2)
                column = Picked(column, np.linspace(0, len(column) - 1, count).astype(np.intp))
            for chunk in chunks(column):
                digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()[:32]

    @cached_property
    def _dtypes(self) -> list[np.dtype[Any]]:
        return [np.dtype(leaf.stored_dtype) for leaf in self.spec.obs.leaves]

    def _read(self, leaves: Leaves, rows: Any) -> Leaves:
        pairs = zip(leaves, self._dtypes, strict=True)
        return tuple(np.asarray(leaf[rows], dtype) for leaf, dtype in pairs)


def as_dataset(rows: Transitions) -> Dataset:
    if isinstance(rows, Dataset):
        return rows
    return Dataset(**{item.name: getattr(rows, item.name) for item in fields(rows)})
