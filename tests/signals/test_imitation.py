"""Starting from a clone, keeping demonstrations in the batches, and learning from a teacher."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import ALL, OFFLINE, QUIET, Bandit, StopAt, action_space, assert_same_bits, small
from signal_envs import Follow, follow, follow_discretely

import canter
from canter import UsageError
from canter.algorithms.sampling import Sampler
from canter.buffers.gathering import gathered

SLOW = pytest.mark.slow
EAGER = {**QUIET, "compile": False}
STEADY = {"imitation": 5, "imitation_steps": 10**9}
ONLINE = [name for name in ALL if name not in OFFLINE]


def some_quick(*quick, of=ONLINE):
    return [name if name in quick else pytest.param(name, marks=SLOW) for name in of]


def is_discrete(name):
    return isinstance(action_space(name), spaces.Discrete)


def score(policy, **kwargs):
    return canter.evaluate(policy, partial(Follow, **kwargs), 8).mean


@cache
def demonstrations(discrete, paid=1.0, hidden=False):
    rule = follow_discretely if discrete else follow
    return canter.record(rule, partial(Follow, discrete, paid, hidden), steps=100)


@cache
def clone(discrete):
    return canter.train(small("bc"), data=demonstrations(discrete), steps=150, **EAGER).policy


def steps_for(name):
    return 1500 if small(name).family == "on_policy" else 300


@pytest.mark.parametrize(
    "name", some_quick("ppo", of=["ppo", "a2c", "trpo", "sac", "td3", "discretesac"])
)
def test_a_clone_stays_as_it_is_while_a_fresh_critic_learns_its_value(name):
    discrete, seen, values = is_discrete(name), {}, {}

    class Watch:
        def on_round(self, context):
            seen[context.step] = copy.deepcopy(context.learner.policy.state_dict())
            values[context.step] = context.learner.value({"cue": [1], "side": [1]})

    settings = {
        "init": clone(discrete),
        "critic_warm_up": 512,
        "steps": 640,
        "callbacks": [Watch()],
    }
    run = canter.train(small(name, gamma=0), partial(Follow, discrete), **settings, **EAGER)
    first = seen[min(seen)]
    torch.testing.assert_close(seen[512], first, rtol=0, atol=0)
    assert any(not x.equal(first[key]) for key, x in seen[640].items() if "body" in key)
    assert abs(values[512] - 0.8) < abs(values[min(values)] - 0.8) - 0.05
    assert score(run.policy, discrete=discrete) > 3


def test_the_start_is_gentle_by_default_and_only_where_critics_are_fresh(tmp_path):
    def stored(algorithm, init, name):
        again = partial(canter.train, algorithm, Follow, init=init, steps=100, **EAGER)
        again(out=tmp_path / name)
        run = again(out=tmp_path / name, if_exists="resume")
        return run, run._continuation.config

    sac = canter.SAC(hidden=(16,), learning_starts=90)
    run, config = stored(sac, clone(False), "first")
    assert (config.critic_warm_up, config.imitation_steps) == (20, 100)
    assert (config.algorithm.random_steps, config.algorithm.initial_entropy_coef) == (0, 0.05)
    for name, init in ("run", run), ("folder", run.path):
        config = stored(sac, init, name)[1]
        assert (config.critic_warm_up, config.imitation_steps) == (None, None)
    own = canter.SAC(hidden=(16,), learning_starts=90, random_steps=7)
    assert stored(own, run.policy, "policy")[1].algorithm.random_steps == 7


@pytest.mark.parametrize("name", some_quick("ppo", of=["ppo", "dqn", "sac"]))
def test_the_first_policy_holds_until_imitation_has_faded(name):
    """The env now pays for the opposite."""
    discrete, steps = is_discrete(name), 2 * steps_for(name)
    env, own = partial(Follow, discrete, -1.0), {} if name == "ppo" else {"random_steps": 0}
    train = partial(
        canter.train, small(name, gamma=0, **own), env, init=clone(discrete), steps=steps, **EAGER
    )
    assert score(train(imitation=30, imitation_steps=10**9).policy, discrete=discrete) > 3
    run = train(imitation_steps=steps // 2)
    assert run.metrics["policy/anchor_faded"][-1][1] == 1
    assert name != "ppo" or score(run.policy, discrete=discrete) < 0


@pytest.mark.parametrize("name", some_quick("ppo", "dqn", of=[x for x in ONLINE if x != "trpo"]))
def test_every_algorithm_learns_from_a_teacher_with_no_reward(name):
    discrete = is_discrete(name)
    given = {"teacher": follow_discretely if discrete else follow, **STEADY}
    run = canter.train(
        small(name), partial(Follow, discrete, 0.0), **given, steps=steps_for(name), **EAGER
    )
    assert score(run.policy, discrete=discrete) > 2.5


@pytest.mark.parametrize("name", ["bc", pytest.param("ppo", marks=SLOW)])
def test_a_recurrent_student_learns_what_its_teacher_is_shown(name):
    seeing = small("bc", actor_keys=["side"])
    teacher = canter.train(seeing, data=demonstrations(False), steps=150, **EAGER)
    for memory, is_learned in ("gru", True), (None, False):
        student = small(name, memory=memory, actor_keys=["cue"], lr=1e-2)
        env, given = partial(Follow, paid=0.0, hidden=True), {"teacher": teacher, **STEADY}
        run = canter.train(student, env, **given, steps=300 if name == "bc" else 2000, **EAGER)
        assert (score(run.policy, hidden=True) > 3) == is_learned


def test_dagger_takes_data_of_observations_and_actions_alone():
    """The teacher is right in the env, and only the data shows the side 0."""
    obs = dict.fromkeys(("cue", "side"), np.zeros((9, 1), np.float32))
    data = canter.Dataset.from_arrays(obs, np.full((9, 1), 2.5), spec=demonstrations(False).spec)
    run = canter.train(small("bc", lr=2e-2), Follow, teacher=follow, data=data, steps=600, **EAGER)
    assert score(run.policy) > 3.5 and run.policy.act({"cue": [0], "side": [0]})[0] < 2.7


@pytest.mark.parametrize("given", [{"frame_stack": 3}, {"rewards": [canter.DIAYN()]}])
@pytest.mark.parametrize(
    "space", [spaces.Box(0, 99, (2,)), spaces.Box(0, 255, (3, 8, 9), np.uint8)]
)
def test_a_teacher_sees_the_observation_as_the_env_gave_it(space, given, notices):
    shown, seen = np.arange(np.prod(space.shape), dtype=space.dtype).reshape(space.shape), []
    env = Bandit(spaces.Discrete(2), lambda *_: 0, space, [shown])

    def counting(obs):
        seen.append(obs)
        return int(len(seen) > 1)

    canter.train(small("ppo"), env, teacher=counting, steps=8, **given, **EAGER)
    np.testing.assert_equal(seen, [shown] * 9)
    assert any("keeps state" in line for line in notices)
    plain = canter.train(small("ppo"), env, steps=8, **EAGER)
    assert canter.train(small("ppo"), env, teacher=plain, steps=8, **given, **EAGER).metrics[
        "loss/teacher"
    ]


def test_a_game_starts_from_one_agents_policy_with_no_warm_up(notices):
    first = canter.train(small("ppo"), "set_envs:Twins", steps=8, **EAGER).policy["twin_0"]
    run = canter.train(small("ppo"), "set_envs:Twins", init=first, steps=64, **EAGER)
    assert run.status == "finished" and any("no warm-up" in line for line in notices)


def test_auto_goes_online_from_a_clone_and_its_data():
    run = canter.train(
        "auto", Follow, init=clone(False), data=demonstrations(False), steps=12, **EAGER
    )
    assert run.learner.options.family == "off_policy"


def test_a_recurrent_teacher_remembers_each_envs_episode():
    data = demonstrations(False, 1.0, True)
    teacher = canter.train(
        small("bc", memory="gru", actor_keys=["cue"], lr=1e-2), data=data, steps=200, **EAGER
    )
    env = partial(Follow, hidden=True)
    run = canter.train(
        small("bc", actor_keys=["side"]), env, teacher=teacher, n_envs=3, steps=300, **EAGER
    )
    assert score(run.policy) > 3.5


@pytest.mark.parametrize("name", some_quick("ppo", of=["ppo", "a2c", "reinforce", "pqn"]))
@pytest.mark.parametrize("memory", [None, pytest.param("gru", marks=SLOW)])
def test_on_policy_data_is_cloned_with_no_reward(name, memory):
    hidden, keys = bool(memory), "critic_keys" if name == "pqn" else "actor_keys"
    options = small(name, memory=memory, lr=1e-2, **{keys: ["cue"]})
    given = {"data": demonstrations(True, 0.0, hidden), **STEADY, "steps": 3000}
    run = canter.train(options, partial(Follow, True, 0.0, hidden), **given, **EAGER)
    assert score(run.policy, discrete=True, hidden=hidden) == 4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"prioritized": True, "n_step": 2},
        {"memory": "gru", "memory_inputs": "reward", "n_step": 2},
    ],
)
def test_data_keeps_its_share_of_each_batch_after_the_replay_has_gone_round(changes, monkeypatch):
    """Its rewards are all 7, and the env's are 0."""
    batches, draw = [], Sampler.draw

    def spy(sampler, replay):
        drawn = draw(sampler, replay)
        batches.append(gathered(drawn))
        return drawn

    monkeypatch.setattr(Sampler, "draw", spy)
    options, env = small("dqn", buffer_size=20, gamma=0, **changes), partial(Follow, True, 0.0)
    canter.train(options, env, data=demonstrations(True, 7.0), data_share=0.25, steps=90, **EAGER)
    for batch in batches:
        assert sorted(batch.reward.tolist()) == [0] * 24 + [7] * 8
        if window := batch.window:
            trained = slice(window.burn_in * 8, window.burn_in * 8 + 32)
            assert window.reward[trained].equal(batch.reward)
            assert window.obs[1][trained].equal(batch.obs[1])
            assert (window.last % 8).equal(torch.arange(32) % 8)
    assert len(batches) == 26


