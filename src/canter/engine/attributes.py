"""Numbers that are plain attributes of the user's modules, which PyTorch does not save."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from canter.core.names import package_of

_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Attributes:
    """Only those that have changed since it was made are state. A factory sets the rest again."""

    def __init__(self, root: nn.Module) -> None:
        self._first = _numbers(root)

    def changed(self, root: nn.Module) -> dict[str, Any]:
        return {
            path: number
            for path, number in _numbers(root).items()
            if number is not None and repr(number) != repr(self._first.get(path))
        }

    def restore(self, root: nn.Module, changed: Mapping[str, Any]) -> None:
        for path in {*self.changed(root), *changed}:
            owner, _, name = path.rpartition(".")
            own = vars(root.get_submodule(owner))
            if path in changed or path in self._first:
                own[name] = changed.get(path, self._first.get(path))
            else:
                del own[name]


def _numbers(root: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value.item() if isinstance(value, np.generic) else value
        for path, module in root.named_modules()
        if package_of(module) != "canter"
        for name, value in vars(module).items()
        if name not in _OF_ANY_MODULE and (value is None or _is_number(value))
    }


def _is_number(value: object) -> bool:
    """One that a tensor can hold, and that comes back as what it was, unlike an enum's member."""
    if type(value) is int:
        return abs(value) < 2**63
    return type(value) in (bool, float) or isinstance(value, np.floating | np.integer | np.bool_)
