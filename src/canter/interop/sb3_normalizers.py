"""Whether a Stable-Baselines3 model saw normalised observations, and the same for a policy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from canter.core.errors import UsageError
from canter.core.spaces import Space
from canter.interop.sb3_files import as_array, unpickled
from canter.interop.sb3_spaces import is_picture
from canter.nets.statistics import CLIP
from canter.policies.policy import Policy

_DEFAULT_CLIP, _DEFAULT_EPSILON = 10.0, 1e-8
_NO_CLIP = 1e6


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
