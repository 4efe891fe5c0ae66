"""Read a Stable-Baselines3 zip as plain data. Nothing in it is unpickled, imported or called.

``data`` is JSON, in which each pickled object also has its attributes as text. ``policy.pth`` is a
zip of raw storages, with a pickle that says which tensor lies where. Its opcodes are only listed.
"""

import io
import json
import math
import pickletools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import StorageError, first_line
from canter.storage.files import read_bytes

Weights = dict[str, NDArray[np.float64]]

_DTYPES = {
    "torch HalfStorage": "f2",
    "torch FloatStorage": "f4",
    "torch DoubleStorage": "f8",
    "torch LongStorage": "i8",
}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "GLOBAL")
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "NONE": None, "EMPTY_TUPLE": ()}


class _Record(NamedTuple):
    """Where a tensor lies, counted in elements of its storage."""

    dtype: str
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_zip(path: Path) -> tuple[dict[str, Any], Weights]:
    """The model's settings, and its policy's state dict."""
    contents = read_bytes(path)
    remedy = "Give the .zip that Stable-Baselines3's model.save() wrote."
    if not contents.startswith(b"PK"):
        raise StorageError(f"{path} is not a zip file. {remedy}")
    try:
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            if missing := [
                name for name in ("data", "policy.pth") if name not in archive.NameToInfo
            ]:
                raise StorageError(f"{path} holds no {missing[0]!r}. {remedy}")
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
    with zipfile.ZipFile(io.BytesIO(state)) as archive:
        root = archive.namelist()[0].partition("/")[0]
        order = f"{root}/byteorder"
        endian = ">" if order in archive.NameToInfo and archive.read(order) == b"big" else "<"
        weights = {}
        for name, record in _records(archive.read(f"{root}/data.pkl")).items():
            if not isinstance(name, str) or not isinstance(record, _Record):
                raise ValueError(f"its {name!r} is not a tensor")
            raw, dtype = (
                archive.read(f"{root}/data/{record.storage}"),
                np.dtype(endian + record.dtype),
            )
            size = dtype.itemsize
            if math.prod(record.shape) * size > len(raw):
                raise ValueError(f"its {name!r} is larger than its storage")
            # This constructor refuses a view that reaches outside the buffer.
            strides = [stride * size for stride in record.strides]
            view: Any = np.ndarray(record.shape, dtype, raw, record.offset * size, strides)
            weights[name] = view.astype(np.float64)
    return weights


def _records(pickled: bytes) -> dict[Any, Any]:
    """Follow the few opcodes that a state dict is written with. Globals stay as their names."""
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        match name := opcode.name:
            case "PROTO" | "STOP" | "BINPERSID":  # a storage's id stands for the storage
                pass
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT":
                stack.append({})
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                below.append(stack)
                stack = []
            case "TUPLE":
                stack = [*below.pop(), tuple(stack)]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack[-int(name[-1]) :] = [tuple(stack[-int(name[-1]) :])]
            case "SETITEM":
                value, key = stack.pop(), stack.pop()
                stack[-1][key] = value
            case "SETITEMS":
                items, stack = stack, below.pop()
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BUILD":  # the version numbers of the modules
                stack.pop()
            case "REDUCE":
                stack[-2:] = [_stand_in(*stack[-2:])]
            case _:
                raise ValueError(f"policy.pth uses the pickle opcode {name}")
    return stack.pop()


def _stand_in(function: Any, arguments: Any) -> Any:
    if function == "collections OrderedDict" and not arguments:
        return {}
    if function == "torch._utils _rebuild_tensor_v2":
        (_, kind, storage, *_), offset, shape, strides = arguments[:4]
        return _Record(_DTYPES[kind], storage, offset, shape, strides)
    raise ValueError(f"policy.pth asks to call {str(function).replace(' ', '.')}")
