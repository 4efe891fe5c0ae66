"""The later algorithms' defining maths, a sample at a time. ``test_losses`` has the first five."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from naive import CONTINUOUS, DISCRETE, B, batch_of, mean, q, samples, shaken
from probes import QUIET, Bandit, Chain, Masked, learn, small
from torch.distributions import Categorical, Normal, kl_divergence

import canter
from canter import Linear
from canter.buffers.gathering import gathered
from canter.core.spaces import Space
from canter.core.specs import EnvSpec


def discrete_batch():
    masks = torch.rand(B, 4) < 0.5
    masks[:, 2] = True
    return batch_of(torch.randint(4, (B, 1)).float(), masks)


def best_legal(values, mask):
    return max((a for a in range(4) if mask[a]), key=values.__getitem__)


def pinball(quantiles, levels, targets):
    return sum(
        abs(level - float(target < x)) * torch.nn.functional.huber_loss(x, target) / len(targets)
        for x, level in zip(quantiles, levels, strict=True)
        for target in targets
    )


def test_rainbow_with_noise_duelling_double_targets_and_weights():
    options = canter.Rainbow(hidden=(), atoms=5, min_value=-4, max_value=4, normalize_reward=False)
    learner, support = shaken(options, DISCRETE), torch.tensor([-4.0, -2, 0, 2, 4])
    batch = discrete_batch().replace(importance=torch.rand(B), error=torch.zeros(B))
    noise, losses, kls = torch.randn(3, 25 + 3), [], []

    def probs(network, obs, drawn):
        factors, layer = drawn.sign() * drawn.abs().sqrt(), network.body.body[0]
        sigma = network.body.deviations[0]
        weight = layer.weight + sigma[:, :3] * factors[:25, None] * factors[25:]
        logits = (weight @ obs + layer.bias + sigma[:, 3] * factors[:25]).view(5, 5)
        return (logits[0] + logits[1:] - logits[1:].mean(0)).softmax(1)

    online, target = learner.policy.network, learner.target.network
    for (obs, action, reward, next_obs, discount), mask in zip(
        samples(batch), batch.next_mask, strict=True
    ):
        best = best_legal(probs(online, next_obs, noise[2]) @ support, mask)
        nearness = 1 - ((reward + discount * support).clip(-4, 4) - support[:, None]).abs() / 2
        wanted = nearness.clip(min=0) @ probs(target, next_obs, noise[1])[best]
        log_probs = probs(online, obs, noise[0])[int(action)].log()
        losses.append(-wanted @ log_probs)
        kls.append((losses[-1] + torch.xlogy(wanted, wanted).sum()).item())
    expected = mean(weight * loss for weight, loss in zip(batch.importance, losses, strict=True))
    assert learner.losses(batch, noise)["loss/critic"].item() == pytest.approx(expected, rel=1e-4)
    assert batch.error.tolist() == pytest.approx(kls, abs=1e-4)


def test_rainbow_with_every_switch_off_is_dqn():
    off = {"distributional": False, "noisy": False, "prioritized": False, "dueling": False}
    runs = [
        learn(name, "CartPole-v1", 60, n_step=1, normalize_reward=False, **options)
        for name, options in (("rainbow", off), ("dqn", {}))
    ]
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), rtol=0, atol=0)


def test_noisy_weights_explore_with_no_epsilon_and_are_still_when_greedy():
    policy = canter.Rainbow().build(DISCRETE).policy
    drawn = [
        {int(policy.act(np.ones(3), greedy, mask=np.ones(4))) for _ in range(40)}
        for greedy in (True, False)
    ]
    assert len(drawn[0]) == 1 and len(drawn[1]) > 1


@pytest.mark.parametrize("name", ["qrdqn", "iqn"])
def test_quantile_losses(name):
    learner = shaken(small(name, quantiles=3, hidden=(8, 8), match_mean=False), DISCRETE)
    batch = discrete_batch()
    even, levels, losses = torch.tensor([1, 3, 5]) / 6, torch.rand(2, B, 5), []

    def quantiles(network, obs, at):
        if name == "qrdqn":
            return network.body(obs).view(4, 3)
        net, cosines = network.body, [torch.cos(torch.pi * torch.arange(64) * x) for x in at]
        return torch.stack([net.body(net.stem(obs) * net.embedding(c).relu()) for c in cosines], 1)

    for row, (obs, action, reward, next_obs, discount) in enumerate(samples(batch)):
        here, there = levels[:, row] if name == "iqn" else (even, even)
        ranking = quantiles(learner.policy.network, next_obs, even).mean(1)
        later = quantiles(learner.target.network, next_obs, there)[
            best_legal(ranking, batch.next_mask[row])
        ]
        ours = quantiles(learner.policy.network, obs, here)[int(action)]
        losses.append(pinball(ours, here, reward + discount * later))
    found = learner.losses(batch, *[levels] * (name == "iqn"))["loss/critic"].item()
    assert found == pytest.approx(mean(losses), rel=1e-4)


@pytest.mark.parametrize("name", ["rainbow", "qrdqn", "iqn"])
def test_the_distribution_of_a_coin_is_learned(name):
    """A quarter of the mass at 8 and the rest at -4. Both lie exactly on atoms."""
    rng = np.random.default_rng(0)
    env = Bandit(spaces.Discrete(1), lambda *_: 8 if rng.random() < 0.25 else -4)
    options = {"atoms": 11, "prioritized": False, "noisy": False} if name == "rainbow" else {}
    policy = learn(
        name, lambda: env, 300, lr=Linear(5e-2, 0), normalize_reward=False, **options
    ).policy
    numbers = policy.rule.by_action(policy.output((torch.zeros(1, 1),))[0])[0, 0].detach()
    if name == "rainbow":
        assert numbers.softmax(0)[[3, 9]].tolist() == pytest.approx([0.75, 0.25], abs=0.06)
    else:
        assert numbers[[0, 1, 2, 3, 7]].tolist() == pytest.approx([-4] * 4 + [8], abs=1.2)


def next_step(learner, next_obs, drawn):
    """The policy's action at one next_obs, and its entropy bonus."""
    action, log_prob = learner.policy.rule.sample(learner.policy.network((next_obs[None],)), drawn)
    return action[0], -learner.entropy_coef() * log_prob[0]


