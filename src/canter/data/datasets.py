"""Logged transitions, in the env's own layout and units. Legend: D transitions, B batch."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.actions import ActionLayout
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.seeds import check_generator
from canter.core.specs import MASK_KEY, EnvSpec, Leaves
from canter.data import dataset_checks as checks
from canter.data import dataset_fitting, dataset_rows
from canter.data.columns import stored_dtype
from canter.data.dataset_checks import Origin
from canter.data.dataset_columns import ARRAYS, TREES, Picked, chunks, spans
from canter.storage.files import FilePath

_HASHED_SCALARS = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Make one with ``load``, ``from_arrays``, ``from_table`` or ``from_minari``.

    The readers live in ``canter.data.formats``. They build on this class, so its methods import
    them late.
    """

    spec: EnvSpec
    obs: Leaves  # [D, ...]
    action: Leaves  # [D, ...]
    reward: Any = None  # [D]
    next_obs: Leaves | None = None  # [D, ...]
    terminated: Any = None  # [D] bool
    truncated: Any = None  # [D] bool
    mask: Any = None  # [D, M] bool
    next_mask: Any = None  # [D, M] bool
    cut: Any = None  # [D] bool: the episode went on, but the next row is not its next step
    source: str | None = None
    """What ``load`` takes, with no options, to read these rows again."""
    origin: Origin = field(default_factory=Origin)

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
        spec: EnvSpec | None = None,
        _origin: Origin | None = None,
    ) -> "Dataset":
        """One row for each transition. ``obs`` and ``action`` may be dicts or tuples of arrays.

        Without ``spec``, or an env in ``train``, the spaces are inferred: integers of one column
        are discrete, and float actions are bounded by their own range.
        """
        origin = _origin or Origin()
        found = EnvSpec(checks.infer(obs, "obs"), checks.infer(action, "action"))
        columns: dict[str, Any] = {
            "obs": checks.as_leaves(found.obs, obs, "obs"),
            "action": checks.as_leaves(found.action, action, "action"),
        }
        if reward is not None:
            columns["reward"] = checks.as_scalars(reward, "reward")
        if next_obs is not None:
            columns["next_obs"] = checks.as_leaves(found.obs, next_obs, "next_obs")
        flags = {"terminated": terminated, "truncated": truncated}
        for name, value in {**flags, "mask": mask, "next_mask": next_mask}.items():
            if value is not None:
                column = (checks.as_scalars if name in flags else checks.as_column)(value, name)
                columns[name] = checks.as_flags(column, name, origin)
        dataset = cls(found, **columns, origin=origin)
        dataset_fitting.check_rows(dataset)
        spec = spec or dataset_fitting.widened_spec(dataset)
        if mask is not None and not spec.mask:
            in_obs = spec.obs.kind == "dict" and MASK_KEY in spec.obs.children
            spec = replace(spec, mask="obs" if in_obs else "info")
        return dataset.for_spec(spec)

    @classmethod
    def load(cls, source: FilePath, **options: Any) -> "Dataset":
        """A Canter dataset folder, an NPZ, HDF5, CSV or Parquet file, or a local Minari id.

        Every format takes ``spec``. Tables take the other options of ``from_table``.
        """
        from canter.data.formats.loading import load

        return load(source, options)

    @classmethod
    def from_table(cls, path: FilePath, **options: Any) -> "Dataset":
        """A CSV or Parquet file with a row for each step.

        Columns are found by their usual names. To say otherwise, give ``obs``, ``action``,
        ``next_obs``, ``mask`` or ``next_mask`` a name, a pattern such as ``"joint_*"`` or a list,
        and ``reward``, ``terminated``, ``truncated``, ``episode`` or ``step`` a name. The other
        options are ``discrete``, ``decimal`` and ``spec``.
        """
        from canter.data.formats.loading import load_table

        return load_table(path, options)

    @classmethod
    def from_minari(cls, dataset: Any, *, spec: EnvSpec | None = None) -> "Dataset":
        """A local Minari dataset, by its id or as a ``MinariDataset``. Nothing is downloaded."""
        from canter.data.formats.minari_store import read_minari

        loaded = read_minari(dataset)
        return loaded if spec is None else replace(loaded.for_spec(spec), source=None)

    @classmethod
    def concatenate(cls, datasets: Iterable["Dataset"]) -> "Dataset":
        """One after another. No episode runs on from one part into the next."""
        from canter.data.dataset_joining import concatenate

        return concatenate(list(datasets))

    def save(self, path: FilePath) -> "Dataset":
        """Write a new folder, whole or not at all, and return the dataset as mapped from it."""
        from canter.data.formats.folders import read_folder, write_folder

        write_folder(self, path)
        return read_folder(path)

    def to_minari(self, dataset_id: str, **metadata: Any) -> Any:
        """Write a local Minari dataset. ``metadata`` goes to ``create_dataset_from_buffers``."""
        from canter.data.formats.minari_store import write_minari

        return write_minari(self, dataset_id, metadata)

    def __len__(self) -> int:
        return len(self.obs[0])

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} transitions, obs={self.spec.obs}, action={self.spec.action})"

    def columns(self) -> dict[str, Any]:
        """Every array that is present, with leaves numbered: ``obs.0``, ``reward``..."""
        trees = {
            f"{name}.{i}": x for name in TREES for i, x in enumerate(getattr(self, name) or ())
        }
        plain = {name: getattr(self, name) for name in ARRAYS}
        return trees | {name: x for name, x in plain.items() if x is not None}

    def for_spec(self, spec: EnvSpec) -> "Dataset":
        """The same rows, checked against an env's spaces and laid out in their order."""
        return dataset_fitting.fit(self, spec)

    def with_next_obs(self) -> "Dataset":
        """Take each row's next observation from the row after it, within its episode.

        A terminal row needs none and keeps its own. The last row of any other episode has no
        known successor, so it is dropped and the row before it ends the episode.
        """
        return self if self.next_obs is not None else dataset_rows.paired_with_next(self)

    def require_transitions(self, purpose: str = "learning values") -> None:
        """Refuse a dataset that is only good for cloning."""
        needed = {
            "reward": "rewards",
            "next_obs": "next observations",
            "terminated": "terminations",
        }
        missing = [
            f"{what} ({name})" for name, what in needed.items() if getattr(self, name) is None
        ]
        if missing:
            raise UsageError(
                f"{self.origin.file or 'the dataset'} has no {' and no '.join(missing)}, which "
                f"{purpose} needs. Add them, or use BC, which needs only obs and action."
                + " If a table's episodes never terminate, load it with terminated=False."
                * (self.terminated is None)
                + " If its rows are in order, with_next_obs() takes each from the next."
                * (self.next_obs is None)
            )

    def sample(
        self,
        batch_size: int,
        rng: np.random.Generator,
        gamma: float | None = None,
        *,
        layout: ActionLayout,
    ) -> Batch:
        """A uniform batch as arrays, with actions in the units of the policy that has ``layout``.

        Without ``gamma`` it holds only ``obs``, ``action`` and ``mask``.
        """
        check_generator(rng)
        return self.batch(rng.integers(len(self), size=batch_size), layout, gamma)

    def batch(self, rows: Any, layout: ActionLayout, gamma: float | None = None) -> Batch:
        """The given rows, in the form of ``sample``."""
        obs = self._read(self.obs, rows)
        action = layout.encode(tuple(leaf[rows] for leaf in self.action))
        mask = None if self.mask is None else self.mask[rows]
        if gamma is None:
            return Batch(obs, action, None, (), None, mask)
        if self.reward is None or self.next_obs is None or self.terminated is None:
            self.require_transitions()
        reward = self.reward[rows].astype(np.float32, copy=False)
        return Batch(
            obs,
            action,
            np.sign(reward) if self.spec.clip_reward else reward,
            self._read(self.next_obs or (), rows),
            np.float32(gamma) * ~self.terminated[rows],
            mask,
            None if self.next_mask is None else self.next_mask[rows],
        )

    def obs_chunks(self) -> Iterator[Leaves]:
        return (self._read(self.obs, span) for span in spans(*self.obs, most=65_536))

    def split(self, share: float, rng: np.random.Generator) -> tuple["Dataset", "Dataset"]:
        """The training rows, and about ``share`` of the rows held out. Neither part is a copy.

        Neighbouring steps are nearly alike, so whole episodes are held out, unless there are too
        few to come within a factor of two of ``share``. Then one unbroken stretch is.
        """
        check_generator(rng)
        return dataset_rows.split(self, share, rng)

    def flag(self, name: str) -> NDArray[np.bool_]:
        """[D] A column of flags, all false where the dataset has none."""
        column = getattr(self, name)
        return np.zeros(len(self), bool) if column is None else np.asarray(column)

    @cached_property
    def ends(self) -> NDArray[np.bool_]:
        """[D] Whether the next row, if any, is something other than this episode's next step."""
        ends = self.flag("terminated") | self.flag("truncated") | self.flag("cut")
        ends[-1] = True
        # Shuffled or interleaved rows carry no flag, but they do not join up.
        for now, after in zip(self.obs, self.next_obs or (), strict=False):
            for span in spans(now):
                begins = now[span.start + 1 : span.stop + 1]
                rows = slice(span.start, span.start + len(begins))
                ends[rows] |= (after[rows] != begins).any(tuple(range(1, now.ndim)))
        return ends

    @property
    def returns(self) -> NDArray[np.float64]:
        """The sum of rewards of each episode that is known to be here whole.

        That leaves out one that stops unfinished, and the next, which may be the rest of it.
        """
        if self.reward is None:
            raise UsageError("the dataset has no rewards, so it has no returns. Add reward.")
        lasts = np.flatnonzero(self.ends)
        finished = (self.flag("terminated") | self.flag("truncated"))[lasts]
        begun = np.r_[True, finished[:-1]]
        totals = np.add.reduceat(np.asarray(self.reward, np.float64), np.r_[0, lasts[:-1] + 1])
        return totals[finished & begun]

    def fingerprint(self) -> str:
        """A digest of the values. Of a column above 16 million scalars, it reads spaced rows."""
        digest = hashlib.sha256()
        for name, column in self.columns().items():
            if name == "cut" and not np.any(column):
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
        return [np.dtype(stored_dtype(leaf)) for leaf in self.spec.obs.leaves]

    def _read(self, leaves: Leaves, rows: Any) -> Leaves:
        pairs = zip(leaves, self._dtypes, strict=True)
        return tuple(np.asarray(leaf[rows], dtype) for leaf, dtype in pairs)
