"""Flags, derived from the same declarations that check Python arguments and config files."""

import ast
import json
import re
import shutil
import textwrap
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from canter.core.errors import UsageError, unknown
from canter.core.options import Declared, Option, is_call

Flags = Mapping[str, Declared]


def flag(name: str, kind: Any, help: str, default: Any = None, **limits: Any) -> Flags:
    return {name: Declared(name, kind, Option(help, **limits), default)}


class HelpShown(Exception):
    """The line only asked for help."""


@dataclass
class CommandLine:
    """Leading words, then each flag with the words that follow it.

    Which flags exist depends on the algorithm that the words name, so the line is split first and
    checked afterwards. argparse would need two passes, and reads neither ``--stop-at -1e3`` nor
    both of ``--best runs/a`` and ``--best false``.
    """

    words: list[str] = field(default_factory=list)
    given: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def split(cls, arguments: Sequence[str], known: Flags) -> "CommandLine":
        """A word after a ``known`` flag that has all its values is a leading word."""
        line, name = cls(), None
        for argument in arguments:
            if argument == "-h" or argument.startswith("--"):
                written, equals, value = argument.partition("=")
                name = "help" if argument == "-h" else written[2:].replace("-", "_")
                if not _takes_many(known.get(name)) and name in line.given:
                    del line.given[name]  # the last one counts
                line.given.setdefault(name, []).extend([value] if equals else [])
            elif re.match(r"-[A-Za-z]", argument):
                raise unknown("flag", argument, map(_spelled, known))
            elif name is None or _is_full(name, known, line.given[name], argument):
                line.words.append(argument)
                name = None
            else:
                line.given[name].append(argument)
        return line

    def expect(self, least: int, most: int | None, usage: str) -> None:
        if len(self.words) < least or (most is not None and len(self.words) > most):
            found = f"got {' '.join(map(repr, self.words))}" if self.words else "got nothing"
            raise UsageError(f"{found}. Usage: {usage}")

    def read(self, *groups: Flags) -> list[dict[str, Any]]:
        """The converted values for each group of flags. Any other flag is an error."""
        values: list[dict[str, Any]] = [{} for _ in groups]
        for name, words in self.given.items():
            for group, found in zip(groups, values, strict=True):
                negated = group.get(name.removeprefix("no_"))
                if name in group:
                    found[name] = _value(group[name], words)
                    break
                if negated and bool in negated.alternatives and not words:
                    found[negated.name] = False
                    break
            else:
                raise unknown("flag", _spelled(name), [_spelled(n) for g in groups for n in g])
        return values


def parse(
    arguments: Sequence[str],
    usage: str,
    n_words: tuple[int, int | None],
    sections: Mapping[str, Flags],
    closing: str = "",
) -> CommandLine:
    """``n_words`` is the least and the most. ``sections`` holds the flags by title."""
    known = {name: item for flags in sections.values() for name, item in flags.items()}
    line = CommandLine.split(arguments, known)
    if "help" in line.given:
        show_help(usage, sections, closing)
    line.expect(*n_words, usage)
    return line


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _takes_many(item: Declared | None) -> bool:
    kinds = item.alternatives if item else ()
    return any(typing.get_origin(kind) in (tuple, dict) for kind in kinds)


def _is_full(name: str, known: Flags, words: list[str], word: str) -> bool:
    item = known.get(name)
    if name == "help" or (item is None and name.startswith("no_")):
        return True
    if item is None or _takes_many(item):
        return False
    if not words and bool in item.alternatives:
        try:
            item.convert(word)
        except UsageError:
            return item.type is bool
    return bool(words)


def _value(item: Declared, words: list[str]) -> Any:
    if not words:
        if bool in item.alternatives:
            return True
        raise UsageError(f"{_spelled(item.name)} needs a value: {item.accepts}.")
    if any(typing.get_origin(kind) is dict for kind in item.alternatives):
        if item.choices and len(words) == 1 and not {"=", "{"} & set(words[0]):
            return item.convert(words[0])
        return _table(item.name, words, any_key=bool(item.choices))
    if len(words) > 1 and not _takes_many(item):
        raise UsageError(f"{_spelled(item.name)} takes one value, and got {' '.join(words)}.")
    return item.convert(
        words if _takes_many(item) and any(map(is_call, words)) else ",".join(words)
    )


def _table(name: str, words: list[str], any_key: bool) -> dict[str, Any]:
    """``key=value`` pairs, or one JSON object or Python dict."""
    table: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if isinstance(whole := _literal(word), dict):
            table.update(whole)
        elif equals and (key.isidentifier() or (key and any_key)):
            table[key] = _literal(value)
        else:
            raise UsageError(f"{_spelled(name)} takes key=value pairs, not {word!r}.")
    return table


def _literal(text: str) -> Any:
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return read(text)
    return text


def show_help(usage: str, sections: Mapping[str, Flags], closing: str) -> NoReturn:
    width = min(shutil.get_terminal_size().columns, 100)
    print(f"usage: {usage}")
    for title, flags in sections.items():
        print(f"\n{title}:")
        for item in flags.values():
            default = "" if item.default in (None, ()) else f" [{shown(item.default)}]"
            choices = f" One of: {', '.join(item.choices)}." if len(item.choices) > 1 else ""
            head = f"  {_spelled(item.name):24} "
            text = f"{item.option.help}{choices}{default}"
            print(textwrap.fill(text, width, initial_indent=head, subsequent_indent=" " * 27))
    if closing:
        print(f"\n{textwrap.fill(closing, width)}")
    raise HelpShown


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
