"""The quadruped example: its env and its mirror, as a user runs it, and beside rsl_rl."""

import dataclasses
import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from probes import QUIET, assert_same_bits

import canter
from canter.core.batches import Decision, Episode, Transition

pytestmark = pytest.mark.extras
ROOT = Path(__file__).parents[1]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("quadruped")


def test_standing_still_errs_by_the_size_of_the_commands(example):
    found = example.tracking(example.stand_still, robots=64)
    speeds = np.hypot(*np.meshgrid(np.linspace(0, 1, 99), np.linspace(0, 0.5, 99)))
    assert found["falls"] == 0
    assert found["speed_error"] == pytest.approx(0.9 * speeds.mean(), abs=0.08)
    assert found["turn_error"] == pytest.approx(0.9 * 0.5, abs=0.08)


def test_a_mirrored_robot_that_takes_mirrored_actions_stays_the_mirror_image(example):
    env, rng = example.Quadruped(2), np.random.default_rng(0)
    env.reset(seed=0)
    env.state["physics"][:, 8:20] = importlib.import_module("quadruped_env").POSE
    env.state["physics"][:, 20:23] = [0.2, 0.1, 0], [0.2, -0.1, 0]
    env.state["command"][:] = [0.5, 0.2, 0.3], [0.5, -0.2, -0.3]
    env.state["age"][1] = 10  # half a stride
    for _ in range(20):
        action = torch.tensor(rng.normal(0, 0.5, (1, 12)))
        both = torch.cat([action, example.mirror({}, action)[1]])
        obs, reward, *_ = env.step(both.numpy())
        image, _ = example.mirror({k: torch.tensor(x) for k, x in obs.items()}, both)
        np.testing.assert_allclose(image["critic"][0], obs["critic"][1], atol=2e-3)
        np.testing.assert_allclose(image["policy"][0], obs["policy"][1], atol=1.01)  # its noise
        assert reward[0] == pytest.approx(reward[1], abs=1e-5)
    assert np.abs(obs["critic"][0] - obs["critic"][1]).max() > 0.5


def test_an_episode_that_is_cut_off_ends_under_its_own_command(example):
    env = example.Quadruped(8)
    env.reset(seed=0)
    env.state["age"][:], env.state["command"][:] = [[399], [199]] * 4, 0.25
    obs, _, _, truncated, info = env.step(np.zeros((8, 12)))
    assert truncated.tolist() == [True, False] * 4
    assert (info["final_obs"]["critic"][truncated, 6:9] == 0.25).all()
    np.testing.assert_allclose(obs["critic"][:, 6:9], env.state["command"], rtol=1e-6)
    assert (env.state["command"] != 0.25).all()


def test_it_resumes_exactly_from_its_folder_alone(example, tmp_path):
    ppo = dataclasses.replace(example.PPO, hidden=(8,), rollout_steps=96, batch_size=48)
    settings = {**QUIET, "env_kwargs": {"num_envs": 4}, "compile": False}
    whole = canter.train(ppo, example.Quadruped, steps=384, **settings)
    canter.train(ppo, example.Quadruped, steps=192, out=tmp_path, **settings)
    assert_same_bits(whole.learner, canter.resume(tmp_path, 384).learner)


def test_one_command_trains_and_films(tmp_path):
    import imageio_ffmpeg

    command = [ROOT / "examples/quadruped.py", "--steps", "30000", "--out", tmp_path]
    variables = {**os.environ, "MUJOCO_GL": "osmesa"}
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, env=variables)
    assert done.returncode == 0 and "trained:  return" in done.stdout, done.stderr
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "quadruped.mp4") == (200, 8.0)


def gap_to_rsl_rl(example, ours=None, backend=False, **changes):
    """It plays and learns for three rounds, and we are handed its steps and its minibatches."""
    from peers.with_rsl_rl import runner_like

    n_envs, rows = 8, 8 * 24
    sizes = {"hidden": (16, 16), "critic_hidden": (24,), "rollout_steps": rows, "batch_size": 48}
    wild = {"log_std": 1.0, "max_grad_norm": 0.1, "value_clip": 0.05, "clip": 0.05}
    ppo = dataclasses.replace(example.PPO, normalize_obs=False, **sizes, **wild, **changes)
    runner = runner_like(ppo, example.Quadruped(n_envs), seed=0)
    peer, env, falls, rates = runner.alg, runner.env, 0, set()
    with canter.make_envs(example.Quadruped(n_envs)) as envs:
        learner = dataclasses.replace(ppo, **ours or {}).build(envs.spec, compile=backend)
        buffer, leaves = canter.RolloutBuffer(envs.spec), envs.spec.obs.flatten
    theirs = [*peer.actor.distribution.parameters(), *peer.actor.mlp.parameters()]
    pairs = list(zip([*theirs, *peer.critic.parameters()], learner.parameters(), strict=True))
    with torch.no_grad():
        for source, weight in pairs:
            weight.copy_(source)
    for number in range(3):
        with torch.inference_mode():
            for _ in range(24):
                action = peer.act(before := env.obs)
                after, reward, fell, extras = env.step(action)
                peer.process_env_step(after, reward, fell, extras)
                obs, next_obs = (tuple(x.numpy() for x in leaves(y)) for y in (before, after))
                ended = [Episode(row, 0.0, 0) for row in np.flatnonzero(fell)]
                flags, falls = (fell.numpy(), extras["time_outs"].numpy()), falls + len(ended)
                step = Transition(obs, (), reward.numpy(), next_obs, *flags, episodes=ended)
                buffer.add(step, Decision(action.numpy()))
            peer.compute_returns(env.obs)
        # Its deviation of the advantages divides by one row less.
        peer.storage.advantages = peer.storage.advantages * (rows / (rows - 1)) ** 0.5
        torch.manual_seed(number)
        order = torch.randperm(rows).numpy()
        learner.minibatches._rng = SimpleNamespace(permutation=lambda _, order=order: order)
        torch.manual_seed(number)
        peer.update()
        learner.update(buffer)
        buffer.clear()
        rates.add(peer.learning_rate)
    assert falls and learner.engine.metrics()["policy/clip_fraction"] > 0.01
    assert rates != {ppo.lr} or not ppo.desired_kl
    return max((source - weight).abs().max().item() for source, weight in pairs)


@pytest.mark.parametrize(
    "changes", [{}, {"backend": True}, {"symmetry": None}, {"desired_kl": None}], ids=str
)
def test_every_weight_follows_rsl_rls_over_sixty_updates(example, changes):
    assert gap_to_rsl_rl(example, **changes) < 2e-5


@pytest.mark.parametrize(
    "ours",
    [
        {"symmetry": None},
        {"desired_kl": 0.02},
        {"separate_grad_norms": False},
        {"value_clip": None},
    ],
    ids=str,
)
def test_another_update_does_not(example, ours):
    assert gap_to_rsl_rl(example, ours) > 1e-3
