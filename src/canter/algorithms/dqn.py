"""Deep Q-learning (Mnih et al., 2015), with double targets and a duelling head."""

from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from canter.algorithms.options import BatchSize, Hidden, LearningRate, MaxGradNorm, OffPolicyOptions
from canter.algorithms.values import best_q_value
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.schedules import Linear, Rate
from canter.core.specs import EnvSpec
from canter.data.replay import ReplayBuffer
from canter.engine import Engine
from canter.nets.networks import Architecture
from canter.ops.losses import huber
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy
from canter.policies.rules import Greedy


@options
class DQN(OffPolicyOptions):
    """Off-policy, for discrete actions. Its one network is the ``critic``."""

    lr: LearningRate = 5e-4
    hidden: Hidden = (128, 128)
    batch_size: BatchSize = 64
    max_grad_norm: MaxGradNorm = 10.0
    double: Annotated[bool, Option("Choose the next action with the online network.")] = True
    dueling: Annotated[bool, Option("Learn a state value and advantages.")] = False
    loss: Annotated[Literal["huber", "squared"], Option("Loss on the TD error.")] = "huber"
    target_period: Annotated[int, Option("Env steps between copies to the target.", low=1)] = 250
    tau: Annotated[
        float | None,
        Option(
            "Move the target by this share at each update, instead of copying.", above=0, high=1
        ),
    ] = None
    epsilon: Annotated[Rate, Option("Chance of a random action.", low=0, high=1)] = Linear(
        1.0, 0.05, steps=10_000
    )

    def __post_init__(self) -> None:
        if self.actor is not None or self.actor_keys is not None:
            raise UsageError("DQN has no actor. Its Q-network takes critic= and critic_keys=.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "DQNLearner":
        return Engine(seed, **setup).build(DQNLearner, self, spec)


def td_errors(learner: Any, batch: Batch, double: bool) -> tuple[Tensor, Tensor, Tensor]:
    """All Q-values [B, J], those of the actions taken [B], and how far these are off [B]."""
    policy, rule = learner.policy, learner.policy.rule
    with torch.no_grad():
        next_obs = policy.prepare(batch.next_obs)
        next_q = rule.q_values(learner.target(next_obs))
        ranking = rule.q_values(policy.network(next_obs)) if double else next_q
        next_value = next_q.gather(1, rule.best(ranking, batch.next_mask)).squeeze(1)
        target = learner.normalization.scale(batch.reward) + batch.discount * next_value
    q_values = rule.q_values(policy.network(policy.prepare(batch.obs)))
    q = q_values.gather(1, rule.index(batch.action)).squeeze(1)
    return q_values, q, q - target


class DQNLearner(nn.Module):
    def __init__(self, options: DQN, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        critic = Architecture.of(options, "critic")
        self.policy = Policy.for_learner(
            options, spec, engine, Greedy, critic, epsilon=options.epsilon, dueling=options.dueling
        )
        self.normalization = Normalization(
            self.policy.prepare, options.normalize_reward, options.gamma
        )
        self.optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target = engine.target(self.policy.network)
        self.target_is_due = engine.every(options.target_period)
        self.step = engine.update(self._step)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        _, q, error = td_errors(self, batch, self.options.double)
        loss = huber(error) if self.options.loss == "huber" else error.square()
        return {"loss/critic": loss.mean(), "critic/value": q.mean()}

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        norm = self.optimizer.minimize(losses["loss/critic"])
        if self.options.tau is not None:
            self.target.follow(self.options.tau)
        return {**losses, "grad_norm/critic": norm}

    def update(self, buffer: ReplayBuffer) -> None:
        options = self.options
        self.normalization.follow(buffer)
        if options.tau is None and self.target_is_due():
            self.target.follow()
        rng = self.engine.stream("replay")
        self.step(buffer.draw(options.batch_size, rng, options.gamma, options.n_step))

    def value(self, obs: Any, mask: Any = None) -> float:
        return best_q_value(self, obs, mask)
