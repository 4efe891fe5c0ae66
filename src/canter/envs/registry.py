"""Finding an env by its id, here and in a process that never saw it registered."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration

from canter.core.errors import UsageError, first_line, require, unknown
from canter.processes.pickling import dumps

_OPENERS = {
    "CartPole-v1": "cart_pole",
    "Pendulum-v1": "pendulum",
    "Acrobot-v1": "acrobot",
    "MountainCar-v0": "mountain_car",
    "MountainCarContinuous-v0": "mountain_car_continuous",
}
PORTS = {f"canter/{original}": original for original in _OPENERS}
"""The ids of Canter's own envs, each with that of the Gymnasium env whose equations it has."""
_VERSION = re.compile(r"-v\d+$")
_GAME_PACKAGES = ("pettingzoo", "mpe2")
_EXTRAS = {
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
    "gymnasium.envs.box2d": ("Box2D", "box2d"),
}
_SUITES = {
    "minigrid-|babyai-": "minigrid",
    r"fetch[a-z]+-|hand(reach|manipulate)|adroithand|(point|ant)maze_": "gymnasium_robotics",
    "panda[a-z]+-": "panda_gym",
    "(highway|merge|roundabout|parking|intersection|racetrack)-": "highway_env",
    "popgym-": "popgym",
    "(pick|push|pull|stack|poke)cube|peginsertion|ms-": "mani_skill.envs",
}
"""How their ids begin, and the packages that register them when they are imported."""


def _register_ports() -> None:
    for name, original in PORTS.items():
        if name not in gym.registry:
            opener = f"canter.envs.tensor.classic:{_OPENERS[original]}"
            gym.register(name, opener, gym.spec(original).reward_threshold)


_register_ports()


def lookup(name: str) -> Registration | None:
    """Among the ids that are registered by now. One with no version means the latest."""
    if name in gym.registry:
        return gym.registry[name]
    versions = [entry for key, entry in gym.registry.items() if key.rpartition("-v")[0] == name]
    return max(versions, key=lambda entry: entry.version or 0, default=None)


def _register_suite(name: str) -> None:
    folded = name.lower()
    if folded.startswith("minatar/"):
        suite = require("minatar.gym", "minatar")
        if "MinAtar/Breakout-v1" not in gym.registry:
            suite.register_envs()
    elif folded.startswith("ale/") or "noframeskip" in folded:
        require("ale_py", "atari")
    elif folded.startswith(("dm_control/", "dm-control/")):
        with warnings.catch_warnings():  # it looks for a display, which only rendering needs
            warnings.filterwarnings("ignore", module="glfw")
            require("dm_control", "dm-control")
            require("shimmy", "dm-control")
    else:
        for package in _likely_packages(name):
            try:
                importlib.import_module(package)
            except Exception as error:
                raise UsageError(
                    f"the env {name!r} seems to be one of the package {package}, which could not "
                    f"be imported ({first_line(error)}). Correct the id, or pip install "
                    f"{package.partition('.')[0].replace('_', '-')}."
                ) from error
            if lookup(name):
                return


def _likely_packages(name: str) -> Iterator[str]:
    """A known suite, or else any installed env package whose source seems to register that id."""
    if known := [x for start, x in _SUITES.items() if re.match(start, name.lower())]:
        if importlib.util.find_spec(known[0].partition(".")[0]) or not _nearly_known(name):
            yield known[0]
        return
    if importlib.util.find_spec("ale_py"):  # ids such as "Pong-v4" do not show that they are its
        yield "ale_py"
    if _nearly_known(name):
        return
    stem = re.escape(_VERSION.sub("", name))
    registers = re.compile(rf"""register(_env)?\(\s*(id\s*=\s*)?f?["']{stem}(-v|["'])""".encode())
    for each in importlib.metadata.distributions():
        if any(line.lower().startswith("gymnasium") for line in each.requires or ()):
            for file in (x for x in each.files or () if x.suffix == ".py"):
                if os.path.exists(file.locate()) and registers.search(file.read_binary()):
                    yield ".".join(file.with_suffix("").parts).removesuffix(".__init__")


def _nearly_known(name: str) -> bool:
    """Whether another version of it is registered."""
    return lookup(_VERSION.sub("", name)) is not None


def import_registrar(module: str, env: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"cannot import {module!r} for the env {env!r} ({first_line(error)}). Install its "
            "package, or run from the folder that holds it."
        ) from error


def find(text: str) -> Registration | None:
    """The entry for an id or ``module:id``; ``None`` where the text is ``module:callable``."""
    module, colon, name = text.rpartition(":")
    if colon:
        if not module or module.startswith(".") or module.endswith(".py") or "/" in module:
            return None
        imported = import_registrar(module, text)
        if re.fullmatch(r"[\w.]+", name) and (
            hasattr(imported, name.partition(".")[0]) or lookup(name) is None
        ):
            return None
    if lookup(name) is None:
        _register_suite(name)
    entry = lookup(name)
    if entry is None and os.path.isfile(f"{(stem := name.removesuffix('.py'))}.py"):
        raise UsageError(
            f"unknown env {name!r}. For one in {stem}.py, name its class too, as in "
            f"{os.path.basename(stem)}:MyEnv, from the folder that holds that file."
        )
    if entry is None:
        raise unknown("env", name, gym.registry)
    for prefix, (needed, extra) in _EXTRAS.items():
        if isinstance(entry.entry_point, str) and entry.entry_point.startswith(prefix):
            require(needed, extra)
    return entry


def find_game(text: str) -> Callable[..., Any] | None:
    """The factory for ``module:id``, where the module puts that id in PettingZoo's registry.

    It makes the parallel form if there is one.
    """
    module, _, name = text.rpartition(":")
    if module.partition(".")[0] in _GAME_PACKAGES:
        require(module.partition(".")[0], "multiagent")
    if "/" not in name or not re.fullmatch(r"\w[\w.]*", module):
        return None
    with contextlib.suppress(ImportError):  # ``find`` reports that
        importlib.import_module(module)
    zoo = sys.modules.get("pettingzoo")
    known: dict[str, str] = {}
    for form in ("aec", "parallel"):
        known |= dict.fromkeys(getattr(zoo, f"{form}_registry", ()), form)
    if (spelled := re.sub(r"_v(?=\d+$)", "-v", name)) in known:
        return functools.partial(_make_game, module, known[spelled], spelled)
    if module in _GAME_PACKAGES:
        raise unknown("PettingZoo env", name, known)
    return None


def _make_game(module: str, form: str, name: str, /, **kwargs: Any) -> Any:
    importlib.import_module(module)  # a worker has not yet
    return sys.modules["pettingzoo"].make(form, name, **kwargs)


def export() -> dict[str, bytes]:
    """The entries that Gymnasium does not bring itself, for a factory that calls ``gym.make``."""
    entries = {}
    for name, entry in gym.registry.items():
        if not str(entry.entry_point).startswith(("gymnasium.", "canter.", "<function _raise_")):
            # Whatever cannot be sent is most likely not the entry that is needed.
            with contextlib.suppress(Exception):
                entries[name] = dumps(entry)
    return entries


def adopt(entries: dict[str, bytes]) -> None:
    """Register what ``export`` returned in the process that started this one."""
    # An entry's package registers it again when it is imported.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for name, entry in entries.items():
        if name not in gym.registry:
            with contextlib.suppress(Exception):
                gym.registry[name] = pickle.loads(entry)
