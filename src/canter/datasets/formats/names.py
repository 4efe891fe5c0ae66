"""What logs, and the libraries that write them, call each part of a transition."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from canter.core.errors import UsageError, unknown

_TIME_LIMIT = ("timelimit_truncated", "info_timelimit_truncated", "infos_timelimit_truncated")

OBS = ("observations", "observation", "obs", "states", "state")
ACTION = ("actions", "action", "acts", "act", "acs")
LATER = ("next", "new", "prime", "tp1")
"""Words that turn an observation's name into the next one's."""
SCALARS = {
    "reward": (("rewards", "reward", "rew"), ("rews",)),
    "terminated": (
        ("terminals", "terminations", "terminated", "terminal", "termination"),
        ("terminateds",),
    ),
    "truncated": (
        ("timeouts", "truncations", "truncated", "timeout", "truncation"),
        ("truncateds", *_TIME_LIMIT),
    ),
    "done": (("dones", "done"), ("episode_terminals",)),
    "episode_start": (("episode_starts", "episode_start"), ()),
    "episode": (
        ("episode", "episode_id", "episode_index", "trajectory", "trajectory_id"),
        ("episode_ids", "eps_id", "traj_id", "traj_ids", "collector_traj_ids"),
    ),
    "env": (("env_id", "env_ids", "env_index", "env_idx", "env"), ("info_env_id", "infos_env_id")),
    "step": (("step", "timestep", "time_step", "step_index"), ("step_count", "frame_index")),
}
"""For each field with one value a row, its usual names, and those that count in their absence."""
FIELDS = ("mask", "next_mask", "obs", "action", "next_obs", *SCALARS)
LABELS = ("episode", "env")
_OUTCOMES = ("reward", "terminated", "truncated", "done")


def fold(name: object) -> str:
    """One spelling for ``Obs 0``, ``obs[0]`` and ``# obs_0``."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def scalar_positions(names: Sequence[str], field: str) -> list[int]:
    """Where ``names`` has that field, best first."""
    folded, tiers = [fold(name) for name in names], list(SCALARS[field])
    # TorchRL files a step's outcome under "next". Its plain flags tell of the step before.
    if field in _OUTCOMES:
        later = tuple(f"next_{name}" for name in tiers[0])
        both = "next_reward" in folded and "reward" in folded
        tiers.insert(len(tiers) if both else 0, later)
    for tier in tiers:
        if found := [i for name in tier for i, x in enumerate(folded) if x == name]:
            return found
    return []


def step_columns(keys: Any, names: Collection[str], file: str) -> dict[str, str]:
    """For each extra that ``step_keys`` asks for, which of ``names`` holds it.

    A column may be filed under ``info/`` or ``infos/``, which its step key leaves out.
    """
    keys = [keys] if isinstance(keys, str) else [] if keys is None else keys
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise UsageError(f"step_keys is {keys!r:.40}. Give a list of names or patterns.")
    plain = {name: name for name in names if name}
    short = {re.sub(r"^infos?[/.]", "", name): name for name in plain}
    found: dict[str, str] = {}
    for key in keys:
        pattern = re.compile(".*".join(map(re.escape, key.split("*"))), re.DOTALL)
        ways = [{k: x for k, x in way.items() if pattern.fullmatch(k)} for way in (short, plain)]
        ways += [{key: x} for k, x in short.items() if "*" not in key and fold(k) == fold(key)]
        if not any(ways):
            raise UsageError(f"step_keys= in {file}: {unknown('column', key, short)}")
        found |= next(filter(None, ways))
    return found


def earlier(name: str) -> str | None:
    """The folded name of the column whose next value this one is, if it is named so."""
    words = fold(name).split("_")
    for word in LATER:
        rest = [x for x in words if x != word]
        # new_obs follows obs, but new_orders need not follow orders.
        if word in words and rest and (word == "next" or rest[0].rstrip("0123456789") in OBS):
            return "_".join(rest)
    return None


def as_obs(folded: str) -> str:
    """One spelling for ``state_0`` and ``observation_0``."""
    return re.sub(rf"^(?:{'|'.join(OBS)})(?:_|(?=\d)|$)", "obs_", folded)
