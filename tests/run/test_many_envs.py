"""On-policy rounds stay deep however many envs there are, unless the user has sized them."""

import math
import pickle
import tomllib

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import QUIET, assert_same_bits

import canter
from canter import UsageError, parts
from canter.config.config import make_config
from canter.config.many_envs import fitted
from canter.config.reading import read_config
from canter.config.writing import to_text

SETTINGS = {**QUIET, "compile": False}
LIGHT = canter.PPO(hidden=(4,), epochs=1)
ON_POLICY = ["ppo", "mappo", "a2c", "trpo", "pqn", "reinforce"]


def crowd():
    return gym.make_vec("CartPole-v1", num_envs=128)


def sizes(algorithm):
    return algorithm.rollout_steps, getattr(algorithm, "batch_size", None)


@pytest.mark.parametrize(
    ("algorithm", "n_envs", "steps", "expected"),
    [
        (canter.PPO(), 4096, 10**8, (98_304, 24_576)),
        (canter.PPO(), 4096, 2 * 10**7, (98_304, 12_288)),
        (canter.PPO(), 4096, 10**6, (98_304, 3072)),
        (canter.PPO(), 64, 10**8, (2048, 64)),
        (canter.PPO(memory="gru"), 1000, 10**8, (32_000, 8000)),
        (canter.PPO(rollout_steps=2048, batch_size=64), 4096, 10**8, (2048, 64)),
        (canter.PPO(batch_size=64), 4096, 10**8, (98_304, 64)),
        (canter.PPO(rollout_steps=8192), 4096, 10**8, (8192, 2048)),
        (canter.PPO(rollout_steps=8192), 64, 10**8, (8192, 64)),
        (canter.PPO(rollout_steps="4096+"), 1024, 10**8, (24_576, 6144)),
        (canter.A2C(), 1024, 10**8, (5120, None)),
        (canter.preset("ppo", "CartPole-v1"), 1024, 10**8, (24_576, 6144)),
        (canter.preset("ppo", "CartPole-v1", rollout_steps=256), 1024, 10**8, (256, 256)),
    ],
)
def test_sizes(algorithm, n_envs, steps, expected):
    assert sizes(fitted(pickle.loads(pickle.dumps(algorithm)), n_envs, steps)) == expected


def test_images_and_a_subclass_with_sizes_of_its_own():
    @parts.options
    class Mine(canter.PPO):
        rollout_steps = 512
        batch_size = 32

    assert sizes(fitted(Mine(), 4096, 10**8)) == (512, 32)
    assert sizes(fitted(canter.PPO(), 1024, 10**8, has_images=True)) == (24_576, 768)


@given(st.sampled_from([*ON_POLICY, "sac"]), st.integers(1, 20_000), st.integers(1, 10**9))
def test_few_envs_change_nothing_and_many_get_deep_rounds_for_good(name, n_envs, steps):
    usual = canter.preset(name, "CartPole-v1")
    algorithm = fitted(usual, n_envs, steps)
    assert fitted(algorithm, 2 * n_envs, steps) == algorithm
    if n_envs <= 32 or name == "sac":
        assert algorithm == usual
    else:
        assert algorithm.rollout_steps / n_envs >= (5 if name == "a2c" else 24)
        assert math.ceil(algorithm.rollout_steps / (sizes(algorithm)[1] or math.inf)) <= 32


class Rounds:
    def on_start(self, context):
        self.ends = []

    def on_round(self, context):
        self.ends.append(context.step)


@pytest.mark.parametrize(("env", "n_envs"), [(crowd, None), ("CartPole-v1", 128)])
def test_a_run_takes_them_says_so_and_stores_them(env, n_envs, tmp_path, notices):
    settings = {"n_envs": n_envs, "callbacks": [rounds := Rounds()], "out": tmp_path}
    run = canter.train(LIGHT, env, steps=4000, **settings, **SETTINGS)
    assert rounds.ends[0] == 24 * 128 and sizes(run.learner.options) == (3072, 96)
    stored = tomllib.loads((tmp_path / "config.toml").read_text())["algorithm"]
    assert (stored["rollout_steps"], stored["batch_size"]) == (3072, 96)
    assert any("rollout_steps=3072 and batch_size=96" in x and "in round 2:" in x for x in notices)


def test_a_script_goes_on_with_its_folders_sizes_at_any_budget(tmp_path, monkeypatch):
    settings = {**SETTINGS, "if_exists": "resume"}
    whole = canter.train(LIGHT, crowd, steps=6144, **settings)
    canter.train(LIGHT, crowd, steps=3072, out=tmp_path, **settings)
    monkeypatch.setattr("canter.config.many_envs.ENOUGH_UPDATES", 1)  # as a vast budget would
    again = canter.train(LIGHT, crowd, steps=6144, out=tmp_path, **settings)
    assert_same_bits(whole.learner, again.learner)


def test_a_folder_from_before_rounds_grew_keeps_its_own_but_other_sizes_are_refused(tmp_path):
    settings = {**SETTINGS, "if_exists": "resume"}
    for steps in (2048, 1024):
        fixed = canter.PPO(hidden=(4,), epochs=1, rollout_steps=steps, batch_size=64)
        canter.train(fixed, crowd, steps=128, out=tmp_path / str(steps), **settings)
    run = canter.train(LIGHT, crowd, steps=256, out=tmp_path / "2048", **settings)
    assert sizes(run.learner.options) == (2048, 64)
    assert sizes(canter.resume(tmp_path / "2048", 384).learner.options) == (2048, 64)
    with pytest.raises(UsageError, match="rollout_steps is 1024"):
        canter.train(LIGHT, crowd, steps=256, out=tmp_path / "1024", **settings)


def test_a_config_that_has_met_no_envs_keeps_its_sizes_open(tmp_path):
    config = make_config(canter.PPO(batch_size=64), "CartPole-v1", {})
    (tmp_path / "best.toml").write_text(to_text(config))
    algorithm = read_config(tmp_path / "best.toml").config({}).algorithm
    assert algorithm == config.algorithm and sizes(fitted(algorithm, 1024, 10**8)) == (24_576, 64)


def test_critics_warm_up_for_as_many_rounds_as_with_few_envs(tmp_path):
    clone = canter.train(LIGHT, crowd, steps=128, **SETTINGS).policy

    class Stop:
        def on_start(self, context):
            context.stop()

    canter.train(
        LIGHT, crowd, steps=10**6, init=clone, out=tmp_path, callbacks=[Stop()], **SETTINGS
    )
    assert read_config(tmp_path / "config.toml").settings["critic_warm_up"] == 5 * 3072


def test_auto_keeps_rounds_as_deep():
    run = canter.train(canter.preset("auto", clip=0.2, epochs=1), crowd, steps=128, **SETTINGS)
    assert run.learner.options.rollout_steps == 24 * 128
