"""Find the Python state that a step reads while it is recorded, which its graph would freeze."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from canter.core.names import package_of
from canter.engine import internals
from canter.engine.trace.globals import GuardBuilder, is_frozen, is_library
from canter.engine.trace.guards import MISSING, PLAIN, REMEDY, Guard
from canter.engine.trace.recording import UntraceableError, place_in_code
from canter.usercode.bytecode import uses

_FROZEN = (*PLAIN, Tensor)
_OF_ANY_MODULE = frozenset(dir(nn.Module())) - {"forward"}


class Watch:
    """Of ``root``'s modules and of ``others``, each attribute that is read is seen as it is read.

    Globals and closures cannot be spied on in that way. So for each function of the user's that
    runs, its code says which it uses. Canter's own code has none that change, and costs no guard.
    """

    def __init__(self, root: nn.Module, others: Sequence[object], function: object) -> None:
        self._root, self._modules = root, list(root.modules())
        self._spied = {id(thing): thing for thing in (*self._modules, *others)}
        self._builder = GuardBuilder([*self._spied.values(), *root.parameters(), *root.buffers()])
        self._function = function
        self._read: set[tuple[int, str]] = set()
        self._entered: set[tuple[Any, ...]] = set()
        self._inner: set[CodeType] = set()
        self._importing = False
        self._refusal: UntraceableError | None = None
        self._tables = [
            (table, table.copy())
            for module in self._modules
            for table in (vars(module), vars(module)["_buffers"])
        ]

    @property
    def guards(self) -> list[Guard]:
        return self._builder.guards

    @property
    def saw_users_code(self) -> bool:
        return bool(self._entered)

    @contextmanager
    def looking(self) -> Iterator[None]:
        self._builder.whole(self._function, "what its function was given")
        self._guard_buffers_and_hooks()
        with ExitStack() as stack:
            stack.enter_context(no_garbage_collection())  # finalisers would pass for the step
            # A GPU's backward pass would run the user's hooks in a thread of its own.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for kind in {type(thing) for thing in self._spied.values()}:
                if kind.__getattribute__ is object.__getattribute__:
                    stack.enter_context(_replaced(kind, "__getattribute__", self._spy()))
            for name in ("numpy", "tolist"):  # which call no operator, and so are not recorded
                stack.enter_context(_replaced(Tensor, name, self._refusing(name)))
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            yield
        if self._refusal:  # which the user's code may have caught
            raise UntraceableError(*self._refusal.args)

    def changes(self) -> list[Guard]:
        """What the step itself has changed. Raises if that is a generator."""
        for generator in self._builder.generators:
            if not generator.holds:
                raise UntraceableError(f"it draws from {generator.label}; use torch.rand or randn")
        return [guard for guard in self.guards if not guard.holds]

    def require_no_change(self) -> None:
        for guard in self.changes():
            raise UntraceableError(f"it changes {guard.label}; {REMEDY}")

    def undo(self) -> None:
        """Put back all that the step has changed, so that an eager run starts where it would."""
        for guard in reversed([*self.guards, *self._builder.generators]):
            if guard.write and not guard.holds:
                guard.write(guard.seen)
        for table, before in self._tables:
            table.clear()
            table.update(before)

    def _guard_buffers_and_hooks(self) -> None:
        builder = self._builder
        for module in (x for x in self._modules if package_of(x) != "canter"):
            for name, buffer in (table := vars(module)["_buffers"]).items():
                label = f"the tensor that {type(module).__name__}.{name} is bound to"
                if builder.slot(table, name, label) is not None:
                    builder.guard(label, buffer.data_ptr)
        hooks = _HookCount([*self._modules[1:], *self._root.parameters()])
        builder.guard("a network's hooks", hooks)
        for table in hooks.tables():
            builder.whole(table, "a network's hooks")

    def _spy(self) -> Callable[[object, str], Any]:
        def spy(thing: object, name: str) -> Any:
            if name not in _OF_ANY_MODULE and (key := (id(thing), name)) not in self._read:
                self._read.add(key)
                if id(thing) in self._spied:
                    self._remembering(self._on_read, thing, name)
            return object.__getattribute__(thing, name)

        return spy

    def _on_read(self, thing: object, name: str) -> None:
        own, label = vars(thing), f"the Python attribute {type(thing).__name__}"
        value, package = own.get(name, MISSING), package_of(thing)
        if package == "torch":  # rates and slopes, which people anneal
            matters = isinstance(value, float | Tensor) or (
                type(value) is int and "dim" not in name
            )
        elif package == "canter" and thing is self._root:  # its options, and its methods
            is_method = callable(getattr(type(thing), name, None))
            matters = is_method or is_frozen(value) or callable(value) or isinstance(value, _FROZEN)
        elif package == "canter":
            matters = isinstance(value, _FROZEN)
        else:
            self._builder.follow(thing, [name], label)
            return
        if matters:
            self._builder.slot(own, name, f"{label}.{name}")
            if callable(value):
                self._builder.whole(value, f"{label}.{name}")

    def _refusing(self, name: str) -> Callable[..., Any]:
        method, thread = getattr(Tensor, name), threading.get_ident()

        def refusing(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and not self._importing:
                self._refusal = self._refusal or UntraceableError(
                    f"it turns a tensor into a Python value{place_in_code()} (.{name}())"
                )
            return method(*args, **kwargs)

        return refusing

    def _remembering(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except UntraceableError as error:
            self._refusal = UntraceableError(*error.args)  # without its frames
            raise

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if self._importing:
            return None
        if frame.f_code.co_name == "<module>":
            self._importing = True
            return self._until_imported
        if not is_library(frame.f_globals.get("__name__")):
            self._remembering(self._enter, frame)
        return None

    def _until_imported(self, _: FrameType, event: str, __: Any) -> Any:
        self._importing = event != "return"
        return self._until_imported

    def _enter(self, frame: FrameType) -> None:
        code, builder, names = frame.f_code, self._builder, frame.f_globals
        values = dict(frame.f_locals)
        lasting = {name: x for name, x in values.items() if id(x) in builder.known}
        free = [values.get(name, MISSING) for name in code.co_freevars]
        # A function that the step itself defines closes over what its maker has been followed for.
        is_older = code not in self._inner or code in builder.functions
        is_closure = is_older and bool({*code.co_freevars} - {"__class__"})
        key = code, id(names), *map(id, lasting.values()), *map(id, free * is_closure)
        if key in self._entered:
            return
        self._entered.add(key)
        self._inner.update(x for x in code.co_consts if isinstance(x, CodeType))
        cells = self._cells(code, free) if is_closure else []
        builder.follow_globals(code, names)
        for _, name, path in (use for use in uses(code) if use.scope == "local"):
            if is_closure and name in code.co_freevars:
                for cell in (each[code.co_freevars.index(name)] for each in cells):
                    label = f"the variable {name}"
                    write = partial(setattr, cell, "cell_contents")
                    builder.follow(builder.guard(label, partial(_held, cell), write), path, label)
            elif name in lasting:
                label = f"the Python attribute {type(lasting[name]).__name__}"
                builder.follow(lasting[name], path, label)

    def _cells(self, code: CodeType, free: list[Any]) -> list[tuple[CellType, ...]]:
        """The closure of the function that is running, which its frame does not give away."""

        def matching(functions: list[Any]) -> list[tuple[CellType, ...]]:
            closures = [x.__closure__ for x in functions if isinstance(x, FunctionType)]
            return [x for x in closures if x and [*map(id, map(_held, x))] == [*map(id, free)]]

        found = matching(self._builder.functions.get(code, [])) or matching(gc.get_referrers(code))
        if not found:
            raise UntraceableError(f"what {code.co_name} closes over cannot be watched")
        return found


class _HookCount:
    """Counts the hooks anew only once PyTorch has registered one, on anything."""

    def __init__(self, owners: Sequence[nn.Module | Tensor]) -> None:
        self._owners, self._at, self._count = owners, -1, 0

    def tables(self) -> list[dict[int, Any]]:
        return internals.hook_tables(self._owners)

    def __call__(self) -> int:
        if self._at != RemovableHandle.next_id:
            self._at, self._count = RemovableHandle.next_id, sum(map(len, self.tables()))
        return self._count


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _replaced(kind: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = vars(kind).get(name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        setattr(kind, name, before) if before else delattr(kind, name)


def _held(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
