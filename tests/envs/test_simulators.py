"""Robot simulators, through stand-ins for those that need a GPU."""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs_zoo import SavingTensorWalks, TensorWalks
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import assert_same_bits, small

import canter
from canter.core.errors import EnvError, UsageError
from canter.envs import make_envs, sharing

QUIET = {"progress": False, "compile": False}
ISAAC = "Isaac-Reach-v0"


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "stand_ins")
    from isaaclab import envs

    yield envs
    gym.registry.pop(ISAAC, None)
    for name in [x for x in sys.modules if x.startswith(("isaaclab", "mujoco_playground"))]:
        del sys.modules[name]


def isaac(lab, **settings):
    return lab.ManagerBasedRLEnv(lab.settings(**settings))


def ppo(**options):
    return canter.PPO(**{"rollout_steps": 160, "hidden": (8,), "epochs": 1} | options)


def acting(envs, *values):
    return envs.step((torch.tensor(values).reshape(envs.spec.n_envs, -1),))


def column(run, name):
    return [value for _, value in run.metrics.get(name, ())]


@pytest.mark.parametrize("way", ["id", "factory", "instance", "wrapper", "auto"])
def test_isaac_lab_trains_and_is_evaluated_in_its_one_simulation(lab, way, caplog):
    env = {
        "factory": lambda: partial(isaac, lab),
        "instance": lambda: isaac(lab),
        "wrapper": lambda: lab.RslRlVecEnvWrapper(isaac(lab), 100.0),
    }.get(way, lambda: ISAAC)()
    algorithm = "auto" if way == "auto" else ppo()
    run = canter.train(algorithm, env, steps=480, eval_every=160, eval_episodes=16, **QUIET)
    (made,) = lab.made
    assert made.is_closed == (way not in ("instance", "wrapper"))
    assert run.score.lengths.tolist() == [5] * 16 and set(column(run, "train/length")) == {5}
    # Each evaluation takes the steps of one episode, and nothing is tried beforehand.
    finals = 1 + (run.best_score.step != run.score.step)
    assert made.steps == 30 + 5 * (len(run.evaluations) + finals)
    assert caplog.text.count("evaluations borrow it") == 1
    assert canter.evaluate(run.policy, env, 16).returns.tolist() == run.score.returns.tolist()
    assert abs(run.policy.act({"policy": np.ones(2), "critic": np.ones(3)})) < 5


def test_a_wrapper_that_hides_the_simulation_does_not_close_it_early(lab):
    wrappers = [partial(lab.RslRlVecEnvWrapper, clip_actions=100.0)]
    with make_envs(ISAAC, wrappers=wrappers):
        canter.evaluate(lambda obs: [0.0], ISAAC, 1, wrappers=wrappers)
        assert [each.is_closed for each in lab.made] == [False]
    assert lab.made[0].is_closed and not sharing._open


def test_by_default_each_row_of_the_one_simulation_plays_an_episode(lab, tmp_path):
    train = partial(canter.train, ppo(), ISAAC, n_envs=40, eval_every=0, out=tmp_path, **QUIET)
    assert len(train(steps=160).score.episodes) == 40 == lab.made[0].num_envs
    assert len(train(steps=320, if_exists="resume").score.episodes) == 40
    assert len(train(steps=160, if_exists="overwrite", eval_episodes=10).score.episodes) == 10


def test_evaluations_rewind_no_start_and_move_no_curriculum(lab, tmp_path):
    counters = []
    watch = SimpleNamespace(on_round=lambda _: counters.append(lab.made[-1].common_step_counter))
    settings = {"eval_every": 160, "eval_episodes": 16, "callbacks": [watch], **QUIET}
    canter.train(ppo(), ISAAC, steps=480, out=tmp_path, env_seeding="consecutive", **settings)
    assert counters == [10, 20, 30]
    # The first batch of starts, then for each round those of a reset and of two ends.
    starts = np.reshape(lab.made[0].starts, (-1, 16))[:, 0].tolist()
    assert sum(starts.count(x) == 1 for x in starts) >= 1 + 3 * 3
    levels = []
    watch.on_start = lambda _: levels.extend(lab.made[-1].scene.terrain.terrain_levels.tolist())
    canter.resume(tmp_path, steps=640, callbacks=[watch], accept_changes=True)
    assert counters[3:] == [40] and levels == [6] * 16


def test_no_n_step_return_reaches_across_an_evaluation(lab):
    with make_envs(ISAAC, 4, env_kwargs={"action_limit": 3, "length": 99}) as envs:
        policy = small("sac").build(envs.spec).policy
        collector = canter.Collector(policy, envs, replay := canter.ReplayBuffer(envs.spec, 99))
        for _ in range(3):
            collector.collect(8)
            canter.evaluate(policy, ISAAC, 1, env_kwargs={"action_limit": 3, "length": 99})
    batch = replay.sample(200, np.random.default_rng(0), n_step=3, gamma=1.0)
    assert len(lab.made) == 1 and set(batch.obs[0][..., 0].flatten().tolist()) == {0, 1}
    assert set(batch.next_obs[0][..., 0].flatten().tolist()) == {2}


