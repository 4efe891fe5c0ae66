"""A policy's forward pass at one batch size, captured for the many calls of a collector."""

from typing import Any

from torch import Tensor

from canter.core.errors import UsageError
from canter.core.specs import EnvSpec, Leaves, Space
from canter.engine import Engine
from canter.policies.policy import Policy


class Actor:
    """Each result is overwritten by the next call."""

    def __init__(self, policy: Policy, seed: int, backend: str) -> None:
        # Whatever stops this from tracing stops the learner's update too, which says so.
        self.engine = Engine(seed, device=policy.device, compile=backend, quiet=True)
        self.on_device = self.engine.function(self.engine.serve(policy).choose)
        self._result: Tensor | None = None
        self._array: Any = None

    def __call__(self, obs: Leaves, mask: Any, noise: Any) -> Any:
        """Actions [N, A] in the policy's units, as a NumPy array."""
        result = self.on_device(obs, mask, noise)
        if result is not self._result or not result.is_cpu:
            self._result, self._array = result, result.cpu().numpy()
        return self._array


def check_spaces(policy: Policy, spec: EnvSpec) -> None:
    """Refuse an env whose observations the policy cannot read, or that cannot take its actions."""
    for what, inner, outer in (
        ("observations", spec.obs, policy.spec.obs),
        ("actions", policy.spec.action, spec.action),
    ):
        if not _fits(inner, outer, box_bounds=what == "actions"):
            ours, theirs = (inner, outer) if what == "actions" else (outer, inner)
            raise UsageError(
                f"the policy's {what} are {ours}, but the env's are {theirs}. Use the env, "
                "env_kwargs and wrappers that it was trained with."
            )


def _fits(inner: Space, outer: Space, box_bounds: bool) -> bool:
    outlines = [[(path, x.shape) for path, x in space.named_leaves] for space in (inner, outer)]
    return outlines[0] == outlines[1] and all(
        (b.kind == "box" and not box_bounds)
        or ((a.low >= b.low - 1e-6).all() and (a.high <= b.high + 1e-6).all())
        for a, b in zip(inner.leaves, outer.leaves, strict=True)
    )
