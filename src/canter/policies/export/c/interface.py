"""The C names and types of a policy's inputs and outputs."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from canter.core.spaces import Space
from canter.policies.export.graph import Signature

Role = Literal["obs", "action_mask", "state", "reward", "action"]
_LONGEST = 48
_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Parameter:
    """An argument of the C function, or the state, which lies in its context."""

    name: str
    role: Role
    path: str
    """Of its leaf, in a space that has several."""
    space: Space
    dtype: str
    """NumPy's name for its type in C."""

    @property
    def type(self) -> str:
        return "float" if self.dtype == "float32" else f"{self.dtype}_t"

    @property
    def size(self) -> int:
        return math.prod(self.space.shape)

    @property
    def declaration(self) -> str:
        if self.role == "reward":
            return f"float {self.name}"
        return f"{'const ' * (self.role != 'action')}{self.type} *{self.name}"


def identifier(text: str) -> str:
    """Letters, digits and single underscores. A letter outside ASCII is spelled by its number."""
    spelled = "".join(f"_u{ord(x):x}_" if x.isalnum() and not x.isascii() else x for x in text)
    return "_".join(re.findall(r"[A-Za-z0-9]+", spelled))


def prefix_of(stem: str) -> str:
    """What the names in a file of that name begin with."""
    name = identifier(stem)
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def quoted(text: object) -> str:
    """For a comment: one line of ASCII, which neither ends it nor holds a trigraph."""
    return re.sub(r"\*(?=/)|(?<=/)\*|(?<=\?)\?", lambda x: f"\\x{ord(x[0]):x}", ascii(str(text)))


def parameters_of(signature: Signature, prefix: str) -> list[Parameter]:
    """One for each of the signature's inputs, and then for each leaf of the action."""
    spec, spaces = signature.spec, list(signature.inputs.values())
    wanted: list[tuple[Role, str, Space]] = [("obs", *each) for each in spec.obs.named_leaves]
    present = signature.mask_apart, signature.state_size, signature.sees_reward
    others: list[Role] = ["action_mask", "state", "reward"]
    others = [role for role, is_there in zip(others, present, strict=True) if is_there]
    wanted += [(role, "", x) for role, x in zip(others, spaces[len(wanted) :], strict=True)]
    wanted += [("action", *each) for each in spec.action.named_leaves]
    found: list[Parameter] = []
    for role, path, leaf in wanted:
        name = identifier(f"{role} {path}")[:_LONGEST].rstrip("_")
        name = _free(name, prefix, [each.name.lower() for each in found])
        is_alone = leaf is spec.obs or leaf is spec.action
        found.append(Parameter(name, role, path, leaf, _dtype(leaf, is_alone)))
    return found


def _free(name: str, prefix: str, taken: Collection[str]) -> str:
    """In any case of letters, since each has a macro in capitals."""
    if name.startswith(f"{prefix}_"):  # it might hide one of the file's own names
        name = f"arg_{name}"
    numbered = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(each for each in numbered if each.lower() not in taken)


def _dtype(leaf: Space, is_alone: bool) -> str:
    is_flat = is_alone and leaf.kind == "box" and len(leaf.shape) < 2 and not leaf.is_text
    if is_flat or np.dtype(leaf.dtype).kind == "f":
        return "float32"
    if leaf.kind == "multi_binary" or leaf.dtype == "bool":
        return "uint8"
    fits = (leaf.low >= _INT32.min).all() and (leaf.high <= _INT32.max).all()
    is_narrowed = leaf.kind != "box" or leaf.dtype in ("int64", "uint64")
    return "int32" if fits and is_narrowed else leaf.dtype
