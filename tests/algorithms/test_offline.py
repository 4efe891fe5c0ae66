from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import (
    OFF_POLICY,
    OFFLINE,
    QUIET,
    Bandit,
    action_space,
    assert_same_bits,
    inputs,
    learn,
    small,
)
from torch.distributions import Normal

import canter
from canter import Dataset, Linear
from canter.core.batches import Batch
from canter.core.spaces import Space
from canter.core.specs import EnvSpec

WITH_CRITICS = [name for name in OFFLINE if name != "bc"]
SETTLING = Linear(1e-2, 0)
ORIGIN = np.zeros(1, np.float32)
B = 6


def one_step_episodes(action, reward):
    obs = np.zeros((len(action), 1), np.float32)
    return Dataset.from_arrays(obs, action, reward, obs, np.ones(len(action), bool))


def uniform(low, high, count=1000):
    return np.random.default_rng(0).uniform(low, high, (count, 1))


@pytest.mark.parametrize(
    ("name", "action"), [*((n, uniform(-1, 1)) for n in WITH_CRITICS), ("cql", np.arange(1000) % 3)]
)
def test_one_step_episodes_that_pay_one_are_worth_one(name, action):
    data = one_step_episodes(action, np.ones(1000))
    assert len(data) == 1000
    assert learn(name, None, 125, {"data": data}, lr=SETTLING).learner.value(
        ORIGIN
    ) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", WITH_CRITICS)
def test_a_time_limit_is_not_an_end(name):
    obs, cut = np.zeros((1000, 1)), np.arange(1000) % 5 == 4
    data = Dataset.from_arrays(obs, uniform(-1, 1), np.ones(1000), obs, np.zeros(1000, bool), cut)
    run = learn(
        name,
        None,
        350 if name == "td3bc" else 175,
        {"data": data},
        lr=Linear(3e-2, 0),
        **({"conservative_coef": 1} if name == "cql" else {}),
    )
    assert run.learner.value(ORIGIN) == pytest.approx(10, abs=0.4)


@pytest.mark.parametrize(
    "name", ["cql", *(pytest.param(x, marks=pytest.mark.slow) for x in ("iql", "td3bc"))]
)
@pytest.mark.parametrize(("correction", "value"), [(1, 1), (0, 2.5)])
def test_priorities_favour_a_rare_reward_unless_weights_undo_them(name, correction, value):
    """A tenth of the steps pay 10. Drawn by their errors, 0.1 (10 - v)² = 0.9 v² gives v = 2.5."""
    action = np.arange(200) % 2 if name == "cql" else np.zeros((200, 1))
    data = one_step_episodes(action, 10.0 * (np.arange(200) % 20 < 2))
    env = Bandit(spaces.Discrete(2) if name == "cql" else spaces.Box(-1, 1, (1,)), None)
    options = {"prioritized": True, "priority_exponent": 1, "importance_exponent": correction}
    options |= {"conservative_coef": 0} if name == "cql" else {}
    learner = learn(name, env, 300, {"data": data}, lr=SETTLING, batch_size=128, **options).learner
    learner.update(data)
    assert learner.step.latest["critic/value"] == pytest.approx(value, abs=0.2)


def done_log(path, lengths):
    obs, done = np.zeros((sum(lengths), 1)), np.isin(range(sum(lengths)), np.cumsum(lengths) - 1)
    action, reward = uniform(-1, 1, len(obs)), np.ones(len(obs))
    np.savez(path / "log.npz", obs=obs, action=action, reward=reward, new_obs=obs, done=done)
    return path / "log.npz"


@pytest.mark.slow
def test_episodes_that_are_all_done_after_five_steps_are_worth_more_than_five(tmp_path):
    run = learn("iql", None, 700, {"data": done_log(tmp_path, [5] * 40)}, lr=Linear(3e-2, 0))
    assert run.learner.value(ORIGIN) == pytest.approx(10, abs=0.4)


@pytest.mark.parametrize("name", [*OFFLINE, "sac"])
def test_only_cloning_goes_on_while_done_is_in_doubt(name, tmp_path):
    env = Bandit(spaces.Box(-1, 1, (1,)), lambda *_: 0)
    data = done_log(tmp_path, [3, 9, 4, 7])
    train = partial(canter.train, small(name), env, steps=2, **QUIET)
    with nullcontext() if name == "bc" else pytest.raises(canter.UsageError, match="='done'"):
        train(data=data)
    assert train(data=Dataset.load(data, terminated="done")).steps == 2


