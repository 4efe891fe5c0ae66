"""Learning from a round's mirror images as well (Mittal et al., 2024).

Legend: T time, N envs, B rows, A action scalars, M mask entries, S recurrent state.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from canter.buffers.rounds import Rollout
from canter.core.batches import Batch
from canter.core.errors import UsageError, first_line
from canter.core.names import resolve
from canter.core.spaces import Leaves, Space
from canter.engine import Engine
from canter.nets.distributions import ILLEGAL
from canter.policies.policy import Policy

Image = dict[str, Any]
"""The columns that a mirror changes: ``obs``, ``action``, ``mask``, and with a memory ``state``."""


class Symmetry(nn.Module):
    """Calls the user's ``mirror`` once on each round, in the env's layout and units.

    Actions reach it as they were sampled, before any bound, since a likelihood is of those.
    """

    _scale: Tensor
    _shift: Tensor

    def __init__(self, mirror: Callable[..., Any] | str, policy: Policy, engine: Engine) -> None:
        super().__init__()
        # In a tuple, so that neither is a submodule.
        self._parts = resolve(mirror) if isinstance(mirror, str) else mirror, policy
        self._memories: dict[int, Tensor] = {}  # [N, S] in each image, where the last round ended
        spec, device = policy.spec, engine.device
        scale, shift = (torch.tensor(x, device=device) for x in policy.layout._constants[1:3])
        self.register_buffer("_scale", scale.where(scale > 0, 1), persistent=False)
        self.register_buffer("_shift", shift, persistent=False)
        # So that a mirror which does not fit is found before anything is written.
        obs = tuple(
            torch.zeros(2, *x.shape, dtype=getattr(torch, x.stored_dtype), device=device)
            for x in spec.obs.leaves
        )
        mask = torch.ones(2, spec.mask_size, dtype=torch.bool, device=device) if spec.mask else None
        with engine.shared_randomness("symmetry"):
            self.images(obs, torch.zeros(2, spec.action.size, device=device), mask)

    def forward(self, rollout: Rollout) -> Rollout:
        """The round with its ``mirrors``. The policy must still be the one that it had."""
        images = self.images(rollout.obs, rollout.action, rollout.mask)
        for number, image in enumerate(images):
            self._check(image, rollout.alive.flatten())
            if rollout.state is not None:
                image["state"] = self._remembered(number, image, rollout)
        return replace(rollout, mirrors=tuple(images))

    def images(self, obs: Leaves, action: Tensor, mask: Tensor | None) -> list[Image]:
        """Of rows [B, ...], whose actions are in the policy's units, as those of the images are."""
        mirror, policy = self._parts
        spec, values, leaves = policy.spec, action * self._scale + self._shift, []
        for leaf, columns in zip(spec.action.leaves, policy.layout._columns, strict=True):
            part = values[:, columns].reshape(-1, *leaf.shape)
            leaves.append(part.float() if leaf.kind == "box" else part.long())
        given = [spec.obs.unflatten(tuple(x.clone() for x in obs)), spec.action.unflatten(leaves)]
        given += [] if mask is None else [mask.clone()]
        names = ", ".join(("obs", "action", "mask")[: len(given)])
        remedy = f"symmetry= takes a function of batches of tensors, ({names}) -> ({names})"
        try:
            result = mirror(*given)
        except Exception as error:
            raise UsageError(f"{remedy}. Calling it gave {first_line(error)}") from error
        results = result if isinstance(result, list) else [result]
        if not (results and all(isinstance(x, tuple) and len(x) == len(given) for x in results)):
            raise UsageError(f"{remedy}, or a list of such tuples. It returned something else.")
        return [self._image(x, obs, leaves, mask) for x in results]

    def _image(self, result: Any, obs: Leaves, leaves: list[Tensor], mask: Tensor | None) -> Image:
        policy = self._parts[1]
        parts = _leaves_like("action", policy.spec.action, result[1], tuple(leaves))
        action = self._scale.new_empty(len(obs[0]), len(self._scale))
        for part, columns in zip(parts, policy.layout._columns, strict=True):
            action[:, columns] = part.reshape(len(part), -1)
        return {
            "obs": _leaves_like("obs", policy.spec.obs, result[0], obs),
            "action": ((action - self._shift) / self._scale).float(),
            "mask": None if mask is None else _like("mask", result[2], mask),
        }

    def _check(self, image: Image, alive: Tensor) -> None:
        policy, rows = self._parts[1], slice(None) if alive.all() else alive
        floats = [x[rows] for x in (*image["obs"], image["action"]) if x.is_floating_point()]
        if not all(
            x.sum(dtype=x.dtype if x.itemsize > 2 else torch.float32).isfinite() for x in floats
        ):
            raise UsageError("symmetry gave numbers that are not finite. Look at its divisions.")
        if choices := policy.layout.choices:
            action, mask = image["action"][rows], image["mask"]
            chosen = action[:, policy.layout.continuous :]
            if not ((chosen >= 0) & (chosen < chosen.new_tensor(choices))).all():
                raise UsageError(f"symmetry gave an action outside {policy.spec.action}.")
            if mask is not None:
                output = action.new_zeros(len(action), policy.rule.outputs)
                if (
                    policy.rule.distribution(output, mask[rows]).log_prob(action).min()
                    < ILLEGAL / 2
                ):
                    raise UsageError("symmetry gave an action that its mask forbids. Mirror both.")

    def _remembered(self, number: int, image: Image, rollout: Rollout) -> Tensor:
        """[T * N, S] The state before each step, had the policy seen only this image all along."""
        policy, (steps, n_envs), states = self._parts[1], rollout.reward.shape, []
        assert rollout.state is not None
        state = torch.as_tensor(self._memories.get(number, 0 * rollout.state[:n_envs]))
        state = state.to(rollout.state.device)
        for step in range(steps):
            rows = slice(step * n_envs, (step + 1) * n_envs)
            states.append(state := state * ~rollout.first[step, :, None])
            after = policy.output(tuple(x[rows] for x in image["obs"]), state)[1]
            after = policy.noting(after, image["action"][rows], rollout.env_reward[step])
            state = after.where(rollout.alive[step, :, None], state)
        self._memories[number] = state
        return torch.cat(states)

    def get_extra_state(self) -> list[Tensor]:
        return list(self._memories.values())

    def set_extra_state(self, state: list[Tensor]) -> None:
        self._memories = dict(enumerate(state))