def test_with_no_share_data_only_starts_the_replay_off():
    given = {"data": demonstrations(True), "steps": 70, **EAGER}
    with pytest.raises(UsageError, match="Raise buffer_size"):
        canter.train(small("dqn", buffer_size=20), partial(Follow, True), data_share=0, **given)


def test_a_resumed_run_needs_neither_its_init_nor_its_data_again(tmp_path):
    given = {"init": clone(False), "data": demonstrations(False), "critic_warm_up": 80}
    train = partial(canter.train, small("sac"), "signal_envs:Follow", steps=200, **given, **EAGER)
    whole = train()
    train(out=tmp_path, callbacks=[StopAt(72)])
    canter.resume(tmp_path, callbacks=[StopAt(110)])
    assert_same_bits(
        whole.learner, canter.resume(tmp_path, callbacks=[]).learner, "it and a whole run"
    )


def test_what_cannot_teach_is_refused_with_the_remedy():
    masked = Bandit(spaces.Discrete(2), lambda *_: 0)
    masked.action_masks = lambda: [True, False]
    for algorithm, env, given, remedy in [
        (small("trpo"), Follow, {"teacher": follow}, "clone and pass init"),
        (small("iql"), Follow, {"teacher": follow, "data": demonstrations(False)}, "Use BC, PPO"),
        (small("ppo"), Follow, {"teacher": "random"}, "or a function"),
        (small("ppo"), Follow, {"teacher": lambda obs: obs["speed"]}, "teacher raised KeyError"),
        (small("ppo"), "Pendulum-v1", {"teacher": clone(False)}, "hide them with actor_keys"),
        (small("ppo"), partial(Follow, True), {"teacher": clone(False)}, "teacher does not fit"),
        (small("ppo"), masked, {"teacher": lambda obs: 1}, "is masked"),
        (small("ppo"), Follow, {"critic_warm_up": 9}, "Pass init"),
        (small("ppo"), "games:TwoStep", {"teacher": follow}, "in a game, teacher"),
    ]:
        with pytest.raises(UsageError, match=remedy):
            canter.train(algorithm, env, steps=64, **given, **EAGER)
