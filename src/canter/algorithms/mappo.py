"""Multi-agent PPO (Yu et al., 2022): PPO whose critic sees the whole game."""

import dataclasses
from typing import Any, ClassVar

from canter.algorithms.ppo import PPO, PPOLearner
from canter.core.errors import UsageError
from canter.core.options import declared, options
from canter.core.protocols import Needs
from canter.core.specs import EnvSpec
from canter.multiagent.central_critic import AGENT, OWN, STATE, OwnEncoder, own_keys
from canter.multiagent.shared_states import SharedMinibatches, SharedStateBuffer


@options
class MAPPO(PPO):
    """On-policy, for several agents. Each acts on its own observation.

    ``critic_keys`` chooses among ``obs``, ``state`` and ``agent``. By default it sees all three.
    """

    needs: ClassVar[Needs] = dataclasses.replace(PPO.needs, view="central", state=True)

    def __post_init__(self) -> None:
        if self.share_encoder:
            raise UsageError("MAPPO's critic sees more than its actor. Leave share_encoder out.")
        if self.symmetry is not None:
            raise UsageError("MAPPO cannot mirror the game's state. For symmetry, use PPO.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> PPOLearner:
        """``spec`` is that of ``central.widened``."""
        if list(spec.obs.children) != [OWN, STATE, AGENT]:
            raise UsageError("MAPPO is built for each agent of a game. Pass it to canter.train.")
        given = {name: value for name, value in vars(self).items() if name in declared(PPO)}
        encoder = self.encoder and OwnEncoder(self.encoder, spec.obs, self.preprocessing)
        seeing = {"actor_keys": own_keys(self.actor_keys), "encoder": encoder}
        learner = PPO(**{**given, **seeing, "share_encoder": False}).build(spec, seed, **setup)
        rng = learner.engine.stream("minibatches")
        learner.minibatches = SharedMinibatches(self.batch_size, rng)
        return learner

    def make_buffer(
        self, spec: EnvSpec, device: str = "cpu", env: Any = None, _spacing: int = 1
    ) -> SharedStateBuffer:
        return SharedStateBuffer(spec, STATE)
