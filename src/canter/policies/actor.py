"""The actor of a run with one agent."""

from collections.abc import Sequence
from typing import Any

import torch

from canter.core.actions import Legal
from canter.core.batches import Decision, Transition
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.policies.acting import check_spaces
from canter.policies.behaviour import Behaviour
from canter.policies.policy import Policy


class PolicyActor:
    def __init__(self, policy: Policy, spec: EnvSpec) -> None:
        check_spaces(policy.spec, spec)
        self.policy, self.clock, self._device = policy, policy.clock, spec.tensor_device
        layout, on_device = policy.layout, bool(self._device)
        decodes = spec.action == layout.space
        self.behaviour = Behaviour(policy, spec.n_envs, on_device=on_device, decodes=decodes)
        self._chosen: Any = None  # [N, A] an action that the envs have not yet taken
        self._decode = layout.decode if self._device else layout.decoder(spec.n_envs, spec.action)
        self._decided = (Decision(None),)

    def start_round(self) -> None:
        self.behaviour.follow_policy()

    def act(self, obs: Leaves, mask: Any, random_steps: Sequence[float]) -> Leaves:
        if self._chosen is None:
            behaviour, is_random = self.behaviour, self.clock.step < random_steps[0]
            self._chosen = behaviour.choose(obs, mask, is_random)
            if behaviour.decoded is not None and not is_random:
                return Legal((behaviour.decoded.copy(),))
        if self._device:
            self._chosen = torch.as_tensor(self._chosen, device=self._device)
        return self._decode(self._chosen)

    def observe(self, step: Transition) -> Sequence[Decision]:
        behaviour, chosen, self._chosen = self.behaviour, self._chosen, None
        if behaviour.sees_reward:
            behaviour.pay(step.reward)
        if chosen is not self._decided[0].action or behaviour.seen_with:  # mostly the same array
            self._decided = (Decision(chosen, behaviour.recurrent_states()),)
        for episode in step.episodes:
            behaviour.restart(episode.env)
        return self._decided

    def end_round(self) -> None:
        pass

    def restart(self) -> None:
        self._chosen = None
        for env in range(self.behaviour.rows):
            self.behaviour.restart(env)

    def view(self, learner: int, obs: Leaves, mask: Any) -> tuple[Policy, Leaves, Any]:
        return self.policy, obs, mask

    def metrics(self) -> dict[str, float]:
        return self.behaviour.metrics()

    def state_dict(self) -> State:
        return {"behaviour": self.behaviour.state_dict(), "chosen": self._chosen}

    def load_state_dict(self, state: State) -> None:
        self._chosen = state["chosen"]
        self.behaviour.load_state_dict(state["behaviour"])
