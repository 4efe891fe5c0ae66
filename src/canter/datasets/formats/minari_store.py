"""Minari's local datasets, read and written through its own package."""

import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import CanterError, StorageError, UsageError, first_line, notice, require
from canter.core.gym_spaces import to_gymnasium, to_space
from canter.core.spaces import MASK_KEY, Space
from canter.core.specs import EnvSpec
from canter.datasets.builder import Episodes
from canter.datasets.formats.array_files import flattened
from canter.datasets.formats.minari_text import Texts
from canter.datasets.formats.names import step_columns
from canter.datasets.transitions import Transitions
from canter.datasets.validation import Origin, as_scalars
from canter.datasets.views import without_incomplete
from canter.storage.files import write_error

# Minari checks a file with asserts, and imports a storage's packages when it first meets one.
_FAILURES = (OSError, ValueError, KeyError, TypeError, AssertionError, ImportError)


def read_minari(dataset: Any, options: Mapping[str, Any]) -> Transitions:
    if not isinstance(dataset, str):
        if not isinstance(dataset, _minari().MinariDataset):
            raise UsageError(f"from_minari takes an id or a MinariDataset, not {dataset!r:.60}.")
        return _convert(dataset, dataset.id, options)
    folder = _folder(dataset)
    if not (folder / "data").is_dir():
        raise UsageError(
            f"there is no local Minari dataset {dataset} (looked in {folder}). Fetch it with "
            f"'minari download {dataset}', or set MINARI_DATASETS_PATH."
        )
    return read_minari_folder(folder, dataset, options)


def read_minari_folder(folder: Path, name: str, options: Mapping[str, Any]) -> Transitions:
    minari = _minari()
    try:
        stored = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder / "data")
        if not {"observation_space", "action_space"} <= stored.keys():
            raise UsageError(
                f"{name} does not store its spaces, so Minari would import the env that it names. "
                "If you trust it, pass minari.load_dataset(...) to Dataset.from_minari."
            )
        return _convert(minari.MinariDataset(folder / "data"), name, options)
    except CanterError:
        raise
    except _FAILURES as error:
        raise StorageError(
            f"Minari cannot read {name} ({first_line(error)}). Use another copy of it."
        ) from error


def write_minari(dataset: Transitions, dataset_id: str, metadata: Mapping[str, Any]) -> Any:
    minari, folder = _minari(), _folder(dataset_id)
    dataset.require_transitions("a Minari dataset")
    if dataset.spec.game:
        raise UsageError("a Minari dataset holds the steps of one agent. Write for_agents(name).")
    for name in dataset.extras:
        # Minari files each info in HDF5, under its name as a path.
        is_folder = any(other.startswith(f"{name}/") for other in dataset.extras)
        if is_folder or name == MASK_KEY or re.search(r"(^|/)\.*(/|$)|\0", name):
            raise UsageError(f"Minari cannot store an info named {name!r}. Rename that extra.")
    # Only a mask can say there that what followed a step is unknown.
    dataset = without_incomplete(dataset.in_order) if dataset.mask is None else dataset.in_order
    if folder.exists():
        raise UsageError(f"the Minari dataset {dataset_id} already exists. Use another version.")
    if (times := dataset.spec.action_repeat) > 1:
        notice(f"Minari does not store action_repeat={times}. Load it with the envs' spec=.")
    settings = {
        "observation_space": to_gymnasium(dataset.spec.obs),
        "action_space": to_gymnasium(dataset.spec.action),
        "jpeg_encoding": False,  # Minari's default would change the pixels
        **metadata,
    }
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
            return minari.create_dataset_from_buffers(dataset_id, _buffers(dataset), **settings)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)  # half a dataset would block its id
        if isinstance(error, OSError):
            raise write_error(folder, error) from error
        if isinstance(error, _FAILURES):
            raise UsageError(
                f"Minari refused to write {dataset_id}: {first_line(error)}"
            ) from error
        raise


def _minari() -> Any:
    for module in ("h5py", "PIL"):  # Minari needs both, and installs neither
        require(module, "offline")
    return require("minari", "offline")


