"""From a function of tensors to the parts of a C99 source file."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from canter.engine.native.c99.arrays import Argument, Arrays
from canter.engine.native.c99.dialect import FUNCTIONS
from canter.engine.native.c99.rewrites import rewrite_of
from canter.engine.native.c99.rules import RULES
from canter.engine.native.c99.statements import statements_of
from canter.engine.native.c99.tracing import trace
from canter.engine.native.expressions import element
from canter.engine.native.fusion import fuse
from canter.engine.native.memory import Buffer, View
from canter.engine.native.translation import translate
from canter.engine.native.work import Foreign, Product, Statement
from canter.engine.trace.recording import UntraceableError, address


class Function(NamedTuple):
    """In its text, ``$`` stands for a prefix of the file's own."""

    definitions: list[str]
    """The constants and functions that the body needs."""
    body: list[str]
    """It names the arguments, and an array for each type of ``scratch``."""
    used: set[str]
    """The names of the arguments that it reads or writes."""
    scratch: dict[str, int]
    constant_bytes: int


def function_of(
    function: Callable[[], None], inputs: Sequence[Argument], outputs: Sequence[Argument]
) -> Function:
    """``function`` writes to the ``outputs``. Raises ``UntraceableError`` if C cannot do as it."""
    arguments = {address(each.tensor): each for each in (*inputs, *outputs)}
    work = _lowered(function, [*arguments.values()])
    work = _copies(work, {address(each.tensor) for each in outputs}) + work
    fused: list[Any] = [node.work for node in fuse(work, has_vectors=False)]
    arrays = Arrays(fused, arguments)
    body = [line for each in fused for line in statements_of(each, arrays)]
    called = [text for name, text in FUNCTIONS.items() if any(f"{name}(" in x for x in body)]
    definitions = arrays.definitions() + called
    return Function(definitions, body, arrays.used, arrays.scratch, arrays.constant_bytes)


def _lowered(
    function: Callable[[], None], arguments: Sequence[Argument]
) -> list[Statement | Product | Foreign]:
    """An operator that no rule takes is rewritten, and the function is then recorded again."""
    rewrites: dict[Any, Callable[..., Any]] = {}
    while True:
        traced = trace(function, [each.tensor for each in arguments], rewrites)
        work = translate(traced.program, 1, RULES)
        if not (foreign := [each.operator for each in work if isinstance(each, Foreign)]):
            break
        found = {x: rewrite for x in foreign if x not in rewrites and (rewrite := rewrite_of(x))}
        if not found:
            raise UntraceableError(
                f"it uses {foreign[0]}{traced.places[foreign[0]]}, which cannot be written in C"
            )
        rewrites |= found
    if traced.changes_itself:
        raise UntraceableError("it changes one of its own tensors at each call")
    return work


def _copies(
    work: Sequence[Statement | Product | Foreign], outputs: Collection[int]
) -> list[Statement | Product | Foreign]:
    """An input or a constant that is changed in place becomes scratch, which these first fill."""
    written: dict[Buffer | None, None] = {x.buffer: None for each in work for x in each.writes}
    copies: list[Statement | Product | Foreign] = []
    for buffer in written:
        if buffer and (tensor := buffer.tensor) is not None and address(tensor) not in outputs:
            whole = View(buffer, tensor.dtype, (len(tensor),), (1,))
            source, buffer.tensor = replace(whole, buffer=Buffer(buffer.size, tensor)), None
            copies.append(Statement(whole, element(source)))
    return copies
