"""The ``Text`` spaces of a Minari dataset, which are kept, become numbers or are left out."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError


class Texts:
    """``encode`` is a function from a string to numbers, whether to keep text, or None."""

    def __init__(self, encode: Any, name: str) -> None:
        if not (encode is None or isinstance(encode, bool) or callable(encode)):
            raise UsageError(f"text is {encode!r:.40}. Give True, False or a function of a string.")
        self._encode: Any = functools.cache(encode) if callable(encode) else None
        self._keeps = encode is True
        self._name, self._asked = name, encode is not None
        self._seen: dict[str, set[str]] = {}

    @property
    def doubt(self) -> str | None:
        """Text that never changes tells nothing. Any other may be what the task is."""
        changing = [path for path, texts in self._seen.items() if len(texts) > 1]
        if self._asked or not changing:
            return None
        return (
            f"{changing[0]} of {self._name} is text that changes. Load it with text=True to "
            "keep it, text=False to leave it out, or text= a function from a string to numbers"
        )

    def space(self, space: Any, example: Any, path: str) -> Any:
        """The space of what ``values`` gives. ``example`` is an episode's values."""
        kept = self._space(space, example)
        if kept is None or (path == "action" and not self._encode and kept != space):
            raise UsageError(
                f"the {path} of {self._name} is text. Load it with text= a function from a string "
                "to numbers."
            )
        return kept

    def values(self, space: Any, values: Any, path: str) -> Any:
        """An episode's values, with None for what is left out."""
        if isinstance(space, spaces.Text):
            if self._keeps:
                return values
            if self._encode:
                return np.array([self._encode(text) for text in values])
            if len(seen := self._seen.setdefault(path, set())) < 2:
                seen.update(values)
            return None
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return values
        parts = {key: self.values(x, values[key], f"{path}.{key}") for key, x in _parts(space)}
        kept = {key: part for key, part in parts.items() if part is not None}
        return (kept if isinstance(space, spaces.Dict) else tuple(kept.values())) or None

    def _space(self, space: Any, example: Any) -> Any:
        if isinstance(space, spaces.Text) and not self._keeps:
            shape = np.shape(self._encode(example[0])) if self._encode else None
            return None if shape is None else spaces.Box(-np.inf, np.inf, shape)
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return space
        parts = [(key, self._space(x, example[key])) for key, x in _parts(space)]
        if not (kept := [(key, part) for key, part in parts if part is not None]):
            return None
        return (
            spaces.Dict(kept)
            if isinstance(space, spaces.Dict)
            else spaces.Tuple(x for _, x in kept)
        )


def _parts(space: Any) -> Any:
    return space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
