"""What hastily written envs return, and do with what they are given."""

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import Echo, Fragile, Masked, Spoiled, Walk, stored, trace
from gymnasium import spaces

from canter.core.errors import DivergedError, EnvError, UsageError
from canter.core.spaces import Space
from canter.envs import make_envs
from canter.envs.faults import Fault
from canter.envs.values import ObservationGuard


def first_step(**replaced):
    with make_envs(lambda: Spoiled(at=1, **replaced), info_keys=["distance"]) as envs:
        return trace(envs, 1)[0]


@pytest.mark.parametrize(
    "obs", [[1, 2, 3], (1.0, 2.0, 3.0), np.float64([1, 2, 3]), np.int64([[1, 2, 3]])]
)
def test_observations_are_converted_where_nothing_is_lost(obs):
    assert first_step(obs=obs)["next_obs"] == [[[1, 2, 3]]]


@pytest.mark.parametrize("reward", [2, np.int8(2), np.float32(2), np.array([2.0]), [2.0]])
def test_any_single_number_is_a_reward(reward):
    assert first_step(reward=reward)["reward"] == [2.0]


def test_loose_flags_and_a_missing_info_are_accepted():
    row = first_step(terminated=1, truncated=None, info=None)
    assert (row["terminated"], row["truncated"], row["episodes"][0].info) == ([True], [False], {})
    assert first_step(terminated=0, truncated=np.array([True]))["truncated"] == [True]


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"obs": 1.0}, r"observation has shape \(\), but its space says \(3,\)"),
        ({"obs": np.float32([1])}, r"observation has shape \(1,\)"),
        ({"obs": None}, "observation is None"),
        ({"obs": [1, [2, 3], 4]}, "observation is"),
        ({"obs": np.array([1e300, 0, 0])}, "observation holds inf"),
        ({"obs": np.float32([0, 0, np.nan]), "truncated": True}, "observation holds NaN"),
        ({"reward": None}, "reward is None"),
        ({"reward": "1"}, "reward is '1'"),
        ({"reward": np.ones(2)}, "Return one number"),
        ({"reward": -np.inf}, "reward holds -inf"),
        ({"terminated": None}, "terminated is None"),
        ({"truncated": {}}, "truncated is {}"),
        ({"terminated": True, "info": {"distance": "far"}}, r"info\['distance'\] is 'far'"),
    ],
)
def test_unusable_values_are_named(replaced, message):
    with pytest.raises(EnvError, match=f"env 0, step 1 .*{message}"):
        first_step(**replaced)


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (spaces.Discrete(3, start=10), 0, r"holds 0, outside Discrete\(3, start=10\)"),
        (spaces.Discrete(3), 1.5, "holds 1.5"),
        (spaces.MultiDiscrete([2, 5]), [2, 2], "holds 2, outside"),
        (spaces.Box(0, 255, (1,), np.uint8), [300], "uint8 cannot hold"),
        (spaces.Box(0, 255, (1,), np.uint8), [np.nan], "holds nan"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"shape \(3, 2\)"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, "lacks the key 'a'"),
        (spaces.Dict(a=spaces.Box(0, 1, ())), {"a": np.nan}, r"observation\['a'\] holds NaN"),
    ],
)
def test_observations_that_do_not_fit_their_space(space, obs, message):
    env = gym.wrappers.TransformObservation(Echo(space), lambda _: obs, space)
    with pytest.raises(EnvError, match=f"env 0, at its first reset: .*{message}"):
        make_envs(env)


def test_an_env_may_change_and_keep_its_action():
    class Grabby(Echo):
        def step(self, action):
            result = super().step(action.copy())
            action *= 2
            kept.append(action)
            return result

    kept = []
    with make_envs(Grabby(spaces.Box(0, 1, (1,)))) as envs:
        for value in (0.25, 0.5):
            action = np.float32([[value]])
            assert envs.step((action,)).action[0] == action == value
        assert np.ravel(kept).tolist() == [0.5, 1.0]
        assert envs.load_state_dict(stored(envs.state_dict())) == []
        with pytest.raises(DivergedError, match="action for env 0 holds nan"):
            envs.step((np.float32([[np.nan]]),))