@pytest.mark.parametrize("version", [2, 3])
def test_isaac_labs_time_limits_and_falls(lab, version, caplog):
    more = {"compute_final_obs": False} if version == 3 else {}
    with make_envs(isaac(lab, num_envs=2, length=2, **more)) as envs:
        first, second = acting(envs, 0.0, -9.0), acting(envs, 0.0, 0.0)
    assert (first.terminated.tolist(), first.truncated.tolist()) == ([False, True], [False] * 2)
    assert (second.terminated.tolist(), second.truncated.tolist()) == ([False] * 2, [True, False])
    assert second.next_obs[0][:, 0].tolist() == [2 if version == 3 else 1, 1]
    assert ("gives no info['final_obs']" in caplog.text) == (version == 2)


def test_a_finite_horizon_is_not_bootstrapped(lab):
    with make_envs(isaac(lab, num_envs=1, length=1, is_finite_horizon=True)) as envs:
        step = acting(envs, 0.0)
    assert step.terminated.all() and not step.truncated.any()


def test_a_log_counts_once_for_each_episode(lab):
    with make_envs(isaac(lab, num_envs=3)) as envs:
        acting(envs, 0.0, 0.0, 0.0)
        assert envs.metrics() == {}  # the first reset's is of no episode
        actions = [(-9.0, 0.0, 0.0), *[(0.0, 0.0, 0.0)] * 3]
        returns = [x.total_reward for each in actions for x in acting(envs, *each).episodes]
        state, logged = envs.state_dict(), envs.metrics()
        expected = {"env/Episode_Reward/reach": np.mean(returns), "env/Curriculum/steps": 3.5}
        assert len(returns) == 3 and logged == pytest.approx(expected) and envs.metrics() == {}
        envs.load_state_dict(state)
        assert envs.metrics() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_the_policy_never_sees_the_critics_group(lab, name, tmp_path):
    def sees_it(policy):
        seen = [{"policy": np.ones(2), "critic": np.full(3, x)} for x in (0.0, 1.0)]
        return policy.act(seen[0]) != policy.act(seen[1])

    settings = {"steps": 64, "n_envs": 4, "eval_episodes": 0, "env_kwargs": {"action_limit": 3}}
    train = partial(canter.train, env=ISAAC, **settings, **QUIET)
    run = train(small(name), out=tmp_path)
    assert not sees_it(run.policy) and column(run, "env/Episode_Reward/reach")
    assert not sees_it(canter.resume(tmp_path, steps=96).policy)
    assert not sees_it(train(small(name), init=tmp_path).policy)
    assert sees_it(train(small(name, actor_keys=["policy", "critic"])).policy)


def test_a_q_network_is_the_policy_and_does_not_see_it_either():
    def grouped(obs):
        return {"state": obs[:2], "privileged_state": obs}

    box = partial(gym.spaces.Box, -9, 9)
    space = gym.spaces.Dict({"state": box((2,)), "privileged_state": box((4,))})
    wrappers = [lambda env: gym.wrappers.TransformObservation(env, grouped, space)]
    run = canter.train(small("dqn"), "CartPole-v1", steps=8, wrappers=wrappers, **QUIET)
    assert run.policy.description.architecture.keys == ("state",)


def test_a_tasks_config_is_changed_by_path_and_only_in_its_numbers(lab):
    with make_envs(ISAAC, env_kwargs={"length": 9, "rewards.effort": -1}):
        assert (lab.made[0].cfg.length, lab.made[0].cfg.rewards) == (9, {"effort": -1})
    for changes, message in (
        ({"lenght": 9}, "Did you mean 'length'"),
        ({"scene": 3}, "Pass a function"),
        ({"scene": {"num_envs": 3}}, "by its path: scene.num_envs"),
        ({"rewards.efort": 1}, "Did you mean 'rewards.effort'"),
        ({"length": "2s"}, "Give a number"),
        ({"action_limit": -1}, "above 0"),
        ({"length": "os:system"}, "Pass a function"),
        ({"__class__.x": 1}, "__class__"),
    ):
        with pytest.raises(UsageError, match=message):
            make_envs(ISAAC, env_kwargs=changes)
    with pytest.raises(UsageError, match="Did you mean 'Isaac-Reach-v0'"):
        make_envs("Isaac-Reech-v0")
    with make_envs(ISAAC), pytest.raises(EnvError, match="one simulation in a process"):
        make_envs(ISAAC, env_kwargs={"length": 7})


