"""One policy, for streams that ask for their actions one at a time."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.policies.behaviour import Behaviour
from canter.policies.exploration import Exploration
from canter.policies.policy import Policy
from canter.training.live.steps import Row, RowLayout


class LiveActor:
    """A stream's memory and correlated noise lie in its latest row. ``spec`` is the buffer's."""

    def __init__(
        self,
        policy: Policy,
        spec: EnvSpec,
        random_steps: int,
        on_policy: bool,
        seed: int | None = None,
    ) -> None:
        self.policy, self.random_steps, self.on_policy = policy, random_steps, on_policy
        self.behaviour = Behaviour(policy, 1, seed, decodes=True)
        assert self.behaviour.exploration is not None
        self._exploration = self.behaviour.exploration
        noise = Exploration.state_dict(self._exploration).get("parts", np.zeros(0))
        self.layout = RowLayout(spec, policy.state_size, noise.shape)
        self._is_recurrent, self._is_correlated = bool(policy.state_size), bool(noise.size)
        self.has_log_prob = on_policy and hasattr(policy.rule, "distribution")
        """A step may wait past an update, and its learner then corrects for the lag."""
        self._log_prob = self.behaviour.engine.function(policy.log_prob)
        self._log_prob.name = "the policy's log-probability"

    @cached_property
    def _greedy(self) -> Behaviour:
        return Behaviour(self.policy, 1, explore=False, decodes=True)

    def choose(self, row: Row, before: Row | None, has_mask: bool, is_greedy: bool) -> Leaves:
        """Fill in the action for the observation in ``row``. ``before`` is that stream's last.

        Returns it in the env's units, valid until the next.
        """
        behaviour, exploration = self._greedy if is_greedy else self.behaviour, self._exploration
        behaviour.follow_policy()
        if before is None:
            behaviour.restart(0)
        elif self._is_recurrent:
            behaviour.seen_with[1][...] = before["next_state"]
        if before is not None and self._is_correlated:
            carried = {"parts": before["noise"][0], "running": before["has_noise"]}
            Exploration.load_state_dict(exploration, carried)
        obs, mask = self.layout.obs(row), row["mask"] if has_mask else None
        is_random = not is_greedy and self.policy.clock.step < self.random_steps
        row["action"] = behaviour.choose(obs, mask, is_random)
        if self._is_recurrent:
            row["state"], row["next_state"] = behaviour.seen_with
        if self._is_correlated:
            carried = Exploration.state_dict(exploration)
            row["noise"], row["has_noise"] = carried["parts"], carried["running"].item()
        if self.has_log_prob and not is_greedy:
            state = row["state"] if self._is_recurrent else None
            row["log_prob"] = self._log_prob(obs, row["action"], mask, state).item()
        is_decoded = behaviour.decoded is not None and not is_random
        return (behaviour.decoded,) if is_decoded else self.policy.layout.decode(row["action"])

    def correct(self, row: Row, action: np.ndarray) -> None:
        """``action`` [1, A] was taken in place of the row's own.

        A policy gradient needs the action that was sampled, so on-policy the change counts as the
        env's doing.
        """
        if not self.on_policy:
            row["action"] = action
            if self._is_recurrent:
                state, taken = (
                    torch.tensor(x.tolist(), device=self.policy.device)
                    for x in (row["next_state"], action)
                )
                row["next_state"] = self.policy.noting(state, taken).numpy(force=True)

    def pay(self, row: Row, reward: float) -> None:
        if self.policy.sees_reward:
            row["next_state"][:, -1] = reward

    def require_masks(self) -> None:
        """The caller gives masks, so whoever loads the policy must do so too."""
        policy = self.policy
        if not policy.spec.has_own_mask:
            policy.spec = replace(policy.spec, mask=self.layout.spec.mask)
            policy.description = replace(policy.description, spec=policy.spec)
