"""A team's Q-value from its agents' own: VDN (Sunehag et al., 2018), QMIX (Rashid et al., 2018).

Legend: B batch, K agents, G agents that share a network, E the mixer's width.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.dqn import EPSILON, descend, make_q_policy
from canter.algorithms.options import OffPolicyOptions, refuse_actor
from canter.algorithms.sampling import Sampler
from canter.algorithms.values import critic_report
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.protocols import Needs
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec, Game, Scene
from canter.engine import Engine
from canter.multiagent.team_rows import by_group
from canter.nets.architecture import Architecture
from canter.nets.encoding import Encoding
from canter.nets.layers import mlp
from canter.nets.preparation import Preparation
from canter.nets.statistics import Scaler
from canter.ops.losses import huber
from canter.policies.inputs import batch_obs
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class VDN(OffPolicyOptions):
    """Off-policy, for a team with discrete actions. Its value is the sum of its agents'.

    An agent's Q-network is the ``critic``. A transition is one step of the whole team.
    """

    needs: ClassVar[Needs] = replace(OffPolicyOptions.needs, view="team")

    lr = 5e-4
    hidden = (64, 64)
    activation = "relu"
    optimizer = "adam"
    batch_size = 64
    gamma = 0.99
    random_steps = 1000
    learning_starts = 1000
    update_every = 1
    updates_per_step = 1.0
    normalize_obs = True
    normalize_reward = True
    reward_scaling = "step"
    buffer_size: Annotated[int, Option("Steps of the team that the replay holds.", low=1)] = 200_000
    double: hp.Double = True
    dueling: hp.Dueling = False
    target_every: hp.TargetEvery = 250
    tau: hp.OptionalTau = None
    epsilon: hp.Epsilon = EPSILON
    loss: hp.TDLoss = "squared"

    def __post_init__(self) -> None:
        refuse_actor(self)
        if self.memory and "reward" in self.memory_inputs:
            raise UsageError(
                f"{type(self).__name__}'s replay holds the team's reward, which no agent sees. "
                "Take reward out of memory_inputs."
            )

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "TeamLearner":
        if spec.game is None or spec.game.turn_based:
            raise UsageError(
                f"{type(self).__name__} needs agents that move at once. Use the env's parallel "
                "form, or DQN or MAPPO."
            )
        return Engine(seed, **setup).build(TeamLearner, self, spec.game)


@options
class QMIX(VDN):
    """Off-policy, for a team with discrete actions. Its value rises with each agent's."""

    needs: ClassVar[Needs] = replace(VDN.needs, state=True)

    mixer_size: Annotated[int, Option("Width of the mixing network.", low=1)] = 32
    hypernet_size: Annotated[int, Option("Width of the networks that weight it.", low=1)] = 64


class Sum(nn.Module):
    def forward(self, q: Tensor, state: Leaves) -> Tensor:
        return q.sum(1)


class Mixer(nn.Module):
    """[B, K] to [B]. The state sets the weights, which are never negative."""

    def __init__(self, options: QMIX, agents: int, prepare: Preparation) -> None:
        super().__init__()
        self.encoding = Encoding(Architecture("critic", (), "relu"), prepare)
        inputs, size, hidden = self.encoding.size, options.mixer_size, [options.hypernet_size]
        self.first_weights = mlp(inputs, hidden, agents * size, "relu")
        self.first_bias = nn.Linear(inputs, size)
        self.second_weights = mlp(inputs, hidden, size, "relu")
        self.second_bias = mlp(inputs, [size], 1, "relu")

    def rescale(self, factor: float) -> None:
        for weight in (*self.second_weights[-1].parameters(), *self.second_bias[-1].parameters()):
            weight.mul_(factor)

    def forward(self, q: Tensor, state: Leaves) -> Tensor:
        features = self.encoding(state)
        weights = self.first_weights(features).abs().view(*q.shape, -1)  # [B, K, E]
        hidden = nn.functional.elu((q[:, :, None] * weights).sum(1) + self.first_bias(features))
        mixed = (hidden * self.second_weights(features).abs()).sum(1)
        return mixed + self.second_bias(features).squeeze(1)