def test_an_id_names_the_package_that_it_lacks():
    with pytest.raises(UsageError, match="pip install isaaclab"):
        make_envs("Isaac-Ant-v0")


@pytest.mark.parametrize("asymmetric", [True, False])
def test_playgrounds_wrapper(lab, asymmetric):
    settings = {"episode_length": 2, "asymmetric": asymmetric}
    with make_envs("mujoco_playground:Joystick", 2, env_kwargs=settings) as envs:
        assert len(envs.obs) == 1 + asymmetric and envs.spec.action.high.tolist() == [1, 1]
        first, second = acting(envs, 0, 0.5, -1, 0.25), acting(envs, 0, 0.5, 0, 0.25)
        assert envs.metrics() == {"env/reward/height": 1.25}
    assert (first.terminated.tolist(), first.truncated.tolist()) == ([False, True], [False] * 2)
    assert (second.terminated.tolist(), second.truncated.tolist()) == ([False] * 2, [True, False])
    ended = [(x.env, x.total_reward, x.length) for step in (first, second) for x in step.episodes]
    assert ended == [(1, 0.25, 1), (0, 1.0, 2)]


def test_a_simulator_by_id_is_evaluated_in_another_with_a_row_for_each_episode(lab):
    settings = {"steps": 320, "n_envs": 32, "frame_stack": 2, **QUIET}
    env = "mujoco_playground:Joystick"
    run = canter.train(ppo(), env, eval_episodes=50, eval_every=160, **settings)
    assert [x.env for x in run.score.episodes] == list(range(50))
    assert canter.evaluate(run.policy, env, 50).returns.tolist() == run.score.returns.tolist()
    assert_same_bits(run.learner, canter.train(ppo(), env, eval_episodes=0, **settings).learner)


class Counted(TensorWalks):
    steps = 0

    def step(self, actions):
        self.steps += 1
        return super().step(actions)


def test_an_unknown_simulator_that_refuses_a_second_is_borrowed(caplog):
    made = []

    def make():
        if made:
            raise RuntimeError("one is enough")
        made.append(Counted(20))
        return made[0]

    run = canter.train(ppo(), make, steps=320, eval_every=160, eval_episodes=20, **QUIET)
    assert run.score.lengths.tolist() == [3] * 20 and set(column(run, "train/length")) == {3}
    assert made[0].steps <= 16 + 3 * 5 and "one is enough" in caplog.text


def test_a_borrowed_simulator_that_saves_itself_trains_as_if_never_evaluated():
    runs = [
        canter.train(ppo(), SavingTensorWalks(20, 0), steps=480, eval_episodes=count, **QUIET)
        for count in (0, 20)
    ]
    assert_same_bits(runs[0].learner, runs[1].learner)


def test_envs_that_were_played_elsewhere_say_so():
    with make_envs(sim := TensorWalks(2)) as envs:
        canter.evaluate(lambda obs: 10, sim, 1)
        with pytest.raises(UsageError, match=r"played elsewhere. Call reset\(\)"):
            envs.step((torch.tensor([10, 10]),))
        envs.reset()
        assert envs.step((torch.tensor([10, 10]),)).obs[0][:, 0].tolist() == [0, 0]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_evaluation_plays_in_all_rows_at_once(workers):
    policy = canter.train(ppo(), partial(TensorWalks, 2), steps=2, eval_episodes=0, **QUIET).policy
    sim = Counted(30)
    here = canter.evaluate(policy, sim, 70)
    assert sim.steps == 3 * 3 and [x.env for x in here.episodes] == [k % 30 for k in range(70)]
    varied = partial(TensorWalks, 30, 0)
    scores = [canter.evaluate(policy, varied, 70, workers=count) for count in (0, workers)]
    assert scores[0].episodes == scores[1].episodes and len(set(scores[0].lengths)) == 5


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(0, 3), st.integers(0, 99))
def test_episodes_that_end_together_are_those_of_a_naive_count(count, length, seed):
    sim, rng = TensorWalks(count, length), np.random.default_rng(seed)
    lengths, sums = np.zeros((2, count))
    with make_envs(sim, seed=seed, info_keys=["distance"], step_keys=["distance"]) as envs:
        for _ in range(12):
            step = envs.step((torch.as_tensor(rng.integers(10, 13, count)),))
            lengths, sums = lengths + 1, sums + (distances := step.next_obs[0][:, 2].numpy())
            ended = np.flatnonzero(step.terminated | step.truncated)
            infos = [
                {"is_success": 1, "distance": distances[k], "sum/distance": sums[k]} for k in ended
            ]
            found = [(x.env, x.length, x.total_reward, x.info) for x in step.episodes]
            assert found == list(zip(ended, lengths[ended], lengths[ended], infos, strict=True))
            lengths[ended] = sums[ended] = 0
