"""How a Stable-Baselines3 model saw its env: its spaces, its images and any normalisation."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from canter.core.actions import UNBOUNDED
from canter.core.errors import UsageError
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.interop.sb3_files import as_array, unpickled
from canter.nets.statistics import CLIP
from canter.policies.policy import Policy

_DEFAULT_CLIP, _DEFAULT_EPSILON = 10.0, 1e-8
_NO_CLIP = 1e6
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


class Statistics(NamedTuple):
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    """With the epsilon added."""
    clip: float

    @property
    def stretch(self) -> float:
        """Our clip is fixed, so values are divided by this, and the first layer undoes that."""
        return self.clip / CLIP


def check_not_normalized(data: Mapping[str, Any], obs: Space, source: str) -> None:
    """Raise unless the zip shows that the model saw the env's own observations."""
    # VecNormalize sets the first of these. So does any off-policy model, once it has taken a step.
    original, seen = (data.get(name) for name in ("_last_original_obs", "_last_obs"))
    if original is None or obs.kind != "box" or original == seen:
        return
    # What it has normalised is always float32.
    if seen is not None and as_array(unpickled(seen)).dtype != np.float32:
        return
    raise UsageError(
        f"{source} {'may have been' if 'buffer_size' in data else 'was'} trained under "
        "VecNormalize, whose statistics are not in the zip. Pass that as normalizer=, or its "
        "obs_mean= and obs_var=; or normalizer=False if the observations were not normalised."
    )


def given_statistics(space: Space, normalizer: Any, mean: Any, variance: Any) -> Statistics | None:
    clip, epsilon = _DEFAULT_CLIP, _DEFAULT_EPSILON
    if normalizer is not None and (mean is not None or variance is not None):
        raise UsageError("give either normalizer, or obs_mean and obs_var.")
    if normalizer is False or not getattr(normalizer, "norm_obs", True):
        return None
    if normalizer is not None:
        try:
            mean, variance = normalizer.obs_rms.mean, normalizer.obs_rms.var
            # Gymnasium's NormalizeObservation does not clip.
            clip, epsilon = getattr(normalizer, "clip_obs", math.inf), normalizer.epsilon
        except AttributeError:
            raise UsageError(
                f"normalizer is {normalizer!r:.60}. Give the VecNormalize itself, as "
                "VecNormalize.load returns it, or False."
            ) from None
    elif mean is None and variance is None:
        return None
    if space.kind != "box" or space.dtype == "bool" or space.is_grid or is_picture(space):
        raise UsageError(
            "normalizer, obs_mean and obs_var apply to a Box that is not an image, and the env's "
            f"observations are {space}. Normalise them in a wrapper, and pass normalizer=False."
        )
    mean = _checked("obs_mean", mean, -math.inf, space)
    return Statistics(mean, _checked("obs_var", variance, 0, space) + epsilon, min(clip, _NO_CLIP))


def _checked(name: str, given: Any, least: float, space: Space) -> NDArray[np.float64]:
    array = np.asarray(given)
    fits = array.dtype.kind in "fiu" and array.shape == space.shape
    if not fits or not (np.isfinite(array) & (array >= least)).all():
        raise UsageError(
            f"{name} is {' '.join(repr(given).split()):.60}. Give both obs_rms.mean and "
            f"obs_rms.var of the VecNormalize, as finite arrays of shape {space.shape}."
        )
    return array.astype(np.float64)


def standardize(policy: Policy, count: int, statistics: Statistics) -> None:
    steps: Any = policy.prepare.leaves[0]
    divisor, standardizer = math.prod(steps[0].divisors), steps[1]
    mean, variance = statistics.mean, statistics.variance * statistics.stretch**2
    for buffer, value in (
        (standardizer.moments.count, count),  # so that further training moves them slowly
        (standardizer.moments.mean, mean / divisor),
        (standardizer.moments.variance, variance / divisor**2),
        (standardizer.shift, mean / divisor),
        (standardizer.scale, divisor / np.sqrt(variance)),
    ):
        buffer.copy_(torch.as_tensor(value))
