"""What an env remembers beyond its episode's seed and actions, saved and put back."""

from typing import Any

import gymnasium as gym
import numpy as np

from canter.envs.layers import layers, package
from canter.envs.quirks import quirks_of
from canter.envs.restore.packing import GENERATORS, pack, unpack
from canter.envs.wrappers.action_repeat import ActionRepeat
from canter.usercode.generators import Streams, Unlent

_STATELESS_STEPS = (
    gym.Wrapper.step,
    gym.ActionWrapper.step,
    gym.ObservationWrapper.step,
    gym.RewardWrapper.step,
    gym.wrappers.OrderEnforcing.step,
    gym.wrappers.PassiveEnvChecker.step,
    gym.wrappers.RecordEpisodeStatistics.step,
    ActionRepeat.step,
)


def saves_itself(layer: Any) -> bool:
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    # Those that an env inherits from torch.nn.Module know nothing of its episode.
    return all(methods) and not getattr(methods[0], "__module__", "").startswith("torch.")


def _holder(layer: Any, path: str) -> tuple[Any, str]:
    inner, dot, name = path.rpartition(".")
    return (getattr(layer, inner) if dot else layer), name


def _rewind(holder: Any, name: str, saved: Any) -> None:
    """Set a generator in place, since other objects may hold the same one."""
    current: Any = getattr(holder, name, None)
    if type(current) is not type(saved) or type(saved) not in GENERATORS:
        setattr(holder, name, saved)
    elif isinstance(saved, np.random.Generator):
        current.bit_generator.state = saved.bit_generator.state
    elif isinstance(saved, np.random.RandomState):
        current.set_state(saved.get_state(legacy=False))
    else:
        current.setstate(saved.getstate())


class Snapshotter:
    """An env's generators and streams, its wrappers' statistics, and each layer's ``state_dict``.

    Made after the env's first reset, by when its generators exist.
    """

    def __init__(self, env: Any, streams: Streams | None = None) -> None:
        self._layers = layers(env)
        self._streams = None if isinstance(streams, Unlent) else streams
        core = self._layers[-1]
        self.saves_itself = saves_itself(core)
        self._own = [depth for depth, layer in enumerate(self._layers) if saves_itself(layer)]
        self._emulator = core.ale if "ale_py" in package(core) else None
        self._paths: list[tuple[int, str]] = []
        self._lasting: list[tuple[int, str]] = []
        """Those that a seeded reset does not overwrite, of which most envs have none."""
        for depth, layer in enumerate(self._layers):
            lasting, renewed, _ = quirks_of(layer)
            held = [k for k, v in getattr(layer, "__dict__", {}).items() if type(v) in GENERATORS]
            self._paths += [(depth, path) for path in (*held, *lasting, *renewed)]
            self._lasting += [(depth, path) for path in (*held, *lasting) if path != "_np_random"]
        self.complete = saves_itself(core) and all(
            saves_itself(layer) or any(quirks_of(layer)) or type(layer).step in _STATELESS_STEPS
            for layer in self._layers[:-1]
        )
        """Whether ``save`` holds everything, so that no replay is needed."""

    def save(self, before_seeding: bool = False) -> dict[str, Any] | None:
        paths = self._lasting if before_seeding else self._paths
        streams = None if before_seeding else self._streams
        if not (paths or self._own or streams):
            return None
        saved: dict[str, Any] = {
            "values": [
                [d, path, pack(getattr(*_holder(self._layers[d], path)))] for d, path in paths
            ]
        }
        if streams:
            saved["streams"] = pack(streams.state_dict())
        states = [[depth, self._layers[depth].state_dict()] for depth in self._own]
        try:
            saved["own"] = pack(states)
        except TypeError as error:
            saved["refused"] = f"its state_dict() is of no use, since {error}"
        if self._emulator is not None and not before_seeding:
            state = self._emulator.cloneState(include_rng=True)
            saved["emulator"] = pack(state.__getstate__())
        return saved

    def load(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            return
        for depth, path, value in saved["values"]:
            _rewind(*_holder(self._layers[depth], path), unpack(value))
        for depth, state in unpack(saved.get("own", [])):
            self._layers[depth].load_state_dict(state)
        if "streams" in saved and self._streams:
            self._streams.load_state_dict(unpack(saved["streams"]))
        if "emulator" in saved and self._emulator is not None:
            kind: Any = type(self._emulator.cloneState())
            state = kind.__new__(kind)
            state.__setstate__(unpack(saved["emulator"]))
            self._emulator.restoreState(state)
