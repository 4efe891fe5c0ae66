"""XQC (Palenicek et al., 2026): SAC with batch norm, unit-length weights and categorical critics.

Legend: B batch, E critics, K atoms.
"""

from typing import Annotated, Any

import torch
from torch import Tensor

from canter.algorithms.crossq import both_steps
from canter.algorithms.sac import SAC, SACLearner
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.schedules import Linear
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.layers import evaluating


@options
class XQC(SAC):
    """Off-policy, for bounded continuous actions or mixed ones. The fewest env steps."""

    lr = Linear(3e-4, 3e-5, 500_000)  # type: ignore[assignment]
    hidden = (256, 256, 256, 256)  # type: ignore[assignment]
    network = "unit_norm"
    batch_size: Annotated[int, Option("Transitions in each step, for batch norm too.", low=8)] = 256
    random_steps = 5000
    learning_starts = 5000
    updates_per_step = 2.0
    reward_scaling = "return"  # type: ignore[assignment]
    initial_entropy_coef = 0.01
    target_entropy: Annotated[
        float | None,
        Option("What a learned weight aims at. By default, minus half the continuous scalars."),
    ] = None
    critic_hidden = (512, 512, 512, 512)
    atoms = 101
    actor_delay = 3

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "XQCLearner":
        return Engine(seed, **setup).build(XQCLearner, self, spec)


def critic_loss(learner: SACLearner, obs: Leaves, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
    """SAC's, with both steps of a transition in one batch, through the targets too."""
    both, actions, log_prob = both_steps(learner.policy, learner.critics, obs, batch, noise)
    with torch.no_grad():
        later = learner.target_critics(both, actions).chunk(2, 1)[1]  # [E, B, K]
        if "critic_subset" in batch:
            later = later[batch["critic_subset"]]
    logits = learner.critics(both, actions).chunk(2, 1)[0]
    return learner.head.report(learner, batch, logits, later, learner.entropy_coef.weigh(log_prob))


class XQCLearner(SACLearner):
    def __init__(self, options: XQC, spec: EnvSpec, engine: Engine) -> None:
        super().__init__(options, spec, engine, critic_loss=critic_loss)
        if options.target_entropy is None:
            self.target_entropy /= 2

    def actor_loss(self, obs: Leaves, noise: Tensor) -> dict[str, Tensor]:
        with evaluating(self.critics):
            return super().actor_loss(obs, noise)