def test_tqc_drops_the_highest_of_the_pooled_quantiles():
    learner = shaken(
        canter.TQC(hidden=(8,), quantiles=4, dropped_quantiles=1, n_critics=3, match_mean=False),
        CONTINUOUS,
    )
    batch, noise, losses = batch_of(torch.rand(B, 2)), torch.randn(B, 2), []
    for (obs, action, reward, next_obs, discount), drawn in zip(samples(batch), noise, strict=True):
        next_action, bonus = next_step(learner, next_obs, drawn)
        pooled = [
            x
            for net in learner.target_critics.network
            for x in net.body(torch.cat([next_obs, next_action]))
        ]
        targets = [reward + discount * (x + bonus) for x in sorted(pooled)[:9]]
        for critic in learner.critics:
            losses.append(
                pinball(
                    critic.body(torch.cat([obs, action])), [1 / 8, 3 / 8, 5 / 8, 7 / 8], targets
                )
                / 12
            )
    found = learner.critic_loss(batch.obs, batch, noise)["loss/critic"].item()
    assert found == pytest.approx(mean(losses), rel=1e-4)


def test_redq_targets_the_least_of_a_subset_and_its_actor_the_mean_of_all():
    learner = shaken(canter.REDQ(hidden=(8,), n_critics=5), CONTINUOUS)
    batch, noise, critic, actor = batch_of(torch.rand(B, 2)), torch.randn(B, 2), [], []
    for (obs, action, reward, next_obs, discount), drawn in zip(samples(batch), noise, strict=True):
        next_action, bonus = next_step(learner, next_obs, drawn)
        later = min(q(learner.target_critics.network[i], next_obs, next_action) for i in (3, 1))
        target = reward + discount * (later + bonus)
        critic += [0.5 * (q(each, obs, action) - target) ** 2 for each in learner.critics]
        own, bonus = next_step(learner, obs, drawn)
        actor.append(-bonus - sum(q(each, obs, own) for each in learner.critics) / 5)
    found = learner.critic_loss(batch.obs, batch.replace(critic_subset=torch.tensor([3, 1])), noise)
    assert found["loss/critic"].item() == pytest.approx(mean(critic), rel=1e-4)
    assert learner.actor_loss(batch.obs, noise)["loss/actor"].item() == pytest.approx(
        mean(actor), rel=1e-4
    )


