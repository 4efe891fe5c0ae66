"""mjlab and ManiSkill themselves, on a CPU. mjlab pins MuJoCo, so CI installs them last."""

from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from probes import assert_same_bits

import canter
from canter.envs import make_envs
from canter.envs.masks import random_action

pytestmark = pytest.mark.simulators
CARTPOLE = "Mjlab-Cartpole-Balance"


def mjlab(auto_reset=True):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    settings = load_env_cfg(CARTPOLE)
    settings.scene.num_envs, settings.auto_reset, settings.episode_length_s = 4, auto_reset, 0.5
    return ManagerBasedRlEnv(settings, device="cpu")


def under_rsl_rls_wrapper():
    from mjlab.rl import RslRlVecEnvWrapper

    return RslRlVecEnvWrapper(mjlab(), clip_actions=100.0)


@cache
def do_without_a_gpu():
    make_envs("PickCube-v1").close()


def maniskill():
    do_without_a_gpu()
    return gym.make("PickCube-v1", render_backend="none", max_episode_steps=10)


def maniskill_vector():
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    return ManiSkillVectorEnv(maniskill())


CASES = {
    "mjlab": {"env": CARTPOLE, "env_kwargs": {"episode_length_s": 0.5}, "n_envs": 4},
    "mjlab, by a factory": {"env": mjlab, "n_envs": 4},
    "mjlab, rsl_rl's wrapper": {"env": under_rsl_rls_wrapper, "n_envs": 4},
    "ManiSkill": {"env": "PickCube-v1", "env_kwargs": {"max_episode_steps": 10}, "n_envs": 2},
    "ManiSkill, raw": {"env": maniskill, "n_envs": 1},
    "ManiSkillVectorEnv": {"env": maniskill_vector, "n_envs": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_episodes_are_truncated_at_their_limit(case):
    rng = np.random.default_rng(0)
    with make_envs(**CASES[case], workers=0) as envs:
        for number in range(1, 21):
            step = envs.step(random_action(envs, rng))
            assert not step.terminated.any()
            assert step.truncated.tolist() == [number % 10 == 0] * envs.spec.n_envs
            assert [x.length for x in step.episodes] == [10] * int(step.truncated.sum())
            assert np.array_equal(step.next_obs[0], envs.obs[0]) == bool(number % 10)


def test_mjlabs_final_observation_and_return_are_its_own():
    actions = torch.linspace(-2, 2, 40).reshape(10, 4, 1)
    with make_envs(mjlab, seed=7, env_seeding="repeat") as envs:
        *_, last = (envs.step((action,)) for action in actions)
        logged = envs.metrics()
    own, total = mjlab(auto_reset=False), 0
    own.reset(seed=7)
    for action in actions:
        obs, reward, *_ = own.step(action)
        total += reward
    assert torch.equal(last.next_obs[0], obs["actor"])
    assert [x.total_reward for x in last.episodes] == pytest.approx(total.tolist())
    # It logs an episode's sum for each second of the time limit.
    assert logged["env/Episode_Reward/smooth_reward"] == pytest.approx(total.mean().item() / 0.5)
    assert logged["env/Episode_Termination/time_out"] == 4


@pytest.mark.parametrize("case", CASES)
def test_training_and_its_scores(case):
    settings = dict(CASES[case])
    steps = 30 * settings["n_envs"]
    algorithm = canter.PPO(rollout_steps=steps // 3, hidden=(16,), epochs=1)
    quiet = {"compile": False, "progress": False, "workers": 0}
    train = partial(canter.train, algorithm, steps=steps, **settings, **quiet)
    run = train(eval_every=steps, eval_episodes=3)
    lengths = {value for _, value in run.metrics["train/length"]}
    assert lengths == {10} == set(run.score.lengths) and len(set(run.score.returns)) == 3
    assert_same_bits(run.learner, train(eval_episodes=0).learner)
    del settings["n_envs"]
    assert canter.evaluate(run.policy, episodes=3, **settings).episodes == run.score.episodes
    by_rule = canter.evaluate(lambda obs: run.policy.act(obs), episodes=3, **settings)
    np.testing.assert_allclose(by_rule.returns, run.score.returns, rtol=1e-3, atol=1e-3)


def test_mjlabs_curriculum_outlasts_a_resume(tmp_path):
    settings = {"steps": 40, "eval_episodes": 0, "compile": False, "out": tmp_path}
    canter.train(canter.PPO(rollout_steps=40), **CASES["mjlab"], **settings)
    seen = []

    class Counter:
        def on_start(self, context):
            seen.extend(context.envs.call("common_step_counter"))

    canter.resume(tmp_path, steps=80, callbacks=[Counter()], accept_changes=True)
    assert seen == [10] * 4


def test_maniskill_on_a_cpu_resumes_exactly(tmp_path):
    settings = {**CASES["ManiSkill"], "eval_episodes": 0, "compile": False, "workers": 0}
    train = partial(canter.train, canter.PPO(rollout_steps=14, hidden=(16,)), **settings)
    train(steps=14, out=tmp_path)
    assert_same_bits(canter.resume(tmp_path, steps=42).learner, train(steps=42).learner)
