"""Whether a run has learned anything at all."""

import torch

from canter.multiagent.learner import MultiAgentLearner
from canter.policies.protocols import Learner

UNTRAINED = "nothing was learned"


class UntrainedCheck:
    """Looks after each round, until an update has had a rate above 0, or has moved the policy."""

    def __init__(self, learner: Learner | MultiAgentLearner, is_learned: bool = False) -> None:
        self._learner = learner
        self.is_learned = is_learned
        self._first = (
            [] if is_learned else [x.detach().clone() for x in learner.policy.parameters()]
        )

    def look(self) -> None:
        learner = self._learner
        if not self.is_learned and learner.engine.updates:
            rate = learner.engine.clock.read(getattr(learner.options, "lr", 1.0))
            unmoved = map(torch.equal, self._first, learner.policy.parameters())
            if rate or not all(unmoved):
                self.is_learned, self._first = True, []

    @property
    def explanation(self) -> str:
        if not self._learner.engine.updates:
            cause = "the run ended before its first update. Raise steps, or lower learning_starts"
        else:
            cause = "lr was 0 by the first update. Raise steps, or lower rollout_steps"
        return f"{UNTRAINED}: {cause}."
