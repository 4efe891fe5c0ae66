"""A rate that adapts to the KL, and a critic with its own rate and size."""

import multiprocessing
from datetime import timedelta

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from probes import QUIET, assert_same_bits, small, tensors

import canter
from canter.engine import Engine
from canter.engine.adaptive_rate import AdaptiveRate

SETTINGS = {**QUIET, "n_envs": 2, "compile": False}


@given(st.lists(st.sampled_from([0, 1e-4, 0.0049, 0.0051, 0.019, 0.021, 3]), max_size=40))
def test_the_rate_moves_by_half_outside_a_band_and_stays_in_its_range(kls):
    rate, expected = AdaptiveRate(1e-3, torch.tensor(0.01)), 1e-3
    for kl in kls:
        rate.follow(torch.tensor(float(kl)))
        expected *= 1 / 1.5 if kl > 0.02 else 1.5 if 0 < kl < 0.005 else 1
        expected = min(max(expected, 1e-5), 1e-2)
    assert float(rate.value) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("start", "kl", "share", "end"),
    [(0.1, 0.01, 1, 0.1), (1e-7, 1, 1, 1e-7), (0, 1e-4, 1, 0), (1e-3, 1e-4, 0.5, 1e-3)],
)
def test_it_neither_jumps_into_its_range_nor_undoes_a_smaller_share(start, kl, share, end):
    rate = AdaptiveRate(start, torch.tensor(0.01))
    rate.follow(torch.tensor(float(kl)), torch.tensor(float(share)))
    assert float(rate.value) == pytest.approx(end)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_it_finds_the_desired_kl_from_a_rate_that_is_far_too_small(env):
    def late(**options):
        ppo = small("ppo", lr=1e-5, epochs=4, **options)
        metrics = canter.train(ppo, env, steps=768, log_every=384, **SETTINGS).metrics
        return metrics["policy/kl"][-1][1], metrics["schedule/lr"][-1][1]

    (kl, lr), (fixed_kl, _) = late(desired_kl=1e-3), late()
    assert fixed_kl < 1e-5 and 2e-4 < kl < 3e-3 and lr > 1e-4


