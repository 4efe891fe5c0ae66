"""What a teacher would do at a learner's steps. Legend: T time, N envs, A action scalars."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout
from canter.core.batches import Batch, each_array, host_copy
from canter.core.errors import CanterError, UsageError, first_line, notice
from canter.core.frames import has_channels_first
from canter.core.signatures import argument_names
from canter.core.spaces import Leaves, Space
from canter.core.specs import EnvSpec
from canter.policies.acting import as_action
from canter.policies.policy import Policy


def converted(action: Tensor, given: ActionLayout, wanted: ActionLayout) -> Tensor:
    """Actions [B, A] in one policy's units, in another's."""
    return action.new_tensor(wanted.encode(given.decode(host_copy(action))))


def play_along(policy: Policy, state: Tensor, steps: Batch) -> tuple[Tensor, Tensor]:
    """A recurrent policy's greedy actions at ``steps`` [T * N], and its states before them.

    It remembers the actions that were taken. ``state`` [N, S] is moved on in place.
    """
    actions, states, count = [], [], len(state)
    for start in range(0, len(steps.action), count):
        step = Batch(each_array(lambda x, at=start: x[at : at + count], dict(steps)))
        states.append(state * ~step["first"][:, None])
        output, after = policy.output(step.obs, states[-1])
        actions.append(policy.rule(output, step.mask, None))
        state.copy_(policy.noting(after, step.action, step.reward))
    return torch.cat(actions), torch.cat(states)


class Sight:
    """From a learner's leaves to a teacher's, by name. It may want just the latest frame."""

    def __init__(self, own: Space, spec: EnvSpec) -> None:
        paths = [path for path, _ in spec.obs.named_leaves]
        under = "obs." * bool(spec.skills and own.kind != "dict")
        wanted = [f"{under}{path}".rstrip(".") for path, _ in own.named_leaves]
        if not set(wanted) <= set(paths):
            raise UsageError(
                f"the teacher observes {own}, but the env shows {spec.obs}. Let the env show the "
                "teacher's parts too, and hide them with actor_keys."
            )
        self._leaves = [(paths.index(path), x) for path, x in zip(wanted, own.leaves, strict=True)]
        self._shown = spec.obs.leaves
        seen = [x if self._unstacks(i, x) else self._shown[i] for i, x in self._leaves]
        self.space = own.with_leaves(seen) or own

    def _unstacks(self, index: int, leaf: Space) -> bool:
        shown = self._shown[index]
        return shown.frames > leaf.frames == 1 and shown.size == shown.frames * leaf.size

    def __call__(self, obs: Leaves) -> Leaves:
        def latest(frames: Tensor, leaf: Space) -> Tensor:
            return frames[:, -1].movedim(-1, 1) if has_channels_first(leaf) else frames[:, -1]

        return tuple(latest(obs[i], x) if self._unstacks(i, x) else obs[i] for i, x in self._leaves)


class PolicyTeacher(nn.Module):
    state: Tensor
    own_to_rank = True

    def __init__(self, teacher: Policy, student: Policy) -> None:
        super().__init__()
        spec, self._student = student.spec, student.layout
        self._sight = Sight(teacher.spec.obs, spec)
        seen = self._sight.space
        try:
            fitted = teacher.fitted_to(replace(spec, obs=seen, entities=teacher.spec.entities))
        except UsageError as error:
            raise UsageError(f"the teacher does not fit: {error}") from None
        self.policy = copy.deepcopy(fitted).requires_grad_(False)
        self._plain = ActionLayout(spec.action)
        self.register_buffer("state", torch.zeros(spec.n_envs, teacher.state_size))

    def forward(self, steps: Batch) -> Tensor:
        policy, obs = self.policy, self._sight(steps.obs)
        if policy.network.memory:
            taken = converted(steps.action, self._student, policy.layout)
            action = play_along(policy, self.state, steps.replace(obs=obs, action=taken))[0]
        else:
            action = policy.choose(obs, steps.mask)[0]
        return converted(action, policy.layout, self._plain)


class RuleTeacher(nn.Module):
    """A function of one observation, as ``evaluate`` takes it."""

    is_tried: Tensor

    def __init__(self, function: Callable[..., Any], spec: EnvSpec, as_given: EnvSpec) -> None:
        super().__init__()
        self._function, self._spec, self._said = (function,), as_given, set[str]()
        self._sight = Sight(as_given.obs, spec)
        self.register_buffer("is_tried", torch.tensor(False))
        self._mask_name = next(
            (x for x in ("mask", "action_masks") if x in argument_names(function)), None
        )
        self._plain = ActionLayout(spec.action)

    def forward(self, steps: Batch) -> Tensor:
        obs, masks = each_array(host_copy, (self._sight(steps.obs), steps.mask))
        answers = [
            self._answer([leaf[row] for leaf in obs], None if masks is None else masks[row])
            for row in range(len(steps.action))
        ]
        if not self.is_tried:
            self.is_tried.fill_(True)
            again = self._answer([leaf[0] for leaf in obs], None if masks is None else masks[0])
            if not all(map(np.array_equal, again, answers[0])):
                notice(
                    "the teacher gave two actions for one observation. If it keeps state, as a PID "
                    "does, its labels are wrong: put that state into the observation."
                )
        action = self._plain.encode(tuple(map(np.stack, zip(*answers, strict=True))))
        if masks is not None and not self._spec.mask_layout.allows(masks, action).all():
            raise UsageError("the teacher chose an action that is masked. Give it a mask argument.")
        return steps.action.new_tensor(action)

    def _answer(self, obs: list[Any], mask: Any) -> Leaves:
        spec, (function,) = self._spec, self._function
        named = (
            {self._mask_name: spec.mask_layout.for_users(mask)}
            if self._mask_name and mask is not None
            else {}
        )
        try:
            return as_action(spec.action, function(spec.obs.as_given(obs), **named), self._said)
        except CanterError as error:
            raise UsageError(str(error).replace("the policy", "the teacher")) from None
        except Exception as error:
            raise UsageError(
                f"the teacher raised {first_line(error)}. It is given one observation, as the env "
                "gives it, and returns an action."
            ) from error
