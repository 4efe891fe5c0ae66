"""Making a robot simulator from the id of one of its tasks."""

import contextlib
import functools
import importlib
import importlib.util
import io
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from canter.core.errors import UsageError, first_line, unknown
from canter.envs import registry
from canter.envs.external import envpool
from canter.envs.simulators import maniskill

_PLAIN = (bool, int, float, str, tuple, list, type(None))


class Task(NamedTuple):
    make: Callable[..., Any]
    """Takes ``num_envs``, and the user's ``env_kwargs``."""
    has_own_size: bool = False
    """Whether it keeps the size that it comes with, unless the user asks for another."""
    is_simulator: bool = True


def find(text: str) -> Task | None:
    """For ``ID`` or ``module:ID``. It starts no simulator, and imports none that it can tell."""
    module, _, name = text.rpartition(":")
    if pool := envpool.find_factory(text):
        return Task(pool, is_simulator=False)
    if module in ("mujoco_playground", "playground"):
        _require("mujoco_playground", "playground", text)
        return Task(functools.partial(_playground, name))
    if module in ("mani_skill", "mani_skill.envs"):
        _require("mani_skill", "mani_skill", text)
        return Task(functools.partial(maniskill.make, module, name))
    entry = gym.registry.get(name)
    if entry is None and (module == "mjlab" or name.lower().startswith("mjlab-")):
        _require("mjlab", "mjlab", text)
        return Task(functools.partial(_mjlab, module, name))
    if entry is None and (module == "isaaclab" or name.lower().startswith("isaac-")):
        _require("isaaclab", "isaaclab", text)
        return Task(functools.partial(_isaac_lab, module, name), has_own_size=True)
    return None


def of_registration(text: str, entry: gym.envs.registration.EnvSpec) -> Task | None:
    """For a task that is in Gymnasium's registry, but needs more than ``gymnasium.make``."""
    module = text.rpartition(":")[0]
    if "env_cfg_entry_point" in entry.kwargs:
        return Task(functools.partial(_isaac_lab, module, entry.id), has_own_size=True)
    home = getattr(getattr(entry.entry_point, "func", None), "__module__", "")
    if home.startswith("mani_skill."):
        return Task(functools.partial(maniskill.make, module, entry.id))
    return None


def _require(module: str, package: str, text: str) -> None:
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        raise UsageError(f"{text!r} needs {module}. Correct the id, or pip install {package}.")


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"cannot import {module} ({first_line(error)}). Install it.") from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Simulators print pages of tables where a command's own result goes."""
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def _own_device() -> str:
    has_gpu = _import("torch").cuda.is_available()
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu"


def _mjlab(
    module: str,
    name: str,
    /,
    *,
    num_envs: int = 1,
    device: str | None = None,
    render_mode: str | None = None,
    action_limit: float | None = None,
    play: bool = False,
    **changes: Any,
) -> Any:
    with quietly():
        warp = _import("warp")
        warp.config.log_level = warp.LOG_WARNING  # or it prints a line for each kernel
        tasks = _import("mjlab.tasks.registry")
        registry.import_registrar(module or "mjlab", name)
        if name not in tasks.list_tasks():
            raise unknown("mjlab task", name, tasks.list_tasks())
        settings = _changed(tasks.load_env_cfg(name, play), changes)
        settings.scene.num_envs = num_envs
        kind = _import("mjlab.envs").ManagerBasedRlEnv
        env = kind(settings, device=device or _own_device(), render_mode=render_mode)
    return _bounded(env, action_limit)


def _isaac_lab(
    module: str,
    name: str,
    /,
    *,
    num_envs: int | None = None,
    device: str | None = None,
    render_mode: str | None = None,
    action_limit: float | None = None,
    cfg: Any = None,
    **changes: Any,
) -> Any:
    device = device or _own_device()
    with quietly():
        if name not in gym.registry:  # no task can be imported before the app runs
            _launch_isaac_sim(device, render_mode is not None)
            _import("isaaclab_tasks")
            registry.import_registrar(module or "isaaclab", name)
        if name not in gym.registry:
            raise unknown("Isaac Lab task", name, gym.registry)
        settings = cfg or _import("isaaclab_tasks.utils").parse_env_cfg(name, device=device)
        settings.scene.num_envs = num_envs or settings.scene.num_envs
        env = gym.make(name, cfg=_changed(settings, changes), render_mode=render_mode)
    return _bounded(env, action_limit)


def _bounded(env: Any, limit: float | None) -> Any:
    if limit is not None:
        if not (isinstance(limit, Real) and limit > 0):
            env.close()
            raise UsageError(f"action_limit is {limit!r}. Give a number above 0.")
        shape = env.unwrapped.single_action_space.shape
        env.unwrapped.single_action_space = gym.spaces.Box(-limit, limit, shape)
    return env


def _launch_isaac_sim(device: str, renders: bool) -> None:
    if "omni.kit.app" not in sys.modules:
        _import("isaaclab.app").AppLauncher(headless=True, device=device, enable_cameras=renders)


def _playground(name: str, /, *, num_envs: int = 1, randomize: bool = True, **changes: Any) -> Any:
    with quietly():
        tasks = _import("mujoco_playground").registry
        if name not in tasks.ALL_ENVS:
            raise unknown("MuJoCo Playground task", name, tasks.ALL_ENVS)
        settings = _changed(tasks.get_default_config(name), changes)
        return _import("mujoco_playground._src.wrapper_torch").RSLRLBraxWrapper(
            tasks.load(name, config=settings),
            num_envs,
            random.getrandbits(31),  # which follows from the run's seed
            settings.episode_length,
            1,
            randomization_fn=tasks.get_domain_randomizer(name) if randomize else None,
        )


def _changed(settings: Any, changes: Mapping[str, Any]) -> Any:
    """A task's config, with new values at paths such as ``sim.mujoco.timestep``."""
    for path, value in changes.items():
        holder, parts = settings, path.split(".")
        for depth, part in enumerate(parts, 1):
            entries = _entries(holder)
            if part not in entries:
                known = [".".join([*parts[: depth - 1], name, *parts[depth:]]) for name in entries]
                raise unknown("setting of the task", path, known)
            if depth < len(parts):
                holder = entries[part]
        _check_change(path, entries[part], value)
        value = tuple(value) if isinstance(value, list) and type(entries[part]) is tuple else value
        if hasattr(holder, "items"):
            holder[part] = value
        else:
            setattr(holder, part, value)
    return settings


def _check_change(path: str, old: Any, new: Any) -> None:
    if isinstance(new, Mapping):
        inner = next(iter(new), "NAME")
        raise UsageError(f"{path} is given a table. Give each entry by its path: {path}.{inner}.")
    # A stored config can come from anyone, and Isaac Lab calls what "module:name" names.
    if new is not None and (not isinstance(old, _PLAIN) or ":" in str(new)):
        raise UsageError(
            f"env_kwargs changes a task's numbers and words, and {path}={new!r} is more. Pass a "
            "function that makes the env."
        )
    if isinstance(old, int | float) and not isinstance(new, Real | None):
        raise UsageError(f"{path} is {new!r}. Give a number, such as the task's own {old}.")


def _entries(holder: Any) -> dict[str, Any]:
    pairs = holder.items() if hasattr(holder, "items") else getattr(holder, "__dict__", {}).items()
    return {key: x for key, x in pairs if not (key.startswith("_") or callable(x))}
