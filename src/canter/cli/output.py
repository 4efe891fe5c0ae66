"""Printing to a console, pipe or file whose encoding lacks some characters, as cp1252 lacks λ."""

import codecs
import io
import sys
import unicodedata

_SIGNS = {"±": "+/-", "×": "x", "…": "..."}
_GREEK = "GREEK SMALL LETTER "


def spell_out_the_unprintable() -> None:
    """From now on, standard output and error write such characters in ASCII."""
    codecs.register_error("canter.spell", _spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # UTF-8 lacks nothing but the bytes of a file name, which this handler gives back.
            is_complete = (stream.encoding, stream.errors) == ("utf-8", "surrogateescape")
            stream.reconfigure(errors=stream.errors if is_complete else "canter.spell")


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(map(_in_ascii, error.object[error.start : error.end])), error.end


def _in_ascii(char: str) -> str:
    name = unicodedata.name(char, "")
    if name.startswith(_GREEK) and " " not in (letter := name.removeprefix(_GREEK).lower()):
        return letter.replace("lamda", "lambda")
    if name.startswith("SUBSCRIPT") and char.isdigit():
        return str(unicodedata.digit(char))
    return _SIGNS.get(char) or char.encode("ascii", "backslashreplace").decode()