@pytest.mark.parametrize("backend", ["traced", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_run_goes_on_at_the_rate_that_it_had_but_init_begins_anew(backend, tmp_path, libraries):
    falling = canter.Linear(1e-2, 0, 200)
    ppo = small("ppo", desired_kl=0.01, critic_lr=falling, separate_grad_norms=True)
    settings = {**SETTINGS, "compile": backend}
    whole = canter.train(ppo, "Pendulum-v1", steps=256, **settings)
    half = canter.train(ppo, "Pendulum-v1", steps=128, out=tmp_path, **settings)
    assert float(half.learner.optimizer.lr) != pytest.approx(ppo.lr)
    assert_same_bits(whole.learner, canter.resume(tmp_path, 256).learner)
    assert whole.learner.engine.backend == backend and not any(libraries)
    fresh = small("ppo", desired_kl=0.01, lr=0)
    run = canter.train(fresh, "Pendulum-v1", steps=64, init=half, **SETTINGS)
    assert float(run.learner.optimizer.lr) == 0


def one_of_two(rank, folder):
    store = f"file://{folder / 'store'}"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=90), 2, rank)
    ppo, seen = (
        small("ppo", desired_kl=1e-4, symmetry=lambda obs, action: (obs, -action), epochs=4),
        {},
    )
    for backend in ("eager", "traced", "inductor"):
        with canter.make_envs("Pendulum-v1", 2, seed=rank) as envs:
            learner, buffer = ppo.build(envs.spec, compile=backend), canter.RolloutBuffer(envs.spec)
            collector, rates = canter.Collector(learner.policy, envs, buffer), []
            for _ in range(4):
                collector.collect(steps=64)
                learner.update(buffer)
                buffer.clear()
                rates.append(float(learner.optimizer.lr))
        assert learner.engine.backend == backend
        seen[backend] = rates, tensors(learner), learner.engine.metrics()["policy/kl"]
    torch.save(seen, folder / f"rank-{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_ranks_that_see_different_kls_come_to_one_rate(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=one_of_two, args=(x, tmp_path), daemon=True) for x in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(240)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    for backend, (rates, state, kl) in first.items():
        assert rates == second[backend][0] and len(set(rates)) > 1 and kl != second[backend][2]
        torch.testing.assert_close(state, second[backend][1], rtol=0, atol=0)


@pytest.mark.parametrize(("is_open", "rate"), [(0.0, 1e-3), (1.0, 1.5e-3)])
def test_the_rate_takes_no_rounding_for_a_small_step_while_the_actor_is_held(is_open, rate):
    actor = torch.nn.Linear(1, 1)
    optimizer = Engine().optimizer(actor, lr=1e-3, desired_kl=0.01)
    optimizer.gate([*actor.parameters()], torch.tensor(is_open))
    optimizer.minimize(actor.weight.sum(), kl=torch.tensor(1e-8))
    assert float(optimizer.lr) == pytest.approx(rate)


def test_a_schedule_only_starts_an_adaptive_rate_and_the_run_says_so(notices):
    ppo = small("ppo", lr=canter.Linear(1e-3, 0), desired_kl=10.0, epochs=1, batch_size=64)
    run = canter.train(ppo, "CartPole-v1", steps=64, **SETTINGS)
    assert run.metrics["schedule/lr"][-1][1] == pytest.approx(1e-3)
    assert any("then adapts instead" in line for line in notices)


def moves(name, **options):
    """How far one plain gradient step takes the actor's weights, and the critic's."""
    options |= {"epochs": 1, "batch_size": 64} if name == "ppo" else {}
    algorithm = small(name, optimizer="sgd", normalize_reward=False, **options)
    with canter.make_envs("Pendulum-v1", 2) as envs:
        learner, buffer = algorithm.build(envs.spec, compile=False), canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(steps=64)
    parts = [
        torch.nn.utils.parameters_to_vector(x.parameters())
        for x in (learner.policy, learner.critic)
    ]
    learner.update(buffer)
    after = [
        torch.nn.utils.parameters_to_vector(x.parameters())
        for x in (learner.policy, learner.critic)
    ]
    return np.array([(new - old).norm().item() for old, new in zip(parts, after, strict=True)])


@pytest.mark.parametrize("name", ["ppo", "a2c", "reinforce"])
def test_a_critics_rate_scales_its_step_alone(name):
    ratio = moves(name, lr=0.1, critic_lr=0.3) / moves(name, lr=0.1)
    np.testing.assert_allclose(ratio, [1, 3], rtol=1e-3)


def test_gradients_are_clipped_together_or_apart():
    options = {"lr": 1.0, "max_grad_norm": 0.01}
    assert np.hypot(*moves("ppo", **options)) == pytest.approx(0.01, rel=1e-3)
    np.testing.assert_allclose(moves("ppo", **options, separate_grad_norms=True), 0.01, rtol=1e-3)


def test_what_the_critic_shares_learns_at_the_actors_rate():
    def encoder(space):
        return torch.nn.Linear(3, 4)

    plain = {"normalize_obs": False, "normalize_reward": False}
    ppo = small("ppo", lr=0, critic_lr=0.01, encoder=encoder, share_encoder=True, **plain)
    run = canter.train(ppo, "Pendulum-v1", steps=64, **SETTINGS)
    first, last = tensors(ppo.build(run.policy.spec)), tensors(run.learner)
    moved = {name for name in first if not torch.equal(first[name], last[name])}
    moved = {name for name in moved if not name.startswith("optimizer.")}
    assert moved and all(x.startswith("critic.") and "encod" not in x for x in moved)
    assert run.metrics["schedule/critic_lr"][-1][1] == 0.01


@pytest.mark.parametrize("name", ["ppo", "a2c", "reinforce", "trpo"])
def test_a_critic_has_its_own_widths(name):
    with canter.make_envs("Pendulum-v1") as envs:
        learner = small(name, hidden=(5,), critic_hidden=(7, 6)).build(envs.spec)
    actor, critic = (
        [x.out_features for x in part.modules() if isinstance(x, torch.nn.Linear)]
        for part in (learner.policy, learner.critic)
    )
    assert (actor, critic) == ([5, 1], [7, 6, 1])


@pytest.mark.parametrize("orthogonal", [True, False])
def test_layers_start_orthogonal_or_as_pytorch_makes_them(orthogonal):
    with canter.make_envs("Pendulum-v1") as envs:
        learner = small("ppo", hidden=(16, 16), orthogonal_init=orthogonal).build(envs.spec)
    squares = [x for x in learner.parameters() if x.shape == (16, 16)]
    assert [torch.allclose(x @ x.T, 2 * torch.eye(16), atol=1e-5) for x in squares] == [
        orthogonal
    ] * 2
    assert all(x.abs().max() <= 16**-0.5 for x in squares) != orthogonal
