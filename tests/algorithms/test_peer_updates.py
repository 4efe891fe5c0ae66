"""Given the same weights, batches and noise, an update moves as Stable-Baselines3's does."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit

import canter
from canter.core.batches import Batch, Decision, Episode, Transition
from canter.core.spaces import Space
from canter.core.specs import EnvSpec

pytestmark = pytest.mark.extras
B, UPDATES = 32, 40
SPEC = EnvSpec(Space("box", (11,)), Space("box", (3,), low=-1, high=1))


def filled_peer(name):
    """A model whose replay holds Hopper's falls, and which has not learned yet."""
    import stable_baselines3

    settings = {"learning_rate": 1e-3, "tau": 0.05, "policy_kwargs": {"net_arch": [16, 16]}}
    peer = getattr(stable_baselines3, name)(
        "MlpPolicy", "Hopper-v5", buffer_size=200, learning_starts=200, seed=0, **settings
    )
    peer.learn(200)
    assert peer.replay_buffer.dones.any()
    return peer


def weights(peer, learner):
    """Each of the peer's tensors, in our layout, with ours."""
    actor = [each.detach() for each in peer.actor.parameters()]
    if hasattr(peer.actor, "log_std"):  # two heads, where we have one of twice the width
        actor[-4:] = torch.cat(actor[-4::2]), torch.cat(actor[-3::2])
    pairs = [
        (actor, learner.policy.network.parameters()),
        (peer.critic.parameters(), learner.critics.parameters()),
        (peer.critic_target.parameters(), learner.target_critics.parameters()),
    ]
    if hasattr(peer, "actor_target"):
        pairs.append((peer.actor_target.parameters(), learner.target_actor.parameters()))
    return [pair for both in pairs for pair in zip(*both, strict=True)]


def gap_after_updates(name, **changes):
    peer = filled_peer(name)
    options = {"hidden": (16, 16), "batch_size": B, "lr": 1e-3, "tau": 0.05} | changes
    learner = getattr(canter, name)(**options).build(SPEC, compile=False)
    with torch.no_grad():
        for theirs, ours in weights(peer, learner):
            ours.copy_(theirs)
    for update in range(1, UPDATES + 1):
        peer.set_random_seed(update)
        peer.train(1, B)
        peer.set_random_seed(update)
        drawn = peer.replay_buffer.sample(B)
        obs, next_obs = drawn.observations.float(), drawn.next_observations.float()
        discount = peer.gamma * (1 - drawn.dones[:, 0])
        batch = Batch(
            obs=(obs,),
            action=drawn.actions,
            reward=drawn.rewards[:, 0],
            next_obs=(next_obs,),
            discount=discount,
        )
        first, second = torch.randn(B, 3), torch.randn(B, 3)
        if name == "TD3":
            learner.step(batch, first, with_actor=update % 2 == 0)
        else:
            learner.step(batch, torch.stack([second, first]))
    return np.max([(theirs - ours).abs().max().item() for theirs, ours in weights(peer, learner)])


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_every_weight_follows_the_peers(name):
    assert gap_after_updates(name) < 1e-5


@pytest.mark.parametrize(
    ("name", "change"), [("TD3", {"target_noise_clip": 0.1}), ("SAC", {"actor_value": "mean"})]
)
def test_another_update_does_not(name, change):
    assert gap_after_updates(name, **change) > 1e-3


def ppo_gap_after_rounds(**changes):
    """The peer plays and learns as it always does, and we are handed its steps."""
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(
        "Hopper-v5", 4, seed=0, wrapper_class=partial(TimeLimit, max_episode_steps=20)
    )
    shared = {"batch_size": 128, "normalize_advantage": False}  # a whole round, so in any order
    peer = stable_baselines3.PPO(
        "MlpPolicy",
        envs,
        3e-3,
        32,
        ent_coef=0.01,
        policy_kwargs={"net_arch": [16, 16]},
        seed=0,
        **shared,
    )
    plain = {"normalize_obs": False, "normalize_reward": False}
    options = canter.PPO(hidden=(16, 16), lr=3e-3, entropy_coef=0.01, **shared | plain | changes)
    spec = dataclasses.replace(SPEC, n_envs=4)
    learner, buffer, net = (
        options.build(spec, compile=False),
        canter.RolloutBuffer(spec),
        peer.policy,
    )
    layers = [
        net.mlp_extractor.policy_net,
        net.action_net,
        net.mlp_extractor.value_net,
        net.value_net,
    ]
    theirs = [net.log_std, *(each for layer in layers for each in layer.parameters())]
    pairs = list(zip(theirs, learner.parameters(), strict=True))
    with torch.no_grad():
        for source, ours in pairs:
            ours.copy_(source)
    ends = []

    def hand_over(step, _):
        infos, done = step["infos"], step["dones"]
        after = [
            x.get("terminal_observation", obs)
            for x, obs in zip(infos, step["new_obs"], strict=True)
        ]
        truncated = np.array([info["TimeLimit.truncated"] for info in infos])
        before, after = step["obs_tensor"].float().numpy(), np.array(after, np.float32)
        reward = step["rewards"].copy()
        sent, fell = (step["clipped_actions"],), done & ~truncated
        ended = [Episode(env, 0.0, 0) for env in np.flatnonzero(done)]
        seen = Transition((before,), sent, reward, (after,), fell, truncated, episodes=ended)
        buffer.add(seen, Decision(step["actions"]))
        ends.extend(truncated[done])
        if step["n_steps"] == 31:
            learner.update(buffer)
            buffer.clear()
        return True

    peer.learn(4 * 128, callback=hand_over)
    assert set(ends) == {False, True}  # falls, and time limits
    assert learner.engine.metrics()["policy/clip_fraction"] > 0.01
    return np.max([(source - ours).abs().max().item() for source, ours in pairs])


def test_every_weight_of_ppo_follows_the_peers():
    assert ppo_gap_after_rounds() < 1e-5


@pytest.mark.parametrize("change", [{"gae_lambda": 0.9}, {"clip": 0.25}])
def test_another_ppo_does_not(change):
    assert ppo_gap_after_rounds(**change) > 1e-3
