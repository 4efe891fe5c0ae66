"""Run a function once and write down the ATen operators that it calls.

The function runs on the real modules. Any tensor that it reads but did not create becomes an input
by reference: the whole storage that the tensor lives in. So all the parameters of one optimiser
are a single input, and nothing has to be swapped into the modules.
"""

import functools
import inspect
import math
import traceback
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from canter.engine import internals

aten = torch.ops.aten


class UntraceableError(Exception):
    """The function does something that a fixed graph cannot repeat."""


class Place(NamedTuple):
    """Where a tensor lay in its storage when it was recorded."""

    address: int
    """Of an input's storage. One that the graph makes has a negative number of its own."""
    length: int
    dtype: torch.dtype
    device: torch.device
    shape: list[int]
    stride: list[int]
    offset: int
    is_contiguous: bool

    @classmethod
    def of(cls, x: Tensor, address: int) -> "Place":
        whole = address, x.untyped_storage().nbytes() // x.itemsize, x.dtype, x.device
        return cls(*whole, [*x.shape], [*x.stride()], int(x.storage_offset()), x.is_contiguous())


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in a graph."""

    name: str
    place: Any = None

    @property
    def is_cpu_float32(self) -> bool:
        place = self.place
        return place is not None and place.device.type == "cpu" and place.dtype == torch.float32


@dataclass
class Call:
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any

    @property
    def reads(self) -> list[Value]:
        return values_in([*self.args, *self.kwargs.values()])


@dataclass
class Graph:
    """Operator calls that read and write the inputs in place, and return nothing."""

    inputs: dict[Value, Tensor] = field(default_factory=dict)
    constants: set[Value] = field(default_factory=set)
    """The inputs that the function created from Python data, as ``torch.tensor`` does."""
    calls: list[Call] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return any("nondeterministic_seeded" in tags(call.operator) for call in self.calls)


@functools.cache
def tags(operator: Any) -> frozenset[str]:
    """By name, since comparing PyTorch's own is slow."""
    return frozenset(tag.name for tag in operator.tags)


class Undo:
    """Copies of storages, taken before a trial run so that the run leaves no trace."""

    def __init__(self, read_only: Iterable[Tensor] = ()) -> None:
        self._skipped = {address(tensor) for tensor in read_only}
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def keep(self, tensor: Tensor) -> None:
        where = address(tensor)
        if where not in self._skipped and where not in self._saved:
            whole = _whole_storage(tensor)
            self._saved[where] = (whole, whole.clone())

    def current(self) -> list[Tensor]:
        """The present contents of all that is kept."""
        return [whole.clone() for whole, _ in self._saved.values()]

    def checksums(self) -> list[int]:
        """Of the same. Each copy of a large learner would add tens of MB to a run's peak."""
        # NumPy sees copies, since a storage that it has seen can never be resized.
        copies = (whole.to("cpu", copy=True) for whole, _ in self._saved.values())
        return [zlib.crc32(x.view(torch.uint8).numpy().data) for x in copies]

    def restore(self) -> None:
        for whole, saved in self._saved.values():
            whole.copy_(saved)


def record(function: Callable[[], None], undo: Undo) -> Graph:
    """Run ``function`` for real. Each storage is kept in ``undo`` before its first use."""
    recorder = _Recorder(undo)
    with internals.OperatorMode(recorder.on_call):
        function()
    return recorder.graph


