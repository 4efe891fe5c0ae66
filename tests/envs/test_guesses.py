"""What an env does not declare is found out, or asked for."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from drifting import Simulator
from envs_zoo import Masked, Spoiled, Walk, stored, trace
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from probes import QUIET, BySeed, small

import canter
from canter.envs import make_envs

DISABLED = AutoresetMode.DISABLED


def episodes(rows):
    return [episode for row in rows for episode in row["episodes"]]


@pytest.mark.parametrize("clock", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_undeclared_mode_is_found_where_episodes_are_equally_long(mode, clock):
    with make_envs(Simulator(3, mode, length=5, clock=clock)) as envs:
        played = episodes(trace(envs, 30))
    assert len(played) >= 15 and {(x.length, x.total_reward) for x in played} == {(5, 5)}


@pytest.mark.parametrize(
    ("mode", "rows_by"),
    [*((mode, None) for mode in AutoresetMode), (DISABLED, "env_idx"), (DISABLED, "reset_mask")],
)
def test_an_undeclared_mode_is_found_where_they_differ(mode, rows_by):
    with make_envs(Simulator(4, mode, rows_by)) as envs:
        rows = trace(envs, 40)
    assert len({episode.length for episode in episodes(rows)}) > 2
    for env in range(4):
        clock = 0
        for row in (row for row in rows if row["alive"] is None or row["alive"][env]):
            assert row["obs"][0][env][0] == clock and row["obs"][0][env][1] <= 4
            clock = 0 if row["terminated"][env] else clock + 1
    idles = any(row["alive"] for row in rows)
    assert idles == (mode is not AutoresetMode.SAME_STEP and not rows_by)


def test_a_mode_that_a_wrapper_wrote_into_the_class_is_not_believed():
    class Raw(Simulator, gym.Env):
        metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    with make_envs(Raw(2, DISABLED, "env_idx", length=5)) as envs:
        assert {episode.length for episode in episodes(trace(envs, 20))} == {5}


def test_a_mode_that_nothing_shows_is_asked_for():
    with pytest.raises(canter.UsageError, match=r"Set metadata\['autoreset_mode'\]"):
        make_envs(Simulator(4, clock=False))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_wrappers_keep_their_statistics_as_without_canter(mode):
    def make():
        lengths = [partial(Walk, length) for length in (20, 30, 50)]
        inner = vector.RecordEpisodeStatistics(SyncVectorEnv(lengths, autoreset_mode=mode))
        return vector.NormalizeReward(inner)

    alone, ours = make(), make()
    alone.reset(seed=0)
    for _ in range(900):
        alone.step(np.full(3, 10))
    with make_envs(ours) as envs, make_envs(make) as fresh:
        trace(envs, 880)
        assert set(ours.env.length_queue) == set(ours.env.return_queue) == {20, 30, 50}
        assert ours.return_rms.var**0.5 == pytest.approx(alone.return_rms.var**0.5, rel=0.05)
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        pairs = zip(trace(fresh, 30), trace(envs, 30), strict=True)
        assert all(a["reward"] == b["reward"] for a, b in pairs)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_list_of_infos_reads_as_a_dict_does(mode):
    def make():
        return SyncVectorEnv([partial(Masked, "info")] * 3, autoreset_mode=mode)

    with (
        make_envs(vector.DictInfoToList(make()), info_keys=["distance"]) as listed,
        make_envs(make, info_keys=["distance"]) as plain,
    ):
        assert trace(listed, 20) == trace(plain, 20)


def test_a_list_of_any_length_is_no_envs_own():
    class Logs(gym.vector.VectorWrapper):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], []

        def step(self, actions):
            return *super().step(actions)[:4], [{"is_success": True}]

    with make_envs(Logs(SyncVectorEnv([Walk] * 3))) as envs:
        assert {(x.length, len(x.info)) for x in episodes(trace(envs, 9))} == {(3, 0)}


BACK_ENDS = {
    "in process": lambda env: make_envs(env, 2, workers=0),
    "workers": lambda env: make_envs(env, 2, workers=1),
    "stacked": lambda env: make_envs(env, 2, workers=0, frame_stack=2),
    "vector": lambda env: make_envs(SyncVectorEnv([env] * 2)),
    "same step": lambda env: make_envs(
        gym.vector.VectorWrapper(SyncVectorEnv([env] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    ),
}


@pytest.mark.parametrize(
    ("name", "void"),
    [(name, np.full(3, np.nan)) for name in BACK_ENDS]
    + [(name, None) for name in BACK_ENDS if name != "vector"],  # Gymnasium cannot batch None
)
def test_a_terminated_step_needs_no_observation(name, void):
    with BACK_ENDS[name](partial(Spoiled, 3, 3, obs=void)) as envs:
        rows = trace(envs, 6)
    assert rows[2]["terminated"] == [True, True] and np.isfinite(rows[2]["next_obs"]).all()
    assert [episode.total_reward for episode in episodes(rows)] == [3] * 4


class Table(BySeed):
    """Returns what a pandas row of mixed columns gives, and nothing at its end."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def begin(self):
        return np.array([1, 2.5, True], object), {}

    def move(self, action):
        _, reward, over, *rest = super().move(action)
        return None if over else self.begin()[0], reward, over, *rest


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_table_of_objects_trains_and_is_scored(name):
    run = canter.train(small(name), Table, steps=72, **QUIET | {"eval_episodes": 2})
    assert run.status == "finished" and run.score.returns.tolist() == [1, 100]
    assert run.policy.act(np.array([1, 2.5, True], object)) in (0, 1)


def test_a_table_of_objects_passes_the_check():
    assert canter.check_env(Table).ok


def test_text_in_an_array_of_objects_is_still_refused():
    env = partial(Spoiled, 1, obs=np.array([1, "2", 3], object))
    with make_envs(env) as envs, pytest.raises(canter.EnvError, match="array of numbers"):
        trace(envs, 1)


@pytest.mark.parametrize("settings", [{}, {"eval_episodes": 0}, {"workers": 1}])
def test_a_mistyped_info_key_is_refused_early(settings):
    with pytest.raises(canter.UsageError, match="'distanse'.*Did you mean 'distance'") as error:
        canter.train(
            small("ppo"),
            Walk,
            steps=10**6,
            info_keys=["distanse"],
            compile=False,
            **QUIET | settings,
        )
    assert error.value.result.steps < 1000
    with pytest.raises(canter.UsageError, match="no episode has 'typo'"):
        canter.evaluate(lambda obs: 0, "CartPole-v1", info_keys=["typo"])


def test_a_key_that_only_success_gives_is_no_typo(notices):
    class Rare(Walk):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"time_to_goal": self.t} if self.total > 100 else {}

    run = canter.train(small("ppo"), Rare, steps=128, info_keys=["time_to_goal"], **QUIET)
    assert run.status == "finished" and "'time_to_goal'" in notices[0]