def test_droq_drops_out_in_critics_and_targets_but_only_inside_updates():
    learner = canter.DroQ(hidden=(32,), critic_dropout=0.5).build(CONTINUOUS)
    obs, action = (torch.ones(1, 3),), torch.ones(1, 2)

    def repeats():
        parts = (learner.critics, learner.target_critics)
        return [torch.equal(part(obs, action), part(obs, action)) for part in parts]

    with learner.engine.training_mode():
        assert repeats() == [False, False]
        assert torch.equal(learner.policy.network(obs), learner.policy.network(obs))
    assert repeats() == [True, True]
    kinds = [type(layer).__name__ for layer in learner.critics[0].body]
    assert kinds == ["Linear", "Dropout", "LayerNorm", "ReLU", "Linear"]


def test_crossq_normalises_both_steps_together_and_has_no_target():
    learner = shaken(canter.CrossQ(hidden=(8,), critic_hidden=()), CONTINUOUS)
    batch, noise = batch_of(torch.rand(B, 2)), torch.randn(B, 2)
    pairs = zip(batch.next_obs[0], noise, strict=True)
    next_action, bonus = map(
        torch.stack, zip(*(next_step(learner, *pair) for pair in pairs), strict=True)
    )
    rows = torch.cat(
        [torch.cat([batch.obs[0], batch.action], 1), torch.cat([batch.next_obs[0], next_action], 1)]
    )
    normal = (rows - rows.mean(0)) / (rows.var(0, correction=0) + 1e-3).sqrt()
    values = torch.stack(
        [
            last(normal * norm.weight + norm.bias)[:, 0]
            for norm, last in (x.body for x in learner.critics)
        ]
    )
    target = batch.reward + batch.discount * (values[:, B:].amin(0) + bonus)
    with learner.engine.training_mode():
        found = learner.critic_loss(batch.obs, batch, noise)["loss/critic"]
    torch.testing.assert_close(found, 0.5 * (values[:, :B] - target).square().mean(1).sum())
    torch.testing.assert_close(learner.critics[0].body[0].running_mean, 0.01 * rows.mean(0))
    assert not learner.policy.network.body[0].running_mean.any()
    assert not [name for name in learner.state_dict() if "target" in name]


def test_discrete_sac_takes_exact_expectations_over_combined_choices():
    spec = EnvSpec(
        Space("box", (3,)), Space("multi_discrete", (2,), "int64", 0, [2, 1]), mask="info"
    )
    learner, losses = shaken(canter.DiscreteSAC(hidden=(8,)), spec), []
    masks = (torch.rand(B, 5) < 0.5) | torch.tensor([0, 1, 0, 1, 0]).bool()
    batch = batch_of(
        torch.stack([torch.randint(3, (B,)), torch.randint(2, (B,))], 1).float(), masks
    )
    for (obs, action, reward, next_obs, discount), mask in zip(samples(batch), masks, strict=True):
        odds = learner.policy.network.body(next_obs).exp() * mask
        later = 0
        for first, second in np.ndindex(3, 2):
            if p := odds[first] / odds[:3].sum() * odds[3 + second] / odds[3:].sum():
                least = min(
                    x.body(next_obs)[2 * first + second] for x in learner.target_critics.network
                )
                later += p * (least - learner.entropy_coef() * p.log())
        taken = int(2 * action[0] + action[1])
        losses += [
            0.5 * (x.body(obs)[taken] - reward - discount * later) ** 2 for x in learner.critics
        ]
    found = learner.critic_loss(batch.obs, batch)["loss/critic"].item()
    assert found == pytest.approx(mean(losses), rel=1e-4)


