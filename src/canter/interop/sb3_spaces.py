"""A Stable-Baselines3 model's spaces: whether they are an env's, and how it reads them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.actions import UNBOUNDED
from canter.core.errors import UsageError
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.interop.sb3_files import as_array, unpickled

_KINDS = {
    "Box": "box",
    "Discrete": "discrete",
    "MultiDiscrete": "multi_discrete",
    "MultiBinary": "multi_binary",
}


def class_name(text: object) -> str:
    """``a.B`` from ``<class 'a.B'>``. Any other text stays as it is."""
    found = re.fullmatch(r"<class '(.+)'>", str(text))
    return found[1] if found else str(text)


def stored_space(stored: Mapping[str, Any], source: str) -> Space:
    name = class_name(stored[":type:"]).rpartition(".")[2]
    if name not in _KINDS:
        raise UsageError(
            f"{source} has a {name} space, and multi-input policies cannot be imported, only "
            "MlpPolicy. canter.evaluate(model, env) takes the loaded model as it is."
        )
    kind: Any = _KINDS[name]
    state = unpickled(stored).state
    shape, dtype = tuple(state.get("_shape", state.get("shape"))), stored["dtype"]
    if kind == "box":
        return Space(kind, shape, dtype, as_array(state["low"]), as_array(state["high"]))
    if kind == "multi_binary":
        return Space(kind, shape, dtype, 0, 1)
    counts = as_array(state["n" if kind == "discrete" else "nvec"])
    if as_array(state.get("start", 0)).any():
        raise UsageError(
            f"{source} has a {name} space that does not start at 0, which Stable-Baselines3 "
            "ignores. Train it on an env that is wrapped to count from 0."
        )
    return Space(kind, shape, dtype, 0, counts - 1)


def check_env_fits(obs: Space, action: Space, spec: EnvSpec, source: str, any_bounds: bool) -> None:
    """Refuse an env other than the one whose stored spaces are ``obs`` and ``action``."""
    ours = spec.obs
    if _is_transposed(obs, ours):
        ours = Space("box", obs.shape, ours.dtype, 0, 255)
    doubt = None
    for what, theirs, own in (("observations", obs, ours), ("actions", action, spec.action)):
        alike = (theirs.kind, theirs.shape) == (own.kind, own.shape)
        if alike and _same_bounds(theirs, own):
            continue
        found = f"{source} was trained on {what} {theirs}, but the env's are {own}"
        if not alike or what == "actions" or own.kind != "box":
            raise UsageError(f"{found}. Give the env, env_kwargs and wrappers that it had.")
        doubt = found
    if doubt and not any_bounds:
        raise UsageError(
            f"{doubt}, so a wrapper may have rescaled them. Pass that in wrappers=, or a "
            "NormalizeObservation as normalizer=. If there was none, pass normalizer=False."
        )


def _same_bounds(stored: Space, own: Space) -> bool:
    theirs, ours = (
        np.clip(np.array([x.low, x.high], float), -UNBOUNDED, UNBOUNDED) for x in (stored, own)
    )
    return np.allclose(theirs, ours, rtol=1e-4 * (own.kind == "box"))


def is_picture(leaf: Space) -> bool:
    """Stable-Baselines3's test for an image, which is narrower than ours."""
    bytes_in_3d = leaf.kind == "box" and len(leaf.shape) == 3 and leaf.dtype == "uint8"
    return bytes_in_3d and bool((leaf.low == 0).all() and (leaf.high == 255).all())


def _is_transposed(stored: Space, own: Space) -> bool:
    """It moves the channels of an image to the front, unless the first axis is the shortest."""
    if not is_picture(own) or np.argmin(own.shape) == 0:
        return False
    return stored.shape == (own.shape[2], *own.shape[:2])


def input_positions(stored: Space, own: Space) -> NDArray[np.int64]:
    """For each scalar of the env's observation, in its shape, the model's input that gets it."""
    positions = np.arange(own.size).reshape(stored.shape)
    return positions.transpose(1, 2, 0) if _is_transposed(stored, own) else positions