def test_an_exception_is_chained_and_names_the_env():
    with (
        make_envs(lambda: Fragile("raise"), 2, workers=0) as envs,
        pytest.raises(EnvError, match=r"env 1, step 1 .*ZeroDivisionError: the arm broke") as info,
    ):
        envs.step((np.array([10, 12]),))
    assert isinstance(info.value.__cause__, ZeroDivisionError)


def test_the_old_api_is_refused_with_the_remedy():
    class OldStep(Walk):
        def step(self, action):
            return self.observe(), 0.0, False, {}

    class OldReset(Walk):
        def reset(self):
            return np.zeros(3)

    with pytest.raises(UsageError, match="with no info, as in the old gym API.*shimmy"):
        make_envs(OldReset)
    for env in (OldStep(), gym.wrappers.TimeLimit(OldStep(), 5)):
        with make_envs(env) as envs, pytest.raises(UsageError, match="4 values.*shimmy"):
            trace(envs, 1)


def test_a_reset_without_a_seed_is_seeded_from_outside():
    class Seedless(Walk):
        def reset(self):
            return super().reset()

    with make_envs(Seedless) as envs, make_envs(Walk) as reference:
        assert trace(envs, 7) == trace(reference, 7)
    with pytest.raises(UsageError, match=r"Define it as reset\(self, \*, seed=None"):
        make_envs(gym.wrappers.TimeLimit(Seedless(), 5))


def with_mask(space, mask):
    env = Echo(space)
    env.action_masks = lambda: mask
    return make_envs(gym.wrappers.TimeLimit(env, 9))


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (spaces.MultiDiscrete([2, 3]), [1, 0, 0, 1, 1], [1, 0, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), (np.int8([1, 0]), np.int8([0, 1, 1])), [1, 0, 0, 1, 1]),
        (spaces.MultiBinary(2), [[True, False], [True, True]], [1, 0, 1, 1]),
        (spaces.Dict(a=spaces.Box(0, 1), b=spaces.Discrete(2)), {"b": [0, 1]}, [0, 1]),
        (spaces.Discrete(1400), np.arange(1400) == 1399, [0] * 1399 + [1]),
    ],
)
def test_masks_become_flat(space, mask, flat):
    with with_mask(space, mask) as envs:
        assert envs.mask.dtype == bool and envs.mask.tolist() == [flat]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 0, 0, 0], "no legal action"),
        ([1], "has 1 entries, but .* needs 5"),
        (None, "mask is None"),
        ([0, -np.inf, 0, 0, 0], "Use 1 for legal"),
    ],
)
def test_bad_masks_are_refused(mask, message):
    with pytest.raises(EnvError, match=message):
        with_mask(spaces.MultiDiscrete([2, 3]), mask)


def test_a_call_that_changes_what_is_legal_changes_the_mask():
    with make_envs(lambda: Masked("method", 5)) as envs:
        envs.set_attr("t", 2)
        assert envs.mask.tolist() == [[False, False, True]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("size", [3, 200])
def test_exactly_the_floats_that_are_not_finite_are_refused(dtype, size):
    guard, limits = ObservationGuard(Space("box", (size,), dtype.__name__)), np.finfo(dtype)
    batch = np.random.default_rng(0).standard_normal((2, size)).astype(dtype)
    for value in (limits.max, limits.min, limits.smallest_subnormal, -0.0):
        batch[1, -1] = value
        guard.check((batch,))
    for value in (np.inf, -np.inf, np.nan, -np.nan):
        batch[1, -1] = value
        with pytest.raises(Fault, match="not finite"):
            guard.check((batch,))


def test_the_time_limit_is_gymnasiums_also_where_it_is_changed():
    alone = gym.make("Pendulum-v1", max_episode_steps=3)
    with make_envs("Pendulum-v1", env_kwargs={"max_episode_steps": 3}) as envs:
        alone.reset(seed=0)
        for step in range(14):
            if step == 4:
                envs.set_attr("_max_episode_steps", 5)
                alone.set_wrapper_attr("_max_episode_steps", 5)
            truncated = alone.step(np.float32([0]))[3]
            assert envs.step((np.float32([[0]]),)).truncated.tolist() == [truncated]
            if truncated:
                alone.reset()
            assert envs.call("_elapsed_steps") == [alone.get_wrapper_attr("_elapsed_steps")]
