"""Options declared once, as annotated dataclass fields.

The same declaration checks a Python argument, reads a flag or a TOML value, and supplies the help
text: ``gamma: Annotated[float, Option("Discount factor.", low=0, high=1)] = 0.99``.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NewType, TypeVar, dataclass_transform

import numpy as np

from canter.core.errors import UsageError, missing_attribute, refuse_habit, unknown
from canter.core.habits import without_model
from canter.core.numbers import parse_count, parse_number
from canter.core.rhythms import Scalable
from canter.core.schedules import Linear

T = TypeVar("T")
ImportName = NewType("ImportName", str)
"""``module:name``, for an option whose other words must not pass for one."""
CONTINUOUS_ACTIONS, DEFAULT_CNN = "continuous actions", "an image for the default encoder"
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Option:
    """An option's help text and range. ``above`` is an exclusive lower bound."""

    help: str
    low: float | None = None
    high: float | None = None
    above: float | None = None
    needs: str | None = None
    """What it takes for this one to do anything: ``"memory"``, an option that is on; ``"no tau"``,
    one that is off; ``"noise_process=ou"``, one with that value; or a fact of the run,
    such as ``"continuous actions"``."""


@dataclass(frozen=True)
class Declared:
    """One field of an options class."""

    name: str
    type: Any
    option: Option
    default: Any

    @property
    def alternatives(self) -> tuple[Any, ...]:
        return _alternatives(self.type)

    @property
    def choices(self) -> list[str]:
        """The words that the option takes."""
        return [a for kind in self.alternatives for a in _literals(kind) if isinstance(a, str)]

    @property
    def accepts(self) -> str:
        """What the option takes, in words."""
        return " or ".join(_in_words(kind) for kind in self.alternatives)

    def convert(self, value: Any) -> Any:
        """``value`` as the declared type. Text is parsed, as it comes from a flag or a file."""
        try:
            converted = _convert(self.type, value)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None
        except ValueError:
            if isinstance(value, str) and len(self.choices) > 1:
                switch = ["true", "false"] if bool in self.alternatives else []
                raise unknown(self.name, value, [*self.choices, *switch]) from None
            raise UsageError(f"{self.name} must be {self.accepts}, not {value!r}.") from None
        self._check_range(converted)
        return converted

    def _check_range(self, value: Any) -> None:
        low, high, above = self.option.low, self.option.high, self.option.above
        if isinstance(value, Linear):
            values = [value.start, value.end]
            if above is not None and max(values) > above:  # a schedule may run down to the bound
                low, above = above, None
        else:
            values = list(value) if isinstance(value, tuple) else [value]
        for number in values:
            if isinstance(number, bool) or not isinstance(number, int | float):
                continue
            if low is not None and number < low:
                rule = f"at least {low:g}"
            elif above is not None and number <= above:
                rule = f"above {above:g}"
            elif high is not None and number > high:
                rule = f"at most {high:.10g}"
            else:
                continue
            usual = f" The default is {self.default}." if self.default is not None else ""
            raise UsageError(f"{self.name} must be {rule}, not {value}.{usual}")


def declared(cls: Any) -> dict[str, Declared]:
    """The options of a dataclass, by name."""
    return _declared(cls)


@functools.cache
def _declared(cls: type) -> dict[str, Declared]:
    hints = typing.get_type_hints(cls, include_extras=True)
    found = {}
    for item in dataclasses.fields(cls):
        kind, option = hints[item.name], Option("")
        if typing.get_origin(kind) is Annotated:
            kind, *extras = typing.get_args(kind)
            option = next((e for e in reversed(extras) if isinstance(e, Option)), option)
        default = item.default
        if default is dataclasses.MISSING:
            default = (
                None if item.default_factory is dataclasses.MISSING else item.default_factory()
            )
        found[item.name] = Declared(item.name, kind, option, default)
    return found


def idle_options(given: Any, continuous: bool = True, images: bool = True) -> list[str]:
    """A notice for each option that was changed, but that is left with no effect.

    ``continuous`` is whether any part of the env's actions is, and ``images`` whether it shows any.
    """
    has_cnn = images and getattr(given, "encoder", None) is None
    lines, facts = [], {CONTINUOUS_ACTIONS: continuous, DEFAULT_CNN: has_cnn}
    for name, item in declared(type(given)).items():
        needs = item.option.needs
        if needs and getattr(given, name) != item.default and not _holds(needs, given, facts):
            cause = f"with {needs[3:]}" if needs.startswith("no ") else f"without {needs}"
            lines.append(f"{name} does nothing {cause}.")
    return lines


def _holds(needs: str, given: Any, facts: Mapping[str, bool]) -> bool:
    if needs in facts:
        return facts[needs]
    if needs.startswith("no "):
        return not getattr(given, needs.removeprefix("no "), False)
    name, equals, value = needs.partition("=")
    return str(getattr(given, name, value)) == value if equals else bool(getattr(given, name, True))


def check_names(what: str, given: Iterable[str], valid: Iterable[str]) -> None:
    valid = list(valid)
    for name in given:
        if name not in valid:
            raise unknown(what, name, valid)