@pytest.mark.parametrize("name", OFFLINE)
def test_a_critic_improves_on_the_data_in_the_envs_units(name):
    """The logged actions are uniform around 50, and the best is 70."""
    action = uniform(0, 100)
    env = Bandit(spaces.Box(0, 100, (1,)), lambda _, a: -abs(a[0] - 70) / 10)
    data = one_step_episodes(action, -np.abs(action[:, 0] - 70) / 10)
    options = {"cql": {"conservative_coef": 0.5}}.get(name, {})
    run = learn(name, env, 225, {"data": data, "eval_episodes": 1}, lr=SETTLING, **options)
    assert run.policy.act(ORIGIN) == pytest.approx(50 if name == "bc" else 70, abs=5)
    assert run.score.mean == pytest.approx(-abs(run.policy.act(ORIGIN)[0] - 70) / 10, abs=1e-5)


@pytest.mark.parametrize(("coef", "chosen"), [(1, 1), (0, 2)])
def test_discrete_cql_shuns_an_action_that_the_data_lacks(coef, chosen):
    action = np.arange(400) % 2
    data, env = one_step_episodes(action, action - 6.0), Bandit(spaces.Discrete(3), None)
    policy = learn(
        "cql", env, 150, {"data": data}, conservative_coef=coef, hidden=(), lr=0.05
    ).policy
    assert policy.act(ORIGIN) == chosen


def shaken(algorithm):
    torch.manual_seed(0)
    learner = algorithm.build(
        EnvSpec(Space("box", (3,)), Space("box", (2,), low=-1, high=1)), compile=False
    )
    with torch.no_grad():
        for parameter in learner.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    obs, next_obs = torch.randn(2, B, 3)
    return learner, Batch(
        obs=(obs,),
        action=torch.rand(B, 2),
        reward=torch.randn(B),
        next_obs=(next_obs,),
        discount=torch.full((B,), 0.9),
    )


def q(critic, obs, action):
    return critic.body(torch.cat([obs, action])).item()


@torch.no_grad()
def test_iql_losses_match_a_naive_version():
    learner, batch = shaken(canter.IQL(hidden=(8,), normalize_obs=False, max_weight=2))
    qs, expected = torch.randn(B), np.zeros(3)
    for i, (obs, action) in enumerate(zip(batch.obs[0], batch.action, strict=True)):
        advantage = qs[i].item() - learner.critic.body(obs).item()
        gaussian = Normal(
            learner.policy.network.body(obs).tanh(), learner.policy.rule.log_std.exp()
        )
        target = batch.reward[i].item() + 0.9 * learner.critic.body(batch.next_obs[0][i]).item()
        expected += [
            (0.7 if advantage > 0 else 0.3) * advantage**2,
            -min(np.exp(3 * advantage), 2) * gaussian.log_prob(action).sum().item(),
            sum((q(critic, obs, action) - target) ** 2 for critic in learner.critics),
        ]
    ours = [
        learner.value_loss(batch.obs, batch, qs),
        learner.actor_loss(batch.obs, batch, qs),
        learner.critic_loss(batch.obs, batch)["loss/critic"],
    ]
    assert [loss.item() for loss in ours] == pytest.approx(expected / B, rel=1e-4)


@torch.no_grad()
def test_the_td3bc_actor_loss_matches_a_naive_version():
    learner, batch = shaken(canter.TD3BC(hidden=(8,)))
    actions = [learner.policy.network.body(obs).tanh() for obs in batch.obs[0]]
    values = np.array(
        [q(learner.critics[0], *pair) for pair in zip(batch.obs[0], actions, strict=True)]
    )
    cloning = (torch.stack(actions) - batch.action).square().mean().item()
    expected = cloning - 2.5 * values.mean() / np.abs(values).mean()
    assert learner.actor_loss(batch.obs, batch)["loss/actor"].item() == pytest.approx(
        expected, rel=1e-4
    )