def mean_over_images(
    losses: Callable[[Batch], dict[str, Tensor]], batch: Batch
) -> dict[str, Tensor]:
    """``losses`` of a batch and its mirrors. What describes the policy is of the real steps.

    An image keeps its step's advantage, target and old log-probability: a mirrored action was
    drawn with the chance of the real one, so that is what an importance ratio divides by.
    """
    real, *others = [losses(x) for x in (batch, *_mirrored(batch))]
    return {
        name: sum((each[name] for each in others), x) / (1 + len(others))
        if others and not name.startswith("policy/")
        else x
        for name, x in real.items()
    }


def _mirrored(batch: Batch) -> list[Batch]:
    images = [batch.replace(**image) for image in batch.get("mirrors", ())]
    if (window := batch.window) is None:
        return images
    first_live = window.live.float().argmax(0)[None, :, None].expand(1, *window.state.shape)
    states = (x["state"].unflatten(0, window.live.shape).gather(0, first_live)[0] for x in images)
    return [
        x.within(window._replace(obs=x.obs, action=x.action, state=state))
        for x, state in zip(images, states, strict=True)
    ]


def _leaves_like(name: str, space: Space, value: Any, like: Leaves) -> Leaves:
    def leaves(space: Space, value: Any, path: str) -> list[tuple[str, Any]]:
        if space.is_leaf:
            return [(path, value)]
        found = []
        for key, child in space.children.items():
            try:
                part = value[key]
            except (LookupError, TypeError):
                raise UsageError(
                    f"symmetry returned no {path}[{key!r}]. Return every part, mirrored or not."
                ) from None
            found += leaves(child, part, f"{path}[{key!r}]")
        return found

    return tuple(_like(*x, old) for x, old in zip(leaves(space, value, name), like, strict=True))


def _like(name: str, value: Any, like: Tensor) -> Tensor:
    if (shape := getattr(value, "shape", None)) != like.shape:
        found = f"a {type(value).__name__}" if shape is None else list(shape)
        raise UsageError(f"symmetry returned {name} as {found}, not as {list(like.shape)}.")
    return torch.as_tensor(value if isinstance(value, Tensor) else value.copy()).to(like)
