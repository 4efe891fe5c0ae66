"""The options that algorithms share, so that one idea has one name, one range and one help text."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from canter.core.actions import Bound
from canter.core.memories import Kind
from canter.core.options import CONTINUOUS_ACTIONS, ImportName, Option
from canter.core.rhythms import Scalable
from canter.core.schedules import Rate
from canter.nets.layers import Style
from canter.policies.exploration import Process

Gamma = Annotated[float, Option("Discount factor.", low=0, high=1)]
MaxGradNorm = Annotated[float | None, Option("Clip the gradient to this norm.", above=0)]
BatchSize = Annotated[int, Option("Transitions in each gradient step.", low=1)]
MinibatchSize = Annotated[
    Scalable | int,
    Option("Transitions in each gradient step. The default grows with many envs.", low=1),
]
RolloutSteps = Annotated[
    Scalable | int,
    Option("Env steps in each round, over all envs. The default grows with many.", low=1),
]
NormalizeReward = Annotated[bool, Option("Divide rewards by a running measure of their size.")]
NormalizeAdvantage = Annotated[bool, Option("Standardise the advantages.")]
EntropyCoef = Annotated[Rate, Option("Weight of the entropy bonus.", low=0)]
GivenOrLearned = Annotated[
    Literal["auto"] | Rate, Option("Weight of the entropy bonus; auto learns it.", low=0)
]
InitialEntropyCoef = Annotated[float, Option("Where a learned weight starts.", above=0)]
TargetEntropy = Annotated[
    float | None, Option("What a learned weight aims at. By default, minus the continuous scalars.")
]
TargetEntropyShare = Annotated[
    float,
    Option("The aim for discrete choices, as a share of their most entropy.", low=0, high=0.99),
]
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
CriticLr = Annotated[Rate | None, Option("The critic's learning rate, if not lr.", low=0)]
CriticNetwork = Annotated[Style | None, Option("The critics' bodies, if not network.")]
CriticDropout = Annotated[float, Option("Dropout in the critics.", low=0, high=0.9)]
Atoms = Annotated[
    int | None, Option("Critics learn a distribution over this many returns.", low=2, high=1000)
]
MaxValue = Annotated[
    float,
    Option("Those run from minus this to this, in scaled reward units.", above=0, needs="atoms"),
]
QuantileCount = Annotated[int, Option("Quantiles of each return.", low=1, high=1000)]
MatchMean = Annotated[bool, Option("Hold the quantiles' mean to the expected return.")]
Prioritized = Annotated[bool, Option("Replay transitions more often where the critic errs.")]
PriorityExponent = Annotated[
    float, Option("How much errors count in priorities: α.", low=0, high=1, needs="prioritized")
]
ImportanceExponent = Annotated[
    Rate, Option("How far weights undo the priorities: β.", low=0, high=1, needs="prioritized")
]
Memory = Annotated[
    Kind | Callable[..., Any] | ImportName | None,
    Option("For envs that hide their state: a kind of cell, or memory(inputs, size) -> Module."),
]
MemorySize = Annotated[int, Option("Width of the memory's cell.", low=1, needs="memory")]
MemoryWindow = Annotated[
    int,
    Option("Steps that a transformer attends to.", low=2, high=1024, needs="memory=transformer"),
]
MemoryInputs = Annotated[
    tuple[Literal["action", "reward"], ...],
    Option("What else of the last step the memory sees: action, reward.", needs="memory"),
]
BurnIn = Annotated[
    int,
    Option(
        "Steps before a sequence that only warm its memory up.", low=0, high=1000, needs="memory"
    ),
]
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
