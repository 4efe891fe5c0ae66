"""A compiled step: tables of tasks for the runtime, and between them any calls into PyTorch."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from canter.engine import internals
from canter.engine.arguments import tensors_in
from canter.engine.native.memory import Access, Buffer, View
from canter.engine.native.scheduling import Task
from canter.engine.native.work import Foreign

Feeds = Sequence[tuple[NDArray[Any], NDArray[Any]]]
"""Arrays of the step's, each with the contiguous rows that it holds in turn."""
_OPENMP = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"
_FAILURE = "an index is out of bounds, or an integer is divided by zero, in a compiled step"


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _openmp() -> list[int] | None:
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return [address_of(getattr(library, name)) for name in _OPENMP]
    except AttributeError:  # PyTorch was built without it, so one thread takes all the tasks
        return None


class Executable:
    def __init__(
        self,
        segments: Sequence[list[Task] | Foreign],
        functions: Mapping[str, int],
        runtime: ctypes.CDLL,
        places: Mapping[Buffer, int],
        size: int,
        inputs: Sequence[Tensor],
    ) -> None:
        self._segments, self._functions, self._places = segments, functions, places
        self._inputs, self._scratch = inputs, torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._threads = torch.get_num_threads()
        self._once, self._many = runtime["run_once"], runtime["run_many"]
        self._many.restype, self._many.argtypes = (
            ctypes.c_int64,
            [ctypes.c_void_p, ctypes.c_int64] * 3,
        )
        self.foreign = [str(each.operator) for each in segments if isinstance(each, Foreign)]
        """The operators that are left to PyTorch."""
        self._addresses: list[int] | None = None
        self._tables: list[ctypes.Array[ctypes.c_int64]] = []
        self._runs: list[Callable[[], Any]] = []

    def __call__(self) -> None:
        self.follow_inputs()
        self.again()

    def follow_inputs(self) -> None:
        """A storage can move, as it does when someone puts a network into shared memory."""
        if (now := [*map(Tensor.data_ptr, self._inputs)]) != self._addresses:
            self._addresses, self._tables = now, []
            self._runs = [
                self._call(each) if isinstance(each, Foreign) else self._table(each)
                for each in self._segments
            ]

    def again(self) -> None:
        """Where no input can have moved since the last call."""
        for run in self._runs:
            if run():
                raise RuntimeError(_FAILURE)

    def repeat(
        self, times: int, feeds: Feeds = (), results: Feeds = (), watched: Any = None
    ) -> int:
        """``again``, with no Python between. It ends early once ``watched`` is not all finite.

        Returns how many times it ran. It is for a step with no ``foreign`` operator.
        """
        words: list[int] = []
        for is_result, pairs in enumerate((feeds, results)):
            for ours, rows in pairs:
                if (rows.dtype, rows.shape) != (ours.dtype, (times, *ours.shape)):
                    raise ValueError("each run needs a row like the array that the step has")
                words += ours.ctypes.data, rows.ctypes.data, ours.nbytes, is_result
        table = (ctypes.c_int64 * len(words))(*words)
        watch = (0, 0) if watched is None else (watched.ctypes.data, watched.size)
        if (done := self._many(self._tables[0], times, table, len(words) // 4, *watch)) < 0:
            raise RuntimeError(_FAILURE)
        return int(done)

    def _table(self, tasks: Sequence[Task]) -> Callable[[], Any]:
        # A team of another size than PyTorch's would have OpenMP end threads and start them again.
        threads = self._threads if _openmp() and any(task.thread for task in tasks) else 1
        words = [*(_openmp() or [0] * len(_OPENMP)), threads, len(tasks), 0]
        for task in tasks:
            words += [self._functions[task.function], task.thread, task.waits, len(task.arguments)]
            words += map(self._word, task.arguments)
        self._tables.append(table := (ctypes.c_int64 * len(words))(*words))
        return partial(self._once, table)

    def _word(self, argument: int | Access | NDArray[Any]) -> int:
        if isinstance(argument, Access):
            tensor, start = self._start(argument)
            return tensor.data_ptr() + start
        return argument if isinstance(argument, int) else argument.ctypes.data

    def _start(self, access: Access) -> tuple[Tensor, int]:
        assert access.buffer is not None
        if access.buffer.tensor is not None:
            return access.buffer.tensor, access.start
        return self._scratch, self._places[access.buffer] + access.start

    def _tensors(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self._tensors(part) for part in tree]
        if not isinstance(tree, View):
            return tree
        made = torch.empty([0] if tree.count else tree.shape, dtype=tree.dtype, device="cpu")
        if not tree.count:
            return made
        tensor, start = self._start(tree.access())
        offset = start // tree.dtype.itemsize
        return made.set_(tensor.untyped_storage(), offset, tree.shape, tree.strides)

    def _call(self, work: Foreign) -> Callable[[], None]:
        kwargs = {key: self._tensors(x) for key, x in work.kwargs.items()}
        call = partial(internals.direct_call(work.operator), *self._tensors(work.args), **kwargs)
        targets = self._tensors(work.results)

        def run() -> None:
            with internals.inference_guard():
                for target, result in zip(targets, tensors_in(call()), strict=True):
                    if target is not None:
                        target.copy_(result)

        return run
