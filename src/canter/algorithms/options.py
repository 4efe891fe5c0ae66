"""The bases of algorithms' options. Each says how its kind collects and keeps steps."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, cast

from canter.algorithms import hyperparameters as hp
from canter.buffers.hindsight.goal_swapping import check_goal_env
from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.core.errors import UsageError
from canter.core.options import DEFAULT_CNN, Option, options
from canter.core.protocols import Needs
from canter.core.rhythms import LEAST_DEPTH, EachRollout, EachStep, ReplayRatio, Rhythm, Scalable
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec
from canter.engine.optimizers import Method
from canter.envs.sources import as_source
from canter.nets.layers import Activation, Style
from canter.nets.preparation import Preprocessing

Factory = Callable[..., Any] | str | None
Keys = tuple[str, ...] | None
_BODIES = Option("The default bodies. With simba, hidden lists its blocks.")


@options
class NetworkOptions:
    """What every algorithm takes. Each built-in one states its own defaults."""

    critic_hidden = cast(hp.CriticHidden, None)  # an option of those that declare it

    lr: Annotated[Rate, Option("Learning rate.", low=0)] = 3e-4
    hidden: Annotated[tuple[int, ...], Option("Widths of the hidden layers.", low=1)] = (256, 256)
    activation: Annotated[Activation, Option("Activation of the hidden layers.")] = "relu"
    network: Annotated[Style, _BODIES] = "mlp"
    cnn: Annotated[
        Literal["plain", "impala"], Option("The default encoder of images.", needs=DEFAULT_CNN)
    ] = "plain"
    bottleneck: Annotated[
        int | None,
        Option("Cut each image to this many features, as in DrQ.", low=2, needs=DEFAULT_CNN),
    ] = None
    optimizer: Annotated[Method, Option("The optimiser.")] = "adam"
    weight_decay: Annotated[float, Option("Weight decay; decoupled under adamw.", low=0)] = 0.0
    max_grad_norm: hp.MaxGradNorm = None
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
    memory: hp.Memory = None
    memory_size: hp.MemorySize = 64
    memory_window: hp.MemoryWindow = 16
    memory_inputs: hp.MemoryInputs = ()
    sequence_length: hp.SequenceLength = 16

    @property
    def unrolled(self) -> int:
        """The steps in each sequence of a batch: without a memory, one."""
        return self.sequence_length if self.memory else 1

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
    least_depth: ClassVar[int] = LEAST_DEPTH

    gamma: hp.Gamma = 0.99
    hidden = (64, 64)
    activation = "tanh"
    # Unit-length weights leave no output near 0, so batch norm would move it before any update.
    network: Annotated[Literal["mlp", "layer_norm", "simba", "batch_norm"], _BODIES] = "mlp"
    max_grad_norm: hp.MaxGradNorm = 0.5
    normalize_reward: hp.NormalizeReward = True
    rollout_steps: hp.RolloutSteps = Scalable(2048)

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

    gamma: hp.Gamma = 0.99
    batch_size: hp.BatchSize = 256
    sequence_length = 8
    burn_in: hp.BurnIn = 8
    normalize_reward: hp.NormalizeReward = True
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
    random_shift: Annotated[
        int, Option("Pixels by which each replayed image may be moved, each way.", low=0)
    ] = 0
    prioritized: hp.Prioritized = False
    priority_exponent: hp.PriorityExponent = 0.6
    importance_exponent: hp.ImportanceExponent = 1.0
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
            source = as_source(env)
            source.release(goals := source.make())  # its rewards are a function of goals alone
            check_goal_env(goals)
        return ReplayBuffer(
            spec,
            self.buffer_size,
            device=device,
            compact=self.compact_replay,
            _spacing=_spacing,
            _goals=goals,
            # A transformer's state is large, and a burn-in finds it again. A team has one for each.
            _keeps_state=self.memory != "transformer" and spec.game is None,
        )

    def rhythm(self, n_envs: int, ranks: int) -> Rhythm:
        pace = self.update_every, self.updates_per_step, self.learning_starts, self.random_steps
        return ReplayRatio(*pace, n_envs, ranks)

    def expected_updates(self, steps: int, agents: int) -> float:
        return max(steps - self.learning_starts, 0) * self.updates_per_step


@options
class OfflineOptions(NetworkOptions):
    family: ClassVar[str] = "offline"
    needs: ClassVar[Needs] = Needs(n_envs=0, takes_data=True, transitions=False)

    batch_size: hp.BatchSize = 256
    burn_in: hp.BurnIn = 16

    def rhythm(self, n_envs: int, ranks: int) -> Rhythm:
        return EachStep()

    def expected_updates(self, steps: int, agents: int) -> float:
        return steps


@options
class OfflineCriticOptions(OfflineOptions):
    """For those that learn values from a dataset's rewards."""

    needs: ClassVar[Needs] = Needs(n_envs=0, takes_data=True)

    gamma: hp.Gamma = 0.99
    tau: hp.Tau = 0.005
    normalize_reward: Annotated[bool, Option("Divide rewards by their root mean square.")] = True
    prioritized: hp.Prioritized = False
    priority_exponent: hp.PriorityExponent = 0.6
    importance_exponent: hp.ImportanceExponent = 1.0


def refuse_actor(algorithm: NetworkOptions, kind: str = "") -> None:
    """For an algorithm, or that ``kind`` of it, whose one network is its critic."""
    if algorithm.actor is not None or algorithm.actor_keys is not None:
        name = kind + type(algorithm).__name__
        raise UsageError(f"{name} has no actor. Its Q-network takes critic= and critic_keys=.")
