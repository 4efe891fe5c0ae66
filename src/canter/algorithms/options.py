"""The options that algorithms share, so that one idea has one name and one help text."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, cast

from canter.buffers.hindsight.goal_swapping import check_goal_env
from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.core.actions import Bound
from canter.core.errors import UsageError
from canter.core.options import CONTINUOUS_ACTIONS, Option, options
from canter.core.protocols import Needs
from canter.core.rhythms import EachRollout, EachStep, ReplayRatio, Rhythm
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec
from canter.engine.optimizers import Method
from canter.envs.sources import as_source
from canter.nets.layers import Activation, Style
from canter.nets.preparation import Preprocessing
from canter.nets.recurrent import Cell
from canter.policies.exploration import Process

Factory = Callable[..., Any] | str | None
Keys = tuple[str, ...] | None

Gamma = Annotated[float, Option("Discount factor.", low=0, high=1)]
HiddenActivation = Annotated[Activation, Option("Activation of the hidden layers.")]
MaxGradNorm = Annotated[float | None, Option("Clip the gradient to this norm.", above=0)]
BatchSize = Annotated[int, Option("Transitions in each gradient step.", low=1)]
NormalizeReward = Annotated[bool, Option("Divide rewards by a running measure of their size.")]
NormalizeAdvantage = Annotated[bool, Option("Standardise the advantages.")]
EntropyCoef = Annotated[Rate, Option("Weight of the entropy bonus.", low=0)]
LogStd = Annotated[
    float,
    Option(
        "Initial log deviation of continuous actions.", low=-20, high=2, needs=CONTINUOUS_ACTIONS
    ),
]
Tau = Annotated[
    float, Option("Share of the way that targets move at each update.", above=0, high=1)
]
ActorDelay = Annotated[int, Option("Critic updates for each actor update.", low=1)]
TargetNoise = Annotated[float, Option("Deviation of the target action's noise.", low=0)]
ActionBound = Annotated[
    Bound, Option("How samples are brought within the bounds.", needs=CONTINUOUS_ACTIONS)
]
NoiseProcess = Annotated[
    Process, Option("Exploration noise: independent, or correlated in time (ou, pink).")
]
NoiseTheta = Annotated[
    float,
    Option("Share of ou noise that decays each step.", above=0, high=1, needs="noise_process=ou"),
]
ValueCoef = Annotated[Rate, Option("Weight of the critic's loss.", low=0)]
GaeLambda = Annotated[float, Option("Trace decay of the λ-return.", low=0, high=1)]
Epochs = Annotated[int, Option("Passes over each round.", low=1)]
Epsilon = Annotated[Rate, Option("Chance of a random action.", low=0, high=1)]
Double = Annotated[bool, Option("Choose the next action with the online network.")]
TDLoss = Annotated[Literal["huber", "squared"], Option("Loss on the TD error.")]
TargetEvery = Annotated[
    int, Option("Env steps between copies to the target.", low=1, needs="no tau")
]
OptionalTau = Annotated[
    float | None,
    Option("Move the target by this share at each update, instead of copying.", above=0, high=1),
]
Dueling = Annotated[bool, Option("Learn a state value and advantages.")]
Critics = Annotated[int, Option("Q-functions in the ensemble.", low=1, high=100)]
CriticHidden = Annotated[
    tuple[int, ...] | None, Option("The critics' hidden layers, if not hidden.", low=1)
]
CriticNetwork = Annotated[Style | None, Option("The critics' bodies, if not network.")]
CriticDropout = Annotated[float, Option("Dropout in the critics.", low=0, high=0.9)]
QuantileCount = Annotated[int, Option("Quantiles of each return.", low=1, high=1000)]
MatchMean = Annotated[bool, Option("Hold the quantiles' mean to the expected return.")]
Prioritized = Annotated[bool, Option("Replay transitions more often where the critic errs.")]
PriorityExponent = Annotated[
    float, Option("How much errors count in priorities: α.", low=0, high=1, needs="prioritized")
]
ImportanceExponent = Annotated[
    Rate, Option("How far weights undo the priorities: β.", low=0, high=1, needs="prioritized")
]
MemoryCell = Annotated[Cell | None, Option("A recurrent cell, for envs that hide their state.")]
MemorySize = Annotated[int, Option("Width of the memory's cell.", low=1, needs="memory")]
SequenceLength = Annotated[
    int,
    Option(
        "With a memory, the steps that a gradient runs back through.",
        low=1,
        high=1000,
        needs="memory",
    ),
]
ShareEncoder = Annotated[
    bool | None, Option("One encoder for actor and critic. By default, where there are images.")
]
TargetNoiseClip = Annotated[float, Option("Bound on the target action's noise.", low=0)]


@options
class NetworkOptions:
    """What every algorithm takes. Each built-in one states its own defaults."""

    critic_hidden = cast(CriticHidden, None)  # an option of those that declare it

    lr: Annotated[Rate, Option("Learning rate.", low=0)] = 3e-4
    hidden: Annotated[tuple[int, ...], Option("Widths of the hidden layers.", low=1)] = (256, 256)
    activation: HiddenActivation = "relu"
    network: Annotated[
        Style, Option("The default bodies. With simba, hidden lists its blocks.")
    ] = "mlp"
    optimizer: Annotated[Method, Option("The optimiser.")] = "adam"
    weight_decay: Annotated[float, Option("Weight decay; decoupled under adamw.", low=0)] = 0.0
    max_grad_norm: MaxGradNorm = None
    normalize_obs: Annotated[bool, Option("Scale observations by their running statistics.")] = True
    preprocessing: Annotated[
        Preprocessing, Option("With basic, shapes and declared bounds alone decide the inputs.")
    ] = "auto"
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
        limits = {"weight_decay": self.weight_decay, "max_grad_norm": self.max_grad_norm}
        return {"method": self.optimizer, "lr": self.lr, **limits}


@options
class OnPolicyOptions(NetworkOptions):
    family: ClassVar[str] = "on_policy"
    needs: ClassVar[Needs] = Needs(n_envs=8, takes_data=False)
    reward_scaling: ClassVar[str] = "return"

    gamma: Gamma = 0.99
    hidden = (64, 64)
    activation: HiddenActivation = "tanh"
    max_grad_norm: MaxGradNorm = 0.5
    normalize_reward: NormalizeReward = True
    rollout_steps: Annotated[int, Option("Env steps in each round, over all envs.", low=1)] = 2048

    def make_buffer(
        self, spec: EnvSpec, device: str = "cpu", env: Any = None, _spacing: int = 1
    ) -> RolloutBuffer:
        return RolloutBuffer(spec)

    def rhythm(self, n_envs: int, ranks: int) -> Rhythm:
        return EachRollout(self.rollout_steps, n_envs, ranks)

    def expected_updates(self, steps: int, agents: int) -> float:
        own = vars(self)
        batches = math.ceil(agents * self.rollout_steps / own.get("batch_size", math.inf)) or 1
        return steps / self.rollout_steps * own.get("epochs", 1) * batches


@options
class OffPolicyOptions(NetworkOptions):
    family: ClassVar[str] = "off_policy"
    needs: ClassVar[Needs] = Needs(n_envs=1, takes_data=True)

    gamma: Gamma = 0.99
    batch_size: BatchSize = 256
    normalize_reward: NormalizeReward = True
    reward_scaling: Annotated[
        Literal["step", "return"],
        Option(
            "That measure: a step's root mean square, or the deviation of returns.",
            needs="normalize_reward",
        ),
    ] = "step"
    buffer_size: Annotated[int, Option("Transitions that the replay holds.", low=1)] = 1_000_000
    compact_replay: Annotated[
        bool | None, Option("Store each observation or frame once. By default, images are.")
    ] = None
    random_steps: Annotated[int, Option("Env steps of uniformly random actions.", low=0)] = 1000
    learning_starts: Annotated[int, Option("Env steps before the first update.", low=0)] = 1000
    update_every: Annotated[int, Option("Env steps in each round.", low=1)] = 1
    updates_per_step: Annotated[float, Option("Gradient steps for each env step.", above=0)] = 1.0
    n_step: Annotated[int, Option("Rewards summed before bootstrapping.", low=1, high=1000)] = 1
    prioritized: Prioritized = False
    priority_exponent: PriorityExponent = 0.6
    importance_exponent: ImportanceExponent = 1.0
    hindsight: Annotated[bool, Option("Also learn from the goals that were reached.")] = False
    hindsight_share: Annotated[
        float,
        Option("Share of each batch that gets such a goal.", low=0, high=1, needs="hindsight"),
    ] = 0.8

    def make_buffer(
        self, spec: EnvSpec, device: str = "cpu", env: Any = None, _spacing: int = 1
    ) -> ReplayBuffer:
        """The replay that these options describe. For hindsight, ``env`` is made once more."""
        goals = None
        if self.hindsight and env is not None:
            source = as_source(env, None, ())
            source.release(goals := source.make())  # its rewards are a function of goals alone
            check_goal_env(goals)
        size, compact = self.buffer_size, self.compact_replay
        return ReplayBuffer(
            spec, size, device=device, compact=compact, _spacing=_spacing, _goals=goals
        )

    def rhythm(self, n_envs: int, ranks: int) -> Rhythm:
        pace = self.update_every, self.updates_per_step, self.learning_starts, self.random_steps
        return ReplayRatio(*pace, n_envs, ranks)

    def expected_updates(self, steps: int, agents: int) -> float:
        return max(steps - self.learning_starts, 0) * self.updates_per_step


@options
class OfflineOptions(NetworkOptions):
    family: ClassVar[str] = "offline"
    needs: ClassVar[Needs] = Needs(n_envs=0, takes_data=True)

    batch_size: BatchSize = 256

    def rhythm(self, n_envs: int, ranks: int) -> Rhythm:
        return EachStep()

    def expected_updates(self, steps: int, agents: int) -> float:
        return steps


@options
class OfflineCriticOptions(OfflineOptions):
    """For those that learn values from a dataset's rewards."""

    gamma: Gamma = 0.99
    tau: Tau = 0.005
    normalize_reward: Annotated[bool, Option("Divide rewards by their root mean square.")] = True
    prioritized: Prioritized = False
    priority_exponent: PriorityExponent = 0.6
    importance_exponent: ImportanceExponent = 1.0


def refuse_actor(algorithm: NetworkOptions) -> None:
    """For an algorithm whose one network is its critic."""
    if algorithm.actor is not None or algorithm.actor_keys is not None:
        name = type(algorithm).__name__
        raise UsageError(f"{name} has no actor. Its Q-network takes critic= and critic_keys=.")
