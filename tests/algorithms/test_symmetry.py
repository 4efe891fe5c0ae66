"""PPO learns from the mirror images of its steps."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import QUIET, assert_same_bits, small, tensors

import canter
from canter import UsageError
from canter.cli.main import main

SETTINGS = {**QUIET, "n_envs": 4, "compile": False}


class OneSided(gym.Env):
    """It pays for an action that lies as far from 20 as ``x`` does from 100. ``x`` is above."""

    observation_space = spaces.Dict(
        {"x": spaces.Box(98, 102, (1,)), "secret": spaces.Box(-2, 2, (1,))}
    )
    action_space = spaces.Box(16, 24, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(0.5, 2, 1).astype(np.float32)
        return {"x": 100 + self.x, "secret": self.x.copy()}, {}

    def step(self, action):
        reward = -abs(float(action[0] - 20 - self.x[0]))
        return {"x": 100 + self.x, "secret": self.x.copy()}, reward, True, False, {}


def reflect(obs, action):
    return {"x": 200 - obs["x"], "secret": -obs["secret"]}, 40 - action


def pendulum(obs, action):
    return obs * obs.new_tensor([1, -1, -1]), -action


def unchanged(*given):
    return given


def a_round(env, steps=64, **options):
    with canter.make_envs(env, 4) as envs:
        learner = small("ppo", **options).build(envs.spec, compile=False)
        buffer = canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(steps=steps)
    return learner, buffer


@pytest.mark.slow
def test_it_learns_the_side_that_it_never_saw():
    def answer(symmetry):
        ppo = small("ppo", symmetry=symmetry, actor_keys=["x"], epochs=4)
        run = canter.train(ppo, OneSided, steps=1600, **SETTINGS)
        return [float(run.policy.act({"x": np.float32([x])})[0]) for x in (98.5, 101.5)]

    assert answer(reflect) == pytest.approx([18.5, 21.5], abs=0.3)
    assert abs(answer(None)[0] - 18.5) > 0.6


@pytest.mark.parametrize("bound", ["clip", "tanh"])
def test_images_are_made_in_the_envs_units_unbounded_and_count_in_the_statistics(bound):
    learner, buffer = a_round(OneSided, symmetry=reflect, log_std=1, action_bound=bound)
    rollout = learner.symmetry(buffer.rollout())
    assert rollout.action.abs().max() > 2
    torch.testing.assert_close(rollout.mirrors[0]["action"], -rollout.action)
    learner.update(buffer)
    means = [x.item() for name, x in tensors(learner.policy).items() if name.endswith(".mean")]
    assert sorted(means) == pytest.approx([0, 100], abs=1e-5)


@pytest.mark.parametrize("memory", [{}, {"memory": "gru", "memory_inputs": ["action", "reward"]}])
@pytest.mark.parametrize("mirror", [unchanged, lambda *given: [given, given]])
def test_images_that_are_the_steps_themselves_change_nothing(mirror, memory):
    def weights(symmetry):
        ppo = small("ppo", symmetry=symmetry, **memory)
        run = canter.train(ppo, "CartPole-v1", steps=64, **SETTINGS)
        return [*run.learner.parameters()]

    torch.testing.assert_close(weights(mirror), weights(None), atol=1e-4, rtol=0)


@pytest.mark.parametrize("memory", ["gru", "transformer"])
def test_an_images_memory_is_what_the_policy_would_remember_of_it_over_rounds(memory):
    options = {"memory": memory, "memory_inputs": ["action", "reward"], "log_std": -2}
    with canter.make_envs("Pendulum-v1", 1, env_kwargs={"max_episode_steps": 10}) as envs:
        learner = small("ppo", symmetry=pendulum, **options).build(envs.spec, compile=False)
        policy, buffer = learner.policy, canter.RolloutBuffer(envs.spec)
        collector, state = canter.Collector(policy, envs, buffer), None
        for _ in range(3):
            collector.collect(steps=7)
            with torch.no_grad():
                rollout = learner.symmetry(buffer.rollout())
                image = rollout.mirrors[0]
                for row in range(7):
                    state = torch.zeros(1, policy.state_size) if rollout.first[row] else state
                    torch.testing.assert_close(image["state"][[row]], state)
                    obs, action = pendulum(rollout.obs[0][[row]], rollout.action[[row]])
                    state = policy.noting(policy.choose((obs,), None, state)[1], action)
                    state = policy.paid(state, rollout.reward[row])
            assert not torch.allclose(image["state"], rollout.state, atol=1e-3)
            buffer.clear()


@pytest.mark.parametrize("backend", ["traced", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_it_is_stored_by_name_and_resumes_exactly(memory, backend, tmp_path):
    ppo, settings = small("ppo", symmetry=pendulum, memory=memory), SETTINGS | {"compile": backend}
    whole = canter.train(ppo, "Pendulum-v1", steps=192, **settings)
    canter.train(ppo, "Pendulum-v1", steps=128, out=tmp_path, **settings)
    assert f'symmetry = "{__name__}:pendulum"' in (tmp_path / "config.toml").read_text()
    assert_same_bits(whole.learner, canter.resume(tmp_path, 192).learner)
    assert whole.learner.engine.backend == backend


def test_one_with_no_name_is_passed_again_and_another_is_refused(tmp_path):
    ppo = small("ppo", symmetry=lambda obs, action: (obs, -action))
    canter.train(ppo, "Pendulum-v1", steps=64, out=tmp_path, **SETTINGS)
    with pytest.raises(UsageError, match="symmetry="):
        canter.resume(tmp_path, 128)
    with pytest.raises(UsageError, match="changed"):
        other = small("ppo", symmetry=lambda obs, action: (-obs, action))
        canter.train(other, "Pendulum-v1", steps=128, out=tmp_path, if_exists="resume", **SETTINGS)
    assert canter.resume(tmp_path, 128, symmetry=ppo.symmetry).steps == 128


def test_the_flag_takes_an_import_name(tmp_path):
    flags = "--steps 64 --n-envs 2 --eval-episodes 0 --compile false --workers 0 --desired-kl 0.01"
    command = f"train ppo Pendulum-v1 {flags} --symmetry {__name__}:pendulum --out {tmp_path}"
    assert not main(command.split())
    means = tensors(canter.load(tmp_path))["prepare.leaves.0.1.moments.mean"]
    assert means[1:].tolist() == pytest.approx([0, 0], abs=1e-9)


class Board(gym.Env):
    """Of the moves 5, 6 and 7, the last is illegal."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        return np.float32([0, 0, 1]), {"action_mask": np.array([True, True, False])}

    def step(self, action):
        return self.reset()[0], float(action == 5), True, False, self.reset()[1]


