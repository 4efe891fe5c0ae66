"""The names that a function's code uses, each with the attributes and keys that it takes of it."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_FILLERS = ("EXTENDED_ARG", "NOP", "MAKE_CELL")


class Key(NamedTuple):
    value: Any


class Use(NamedTuple):
    """``CONFIG.scales["obs"]`` is the name ``CONFIG`` with the path ``("scales", Key("obs"))``.

    What the code does with the end of the path is not known. So an instruction that is not
    understood here only makes a path shorter, and more is watched.
    """

    scope: Literal["global", "local", "import"]
    name: str
    path: tuple[str | Key, ...]


@lru_cache(maxsize=256)
def uses(code: CodeType) -> tuple[Use, ...]:
    return tuple(dict.fromkeys(_uses(code)))


def _uses(code: CodeType) -> Iterator[Use]:
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _FILLERS]
    for at, instruction in enumerate(instructions):
        name, after = instruction.argval, instructions[at + 1 : at + 32]
        path = () if instruction.opname.startswith(("STORE", "DELETE")) else tuple(_path(after))
        if instruction.opname in _GLOBAL:
            yield Use("global", name, path)
        elif instruction.opname == "IMPORT_NAME":
            yield Use("import", name, ())
        elif instruction.opcode in (*dis.haslocal, *dis.hasfree):
            *others, last = name if isinstance(name, tuple) else (name,)  # 3.13 loads two at once
            yield from (Use("local", other, ()) for other in others)
            yield Use("local", last, path)


def mentions(code: CodeType) -> set[str]:
    """All that could be the name of an attribute that it reads."""
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}


def _path(instructions: Sequence[dis.Instruction]) -> Iterator[str | Key]:
    following = iter(instructions)
    for instruction in following:
        if instruction.opname in _ATTRIBUTE:
            yield instruction.argval
            if instruction.opname == "STORE_ATTR":
                return
        elif instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str):
            if next(following, instruction).opname != "BINARY_SUBSCR":
                return
            yield Key(instruction.argval)
        else:
            return
