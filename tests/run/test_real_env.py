"""One real system takes the steps that were asked for, and no others."""

import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from probes import small

import canter
from canter.core.errors import UsageError

QUIET = {"progress": False, "compile": False}
CALLS = []


class Rig(gym.Env):
    """Nothing would stop a copy of it, so it says what it is."""

    metadata = {"real_system": True}
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        CALLS.append("made")

    def __setstate__(self, state):
        CALLS.append("copied")

    def reset(self, *, seed=None, options=None):
        CALLS.append("reset")
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        CALLS.append("step")
        self.t += 1
        return np.float32([self.t]), float(action[0]), False, self.t == 7, {"cost": 1}

    def close(self):
        CALLS.append("closed")


class Connected(Rig):
    metadata = {}

    def __init__(self):
        super().__init__()
        self.port = threading.Lock()


class Refusing(Rig):
    metadata = {}

    def __deepcopy__(self, memo):
        raise TypeError("there is one robot")


@pytest.fixture(autouse=True)
def _forget_calls():
    CALLS.clear()


def counts():
    return {name: CALLS.count(name) for name in CALLS}


@pytest.mark.parametrize("name", ["sac", "ppo"])
@pytest.mark.parametrize("kind", [Rig, Connected, Refusing])
def test_an_instance_takes_exactly_the_steps(kind, name, caplog):
    run = canter.train(small(name), kind(), steps=53, step_keys=["cost"], **QUIET)
    assert counts() == {"made": 1, "reset": 1 + 53 // 7, "step": 53}
    assert run.steps == 53 and run.score is None and "not evaluated" in caplog.text


@pytest.mark.parametrize("algorithm", ["ppo", "auto"])
def test_a_factory_is_called_once(algorithm):
    canter.train(algorithm, Rig, steps=20, **QUIET)
    assert counts() | {"reset": 0} == {"made": 1, "reset": 0, "step": 20, "closed": 1}


@pytest.mark.parametrize("kind", [Rig, Connected])
def test_a_resumed_run_replays_nothing(kind, tmp_path, caplog):
    canter.train(small("sac"), kind(), steps=25, out=tmp_path, **QUIET)
    run = canter.resume(tmp_path, env=kind(), steps=40)
    assert counts()["step"] == run.steps == 40 and "takes no step twice" in caplog.text


def test_a_real_eval_env_plays_its_episodes_and_no_others():
    class Simulated(Rig):
        metadata = {}

        def step(self, action):
            return np.zeros(1, np.float32), 0.0, False, True, {}

    settings = {"steps": 16, "eval_every": 0, "eval_episodes": 3, **QUIET}
    canter.train(small("ppo"), Simulated, eval_env=Rig(), **settings)
    assert counts()["step"] == 3 * 7


def test_it_is_evaluated_where_it_trains_if_that_is_asked():
    settings = {"steps": 20, "eval_every": 10, "eval_episodes": 1, **QUIET}
    run = canter.train(small("sac"), rig := Rig(), eval_env=rig, **settings)
    finals = 1 + (run.best_score.step != 20)
    assert counts()["step"] == 20 + 7 * (3 + finals) and counts()["made"] == 1
    assert [value for _, value in run.metrics["train/length"]] == [7, 7]


def test_evaluate_record_and_check_play_only_what_they_say():
    assert canter.evaluate(lambda obs: [0.5], Rig, 2).returns.tolist() == [3.5, 3.5]
    assert len(canter.record(lambda obs: [0.5], Rig, steps=10)) == 10
    assert canter.check_env(Rig).ok
    assert counts() | {"reset": 0} == {"made": 3, "reset": 0, "step": 14 + 10, "closed": 3}


def test_auto_gives_it_one_env_at_any_budget():
    class Stop:
        def on_start(self, context):
            context.stop()

    assert (
        canter.train("auto", Rig, steps=10**7, callbacks=[Stop()], **QUIET).policy.spec.n_envs == 1
    )


class Mark(gym.Wrapper):
    metadata = {"real_system": True}


class Vendors(Rig):
    metadata = {}


@pytest.mark.parametrize("wrapper", [Mark, lambda env: Mark(env)])
@pytest.mark.parametrize("is_made", [True, False])
def test_the_mark_may_come_in_wrappers(wrapper, is_made):
    env = Vendors() if is_made else Vendors
    run = canter.train(small("ppo"), env, wrappers=[wrapper], steps=20, **QUIET)
    assert counts()["step"] == 20 and counts()["made"] == 1
    assert canter.check_env(env, wrappers=[wrapper]).ok
    canter.evaluate(run.policy, env, 2, wrappers=[wrapper])
    assert counts()["step"] == 20 + 14 and (not is_made or env.t == 7)
    assert wrapper is not Mark or "copied" not in CALLS


def test_one_that_canter_made_is_closed_after_each_use():
    policy = canter.train(small("ppo"), Rig, steps=8, **QUIET).policy
    for episodes in (1, 2, 11):
        canter.evaluate(policy, Rig, episodes)
        assert counts()["made"] == counts()["closed"]
    with pytest.raises(UsageError):
        canter.train(small("ppo"), Rig, wrappers=[lambda env: None], **QUIET)
    assert counts()["made"] == counts()["closed"] == 5


def test_it_cannot_be_several_envs():
    for env in (Rig, Rig(), Connected()):
        with pytest.raises(UsageError, match="cannot be copied"):
            canter.train(small("ppo"), env, n_envs=2, **QUIET)
    assert "step" not in CALLS


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"workers": 1}, {"overlap": True}])
def test_it_stays_in_one_process(setting):
    with pytest.raises(UsageError, match="stays in one process"):
        canter.train(small("ppo"), partial(Rig), n_envs=1, **setting, **QUIET)
