"""The user's values as JSON values and arrays, which a checkpoint holds without a pickle."""

import collections
import math
import random
import sys
from typing import Any

import numpy as np

_TAG = "__packed__"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _tagged(kind: str, value: Any, **more: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value, **more}


def pack(value: Any) -> Any:
    """A copy that ``unpack`` turns back. Raises ``TypeError`` for what cannot be stored."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.copy() if value.ndim else _tagged(kind.__name__, np.array([value]), axes=0)
    if kind is list:
        return [pack(item) for item in value]
    if kind in (dict, collections.OrderedDict):
        if _TAG not in value and all(type(key) is str for key in value):
            return {key: pack(item) for key, item in value.items()}
        return _tagged("dict", [[pack(key), pack(item)] for key, item in value.items()])
    if kind in _COLLECTIONS.values():
        return _tagged(kind.__name__, [pack(item) for item in value])
    if kind is collections.deque:
        return _tagged("deque", [pack(item) for item in value], maxlen=value.maxlen)
    if kind is bytes:
        return _tagged("bytes", np.frombuffer(value, np.uint8).copy())
    if kind is np.random.Generator:
        return _tagged("Generator", pack(value.bit_generator.state))
    if kind is np.random.RandomState:
        return _tagged("RandomState", pack(value.get_state(legacy=False)))
    if kind is random.Random:
        version, words, spare = value.getstate()
        return _tagged("Random", [version, np.array(words, np.int64), spare])
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return _tagged("tensor", pack(value.detach().cpu().numpy()), device=str(value.device))
    raise TypeError(f"a {kind.__name__} cannot be stored")


def unpack(stored: Any) -> Any:
    if isinstance(stored, list):
        return [unpack(item) for item in stored]
    if isinstance(stored, np.ndarray):
        return stored.copy()
    if not isinstance(stored, dict):
        return stored
    if _TAG not in stored:
        return {key: unpack(item) for key, item in stored.items()}
    kind, value = stored[_TAG], unpack(stored["value"])
    if "axes" in stored:
        return value.reshape(()) if kind == "ndarray" else value[0]
    if kind == "deque":
        return collections.deque(value, stored["maxlen"])
    if kind == "tensor":
        return sys.modules["torch"].as_tensor(value, device=stored["device"])
    if kind == "Random":
        python = random.Random()
        python.setstate((value[0], tuple(value[1].tolist()), value[2]))
        return python
    if kind in ("Generator", "RandomState") and value["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, value["bit_generator"])(0)
        if kind == "Generator":
            bits.state = value
            return np.random.Generator(bits)
        legacy = np.random.RandomState(bits)
        legacy.set_state(value)
        return legacy
    return {"float": float, "dict": dict, "bytes": bytes, **_COLLECTIONS}[kind](value)
