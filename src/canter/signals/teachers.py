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
from canter.core.errors import CanterError, UsageError, first_line
from canter.core.signatures import argument_names
from canter.core.spaces import Leaves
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


class PolicyTeacher(nn.Module):
    """It sees those parts of the observation that it knows, by their names."""

    state: Tensor
    own_to_rank = True

    def __init__(self, teacher: Policy, student: Policy) -> None:
        super().__init__()
        spec, self._student = student.spec, student.layout
        paths, own = [path for path, _ in spec.obs.named_leaves], teacher.spec.obs
        if any(path not in paths for path, _ in own.named_leaves):
            raise UsageError(
                f"the teacher observes {own}, but the env shows {spec.obs}. "
                "Let the env show the teacher's parts too, and hide them with actor_keys."
            )
        self._leaves = [paths.index(path) for path, _ in own.named_leaves]
        seen = own.with_leaves([spec.obs.leaves[index] for index in self._leaves]) or own
        try:
            fitted = teacher.fitted_to(replace(spec, obs=seen, entities=teacher.spec.entities))
        except UsageError as error:
            raise UsageError(f"the teacher does not fit: {error}") from None
        self.policy = copy.deepcopy(fitted).requires_grad_(False)
        self._plain = ActionLayout(spec.action)
        self.register_buffer("state", torch.zeros(spec.n_envs, teacher.state_size))

    def forward(self, steps: Batch) -> Tensor:
        policy, obs = self.policy, tuple(steps.obs[index] for index in self._leaves)
        if policy.network.memory:
            taken = converted(steps.action, self._student, policy.layout)
            action = play_along(policy, self.state, steps.replace(obs=obs, action=taken))[0]
        else:
            action = policy.choose(obs, steps.mask)[0]
        return converted(action, policy.layout, self._plain)


class RuleTeacher(nn.Module):
    """A function of one observation, as ``evaluate`` takes it."""

    def __init__(self, function: Callable[..., Any], spec: EnvSpec) -> None:
        super().__init__()
        self._function, self._spec, self._said = (function,), spec, set[str]()
        self._mask_name = next(
            (x for x in ("mask", "action_masks") if x in argument_names(function)), None
        )
        self._plain = ActionLayout(spec.action)

    def forward(self, steps: Batch) -> Tensor:
        obs, masks = each_array(host_copy, (steps.obs, steps.mask))
        answers = [
            self._answer([leaf[row] for leaf in obs], None if masks is None else masks[row])
            for row in range(len(steps.action))
        ]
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
        except CanterError:
            raise
        except Exception as error:
            raise UsageError(
                f"the teacher raised {first_line(error)}. It is given one observation, as the env "
                "gives it, and returns an action."
            ) from error