class _Recorder:
    """It holds what the function makes only weakly, so it takes no more memory than a run."""

    def __init__(self, undo: Undo) -> None:
        self.graph = Graph()
        self._undo = undo
        self._values: dict[int, tuple[ref[Tensor], Value]] = {}
        self._storages: dict[int, tuple[Value, torch.dtype]] = {}
        self._occupants: dict[int, tuple[ref[torch.UntypedStorage], int]] = {}
        """At each address, the latest storage and what stands for it in a ``Place``."""
        self._named = 0

    def on_call(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not hasattr(operator, "tags"):
            raise UntraceableError(f"it uses {operator}")
        if operator is aten.lift_fresh.default:
            constant = self._input(args[0].clone())
            self.graph.constants.add(constant)
            self.graph.calls.append(Call(aten.clone.default, [constant], {}, self._name(args[0])))
            return args[0]
        _refuse_value_dependence(operator, args)
        named = _map(self._read, args), {key: _map(self._read, kwargs[key]) for key in kwargs}
        result = operator(*args, **kwargs)
        self.graph.calls.append(Call(operator, *named, _map(self._name, result)))
        return result

    def _name(self, result: Any) -> Value | None:
        if not isinstance(result, Tensor):
            return None
        self._named += 1
        if not self._is_occupied(where := address(result)):
            known_as = where if where in self._storages else -self._named
            self._occupants[where] = ref(result.untyped_storage()), known_as
        value = Value(f"v{self._named}", Place.of(result, self._occupants[where][1]))
        self._values[id(result)] = ref(result), value
        return value

    def _is_occupied(self, where: int) -> bool:
        return where in self._occupants and self._occupants[where][0]() is not None

    def _input(self, tensor: Tensor) -> Value:
        value = Value(f"x{len(self.graph.inputs)}")
        self.graph.inputs[value] = tensor
        return value

    def _read(self, argument: Any) -> Any:
        known = self._values.get(id(argument))
        if known is None or known[0]() is not argument:
            if issubclass(type(argument), torch.Generator):  # its isinstance is slow Python
                raise UntraceableError("it draws from its own torch.Generator; pass the noise in")
            if not isinstance(argument, Tensor):
                return argument
            self._adopt(argument)
        return self._values[id(argument)][1]

    def _adopt(self, tensor: Tensor) -> None:
        """Express a tensor from outside as a view of its storage."""
        if tensor.numel() == 0:
            layout = {"dtype": tensor.dtype, "device": tensor.device}
            empty = Call(aten.zeros.default, [list(tensor.shape)], layout, self._name(tensor))
            self.graph.calls.append(empty)
            return
        where = address(tensor)
        if where not in self._storages:
            if self._is_occupied(where):
                raise UntraceableError("it reaches a tensor's memory behind PyTorch's back")
            self._undo.keep(tensor)
            self._storages[where] = (self._input(_whole_storage(tensor)), tensor.dtype)
        whole, dtype = self._storages[where]
        if dtype != tensor.dtype:
            raise UntraceableError("it reads one storage as two dtypes")
        self.graph.calls += view_calls(whole, self._name(tensor))


def view_calls(whole: Value, value: Any) -> list[Call]:
    """Make ``value`` from the whole storage that it lies in."""
    place = value.place
    if not place.is_contiguous:
        window = [whole, place.shape, place.stride, place.offset]
        return [Call(aten.as_strided.default, window, {}, value)]
    part, stop = Value(f"{value.name}_"), place.offset + math.prod(place.shape)
    return [
        Call(aten.slice.Tensor, [whole, 0, place.offset, stop], {}, part),
        Call(aten.view.default, [part, place.shape], {}, value),
    ]


def values_in(tree: Any) -> list[Value]:
    """Those of a value, or of nested lists."""
    found = []
    for part in tree if type(tree) is list else (tree,):
        if type(part) is Value:
            found.append(part)
        elif type(part) is list:
            found += values_in(part)
    return found


def _refuse_value_dependence(operator: Any, args: Sequence[Any]) -> None:
    if "data_dependent_output" in tags(operator):
        raise UntraceableError(
            f"it turns a tensor into a Python value{place_in_code()} (.item(), float(), an if, or "
            "a function that checks values, as one_hot does)"
        )
    if "dynamic_output_shape" in tags(operator):
        by_position = operator is aten.index.Tensor and all(
            index is None or index.dtype not in (torch.bool, torch.uint8) for index in args[1]
        )
        if not by_position:
            raise UntraceableError(
                f"the shape of {operator}'s result{place_in_code()} depends on the data"
            )


def place_in_code() -> str:
    """The innermost line that is not PyTorch's or the engine's."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "canter.engine.")):
            return f" at {Path(frame.f_code.co_filename).name}:{line}"
    return ""


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, (list, tuple)):
        return [_map(function, part) for part in tree]
    return function(tree)


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _whole_storage(tensor: Tensor) -> Tensor:
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return whole.set_(tensor.untyped_storage())
