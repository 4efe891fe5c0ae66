"""Whether a policy can act in an env."""

from canter.core.errors import UsageError
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.policies.policy import Policy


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
    if policy.spec.mask and not spec.mask:
        raise UsageError(
            "the policy was trained with action masks, but this env gives none. Use the wrappers "
            "that it was trained with, or give the env an action_masks()."
        )


def _fits(inner: Space, outer: Space, box_bounds: bool) -> bool:
    outlines = [[(path, x.shape) for path, x in space.named_leaves] for space in (inner, outer)]
    return outlines[0] == outlines[1] and all(
        (b.kind == "box" and not box_bounds)
        or ((a.low >= b.low - 1e-6).all() and (a.high <= b.high + 1e-6).all())
        for a, b in zip(inner.leaves, outer.leaves, strict=True)
    )
