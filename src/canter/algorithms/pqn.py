"""Parallelised Q-network (Gallici et al., 2025): layer norm, and no replay and no target."""

from typing import Any

from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.dqn import make_q_policy
from canter.algorithms.options import OnPolicyOptions, refuse_actor
from canter.algorithms.sampling import read_round
from canter.algorithms.values import best_q_value
from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.buffers.rounds import Rollout
from canter.core.batches import Batch
from canter.core.options import options
from canter.core.rhythms import Scalable
from canter.core.schedules import Linear
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class PQN(OnPolicyOptions):
    """Q-learning from its own rounds, for discrete actions and many cheap envs."""

    lr = 5e-4
    hidden = (128, 128)
    activation = "relu"
    optimizer = "adam"
    max_grad_norm = None
    gamma = 0.99
    rollout_steps = Scalable(512)
    normalize_obs = True
    normalize_reward = True
    network = "layer_norm"
    epochs: hp.Epochs = 4
    batch_size: hp.MinibatchSize = Scalable(128)
    gae_lambda: hp.GaeLambda = 0.65
    dueling: hp.Dueling = False
    epsilon: hp.Epsilon = Linear(1.0, 0.05, steps=20_000)

    def __post_init__(self) -> None:
        refuse_actor(self)

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "PQNLearner":
        return Engine(seed, **setup).build(PQNLearner, self, spec)


def _best_value(policy: Policy, obs: Leaves, mask: Tensor | None, state: Tensor | None) -> Tensor:
    q = policy.rule.q_values(policy.output(obs, state)[0])
    return q.gather(1, policy.rule.best(q, mask)).squeeze(1)


class PQNLearner(nn.Module):
    def __init__(self, options: PQN, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = make_q_policy(options, spec, engine)
        self.normalization = Normalization.of(self.policy, options)
        self.optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.minibatches = Minibatches(options.batch_size, engine.stream("minibatches"))
        self.normalization.preserve(self.policy.network)
        self.step = engine.update(self._step)

    def targets(self, rollout: Rollout) -> Tensor:
        """Peng's Q(λ), [T, N]: the λ-return with each state's best Q-value as its value."""
        options = self.options
        value, next_value = rollout.values(self.engine.over_rows(_best_value, self.policy))
        reward = self.normalization.scale(rollout.reward)
        return value + rollout.advantages(
            reward, value, next_value, options.gamma, options.gae_lambda
        )

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        head = self.policy.rule
        q_values = head.q_values(self.policy.output(batch.obs)[0])
        q = q_values.gather(1, head.index(batch.action)).squeeze(1)
        loss = batch.mean(0.5 * (q - batch["target"]).square())
        report = {"loss/critic": loss, "critic/value": self.normalization.unscale(batch.mean(q))}
        return {**report, "grad_norm/critic": self.optimizer.minimize(loss)}

    def update(self, buffer: RolloutBuffer) -> None:
        rollout = read_round(self, buffer)
        with self.engine.inference():
            self.normalization.follow(rollout)
            self.minibatches.load(**rollout.columns, target=self.targets(rollout).flatten())
        for _ in range(self.options.epochs):
            self.step.over(self.minibatches.epoch(rollout.alive, self.options.unrolled))

    def value(self, obs: Any, mask: Any = None) -> float:
        return best_q_value(self, obs, mask)
