"""``make_envs``: from whatever the user gave to envs that step together."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from canter.core.errors import UsageError
from canter.envs.groups import Group, Plan
from canter.envs.lockstep import Lockstep
from canter.envs.seeding import Seeding
from canter.envs.sources import as_source


def make_envs(
    env: Any,
    n_envs: int | None = None,
    *,
    seed: int = 0,
    workers: int | str = "auto",
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    env_seeding: str = "independent",
    info_keys: Sequence[str] = (),
    worker_timeout: float = 300.0,
    default_n_envs: int = 1,
) -> Lockstep:
    """Envs that step together, already reset."""
    source = as_source(env, env_kwargs, wrappers)
    if n_envs is not None and (not isinstance(n_envs, Integral) or n_envs < 1):
        raise UsageError(f"n_envs is {n_envs!r}. Give a whole number, at least 1.")
    count = n_envs or source.fixed_n_envs or default_n_envs
    plan = Plan(source, count, Seeding(env_seeding, int(seed)), tuple(info_keys))
    return Lockstep(plan, Group(plan, range(count), source.make(original=True)))
