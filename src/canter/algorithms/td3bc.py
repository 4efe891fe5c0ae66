"""TD3 with a cloning term, for logged data (Fujimoto and Gu, 2021)."""

from typing import Annotated, Any, ClassVar

from torch import Tensor

from canter.algorithms import hyperparameters as hp
from canter.algorithms.options import OfflineCriticOptions
from canter.algorithms.td3 import TD3Learner
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine


@options
class TD3BC(OfflineCriticOptions):
    """Offline, for bounded continuous actions. Simple, and indifferent to the rewards' scale."""

    lr = 3e-4
    hidden = (256, 256)
    activation = "relu"
    optimizer = "adam"
    batch_size = 256
    gamma = 0.99
    tau = 0.005
    normalize_obs = True
    normalize_reward = True
    q_coef: Annotated[float, Option("Weight of the Q-value against cloning: α.", low=0)] = 2.5
    actor_delay: hp.ActorDelay = 2
    target_noise: hp.TargetNoise = 0.2
    target_noise_clip: hp.TargetNoiseClip = 0.5
    n_critics: ClassVar[int] = 2
    share_encoder: ClassVar[bool] = False
    atoms: ClassVar[None] = None

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "TD3BCLearner":
        return Engine(seed, **setup).build(TD3BCLearner, self, spec)


class TD3BCLearner(TD3Learner):
    options: TD3BC  # type: ignore[assignment]

    def exploration(self) -> dict[str, Any]:
        return {}

    def actor_loss(self, obs: Leaves, batch: Batch) -> dict[str, Tensor]:
        action = self.policy.network(obs).tanh()
        q, errors = self.critics[0](obs, action), (action - batch.action).square()
        if batch.importance is not None:  # what is cloned is the data, however it was drawn
            q, errors = (batch.importance[:, None] * x for x in (q, errors))
        cloning, weight = errors.mean(), self.options.q_coef / (q.detach().abs().mean() + 1e-8)
        return {"loss/actor": cloning - weight * q.mean(), "loss/cloning": cloning}
