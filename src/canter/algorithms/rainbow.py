"""Rainbow (Hessel et al., 2018): DQN with six additions, each a switch."""

from functools import partial
from typing import Annotated, Any

from torch import Tensor

from canter.algorithms import dqn
from canter.algorithms.critic_heads import categorical_report
from canter.algorithms.dqn import EPSILON, QLearner, QOptions, make_q_policy, td_outputs
from canter.algorithms.options import refuse_actor
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.policies.heads import Atoms, Greedy, of_action


@options
class Rainbow(QOptions):
    """Off-policy, for discrete actions. DQN at its most sample-efficient."""

    lr = 5e-4
    hidden = (128, 128)
    activation = "relu"
    optimizer = "adam"
    batch_size = 64
    gamma = 0.99
    buffer_size = 1_000_000
    random_steps = 1000
    learning_starts = 1000
    update_every = 1
    updates_per_step = 1.0
    normalize_obs = True
    normalize_reward = True
    reward_scaling = "return"
    double = True
    target_every = 250
    dueling = True
    n_step = 3
    prioritized = True
    priority_exponent = 0.5
    importance_exponent = 1.0
    distributional: Annotated[bool, Option("Learn a distribution of returns: C51.")] = True
    atoms: Annotated[
        int, Option("Returns on the distribution's grid.", low=2, high=1000, needs="distributional")
    ] = 51
    min_value: Annotated[
        float, Option("The lowest atom, in scaled reward units.", needs="distributional")
    ] = -10.0
    max_value: Annotated[
        float, Option("The highest atom, in scaled reward units.", needs="distributional")
    ] = 10.0
    noisy: Annotated[bool, Option("Explore by learned noise on the weights.")] = True
    weight_noise: Annotated[
        float, Option("That noise's first deviation: σ₀.", above=0, needs="noisy")
    ] = 0.5
    epsilon: Annotated[
        Rate | None,
        Option("Chance of a random action. By default DQN's, or 0 if noisy.", low=0, high=1),
    ] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        refuse_actor(self)
        if self.min_value >= self.max_value:
            raise UsageError(f"max_value must be above min_value, which is {self.min_value:g}.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> QLearner:
        return Engine(seed, **setup).build(_learner, self, spec)


def losses(
    options: Rainbow, learner: QLearner, batch: Batch, noise: dqn.Noise = dqn.NO_NOISE
) -> dict[str, Tensor]:
    """The cross-entropy from the projected target (Bellemare et al., 2017)."""
    head = learner.policy.rule
    output, backup = td_outputs(learner, batch, options.double, noise)
    logits = of_action(head.by_action(output), head.index(batch.action))
    probs = backup.at_next_action(head.by_action(backup.later).softmax(2))
    returns = backup.reward[:, None] + batch.discount[:, None] * head.support
    limits = options.min_value, options.max_value
    return categorical_report(learner, batch, logits, returns, probs, head.support, limits)


def _learner(options: Rainbow, spec: EnvSpec, engine: Engine) -> QLearner:
    usual = 0.0 if options.noisy else EPSILON
    settings: dict[str, Any] = {"epsilon": usual if options.epsilon is None else options.epsilon}
    if options.distributional:
        settings |= {"count": options.atoms, "low": options.min_value, "high": options.max_value}
    head, loss = (
        (Atoms, partial(losses, options)) if options.distributional else (Greedy, dqn.losses)
    )
    network = {"weight_noise": options.weight_noise if options.noisy else 0.0}
    policy = make_q_policy(options, spec, engine, head, network, **settings)

    def draw_noise() -> tuple[Any, ...]:
        return (engine.noise(3, policy.network.noise_size),) if options.noisy else ()

    return QLearner(options, policy, engine, loss, draw_noise)