@torch.no_grad()
def test_the_cql_penalty_matches_a_naive_version():
    learner, batch = shaken(canter.CQL(hidden=(8,), normalize_obs=False))
    noise, flat, total = torch.randn(5, B, 2), 2 * torch.rand(2, B, 2) - 1, 0
    for i, obs in enumerate(batch.obs[0]):
        drawn = [(action[i], 0.25) for action in flat]
        for k, state in enumerate([obs, obs, batch.next_obs[0][i], batch.next_obs[0][i]], 1):
            action, log_prob = learner.policy.rule.sample(
                learner.policy.network.body(state)[None], noise[k, i]
            )
            drawn.append((action[0], log_prob.exp().item()))
        for critic in learner.critics:
            integral = np.mean(
                [np.exp(q(critic, obs, action)) / density for action, density in drawn]
            )
            total += np.log(integral) - q(critic, obs, batch.action[i])
    ours = learner.critic_loss(batch.obs, batch, noise, flat)["loss/conservative"]
    assert ours.item() == pytest.approx(total / B, rel=1e-4)


def test_with_no_env_a_held_out_loss_shows_overfitting():
    rng = np.random.default_rng(0)
    data = Dataset.from_arrays(rng.normal(size=(120, 8)), rng.uniform(-1, 1, (120, 1)))
    run = learn(
        "bc", None, 600, {"data": data, "eval_every": 100, "eval_episodes": 10}, hidden=(64,)
    )
    assert [step for step, _ in run.metrics["holdout/loss/actor"]] == [
        100,
        200,
        300,
        400,
        500,
        600,
        664,
    ]
    assert run.metrics["holdout/loss/actor"][-1][1] > 10 * run.metrics["loss/actor"][-1][1]


@pytest.mark.parametrize("name", OFFLINE)
def test_measuring_the_held_out_loss_teaches_nothing(name):
    runs = [
        learn(name, None, 0, {"data": inputs(name)["data"], "eval_every": every, "steps": 15})
        for every in (0, 7)
    ]
    assert_same_bits(runs[0].learner, runs[1].learner)
    assert len(runs[1].metrics["holdout/loss/actor"]) == 3


@pytest.mark.parametrize("name", OFF_POLICY)
def test_data_prefills_the_replay(name, tmp_path):
    """The env pays nothing, so any value comes from the logged state, which it never shows."""
    obs, action = np.ones((400, 1)), np.arange(400) % 2 if name == "dqn" else uniform(-1, 1, 400)
    data = Dataset.from_arrays(obs, action, np.ones(400), obs, np.ones(400, bool))
    env = Bandit(action_space(name), lambda *_: 0)
    run = learn(name, env, 100, {"data": data, "out": tmp_path})
    assert [run.learner.value([x]) for x in (0.0, 1.0)] == pytest.approx([0, 1], abs=0.15)
    assert canter.resume(tmp_path, 200, env=env).learner.value([1.0]) == pytest.approx(1, abs=0.15)


@pytest.fixture(scope="module", params=OFFLINE)
def offline_run(request, tmp_path_factory):
    name, out = request.param, tmp_path_factory.mktemp("offline")
    return canter.train(small(name), **inputs(name), **QUIET, steps=10, out=out)


@pytest.mark.parametrize("online", ["ppo", "sac", "td3"])
def test_init_carries_an_offline_policy_into_online_training(offline_run, online):
    before, folder = offline_run.policy, offline_run.path
    unmoved = canter.preset(online, lr=0)

    class Compare:
        def on_start(self, context):
            obs = np.random.default_rng(0).normal(size=(9, 3))
            self.difference = np.abs(context.learner.policy.act(obs) - before.act(obs)).max()

    compare = Compare()
    canter.train(unmoved, "Pendulum-v1", steps=8, init=folder, callbacks=[compare], **QUIET)
    assert compare.difference < 1e-6


@pytest.mark.parametrize(
    ("offline", "online"), [("bc", canter.DQN(dueling=True)), ("cql", canter.PPO(lr=0))]
)
def test_init_between_discrete_algorithms(offline, online):
    obs = np.random.default_rng(0).normal(size=(200, 4))
    data = Dataset.from_arrays(obs, (obs[:, 2] > 0) * 1, np.ones(200), obs, np.ones(200, bool))
    first = learn(offline, "CartPole-v1", 50, {"data": data}, normalize_obs=False)
    second = canter.train(online, "CartPole-v1", steps=8, init=first, **QUIET)
    assert second.policy.act(obs).tolist() == first.policy.act(obs).tolist()
    assert 50 < first.policy.act(obs).sum() < 150
