import itertools
import pickle
import subprocess
import sys

import cloudpickle
import gymnasium as gym
import pytest
from envs_zoo import Locked, Walk, trace

from canter.core.errors import EnvError, UsageError
from canter.core.seeds import TRAINING_SEEDS, episode_seed
from canter.envs import EnvSource, make_envs


def test_every_way_to_name_an_env_gives_the_same_steps():
    gym.register("SourcesWalk-v2", Walk, kwargs={"length": None})
    ways = [
        EnvSource("SourcesWalk-v2"),
        EnvSource("SourcesWalk"),
        EnvSource("envs_zoo:SourcesWalk-v2"),
        EnvSource("envs_zoo:Walk", {"length": None}),
        EnvSource(Walk, {"length": None}, ["gymnasium.wrappers:RecordEpisodeStatistics"]),
        EnvSource(lambda: Walk(None)),
        EnvSource(Walk(None)),
    ]
    del gym.registry["SourcesWalk-v2"]
    traces = []
    for source in ways:
        assert (source.repeatable, source.fixed_n_envs) == (True, None)
        with make_envs(pickle.loads(cloudpickle.dumps(source)), 2) as envs:
            traces.append(trace(envs, 6))
    assert all(each == traces[0] for each in traces)
    assert [source.name for source in ways[-3:]] == ["Walk", "<lambda>", "Walk"]


def test_an_instance_is_stepped_but_copied_first_and_never_closed():
    class Closing(Walk):
        def close(self):
            closed.append(self)

    closed, env = [], Closing()
    source = EnvSource(env, wrappers=[gym.wrappers.RecordEpisodeStatistics])
    with make_envs(source, 2) as envs:
        trace(envs, 4)
    assert (env.real_steps, source.make().unwrapped.real_steps) == (4, 0)
    assert len(closed) == 1 and closed[0] is not env


def test_an_instance_that_cannot_be_copied_is_one_env():
    source = EnvSource(Locked())
    assert (source.repeatable, source.fixed_n_envs) == (False, 1)
    with make_envs(source, _default_n_envs=8) as envs:
        assert envs.spec.n_envs == 1
    with pytest.raises(UsageError, match="cannot be copied. Pass a function"):
        make_envs(source, 2)
    with pytest.raises(UsageError, match="cannot be sent.*workers=0"):
        make_envs(source, workers=1)


SHARED = Walk()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Cartpole-v1", {}, "unknown env 'Cartpole-v1'. Did you mean 'CartPole-v1'"),
        ("CartPole-v9", {}, "Did you mean 'CartPole-v"),
        ("envs_zoo:Wolk", {}, "Did you mean 'Walk'"),
        ("no_such_package:Thing-v0", {}, "cannot import 'no_such_package'"),
        ("CartPole-v1", {"env_kwargs": {"mass": 2}}, "unexpected keyword argument 'mass'"),
        (Walk(), {"env_kwargs": {"length": 2}}, "already made"),
        (lambda: None, {}, "returned is None, not an env"),
        (3, {}, "env is 3, not an env"),
        (Walk, {"wrappers": [lambda env: None]}, "the wrapper <lambda> returned is None"),
        (lambda: SHARED, {"n_envs": 2}, "the same env twice"),
        (Walk, {"n_envs": 0}, "n_envs is 0"),
        (Walk, {"workers": -1}, "workers is -1"),
        (Walk, {"seed": -1}, "seed is -1"),
        (Walk, {"env_seeding": "consecutiv"}, "Did you mean 'consecutive'"),
    ],
)
def test_mistakes_are_refused_in_one_line(env, options, message):
    with pytest.raises(UsageError, match=message) as info:
        make_envs(env, **options)
    assert "\n" not in str(info.value)


def test_a_factory_that_raises_or_varies_its_spaces():
    with pytest.raises(EnvError, match="making <lambda> raised ZeroDivisionError"):
        make_envs(lambda: 1 / 0)
    names = itertools.cycle(["CartPole-v1", "Acrobot-v1"])
    with pytest.raises(UsageError, match="env 1, .*must have the same spaces"):
        make_envs(lambda: gym.make(next(names)), 2, workers=0)


@pytest.mark.parametrize(
    ("mode", "seeds", "used"),
    [
        (
            "independent",
            [episode_seed(5, env, k) for k in range(2) for env in range(2)],
            [TRAINING_SEEDS[0]],
        ),
        ("consecutive", [5, 6, None, None], [5, 6]),
        ("repeat", [5, 5, None, None], [5]),
    ],
)
def test_seeding_modes(mode, seeds, used):
    with make_envs(Walk, 2, seed=5, env_seeding=mode) as envs:
        rows = trace(envs, 6)
        assert envs.seeds_used([4, 5, 6, 7, TRAINING_SEEDS[0]]) == used
    assert [episode.seed for row in rows for episode in row["episodes"]] == seeds
    by_hand = Walk()
    starts = [by_hand.reset(seed=seed)[0].tolist() for seed in seeds[1::2]]
    assert [rows[0]["obs"][0][1], rows[3]["obs"][0][1]] == starts


def test_envs_load_without_pytorch_and_name_a_missing_extra():
    script = """
import sys
sys.modules["mujoco"] = sys.modules["ale_py"] = sys.modules["minatar"] = None
from canter.envs import make_envs
make_envs("CartPole-v1", 2).close()
assert "torch" not in sys.modules
for name in ("Hopper-v5", "ALE/Pong-v5", "MinAtar/Breakout-v1", "Hoper-v5"):
    try:
        make_envs(name)
    except ValueError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    expected = ["[mujoco]", "[atari]", "[minatar]", "Did you mean 'Hopper-v5'"]
    assert all(part in line for part, line in zip(expected, lines, strict=True))