class JointPreparation(nn.Module):
    """Prepares each group's observations, as [B * G, ...], and the state."""

    feedback = None  # of the team as a whole

    def __init__(self, game: Game, policies: Sequence[Policy], options: VDN) -> None:
        super().__init__()
        self.game, self.normalized = game, options.normalize_obs
        self._own = [policy.prepare for policy in policies]
        self.state = game.state and Preparation(game.state, self.normalized, options.preprocessing)

    def forward(self, joint: Leaves) -> tuple[Scene, list[Leaves], Leaves]:
        pairs = zip(self._own, by_group(self.game, joint), strict=True)
        scene, own = self.game.split(joint), [prepare(obs) for prepare, obs in pairs]
        return scene, own, self.state(scene.state) if self.state else ()

    def scalers(self) -> list[Scaler]:
        return [x for each in (*self._own, self.state) if each for x in each.scalers()]

    def observe(self, joint: Leaves, weight: float) -> None:
        scene = self.game.split(joint)
        present = scene.acting.split([len(group.agents) for group in self.game.groups], 1)
        for prepare, obs, rows in zip(self._own, scene.obs, present, strict=True):
            if rows.any():
                prepare.observe(tuple(x[rows] for x in obs), weight)
        if self.state:
            self.state.observe(scene.state, weight)


class TeamLearner(nn.Module):
    def __init__(self, options: VDN, game: Game, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine, self.game = options, engine, game
        policies = [make_q_policy(options, group.spec, engine) for group in game.groups]
        prepare: Any = JointPreparation(game, policies, options)
        self.policies: Any = nn.ModuleList(policies)
        self.prepare = prepare
        self.normalization = Normalization(prepare, options)
        self.replay = Sampler(self)
        self.mixer = (
            Mixer(options, len(game.agents), prepare.state) if isinstance(options, QMIX) else Sum()
        )
        self.optimizer = engine.optimizer(self.policies, self.mixer, **options.optimizer_settings)
        self.target: Any = engine.target(
            nn.ModuleList([*(policy.network for policy in policies), self.mixer])
        )
        self.target_is_due = engine.every(options.target_every)
        if isinstance(self.mixer, Mixer):  # whose output alone is a value
            self.normalization.preserve(self.mixer, [*self.target.network.children()][-1])
        else:
            self.normalization.preserve(*(policy.network for policy in policies), self.target)
        self.step = engine.update(self._step)

    @property
    def policy(self) -> Policy:
        """That of the first group."""
        return self.policies[0]

    def taken_value(self, joint: Leaves, action: Tensor) -> Tensor:
        """The team's value [B] of the joint action, to which an absent agent adds nothing."""
        scene, obs, state = self.prepare(joint)
        sizes = [len(group.agents) * group.spec.action.size for group in self.game.groups]
        own = []
        for policy, seen, taken in zip(self.policies, obs, action.split(sizes, 1), strict=True):
            index = policy.rule.index(taken.reshape(-1, policy.layout.size))
            q = policy.rule.q_values(policy.network(seen))
            own.append(q.gather(1, index).view(len(action), -1))
        return self.mixer(torch.cat(own, 1) * scene.acting, state)

    def best_value(self, joint: Leaves, networks: Sequence[nn.Module], double: bool) -> Tensor:
        """Each agent's best legal action is the team's, since the mixer is monotonic."""
        (scene, obs, state), (*agents, mixer) = self.prepare(joint), networks
        own = []
        for policy, network, seen, mask in zip(self.policies, agents, obs, scene.mask, strict=True):
            q = policy.rule.q_values(network(seen))
            ranking = policy.rule.q_values(policy.network(seen)) if double else q
            best = policy.rule.best(ranking, None if mask is None else mask.flatten(0, 1))
            own.append(q.gather(1, best).view(len(scene.acting), -1))
        present = scene.acting | (scene.truncated & ~scene.terminated)
        return mixer(torch.cat(own, 1) * present, state)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            next_value = self.best_value(batch.next_obs, self.target.network, self.options.double)
            target = self.normalization.scale(batch.reward) + batch.discount * next_value
        value = self.taken_value(batch.obs, batch.action)
        error = value - target
        loss = huber(error) if self.options.loss == "huber" else error.square()
        return critic_report(self, batch, loss, error, value)

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        return descend(self.losses(batch), self.optimizer, self.target, self.options.tau)

    def update(self, buffer: ReplayBuffer) -> None:
        batch = self.replay.draw(buffer)
        if self.options.tau is None and self.target_is_due():
            self.target.follow()
        self.step(batch)

    def value(self, joint: Leaves) -> float:
        """The team's value of one joint observation."""
        leaves, _ = batch_obs(self.game.obs, tuple(joint), self.engine.device)
        networks = [*(policy.network for policy in self.policies), self.mixer]
        self.engine.settle()
        with torch.no_grad():
            value = self.best_value(leaves, networks, double=False)
        return self.normalization.in_env_units(value)