# Not declared frozen, since mypy would then take a restated default for a property's method.
@dataclass_transform(kw_only_default=True)
def options(cls: type[T]) -> type[T]:
    """Make ``cls`` a frozen, keyword-only dataclass that converts and checks its fields.

    A bare ``lr = 1e-3`` gives an inherited option a new default, and keeps its help and range.
    """
    restated = {
        name: hint
        for base in filter(dataclasses.is_dataclass, reversed(cls.__bases__))
        for name, hint in typing.get_type_hints(base, include_extras=True).items()
        if name in vars(cls)
    }
    cls.__annotations__ = {**restated, **inspect.get_annotations(cls)}
    own_checks = cls.__dict__.get("__post_init__")
    inherited_checks = getattr(cls, "__post_init__", None)

    def convert_fields(self: Any) -> None:
        for name, item in declared(type(self)).items():
            object.__setattr__(self, name, item.convert(getattr(self, name)))
        if checks := own_checks or inherited_checks:
            checks(self)

    cls.__post_init__ = convert_fields  # type: ignore[attr-defined]
    cls = dataclass(frozen=True, kw_only=True)(cls)
    generated = cls.__init__

    @functools.wraps(generated)
    def checked_init(self: Any, *unnamed: Any, **given: Any) -> None:
        if len(unnamed) == 1 and (name := getattr(cls, "by_position", None)) and name not in given:
            given[name] = unnamed[0]
        elif unnamed:
            name = type(self).__name__
            how = f" {without_model(name)}" if hasattr(cls, "family") else ""
            raise UsageError(f"{name} takes options by name only.{how}")
        for kind in type(self).__mro__[: type(self).__mro__.index(cls)]:
            if _has_options(kind, declared(cls)) and not _is_dataclass_itself(kind):
                raise UsageError(f"{kind.__name__} sets options. Put @parts.options above it.")
        check_names(f"{cls.__name__} option", given, declared(cls))
        generated(self, **given)

    cls.__init__ = checked_init  # type: ignore[method-assign]
    if hasattr(cls, "family") and not hasattr(cls, "__getattr__"):
        cls.__getattr__ = missing_attribute  # type: ignore[attr-defined]
        cls.load = vars(cls).get("load", _NoLoad())  # type: ignore[attr-defined]
    return cls


class _NoLoad:
    """``PPO.load`` is asked of the class, which ``__getattr__`` does not serve."""

    def __get__(self, instance: Any, owner: type) -> None:
        refuse_habit(owner.__name__, "load")


def _has_options(kind: type, inherited: Iterable[str]) -> bool:
    annotated = (x for x in inspect.get_annotations(kind).values() if "ClassVar" not in str(x))
    return any(annotated) or any(name in vars(kind) for name in inherited)


def _is_dataclass_itself(kind: type) -> bool:
    return "__dataclass_fields__" in vars(kind)


def _alternatives(kind: Any) -> tuple[Any, ...]:
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if union else (kind,)


def _literals(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) is Literal else ()


def _in_words(kind: Any) -> str:
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        return " or ".join(repr(choice) for choice in typing.get_args(kind))
    if origin is tuple and typing.get_args(kind)[:1] == (int,):
        return "a list of whole numbers"
    words = {
        type(None): "none",
        bool: "true or false",
        int: "a whole number",
        Scalable: "a least size (N+)",
        float: "a number",
        str: "text",
        ImportName: "an import name",
        Linear: "a schedule (start:end[:steps])",
        tuple: "a list",
        dict: "a table (a dict)",
        Callable: "a callable",
    }
    return words.get(origin, "a value")


def _convert(kind: Any, value: Any) -> Any:
    alternatives = _alternatives(kind)
    if type(None) in alternatives and (
        value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
    ):
        return None
    for alternative in alternatives:
        if alternative is type(None):
            continue
        try:
            return _convert_one(alternative, value)
        except UsageError:
            raise
        except ValueError:
            continue
    raise ValueError(value)


def _convert_one(kind: Any, value: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    text = value.strip().lower() if isinstance(value, str) else None
    if origin is Literal:
        return _only(choice for choice in _literals(kind) if choice == (text or value))
    if origin is bool:
        if isinstance(value, bool | np.bool_) or (type(value) is int and value in (0, 1)):
            return bool(value)
        return _only(truth for word, truth in _TRUTHS.items() if word == text)
    if origin is Scalable:
        return Scalable.parse(value)
    if origin is int:
        return parse_count(value)
    if origin is float:
        return parse_number(value)
    if origin is str:
        return _only(os.fspath(v) for v in [value] if isinstance(v, str | os.PathLike))
    if origin is ImportName:
        return _only(v for v in [value] if text and ":" in text)
    if origin is Linear:
        if isinstance(value, Mapping):
            check_names("schedule key", value, ("start", "end", "steps"))
            with contextlib.suppress(TypeError):
                return Linear(**value)
        return value if isinstance(value, Linear) else Linear.parse(str(value))
    if origin is tuple:
        return _convert_tuple(typing.get_args(kind), value)
    if origin is dict:
        return _only(dict(v) for v in [value] if isinstance(v, Mapping))
    if origin is Callable:
        return _only(v for v in [value] if callable(v))
    return value


def is_call(text: str) -> bool:
    """Whether it is an import name with arguments, whose commas make no list of it."""
    return bool(re.match(r"\s*\w+[.:][\w.:]+\s*\(", text))


def _convert_tuple(arguments: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    element = arguments[0] if arguments[1:] == (...,) else Any
    if isinstance(value, str) and not is_call(value):
        separators = r"[,x\s]+" if element is int else r"\s*,\s*"
        value = [part for part in re.split(separators, value.strip("()[] ")) if part]
    elif not isinstance(value, list | tuple | range | np.ndarray):
        value = [value]
    return tuple(_convert(element, part) for part in value)


def _only(matches: Iterable[T]) -> T:
    for match in matches:
        return match
    raise ValueError