def _folder(dataset_id: str) -> Path:
    if not re.fullmatch(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+", dataset_id):
        raise UsageError(f"{dataset_id!r} is not a Minari id. Give one such as mine/walk-v0.")
    return _minari().storage.get_dataset_path(dataset_id)


def _convert(dataset: Any, name: str, options: Mapping[str, Any]) -> Transitions:
    empty = UsageError(f"the Minari dataset {name} has no steps. Use another one.")
    texts, example = Texts(options.get("text"), name), next(dataset.iterate_episodes(), None)
    if example is None:
        raise empty
    observed = texts.space(dataset.observation_space, example.observations, "obs")
    taken = texts.space(dataset.action_space, example.actions, "action")
    spec = EnvSpec(
        to_space(observed, f"the observation space of {name}", pads=True),
        to_space(taken, f"the action space of {name}"),
    )
    if spec.action.choices and spec.obs.kind == "dict" and MASK_KEY in spec.obs.children:
        spec = replace(spec, mask="obs")
    episodes, masked, keys = Episodes(spec), set(), options.get("step_keys")
    # Any episode may be the only one to give a key.
    logged = {x for each in (dataset if keys else ()) for x in flattened(each.infos or {})}
    wanted = step_columns(keys, sorted(logged - {MASK_KEY}), name)
    for episode in dataset.iterate_episodes():
        if not (steps := len(episode.rewards)):
            continue
        observations = texts.values(dataset.observation_space, episode.observations, "obs")
        obs = spec.obs.flatten(observations, batched=True)
        action = spec.action.flatten(texts.values(dataset.action_space, episode.actions, "action"))
        mask = (episode.infos or {}).get(MASK_KEY) if spec.action.choices else None
        masked.add(mask is not None)
        rows = {len(x) - 1 for x in (*obs, *([] if mask is None else [mask]))}
        if rows | {len(x) for x in action} != {steps} or len(masked) > 1:
            raise UsageError(
                f"episode {episode.id} of {name} is incomplete: {steps} rewards go with as many "
                "actions, and one more observation and (if any episode has them) action_mask."
            )
        truncated = np.array(episode.truncations, bool)
        truncated[-1] |= not episode.terminations[-1]
        flags = {"terminated": episode.terminations, "truncated": truncated}
        infos = flattened(episode.infos or {}) if wanted else {}
        extras = {key: as_scalars(infos[x], x) for key, x in wanted.items() if x in infos}
        if odd := [key for key, x in extras.items() if len(x) - steps not in (0, 1)]:
            raise UsageError(
                f"episode {episode.id} of {name} has {odd[0]!r} at only some of its steps, and "
                "does not say which. Leave it out of step_keys."
            )
        extras = {key: x[-steps:] for key, x in extras.items()}  # one more is the reset's
        episodes.add(obs, action, {"reward": episode.rewards, **flags, "extras": extras}, mask)
    if not episodes.lengths:
        raise empty
    read = episodes.finish(Origin(name), bool(options.get("clip_actions")))
    return read.doubting("text", texts.doubt) if texts.doubt else read


def _buffers(dataset: Transitions) -> Iterator[Any]:
    """Minari has no unfinished episodes, so a stretch that merely stops is stored as truncated."""
    buffer, spec = _minari().data_collector.EpisodeBuffer, dataset.spec

    def tree(space: Space, leaves: Any) -> Any:
        pairs = zip(space.leaves, leaves, strict=True)
        return space.unflatten([np.asarray(x, leaf.dtype) for leaf, x in pairs])

    start, unknown = 0, dataset.flag("incomplete")
    for number, stop in enumerate((np.flatnonzero(dataset.ends) + 1).tolist()):
        rows, last = slice(start, stop), slice(stop - 1, stop)
        pairs = zip(dataset.obs, dataset.next_obs or (), strict=True)
        terminated, truncated = np.array(dataset.terminated[rows]), np.zeros(stop - start, bool)
        if dataset.truncated is not None:
            truncated[:] = dataset.truncated[rows]
        truncated[-1] |= not terminated[-1]
        # The first is the reset's. A list, since Minari cannot read a flat array from Arrow.
        infos: dict[str, Any] = {
            name: [0.0, *x[rows].tolist()] for name, x in dataset.extras.items()
        }
        if dataset.mask is not None:
            final = dataset.next_mask[last] & ~unknown[last, None]
            infos[MASK_KEY] = np.concatenate([dataset.mask[rows], final])
        yield buffer(
            id=number,
            observations=tree(spec.obs, [np.concatenate([x[rows], y[last]]) for x, y in pairs]),
            actions=tree(spec.action, [x[rows] for x in dataset.action]),
            rewards=np.asarray(dataset.reward[rows], np.float64),
            terminations=terminated,
            truncations=truncated,
            infos=infos or None,
        )
        start = stop