def test_choices_and_masks_are_mirrored():
    def flip(obs, action, mask):
        return obs.flip(1), 12 - action, mask.flip(1)

    policy = canter.train(small("ppo", symmetry=flip), Board, steps=512, **SETTINGS).policy
    assert policy.act(np.float32([0, 0, 1]), mask=[True, True, False]) == 5
    assert policy.act(np.float32([1, 0, 0]), mask=[False, True, True]) == 7


def test_a_mirror_may_work_in_place_or_in_numpy():
    def careless(obs, action):
        obs[:, 1:] *= -1
        return obs, (-action.numpy())[:, ::-1]

    runs = [
        canter.train(small("ppo", symmetry=x), "Pendulum-v1", steps=64, **SETTINGS)
        for x in (careless, pendulum)
    ]
    assert_same_bits(*(run.learner for run in runs))


@pytest.mark.parametrize(
    ("env", "mirror", "message"),
    [
        (OneSided, lambda obs: obs, r"\(obs, action\) -> \(obs, action\). Calling it gave"),
        (OneSided, lambda obs, action: obs, "returned something else"),
        (OneSided, lambda obs, action: ({"x": obs["x"]}, action), r"no obs\['secret'\]"),
        (OneSided, lambda obs, action: (obs, action.repeat(2, 1)), r"action as \[4, 1\], not as"),
        (OneSided, lambda obs, action: (obs, None), "action as a NoneType"),
        (OneSided, "no_such_module:mirror", "no_such_module"),
        (Board, lambda obs, action: (obs, action), r"\(obs, action, mask\)"),
    ],
)
def test_a_mirror_that_does_not_fit_is_refused_before_anything_is_written(
    env, mirror, message, tmp_path
):
    with pytest.raises(UsageError, match=message):
        canter.train(small("ppo", symmetry=mirror), env, out=tmp_path / "run", **SETTINGS)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "mirror", "message"),
    [
        (OneSided, lambda obs, action: (obs, action / 0), "not finite"),
        (Board, lambda obs, action, mask: (obs, -action, mask), "outside"),
        (Board, lambda obs, action, mask: (obs, 12 - action, mask), "its mask forbids"),
    ],
)
def test_impossible_images_are_refused(env, mirror, message):
    learner, buffer = a_round(env, symmetry=mirror)
    with pytest.raises(UsageError, match=message):
        learner.update(buffer)


def test_mappo_says_that_it_has_none():
    with pytest.raises(UsageError, match="use PPO"):
        canter.MAPPO(symmetry=unchanged)