def test_discrete_sac_aims_at_a_share_of_the_entropy_of_the_legal_actions():
    run = learn("discretesac", lambda: Masked("info", 40), 400, lr=2e-2, initial_entropy_coef=0.3)
    late = [entropy for _, entropy in run.metrics["policy/entropy"][-30:]]
    assert np.mean(late) == pytest.approx(0.5 * np.log(3), abs=0.06)


def test_ddpg_is_td3_without_its_three_additions():
    plain = {"n_critics": 1, "actor_delay": 1, "target_noise": 0}
    runs = [learn("ddpg", "Pendulum-v1", 20), learn("td3", "Pendulum-v1", 20, **plain)]
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), rtol=0, atol=0)
    assert len(runs[0].learner.critics) == 1


def collected(options, env, steps=64):
    with canter.make_envs(env, 2, workers=0) as envs:
        learner, buffer = options.build(envs.spec, compile=False), canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(steps)
    return learner, buffer


def test_a2c_takes_the_step_of_one_unclipped_epoch_of_ppo():
    """At its first step PPO's ratio is 1, and its gradient is the plain one."""
    shared = {"optimizer": "rmsprop", "lr": 1e-3, "gae_lambda": 1, "normalize_advantage": False}
    shared |= {"normalize_obs": False, "entropy_coef": 0.01}
    weights = []
    for options in (canter.A2C(**shared), canter.PPO(epochs=1, batch_size=64, **shared)):
        learner, buffer = collected(options, "Pendulum-v1")
        before = learner.optimizer.flat.clone()
        learner.update(buffer)
        weights.append(learner.optimizer.flat - before)
    assert weights[0].abs().max() > 1e-3
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-2)


def test_pqn_targets_are_pengs_q_lambda():
    options = canter.PQN(gamma=0.9, gae_lambda=0.6, normalize_obs=False, normalize_reward=False)
    learner, buffer = collected(options, lambda: Chain(spaces.Discrete(2), 3, first=0), 10)
    later = learner.value([1.0])
    last = 1 + 0.9 * later
    middle = 1 + 0.9 * (0.4 * later + 0.6 * last)
    expected = [0.9 * (0.4 * later + 0.6 * x) for x in (middle, last)]
    found = learner.targets(buffer.rollout())[:, 0].tolist()
    assert found == pytest.approx([expected[0], middle, last, expected[1], last], abs=1e-5)


def distribution(policy, obs):
    output = policy.output(obs)[0]
    if policy.layout.continuous:
        return Normal(output, policy.rule.log_std.exp())
    return Categorical(logits=output[:, None])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_natural_gradient_is_the_one_that_the_whole_fisher_matrix_gives(env):
    options = canter.TRPO(hidden=(3,), line_search=False, cg_iterations=50, normalize_obs=False)
    learner, buffer = collected(options, env)
    old, rollout = copy.deepcopy(learner.policy), buffer.rollout()
    learner.update(buffer)
    batch, weights = gathered(learner.minibatches.whole(rollout.alive)), list(old.parameters())

    def slope(value):
        parts = torch.autograd.grad(value, weights, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    advantage = (batch["advantage"] - batch["advantage"].mean()) / batch["advantage"].std(
        correction=0
    )
    gradient = slope(
        (distribution(old, rollout.obs).log_prob(rollout.action)[:, 0] * advantage).mean()
    )
    with torch.no_grad():
        fixed = distribution(old, rollout.obs)
    kl_slope = slope(kl_divergence(fixed, distribution(old, rollout.obs)).mean())
    fisher = torch.stack([slope(entry) for entry in kl_slope]) + 0.1 * torch.eye(len(gradient))
    direction = torch.linalg.solve(fisher, gradient)
    moved = [(a - b).flatten() for a, b in zip(learner.policy.parameters(), weights, strict=True)]
    expected = direction * (2 * 0.01 / (direction @ fisher @ direction)).sqrt()
    torch.testing.assert_close(torch.cat(moved), expected, atol=2e-4, rtol=1e-2)


@pytest.mark.parametrize("line_search", [True, False])
def test_only_the_line_search_holds_the_kl_bound(line_search):
    """At a large target the quadratic model is poor, so the bare step overshoots."""
    options = small("trpo", target_kl=1.0, line_search=line_search, normalize_obs=False)
    kls = []

    class Measure:
        def on_start(self, context):
            self.load, batches = context.learner.minibatches.load, context.learner.minibatches
            batches.load = lambda **columns: self.keep(context.learner.policy, columns)

        def keep(self, policy, columns):
            self.obs, self.old = columns["obs"], copy.deepcopy(policy)
            self.load(**columns)

        def on_round(self, context):
            pair = (distribution(policy, self.obs) for policy in (self.old, context.learner.policy))
            kls.append(kl_divergence(*pair).mean().item())

    run = canter.train(
        options, "Pendulum-v1", steps=640, log_every=64, callbacks=[Measure()], **QUIET
    )
    assert [kl for _, kl in run.metrics["policy/kl"]] == pytest.approx(kls, rel=1e-3)
    assert (max(kls) <= 1) == line_search and min(kls) > 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: canter.Rainbow(min_value=3, max_value=3), "above min_value"),
        (lambda: canter.TQC(quantiles=2), "below quantiles"),
        (lambda: canter.REDQ(n_critics=1), "at most n_critics"),
        (lambda: canter.PQN(actor_keys=["x"]), "PQN has no actor"),
        (lambda: canter.Rainbow(actor_keys=["x"]), "Rainbow has no actor"),
        (lambda: canter.DiscreteSAC().build(CONTINUOUS), "needs discrete actions"),
        (lambda: canter.PPO(noise_process="pink").build(DISCRETE), "for continuous actions"),
        (
            lambda: canter.SAC().build(CONTINUOUS).update(canter.RolloutBuffer(CONTINUOUS)),
            "ReplayB",
        ),
        (
            lambda: canter.A2C().build(CONTINUOUS).update(canter.ReplayBuffer(CONTINUOUS)),
            "RolloutB",
        ),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(canter.UsageError, match=message):
        make()


