"""Each loss beside a naive version: a sample at a time, from the paper, on torch.distributions."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from naive import CONTINUOUS, DISCRETE, B, batch_of, mean, q, samples, shaken
from probes import QUIET, Bandit, Chain, small
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import canter
from canter import Linear


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("loss", ["huber", "squared"])
def test_dqn(double, dueling, loss):
    learner = shaken(canter.DQN(double=double, dueling=dueling, loss=loss, hidden=(8,)), DISCRETE)
    masks = torch.rand(B, 4) < 0.5
    masks[:, 2] = True
    batch = batch_of(torch.randint(4, (B, 1)).float(), masks)

    def values(network, obs):
        out = network.body(obs).tolist()
        return [out[0] + a - sum(out[1:]) / 4 for a in out[1:]] if dueling else out

    total = 0
    for (obs, action, reward, next_obs, discount), mask in zip(samples(batch), masks, strict=True):
        later = values(learner.target.network, next_obs)
        ranking = values(learner.policy.network, next_obs) if double else later
        best = max((a for a in range(4) if mask[a]), key=ranking.__getitem__)
        error = abs(
            values(learner.policy.network, obs)[int(action)] - reward - discount * later[best]
        )
        total += error**2 if loss == "squared" else 0.5 * error**2 if error < 1 else error - 0.5
    assert learner.losses(batch)["loss/critic"].item() == pytest.approx(float(total) / B, rel=1e-4)


def test_td3():
    learner = shaken(canter.TD3(hidden=(8,), target_noise=0.4), CONTINUOUS)
    batch, noise = batch_of(torch.rand(B, 2)), 2 * torch.randn(B, 2)
    critic, actor = [], []
    for (obs, action, reward, next_obs, discount), drawn in zip(samples(batch), noise, strict=True):
        smoothed = learner.target_actor.network.body(next_obs).tanh() + (0.4 * drawn).clip(
            -0.5, 0.5
        )
        later = min(
            q(target, next_obs, smoothed.clip(-1, 1)) for target in learner.target_critics.network
        )
        critic += [
            (q(each, obs, action) - reward - discount * later) ** 2 for each in learner.critics
        ]
        actor.append(-q(learner.critics[0], obs, learner.policy.network.body(obs).tanh()))
    assert learner.critic_loss(batch.obs, batch, noise)["loss/critic"].item() == pytest.approx(
        mean(critic), rel=1e-4
    )
    assert learner.actor_loss(batch.obs, batch)["loss/actor"].item() == pytest.approx(
        mean(actor), rel=1e-4
    )


def test_td3_moves_its_actor_and_targets_only_every_few_updates():
    learner = shaken(canter.TD3(hidden=(8,), actor_delay=3, batch_size=4), CONTINUOUS)
    with canter.make_envs(
        lambda: Bandit(
            spaces.Box(-1, 1, (2,)), lambda *_: 1, spaces.Box(-1, 1, (3,)), [*np.eye(3, dtype="f")]
        )
    ) as envs:
        buffer = canter.ReplayBuffer(envs.spec, 10)
        canter.Collector(learner.policy, envs, buffer).collect(10)
    moved = []
    for _ in range(6):
        watched = [
            next(part.parameters())
            for part in (learner.critics, learner.policy, learner.target_critics)
        ]
        before = [x.clone() for x in watched]
        learner.update(buffer)
        moved.append([not torch.equal(*pair) for pair in zip(before, watched, strict=True)])
    assert moved == [[True, False, False], [True, False, False], [True, True, True]] * 2


@pytest.mark.parametrize("entropy_coef", ["auto", 0.3])
def test_a_whole_sac_step(entropy_coef):
    options = canter.SAC(hidden=(8,), entropy_coef=entropy_coef, optimizer="sgd", lr=0.05, tau=0.1)
    learner = shaken(options, CONTINUOUS)
    batch, noise = batch_of(torch.rand(B, 2)), torch.randn(2, B, 2)
    actor, critics, targets = copy.deepcopy(
        (learner.policy.network, learner.critics, learner.target_critics.network)
    )
    alpha = learner.entropy_coef.logarithm.exp().item() if entropy_coef == "auto" else 0.3

    def draw(obs, drawn):
        centre, log_std = actor.body(obs).double().chunk(2)
        log_std = log_std.clip(-20, 2)
        squash = TanhTransform(cache_size=1)
        action = squash(centre + log_std.exp() * drawn)
        density = TransformedDistribution(Normal(centre, log_std.exp()), squash).log_prob(action)
        return action.float(), density.sum().float()

    def descend(module, losses):
        gradients = torch.autograd.grad(sum(losses) / B, list(module.parameters()))
        for parameter, gradient in zip(module.parameters(), gradients, strict=True):
            parameter.data -= 0.05 * gradient

    critic_losses, actor_losses, entropies = [], [], []
    for (obs, action, reward, next_obs, discount), drawn in zip(
        samples(batch), noise[0], strict=True
    ):
        next_action, log_prob = draw(next_obs, drawn)
        later = (
            min(q(target, next_obs, next_action) for target in targets) - alpha * log_prob
        ).detach()
        critic_losses += [
            0.5 * (q(each, obs, action) - reward - discount * later) ** 2 for each in critics
        ]
    descend(critics, critic_losses)
    for obs, drawn in zip(batch.obs[0], noise[1], strict=True):
        action, log_prob = draw(obs, drawn)
        actor_losses.append(alpha * log_prob - min(q(each, obs, action) for each in critics))
        entropies.append(-log_prob)
    descend(actor, actor_losses)
    for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
        target.data = 0.9 * target + 0.1 * source.data

    learner.step(batch, noise)
    expected = {
        "loss/critic": mean(critic_losses),
        "loss/actor": mean(actor_losses),
        "policy/entropy": mean(entropies),
    }
    assert {name: learner.step.latest[name] for name in expected} == pytest.approx(
        expected, rel=1e-3
    )
    for ours, naive in (
        (learner.policy.network, actor),
        (learner.critics, critics),
        (learner.target_critics.network, targets),
    ):
        torch.testing.assert_close(ours.state_dict(), naive.state_dict(), atol=1e-4, rtol=1e-4)
    if entropy_coef == "auto":  # Adam's first step has the size of the learning rate
        change = learner.entropy_coef.logarithm.item() - np.log(alpha)
        assert change == pytest.approx(-0.05 * np.sign(mean(entropies) + 2), abs=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"dual_clip": 1.5, "value_clip": 0.1, "normalize_advantage": False}]
)
def test_ppo(options):
    ppo = canter.PPO(hidden=(8,), normalize_obs=False, standardize_over="batch", **options)
    learner = shaken(ppo, CONTINUOUS)
    obs, action = torch.randn(B, 3), torch.randn(B, 2)
    advantage, target, old_value, shift = torch.randn(4, B)
    policies = [
        Normal(learner.policy.network.body(x), learner.policy.rule.log_std.exp()) for x in obs
    ]
    log_prob = torch.stack(
        [pi.log_prob(a).sum() for pi, a in zip(policies, action, strict=True)]
    ).detach()
    batch = {
        "obs": (obs,),
        "action": action,
        "mask": None,
        "log_prob": log_prob - shift,
        "value": old_value,
    }
    ours = learner.losses(
        {**batch, "advantage": advantage, "target": target, "weight": torch.full((B,), 1 / B)}
    )
    if not options:
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
    actor, critic = [], []
    for i, ratio in enumerate(shift.exp()):
        objective = min(ratio * advantage[i], min(max(ratio, 0.8), 1.2) * advantage[i])
        value = learner.critic.body(obs[i])[0]
        error = (value - target[i]) ** 2
        if options:
            objective = max(objective, 1.5 * advantage[i]) if advantage[i] < 0 else objective
            error = max(
                error, (value.clip(old_value[i] - 0.1, old_value[i] + 0.1) - target[i]) ** 2
            )
        actor.append(-objective)
        critic.append(error)
    expected = [mean(actor), mean(critic), mean(pi.entropy().sum() for pi in policies)]
    assert [
        ours[name].item() for name in ("loss/actor", "loss/critic", "policy/entropy")
    ] == pytest.approx(expected, rel=1e-4)


def test_reinforce_weighs_each_action_by_its_discounted_return():
    options = canter.REINFORCE(
        baseline=False, normalize_advantage=False, normalize_reward=False, gamma=0.5
    )
    with canter.make_envs(lambda: Chain(spaces.Discrete(2), 3, terminates=True)) as envs:
        learner, buffer = options.build(envs.spec), canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(episodes=2)
    learner.update(buffer)
    assert learner.step.latest["loss/actor"] == pytest.approx(
        np.log(2) * (1.75 + 1.5 + 1) / 3, rel=1e-4
    )
    with pytest.raises(canter.UsageError, match="baseline=True"):
        learner.value([1.0])


def ppo_run(**options):
    return canter.train(small("ppo", epochs=8, **options), "CartPole-v1", steps=128, **QUIET)


def test_target_kl_cuts_a_round_short():
    assert ppo_run().learner.engine.updates == 32
    assert 2 < ppo_run(target_kl=1e-4).learner.engine.updates < 16


def test_recomputed_advantages_are_fresh_in_the_last_epoch():
    class Check:
        def on_start(self, context):
            load, self.loaded = context.learner.minibatches.load, []
            context.learner.minibatches.load = lambda **columns: (
                self.loaded.append(columns),
                load(**columns),
            )

    for recompute, distinct in ((False, 1), (True, 3)):
        check, options = Check(), small("ppo", epochs=3, recompute_advantage=recompute)
        canter.train(options, "CartPole-v1", steps=64, callbacks=[check], **QUIET)
        assert (
            len({float(each["advantage"].sum()) for each in check.loaded if "advantage" in each})
            == distinct
        )


def test_the_target_every_counts_env_steps_whatever_the_update_period():
    class Watch:
        moves, last = [], None

        def on_round(self, context):
            now = next(context.learner.target.parameters()).sum().item()
            self.moves += [context.step] if self.last not in (None, now) else []
            self.last = now

    options = small("dqn", tau=None, target_every=501, update_every=10, updates_per_step=0.1)
    run = canter.train(options, "CartPole-v1", steps=2100, callbacks=[Watch()], **QUIET)
    assert Watch.moves == [510, 1010, 1510, 2010]
    assert run.learner.engine.updates == (2100 - 64) // 10


@pytest.mark.parametrize(("process", "correlation"), [("gaussian", 0), ("ou", 0.85)])
def test_td3_noise_anneals_is_clipped_and_is_logged(process, correlation):
    taken = []
    env = Bandit(spaces.Box(2, 6, (1,)), lambda _, action: 0)
    env.move = lambda action: (taken.append(action[0]), env.shown[0], 0.0, False, False, {})[1:]
    noise = Linear(2, 0.1, steps=1000)
    options = small(
        "td3", noise=noise, noise_process=process, random_steps=0, learning_starts=10**6
    )
    metrics = canter.train(options, lambda: env, steps=2500, log_every=500, **QUIET).metrics
    assert (min(taken), max(taken)) == (2, 6)
    late = np.array(taken[1000:])
    assert late.std() == pytest.approx(0.1 * 2, rel=0.15)
    assert np.corrcoef(late[:-1], late[1:])[0, 1] == pytest.approx(correlation, abs=0.05)
    assert [scale for _, scale in metrics["exploration/scale"][:3]] == pytest.approx(
        [1.05, 0.1, 0.1]
    )
    low, middle, high = (
        metrics[f"exploration/noise_{name}"][-1][1] for name in ("min", "mean", "max")
    )
    assert -0.5 < low < -0.15 < middle < 0.15 < high < 0.5


def test_random_steps_and_learning_starts_are_separate():
    taken = []
    options = small("td3", noise=0, random_steps=20, learning_starts=50)
    env = Bandit(spaces.Box(-1, 1, (1,)), lambda _, action: taken.append(float(action[0])) or 0)
    run = canter.train(options, lambda: env, steps=60, **QUIET)
    assert (len(set(taken[:20])), len(set(taken[20:51])), run.learner.engine.updates) == (20, 1, 10)
