"""Record only what a function computes from its arguments, in the types that the C has.

All that follows from the weights alone is worked out here, and reaches the graph as a constant.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from canter.engine import internals
from canter.engine.trace.program import Program
from canter.engine.trace.recording import Undo, address, aten, place_in_code, record, tags

Rewrites = Mapping[Any, Callable[..., Any]]
"""For an operator, a function that does the same with others."""

STAND_INS = {
    **dict.fromkeys((torch.float64, torch.float16, torch.bfloat16), torch.float32),
    torch.uint16: torch.int32,
    **dict.fromkeys((torch.uint32, torch.uint64), torch.int64),
}
"""What is computed in the place of each type that the C lacks."""


class Trace(NamedTuple):
    program: Program
    places: dict[Any, str]
    """Where in the code each operator was first called."""
    changes_itself: bool
    """Whether it writes to a tensor that outlives the call and is no argument."""


def trace(function: Callable[[], None], arguments: Sequence[Tensor], rewrites: Rewrites) -> Trace:
    """``function`` reads and writes the ``arguments`` in place."""
    folding, undo = _Folding(arguments, rewrites), Undo()

    def folded() -> None:
        with _OneHot(), internals.OperatorMode(folding.on_call):
            function()

    with torch.no_grad(), _unfused(), internals.unvalidated_distributions():
        graph = record(folded, undo)
    undo.restore()
    return Trace(Program(graph), folding.places, folding.changes_itself)


class _Folding:
    """It goes by storages, and keeps them all, so that no address comes up twice."""

    def __init__(self, arguments: Sequence[Tensor], rewrites: Rewrites) -> None:
        self.places: dict[Any, str] = {}
        self.changes_itself = False
        self._rewrites = rewrites
        self._varying = {address(x) for x in arguments}
        self._temporary = {address(x): x for x in arguments}
        self._recorded: set[int] = set()

    def on_call(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        read = _storages([args, [*kwargs.values()]])
        written = _storages(internals.written_arguments(operator, args, kwargs))
        is_constant = self._varying.isdisjoint(read) and self._recorded.isdisjoint(written)
        if is_constant and "nondeterministic_seeded" not in tags(operator):
            with internals.unrecorded():
                result = operator(*args, **kwargs)
        else:
            self.places.setdefault(operator, place_in_code())
            with internals.unrecorded():
                args, kwargs = _narrowed(args), {key: _narrowed(x) for key, x in kwargs.items()}
            own = operator.decompose if internals.is_composite(operator) else None
            if rewrite := self._rewrites.get(operator, own):
                with internals.OperatorMode(self.on_call):
                    result = rewrite(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            result = operator(*args, **kwargs)
            self._recorded.update(read)
            self._varying.update(written, _storages(result))
        self.changes_itself |= not written.keys() <= self._temporary.keys()
        is_fresh = operator is aten.lift_fresh.default
        self._temporary |= {k: x for k, x in _storages(result).items() if is_fresh or k not in read}
        return result


def _storages(tree: Any) -> dict[int, Tensor]:
    if isinstance(tree, list | tuple):
        return {where: x for part in tree for where, x in _storages(part).items()}
    return {address(tree): tree} if isinstance(tree, Tensor) and tree.numel() else {}


def _narrowed(tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return [_narrowed(part) for part in tree]
    if isinstance(tree, Tensor) and tree.dtype in STAND_INS:
        return tree.to(STAND_INS[tree.dtype])
    return STAND_INS.get(tree, tree) if isinstance(tree, torch.dtype) else tree


class _OneHot(TorchFunctionMode):
    """PyTorch's own ``one_hot`` reads its input in order to check it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.one_hot and args:
            count = args[1] if args[1:] else kwargs.get("num_classes", -1)
            if count > 0:
                return (args[0][..., None] == torch.arange(count)).long()
        return func(*args, **kwargs)


@contextmanager
def _unfused() -> Iterator[None]:
    """Inside, attention and ``nn.LSTM`` are made of plain operators."""
    backends: Any = torch.backends
    before = backends.mkldnn.enabled
    backends.mkldnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backends.mkldnn.enabled = before