@pytest.mark.parametrize(
    ("algorithm", "settings", "said"),
    [
        (canter.PPO(memory_size=8), {}, ["memory_size does nothing without memory."]),
        (
            canter.PPO(memory="gru", memory_size=8),
            {"keep_snapshots": 2},
            ["keep_snapshots does nothing without self_play."],
        ),
        (canter.DQN(tau=0.1, target_every=9), {}, ["target_every does nothing with tau."]),
        (canter.Rainbow(priority_exponent=1, target_every=9), {}, []),
        (
            canter.PPO(log_std=0, action_bound="tanh", noise_theta=0.5),
            {},
            [
                "log_std does nothing without continuous actions.",
                "action_bound does nothing without continuous actions.",
                "noise_theta does nothing without noise_process=ou.",
            ],
        ),
    ],
)
def test_an_option_with_no_effect_is_pointed_out(algorithm, settings, said, notices):
    canter.train(algorithm, "CartPole-v1", steps=8, compile=False, **settings, **QUIET)
    assert [line.removeprefix("canter: ") for line in notices if "does nothing" in line] == said


def test_options_for_continuous_actions_pass_without_a_word_on_those(notices):
    algorithm = canter.PPO(log_std=0, action_bound="tanh", noise_process="ou", noise_theta=0.5)
    canter.train(algorithm, "Pendulum-v1", steps=8, compile=False, **QUIET)
    assert not [line for line in notices if "nothing" in line]


def test_an_option_of_another_algorithm_or_of_an_undecorated_class_says_so():
    class Mine(canter.SAC):
        coef: float = 1.0

    with pytest.raises(canter.UsageError, match="option of off-policy and offline"):
        canter.PPO(burn_in=2)
    with pytest.raises(canter.UsageError, match="Put @parts.options above it"):
        Mine(coef=2)


def test_init_takes_the_kind_of_network_and_refuses_rows_that_mean_something_else():
    first = learn("dqn", "CartPole-v1", 4, memory="gru", network="layer_norm")
    second = canter.train(canter.DQN(), "CartPole-v1", steps=8, init=first, **QUIET)
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict())
    with pytest.raises(canter.UsageError, match="same kind of algorithm"):
        canter.train(canter.QRDQN(), "CartPole-v1", init=learn("dqn", "CartPole-v1", 4), **QUIET)
