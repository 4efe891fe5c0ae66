"""Run a function once and write down the ATen operators that it calls.

The function runs on the real modules. Any tensor that it reads but did not create becomes an input
by reference: the whole storage that the tensor lives in. So all the parameters of one optimiser
are a single input, and nothing has to be swapped into the modules.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from canter.engine import internals

aten = torch.ops.aten


class UntraceableError(Exception):
    """The function does something that a fixed graph cannot repeat."""


@dataclass(frozen=True)
class Value:
    """A tensor in a graph."""

    name: str
    is_cpu_float32: bool = False


@dataclass
class Call:
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Graph:
    """Operator calls that read and write the inputs in place, and return nothing."""

    inputs: dict[Value, Tensor] = field(default_factory=dict)
    constants: set[Value] = field(default_factory=set)
    """The inputs that the function created from Python data, as ``torch.tensor`` does."""
    calls: list[Call] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return any(torch.Tag.nondeterministic_seeded in call.operator.tags for call in self.calls)


class Undo:
    """Copies of storages, taken before a trial run so that the run leaves no trace."""

    def __init__(self, read_only: Iterable[Tensor] = ()) -> None:
        self._skipped = {_address(tensor) for tensor in read_only}
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def keep(self, tensor: Tensor) -> None:
        address = _address(tensor)
        if address not in self._skipped and address not in self._saved:
            whole = _whole_storage(tensor)
            self._saved[address] = (whole, whole.clone())

    def current(self) -> list[Tensor]:
        """The present contents of all that is kept, as bytes, so that NaN equals NaN."""
        return [whole.clone().view(torch.uint8) for whole, _ in self._saved.values()]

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
    def __init__(self, undo: Undo) -> None:
        self.graph = Graph()
        self._undo = undo
        self._values: dict[int, Value] = {}
        self._storages: dict[int, tuple[Value, torch.dtype]] = {}
        self._created: set[int] = set()
        self._alive: list[Tensor] = []  # so that no id or address is used twice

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
        self._alive.append(result)
        self._values[id(result)] = value = Value(
            f"v{len(self._alive)}", result.is_cpu and result.dtype == torch.float32
        )
        if _address(result) not in self._storages:
            self._created.add(_address(result))
        return value

    def _input(self, tensor: Tensor) -> Value:
        value = Value(f"x{len(self.graph.inputs)}")
        self.graph.inputs[value] = tensor
        return value

    def _read(self, argument: Any) -> Any:
        if isinstance(argument, torch.Generator):
            raise UntraceableError("it draws from its own torch.Generator; pass the noise in")
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self._values:
            self._adopt(argument)
        return self._values[id(argument)]

    def _adopt(self, tensor: Tensor) -> None:
        """Express a tensor from outside as a view of its storage."""
        if tensor.numel() == 0:
            layout = {"dtype": tensor.dtype, "device": tensor.device}
            empty = Call(aten.zeros.default, [list(tensor.shape)], layout, self._name(tensor))
            self.graph.calls.append(empty)
            return
        address = _address(tensor)
        if address in self._created:
            raise UntraceableError("it reaches a tensor's memory behind PyTorch's back")
        if address not in self._storages:
            self._undo.keep(tensor)
            self._storages[address] = (self._input(_whole_storage(tensor)), tensor.dtype)
        whole, dtype = self._storages[address]
        if dtype != tensor.dtype:
            raise UntraceableError("it reads one storage as two dtypes")
        start, shape = int(tensor.storage_offset()), list(tensor.shape)
        value = self._name(tensor)
        assert value is not None
        if tensor.is_contiguous():
            part = Value(f"{value.name}_")
            bounds = [whole, 0, start, start + tensor.numel()]
            self.graph.calls.append(Call(aten.slice.Tensor, bounds, {}, part))
            self.graph.calls.append(Call(aten.view.default, [part, shape], {}, value))
        else:
            window = [whole, shape, list(tensor.stride()), start]
            self.graph.calls.append(Call(aten.as_strided.default, window, {}, value))


def _refuse_value_dependence(operator: Any, args: Sequence[Any]) -> None:
    if torch.Tag.data_dependent_output in operator.tags:
        raise UntraceableError("it turns a tensor into a Python value (.item(), float() or an if)")
    if torch.Tag.dynamic_output_shape in operator.tags:
        by_position = operator is aten.index.Tensor and all(
            index is None or index.dtype not in (torch.bool, torch.uint8) for index in args[1]
        )
        if not by_position:
            raise UntraceableError(f"the shape of {operator}'s result depends on the data")


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return [_map(function, part) for part in tree]
    return function(tree)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _whole_storage(tensor: Tensor) -> Tensor:
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return whole.set_(tensor.untyped_storage())
