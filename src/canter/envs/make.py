"""``make_envs``: from whatever the user gave to envs that step together."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from canter.core.errors import CanterError, UsageError, notice, unknown
from canter.core.launch import WORKER_TIMEOUT
from canter.core.limits import cores
from canter.envs.config import SEEDINGS, EnvConfig
from canter.envs.external.external_envs import ExternalEnvs
from canter.envs.journaled import JournaledEnvs
from canter.envs.kinds import is_batchable, is_vector
from canter.envs.layers import is_torch_env, layers
from canter.envs.single.local import FoundVector, LocalEnvs
from canter.envs.single.single_envs import SingleEnvs
from canter.envs.sources import as_source
from canter.envs.workers.processes import WorkerEnvs
from canter.envs.workers.sizing import choose_workers

if TYPE_CHECKING:  # it loads PyTorch
    from canter.envs.tensor.vector import TensorEnvs

_MAKING_SECONDS = 0.5


def make_envs(
    env: Any,
    n_envs: int | None = None,
    *,
    seed: int = 0,
    workers: int | str = "auto",
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    frame_stack: int = 1,
    action_repeat: int | None = None,
    step_keys: Sequence[str] = (),
    entities: Any = (),
    env_seeding: str = "independent",
    info_keys: Sequence[str] = (),
    worker_timeout: float = WORKER_TIMEOUT,
    steps: int | None = None,
    _default_n_envs: int = 1,
) -> "JournaledEnvs | TensorEnvs":
    """Envs that step together, already reset. Close them, or use them in a ``with`` block.

    ``env`` is a Gymnasium id, ``"module:callable"``, a factory, an env, a ``TorchEnv``, a vector
    env or an ``EnvSource``. ``n_envs=None`` takes a vector env's own size, or else 1.
    ``frame_stack`` shows that many of the latest observations at once, along a new first axis.
    ``action_repeat`` holds each action for that many of the env's steps, and sums their rewards.
    ``step_keys`` names numbers in each step's ``info``, which become ``Transition.extras``.
    ``entities`` names the tables of like things in an observation.
    ``workers`` is how many processes step the envs, 0 for this one, and changes no result.
    ``"auto"`` weighs the time to start them against ``steps``, the steps that are to be taken.
    """
    if n_envs is not None and not _is_count(n_envs, 1):
        raise UsageError(f"n_envs is {n_envs!r}. Give a whole number, at least 1.")
    if workers != "auto" and not _is_count(workers, 0):
        raise UsageError(f"workers is {workers!r}. Give 'auto' or a whole number, 0 for none.")
    if not _is_count(seed, 0):
        raise UsageError(f"seed is {seed!r}. Give a whole number, at least 0.")
    if not worker_timeout > 0:
        raise UsageError(f"worker_timeout is {worker_timeout!r}. Give a time in seconds above 0.")
    if env_seeding not in SEEDINGS:
        raise unknown("env_seeding", env_seeding, SEEDINGS)
    source = as_source(env, env_kwargs, wrappers, frame_stack, step_keys, action_repeat, entities)
    keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
    count = int(n_envs or source.fixed_n_envs or _default_n_envs)
    source = source.sized(count, is_asked=n_envs is not None)
    config = EnvConfig(source, count, keys, env_seeding, int(seed))
    is_batch = any(map(is_vector, (source.instance, source.loans.env))) or source.makes_batch()
    if not (source.repeatable or is_batch):
        config = _alone(config, n_envs)
    asked = 0 if workers == "auto" else int(workers)
    if asked and not is_batch:
        with contextlib.suppress(FoundVector):
            return _in_workers(config, min(asked, config.n_envs), worker_timeout)
    # A copy can differ from the instance that the user set up, so that one stays where it is.
    undecided = workers == "auto" and count > 1 and cores() > 1 and source.instance is None
    before = source.fingerprint() if undecided else None
    made = [config.make(0, original=True)]
    try:
        if is_vector(made[0]):
            if asked:
                notice(f"workers is ignored: {source.name} is a vector env, and steps itself.")
            return JournaledEnvs(ExternalEnvs(made.pop(), config, n_envs))
        if is_batchable(made[0]):
            from canter.envs.tensor.vector import TensorEnvs

            if asked:
                notice(
                    f"workers is ignored: {source.name} is a TorchEnv, whose envs are one batch."
                )
            return TensorEnvs(config, made.pop())
        if is_torch_env(layers(made[0])[-1]) and not source.scoring:
            notice(
                f"{source.name} has Gymnasium wrappers, so it runs as one Gymnasium env for each "
                "row, which is far slower. To have it compiled, do their work in the TorchEnv."
            )
        if not source.repeatable:
            config = _alone(config, n_envs)
        elif before is not None:
            # The real envs come first, so that a factory that counts its calls numbers them alike.
            deadline = time.perf_counter() + _MAKING_SECONDS
            while len(made) < count and time.perf_counter() < deadline:
                made.append(config.make(len(made)))
            if source.fingerprint() == before and (chosen := choose_workers(config, steps)):
                while made:
                    source.release(made.pop())
                with contextlib.suppress(CanterError):
                    return _in_workers(config, chosen, worker_timeout)
        local, made = LocalEnvs(config, range(config.n_envs), made), []
        return JournaledEnvs(SingleEnvs(config, local))
    finally:
        for spare in made:
            source.release(spare)


def _alone(config: EnvConfig, n_envs: int | None) -> EnvConfig:
    if n_envs not in (None, 1):
        raise UsageError(
            f"n_envs is {n_envs}, but {config.source.name} is a real system, or an env that cannot "
            "be copied. Pass a function that makes a simulation of it, or use n_envs=1."
        )
    return config._replace(n_envs=1)


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _in_workers(config: EnvConfig, workers: int, timeout: float) -> JournaledEnvs:
    return JournaledEnvs(SingleEnvs(config, WorkerEnvs(config, workers, timeout)))
