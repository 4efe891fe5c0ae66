import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import Echo, Walk, stored, trace
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.core.errors import UsageError
from canter.core.spaces import Space
from canter.envs import EnvSource, EpisodeRunner, make_envs, to_gymnasium, to_space

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
full_shapes = shapes.filter(len)
starts = st.integers(-5, 10)
dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int64])
leaves = st.one_of(
    st.builds(lambda low, s, d: spaces.Box(low, low + 4, s, d), st.integers(0, 9), shapes, dtypes),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), starts),
    st.builds(
        lambda s, start: spaces.MultiDiscrete(np.full(s, 3), start=np.full(s, start)),
        full_shapes,
        starts,
    ),
    full_shapes.map(lambda shape: spaces.MultiBinary(shape if len(shape) > 1 else shape[0])),
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(
            lambda parts: spaces.Dict(list(parts.items()))
        )
    ),
    max_leaves=5,
)


def check_echo(space, **options):
    with make_envs(lambda: Echo(space), 2, **options) as envs:
        assert envs.spec.obs == envs.spec.action == to_space(space)
        for row in trace(envs, 4):
            assert row["next_obs"] == row["action"]
        for batch, leaf in zip(envs.obs, envs.spec.obs.leaves, strict=True):
            assert (batch.shape, batch.dtype) == ((2, *leaf.shape), leaf.dtype)
        with make_envs(lambda: Echo(space), 2, workers=0) as fresh:
            assert fresh.load_state_dict(stored(envs.state_dict())) == []
            assert trace(fresh, 3) == trace(envs, 3)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(trees)
def test_any_space_round_trips_steps_and_replays(space):
    ours = to_space(space)
    assert to_gymnasium(Space.from_json(stored(ours.to_json()))) == space
    assert to_space(to_gymnasium(ours)) == ours
    check_echo(space, workers=0)


NESTED = spaces.Dict(
    outer=spaces.Dict(inner=spaces.Tuple([spaces.Discrete(3, start=10), spaces.Box(2, 6, ())])),
    bits=spaces.MultiBinary((2, 3)),
    picks=spaces.MultiDiscrete([[2], [2]]),
    wide=spaces.Box(0, 100, (5, 3), np.float64),
    image=spaces.Box(0, 255, (40, 48, 3), np.uint8),
)


def test_every_kind_of_leaf_crosses_to_workers():
    check_echo(NESTED, workers=2)


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_every_kind_of_leaf_crosses_to_a_vector_env(mode):
    space = spaces.Dict({**NESTED, "outer": spaces.Tuple([spaces.Discrete(3, start=10)])})
    ready = gym.vector.SyncVectorEnv([lambda: Echo(space)] * 2, autoreset_mode=mode)
    with make_envs(ready) as envs, make_envs(lambda: Echo(space), 2, workers=0) as reference:
        assert trace(envs, 7) == trace(reference, 7)


def test_actions_are_clipped_in_the_spaces_own_dtype():
    space = spaces.Box(-0.1, 0.1, (1,), np.float64)
    assert not space.contains(np.float32([0.1]).astype(np.float64))
    with make_envs(Echo(space)) as envs:
        assert envs.step((np.float32([[0.1]]),)).action[0].tolist() == [[0.1]]


def test_extreme_bounds_survive():
    limits = np.iinfo(np.int64)
    for space in (
        spaces.Box(limits.min, limits.max, (2,), np.int64),
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(0, 1, (2,), bool),
    ):
        assert to_gymnasium(to_space(space)) == space


@pytest.mark.parametrize(
    ("space", "remedy"),
    [
        (spaces.Text(5), "Encode the text"),
        (spaces.Graph(spaces.Discrete(2), None), "Pad the nodes"),
        (spaces.Sequence(spaces.Discrete(2)), "Pad it"),
        (spaces.OneOf([spaces.Discrete(2)]), "Discrete selector"),
        (spaces.Dict(), "Remove or fill"),
    ],
)
def test_unsupported_spaces_are_refused_with_the_remedy(space, remedy):
    source = EnvSource(lambda: Echo(spaces.Dict(part=space)))
    for make in (make_envs, lambda env: EpisodeRunner(env, 1)):
        with pytest.raises(UsageError, match=rf"_space\['part'\] is .*{remedy}"):
            make(source)


def test_frames_are_marked_only_while_the_stack_slides():
    def stack(env):
        return gym.wrappers.FrameStackObservation(env, 4)

    def frames(*wrappers):
        with make_envs(Walk, wrappers=wrappers) as envs:
            return envs.spec.obs.frames

    assert frames() == 1
    assert frames(stack) == 4
    assert frames(stack, lambda env: gym.wrappers.ClipReward(env, -1, 1)) == 4
    assert frames(stack, lambda env: gym.wrappers.MaxAndSkipObservation(env, 2)) == 1
    assert frames(stack, gym.wrappers.NormalizeObservation) == 1
