"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.critic_heads import critic_head
from canter.algorithms.options import OffPolicyOptions
from canter.algorithms.sampling import Sampler
from canter.algorithms.values import least, value_of_greedy_action
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine import Engine
from canter.nets.architecture import Architecture
from canter.nets.prepared import live_mean
from canter.policies.heads import Deterministic
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class TD3(OffPolicyOptions):
    """Off-policy, for bounded continuous actions. Noise is in units of half the action range."""

    lr = 3e-4
    hidden = (256, 256)
    activation = "relu"
    optimizer = "adam"
    batch_size = 256
    gamma = 0.99
    buffer_size = 1_000_000
    random_steps = 1000
    learning_starts = 1000
    update_every = 1
    updates_per_step = 1.0
    normalize_obs = True
    normalize_reward = True
    reward_scaling = "step"
    tau: hp.Tau = 0.005
    actor_delay: hp.ActorDelay = 2
    target_noise: hp.TargetNoise = 0.2
    target_noise_clip: hp.TargetNoiseClip = 0.5
    noise: Annotated[Rate, Option("Deviation of the exploration noise.", low=0)] = 0.1
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15
    n_critics: hp.Critics = 2
    critic_hidden: hp.CriticHidden = None
    share_encoder: hp.ShareEncoder = None
    atoms: hp.Atoms = None
    max_value: hp.MaxValue = 5.0

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "TD3Learner":
        return Engine(seed, **setup).build(TD3Learner, self, spec)


@options
class DDPG(TD3):
    """TD3's ancestor (Lillicrap et al., 2016): one critic, with no delay and no smoothing."""

    n_critics = 1
    actor_delay = 1
    target_noise = 0.0


class TD3Learner(nn.Module):
    def __init__(self, options: TD3, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = Policy.for_learner(options, spec, engine, Deterministic, **self.exploration())
        critic = Architecture.of(options, "critic")
        self.head = critic_head(options, weight=1.0)
        self.critics = self.policy.make_q_functions(
            critic, options.n_critics, self.head.outputs, options.share_encoder
        )
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.target_actor = engine.target(self.policy.network)
        self.head.fit_scale(self.normalization, self.critics, self.target_critics)
        self.step = engine.update(self._step)

    def exploration(self) -> dict[str, Any]:
        noise = {"process": self.options.noise_process, "theta": self.options.noise_theta}
        return {**noise, "scale": self.options.noise}

    def critic_loss(self, obs: Leaves, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
        """The errors from the least target critic, at a smoothed target action."""
        options, policy = self.options, self.policy
        with torch.no_grad():
            next_obs = self.critics.encoded(policy.prepare(batch.next_obs))
            bound = options.target_noise_clip
            smoothing = (options.target_noise * noise).clamp(-bound, bound)
            next_action = policy.rule(self.target_actor(next_obs), None, smoothing)
            later = self.target_critics(next_obs, next_action)  # [critics, B]
        return self.head.report(self, batch, self.critics(obs, batch.action), later)

    def actor_loss(self, obs: Leaves, batch: Batch) -> dict[str, Tensor]:
        q = self.critics[0](obs, self.policy.network(obs).tanh())
        return {"loss/actor": -live_mean(obs, self.head.values(q))}

    def _step(self, batch: Batch, noise: Tensor, *, with_actor: bool) -> dict[str, Tensor]:
        obs = self.critics.encoded(self.policy.prepare(batch.obs))
        report = self.critic_loss(obs, batch, noise)
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            report |= self.actor_loss(obs, batch)
            report["grad_norm/actor"] = self.actor_optimizer.minimize(report["loss/actor"])
            self.target_critics.follow(self.options.tau)
            self.target_actor.follow(self.options.tau)
        return report

    def update(self, data: ReplayBuffer | Dataset) -> None:
        options, engine = self.options, self.engine
        batch = self.replay.draw(data)
        noise = engine.noise(self.replay.rows, self.policy.layout.size)
        self.step(batch, noise, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, self.critics, obs, lambda q: least(self.head.values(q)))
