"""A user's text as one word of a command that Canter offers."""

import os
import shlex


def quoted(word: str) -> str:
    safe = shlex.quote(word)
    return f'"{word}"' if os.name == "nt" and safe != word else safe  # cmd has no single quotes
