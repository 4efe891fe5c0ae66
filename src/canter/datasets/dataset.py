"""Logged transitions, in the env's own layout and units. Legend: D transitions, B batch."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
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
from canter.datasets import episodes as dataset_order
from canter.datasets import fitting as dataset_fitting
from canter.datasets import validation as checks
from canter.datasets import views as dataset_rows
from canter.datasets.columns import ARRAYS, TREES, Picked, chunks, spans
from canter.datasets.validation import Origin
from canter.storage.files import FilePath

_HASHED_SCALARS = 2**24
_NOT_LEARNED_FROM = ("first", "final_reward")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Make one with ``load``, ``from_arrays``, ``from_table`` or ``from_minari``.

    The readers live in ``canter.datasets.formats``. They build on this class, so its methods import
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
    done: Any = None  # [D] bool: the episode ended, and nothing says whether it terminated
    incomplete: Any = None  # [D] bool: next_obs or next_mask only stands in for an unknown one
    first: Any = None  # [D] bool: an env's first row, though the row before ends no episode
    final_reward: Any = None  # [D]: the reward of the episode's last row, where that was dropped
    order: Any = None  # [D] the rows episode by episode, where they are interleaved
    doubts: Mapping[str, str] = field(default_factory=dict)
    """By topic, what must be settled before values are learned, in the words of the refusal."""
    clip_actions: bool = False
    """Whether actions are clipped to an env's bounds, however far outside they lie."""
    all_legal: bool = False
    """Whether every action was legal wherever the log has no mask."""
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
        clip_actions: bool = False,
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
        for name, value in {"terminated": terminated, "truncated": truncated}.items():
            if value is not None:
                columns[name] = checks.as_flags(checks.as_scalars(value, name), name, origin)
        settings: dict[str, Any] = {"clip_actions": bool(clip_actions), "all_legal": mask is True}
        dataset = cls(found, **columns, **settings, origin=origin)
        dataset_fitting.check_rows(dataset)
        dataset = dataset_fitting.with_logged_masks(
            dataset, None if mask is True else mask, next_mask
        )
        return dataset.for_spec(dataset_fitting.spec_for(dataset, spec))

    @classmethod
    def load(cls, source: Any, **options: Any) -> "Dataset":
        """A Canter dataset folder, an NPZ, HDF5, CSV or Parquet file, a local Minari id, a
        DataFrame, or a dict of arrays.

        All take ``spec``, ``clip_actions`` and ``mask=True``. Tables and arrays take the options
        of ``from_table``, and Minari those of ``from_minari``.
        """
        from canter.datasets.formats.loading import load

        return load(source, options)

    @classmethod
    def from_table(cls, path: Any, **options: Any) -> "Dataset":
        """A CSV or Parquet file, or a DataFrame, with a row for each step.

        Columns are found by their usual names. To say otherwise, give ``obs``, ``action``,
        ``next_obs``, ``mask`` or ``next_mask`` a name, a pattern such as ``"joint_*"`` or a list,
        and ``reward``, ``terminated``, ``truncated``, ``episode``, ``env`` or ``step`` a name. The
        other options are ``time_limit``, ``n_envs``, ``clip_actions``, ``discrete``, ``decimal``
        and ``spec``.
        """
        from canter.datasets.formats.loading import load_table

        return load_table(path, options)

    @classmethod
    def from_minari(cls, dataset: Any, *, spec: EnvSpec | None = None, **options: Any) -> "Dataset":
        """A local Minari dataset, by its id or as a ``MinariDataset``. Nothing is downloaded.

        ``text`` is a function from a string to numbers, or False to leave ``Text`` spaces out.
        The other options are ``clip_actions`` and ``mask=True``.
        """
        from canter.datasets.formats.loading import load_minari

        return load_minari(dataset, {**options, "spec": spec})

    @classmethod
    def concatenate(cls, datasets: Iterable["Dataset"]) -> "Dataset":
        """One after another. No episode runs on from one part into the next."""
        from canter.datasets.concatenation import concatenate

        return concatenate(list(datasets))

    def save(self, path: FilePath) -> "Dataset":
        """Write a new folder, whole or not at all, and return the dataset as mapped from it."""
        from canter.datasets.formats.folders import read_folder, write_folder

        write_folder(self, path)
        return read_folder(path)

    def to_minari(self, dataset_id: str, **metadata: Any) -> Any:
        """Write a local Minari dataset. ``metadata`` goes to ``create_dataset_from_buffers``."""
        from canter.datasets.formats.minari_store import write_minari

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
        if self.next_obs is not None:
            return self.sure_of("next_obs")
        return dataset_rows.paired_with_next(self.in_order)

    def doubting(self, topic: str, reason: str) -> "Dataset":
        return replace(self, doubts={topic: reason, **self.doubts})

    def sure_of(self, topic: str) -> "Dataset":
        if topic not in self.doubts:
            return self
        return replace(self, doubts={key: x for key, x in self.doubts.items() if key != topic})

    def require_transitions(self, purpose: str = "learning values") -> None:
        """Refuse a dataset that is only good for cloning."""
        for reason in self.doubts.values():
            raise UsageError(f"{reason}.")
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
                f"{self.origin.name} has no {' and no '.join(missing)}, which "
                f"{purpose} needs. Add them, or use BC, which needs only obs and action."
                + " If a log's episodes never terminate, load it with terminated=False."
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
        data = self if gamma is None or self.incomplete is None else self.complete
        return data.batch(rng.integers(len(data), size=batch_size), layout, gamma)

    def batch(self, rows: Any, layout: ActionLayout, gamma: float | None = None) -> Batch:
        """The given rows, in the form of ``sample``."""
        if "text" in self.doubts:  # a clone too may need it
            raise UsageError(f"{self.doubts['text']}.")
        obs = self._read(self.obs, rows)
        action = layout.encode(tuple(leaf[rows] for leaf in self.action))
        mask = None if self.mask is None else self.mask[rows]
        if gamma is None:
            return Batch(obs=obs, action=action, mask=mask)
        if self.doubts or self.reward is None or self.next_obs is None or self.terminated is None:
            self.require_transitions()
        reward = self.reward[rows].astype(np.float32, copy=False)
        return Batch(
            obs=obs,
            action=action,
            reward=np.sign(reward) if self.spec.clip_reward else reward,
            next_obs=self._read(self.next_obs or (), rows),
            discount=np.float32(gamma) * ~self.terminated[rows],
            mask=mask,
            next_mask=None if self.next_mask is None else self.next_mask[rows],
        )

    def obs_chunks(self) -> Iterator[Leaves]:
        return (self._read(self.obs, span) for span in spans(*self.obs, most=65_536))

    def split(self, share: float, rng: np.random.Generator) -> tuple["Dataset", "Dataset"]:
        """The training rows, and about ``share`` of the rows held out. Neither part is a copy.

        Neighbouring steps are nearly alike, so whole episodes are held out, unless there are too
        few to come within a factor of two of ``share``. Then one unbroken stretch is.
        """
        check_generator(rng)
        return dataset_rows.split(self.in_order, share, rng)

    def flag(self, name: str) -> NDArray[np.bool_]:
        """[D] A column of flags, all false where the dataset has none."""
        column = getattr(self, name)
        return np.zeros(len(self), bool) if column is None else np.asarray(column)

    @property
    def finished(self) -> NDArray[np.bool_]:
        """[D] Whether the episode ended there, in any way."""
        return self.flag("terminated") | self.flag("truncated") | self.flag("done")

    @cached_property
    def ends(self) -> NDArray[np.bool_]:
        """[D] Whether the next row, if any, is something other than this episode's next step."""
        return dataset_order.ends(self)

    @property
    def in_order(self) -> "Dataset":
        """The same rows, episode by episode."""
        return self._reordered or self

    @cached_property
    def complete(self) -> "Dataset":
        """The rows from which values can be learned, episode by episode."""
        self.require_transitions()
        return dataset_rows.without_incomplete(self.in_order)

    @property
    def returns(self) -> NDArray[np.float64]:
        """The sum of rewards of each episode that is known to be here whole.

        That leaves out one that stops unfinished, and the next, which may be the rest of it.
        """
        return dataset_order.returns(self.in_order)

    def fingerprint(self) -> str:
        """A digest of the values. Of a column above 16 million scalars, it reads spaced rows."""
        digest = hashlib.sha256()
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
    def _reordered(self) -> "Dataset | None":
        ordered = dataset_order.with_order(self)
        return None if ordered.order is None else dataset_rows.pick(ordered, ordered.order)

    @cached_property
    def _dtypes(self) -> list[np.dtype[Any]]:
        return [np.dtype(leaf.stored_dtype) for leaf in self.spec.obs.leaves]

    def _read(self, leaves: Leaves, rows: Any) -> Leaves:
        pairs = zip(leaves, self._dtypes, strict=True)
        return tuple(np.asarray(leaf[rows], dtype) for leaf, dtype in pairs)
