"""Read a Stable-Baselines3 zip as plain data. Nothing that it names is imported or called.

``data`` is JSON, with a pickle for each value that JSON lacks. ``policy.pth`` is a state dict.
"""

import base64
import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from canter.core.errors import StorageError, first_line
from canter.storage.files import read_bytes

Weights = dict[str, NDArray[np.float64]]


class StandIn:
    """What a pickle gets for any class or function that it names. It only keeps its input."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "StandIn":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[StandIn]:
        return type(name, (StandIn,), {})


def unpickled(entry: Mapping[str, Any]) -> Any:
    """An entry of ``data``, as plain values and stand-ins."""
    try:
        return _InertUnpickler(io.BytesIO(base64.b64decode(entry[":serialized:"]))).load()
    except (pickle.UnpicklingError, EOFError, MemoryError, OverflowError) as error:
        raise ValueError(f"a pickle in it is damaged: {error}") from error


def as_array(stored: Any) -> NDArray[Any]:
    """Not left to NumPy's own unpickling, which trusts a dtype's state with memory."""
    axes: Any = ()
    match type(stored).__name__:
        case "_frombuffer":
            data, dtype, shape, order, *axes = stored.arguments
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = stored.state
            order = "F" if is_fortran else "C"
        case "scalar":
            (dtype, data), shape, order = stored.arguments, (), "C"
        case _:
            return np.array(stored, np.int64)
    flat = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
    return flat.reshape(shape).transpose(*axes) if axes else flat.reshape(shape, order=order)


def read_zip(path: Path) -> tuple[dict[str, Any], Weights]:
    """The model's settings, and its policy's state dict."""
    contents = read_bytes(path)
    remedy = "Give the .zip that Stable-Baselines3's model.save() wrote."
    if not contents.startswith(b"PK"):
        raise StorageError(f"{path} is not a zip file. {remedy}")
    try:
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            for name in ("data", "policy.pth"):
                if name not in archive.NameToInfo:
                    raise StorageError(f"{path} holds no {name!r}. {remedy}")
            settings, state = json.loads(archive.read("data")), archive.read("policy.pth")
        for name in ("policy_class", "observation_space", "action_space"):
            if not isinstance(settings, dict) or not isinstance(settings.get(name), dict):
                raise StorageError(f"{path} does not describe its {name}. {remedy}")
        return settings, _tensors(state)
    except StorageError:
        raise
    except Exception as error:  # zipfile alone raises six kinds for a damaged file
        raise StorageError(
            f"{path} is cut short, damaged or more than plain weights ({first_line(error)}). Copy "
            "it again, or save the model again with Stable-Baselines3 2."
        ) from error


def _tensors(state: bytes) -> Weights:
    if named := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(state)):
        raise ValueError(f"policy.pth asks to call {min(named)}")
    tensors = torch.load(io.BytesIO(state), map_location="cpu", weights_only=True)
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise ValueError(f"its {name!r} is not a tensor")
        if tensor.nbytes > len(state):
            raise ValueError(f"its {name!r} is larger than its storage")
    return {name: tensor.double().numpy(force=True) for name, tensor in tensors.items()}
