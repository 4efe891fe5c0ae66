"""The options that algorithms share, so that one idea has one name and one help text."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from canter.core.actions import Bound
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec
from canter.data.replay import ReplayBuffer
from canter.data.rollout import RolloutBuffer
from canter.engine.optimizers import Method
from canter.nets.layers import Activation

Factory = Callable[..., Any] | str | None
Keys = tuple[str, ...] | None

Gamma = Annotated[float, Option("Discount factor.", low=0, high=1)]
LearningRate = Annotated[Rate, Option("Learning rate.", low=0)]
Hidden = Annotated[tuple[int, ...], Option("Widths of the hidden layers.", low=1)]
HiddenActivation = Annotated[Activation, Option("Activation of the hidden layers.")]
BatchSize = Annotated[int, Option("Transitions in each gradient step.", low=1)]
MaxGradNorm = Annotated[float | None, Option("Clip the gradient to this norm.", above=0)]
NormalizeObs = Annotated[bool, Option("Standardise observations by their running statistics.")]
NormalizeReward = Annotated[bool, Option("Divide rewards by the running deviation of returns.")]
NormalizeAdvantage = Annotated[bool, Option("Standardise the advantages in each batch.")]
EntropyCoef = Annotated[Rate, Option("Weight of the entropy bonus.", low=0)]
LogStd = Annotated[float, Option("Initial log deviation of continuous actions.", low=-20, high=2)]
Tau = Annotated[
    float, Option("Share of the way that targets move at each update.", above=0, high=1)
]
ActorDelay = Annotated[int, Option("Critic updates for each actor update.", low=1)]
TargetNoise = Annotated[float, Option("Deviation of the target action's noise.", low=0)]
TargetNoiseClip = Annotated[float, Option("Bound on the target action's noise.", low=0)]


@options
class NetworkOptions:
    """What every algorithm takes."""

    lr: LearningRate = 3e-4
    hidden: Hidden = (256, 256)
    activation: HiddenActivation = "relu"
    optimizer: Annotated[Method, Option("The optimiser.")] = "adam"
    weight_decay: Annotated[float, Option("Weight decay; decoupled under adamw.", low=0)] = 0.0
    max_grad_norm: MaxGradNorm = None
    normalize_obs: NormalizeObs = False
    encoder: Annotated[Factory, Option("encoder(obs_spec) -> Module, or its import name.")] = None
    actor: Annotated[Factory, Option("actor(inputs, outputs) -> Module, or its import name.")] = (
        None
    )
    critic: Annotated[Factory, Option("critic(inputs, outputs) -> Module, or its import name.")] = (
        None
    )
    actor_keys: Annotated[Keys, Option("The parts of a Dict observation that the actor sees.")] = (
        None
    )
    critic_keys: Annotated[Keys, Option("The parts of a Dict observation that critics see.")] = None

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        """The arguments of ``Engine.optimizer`` that these options give."""
        names = ("lr", "weight_decay", "max_grad_norm")
        return {"method": self.optimizer, **{name: getattr(self, name) for name in names}}


@options
class OnPolicyOptions(NetworkOptions):
    family: ClassVar[str] = "on_policy"

    gamma: Gamma = 0.99
    hidden: Hidden = (64, 64)
    activation: HiddenActivation = "tanh"
    max_grad_norm: MaxGradNorm = 0.5
    normalize_obs: NormalizeObs = True
    normalize_reward: NormalizeReward = True
    normalize_advantage: NormalizeAdvantage = True
    rollout_steps: Annotated[int, Option("Env steps in each round, over all envs.", low=1)] = 2048
    entropy_coef: EntropyCoef = 0.0
    value_coef: Annotated[Rate, Option("Weight of the critic's loss.", low=0)] = 0.5
    log_std: LogStd = -0.5
    action_bound: Annotated[Bound, Option("How samples are brought within the bounds.")] = "clip"

    def make_buffer(self, spec: EnvSpec, device: str = "cpu", envs: Any = None) -> RolloutBuffer:
        return RolloutBuffer(spec)


@options
class OffPolicyOptions(NetworkOptions):
    family: ClassVar[str] = "off_policy"

    gamma: Gamma = 0.99
    batch_size: BatchSize = 256
    normalize_reward: NormalizeReward = False
    buffer_size: Annotated[int, Option("Transitions that the replay holds.", low=1)] = 1_000_000
    compact_replay: Annotated[
        bool | None, Option("Store each observation or frame once. By default, images are.")
    ] = None
    random_steps: Annotated[int, Option("Env steps of uniformly random actions.", low=0)] = 1000
    learning_starts: Annotated[int, Option("Env steps before the first update.", low=0)] = 1000
    update_every: Annotated[int, Option("Env steps in each round.", low=1)] = 1
    updates_per_step: Annotated[float, Option("Gradient steps for each env step.", above=0)] = 1.0
    n_step: Annotated[int, Option("Rewards summed before bootstrapping.", low=1, high=1000)] = 1

    def make_buffer(self, spec: EnvSpec, device: str = "cpu", envs: Any = None) -> ReplayBuffer:
        return ReplayBuffer(spec, self.buffer_size, device=device, compact=self.compact_replay)


@options
class OfflineOptions(NetworkOptions):
    family: ClassVar[str] = "offline"

    batch_size: BatchSize = 256
    normalize_obs: NormalizeObs = True
