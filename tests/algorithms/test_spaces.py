"""Each kind of space, learned by each algorithm whose maths allows it."""

import copy
import itertools
from functools import partial

import gymnasium as gym
import gymnasium.utils.env_checker
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import (
    CONTINUOUS,
    DISCRETE,
    OFF_POLICY,
    ONLINE,
    QUIET,
    Bandit,
    Chain,
    Masked,
    action_space,
    assert_same_bits,
    classic_env,
    learn,
    small,
)

import canter

ORIGIN = np.zeros(1, np.float32)


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Discrete(3, start=10), 12),
        (spaces.MultiDiscrete([3, 2], start=[10, -1]), [12, -1]),
        (spaces.MultiDiscrete([[2], [2]]), [[1], [0]]),
        (spaces.MultiBinary((2, 3)), [[1, 0, 1], [0, 0, 1]]),
    ],
    ids=str,
)
def test_discrete_actions(name, space, best):
    run = learn(
        name, lambda: Bandit(space, lambda _, action: np.mean(action == np.array(best))), 150
    )
    action = run.policy.act(ORIGIN)
    assert action.tolist() == best and space.contains(action)


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Box(2, 6, (1,)), 3.3),
        (spaces.Box(0, 100, (), np.float64), 70),
        (spaces.Box(-1, 1, (2, 3)), 0.4),
    ],
    ids=str,
)
def test_continuous_actions(name, space, best):
    taken, half = [], float((space.high - space.low).max()) / 2

    def pay(_, action):
        taken.append(action.flat[0])
        return -np.abs(action - best).mean() / half

    updates = 300 if name in OFF_POLICY else 150
    action = learn(
        name, lambda: Bandit(space, pay), updates, lr=canter.Linear(1e-2, 0), hidden=(32, 32)
    ).policy.act(ORIGIN)
    assert space.contains(action) and action.dtype == space.dtype
    assert np.abs(action - best).mean() < 0.15 * half
    assert min(taken) < space.high.max() - half < max(taken)


def test_tanh_bounds_ppo_too():
    env = Bandit(spaces.Box(2, 6, (1,)), lambda _, action: -abs(action[0] - 5.5))
    assert learn("ppo", env, action_bound="tanh").policy.act(ORIGIN) == pytest.approx(5.5, abs=0.2)


def test_sac_aims_at_minus_the_size_of_the_action():
    with canter.make_envs(Bandit(spaces.Box(-1, 1, (2, 3)), None)) as envs:
        assert canter.SAC().build(envs.spec).target_entropy == -6


@pytest.mark.parametrize("env", [None, Bandit(spaces.Box(0, 100, (1,)), lambda *_: 0)])
def test_cloning_gives_actions_in_the_envs_units(env):
    rng = np.random.default_rng(0)
    data = canter.Dataset.from_arrays(rng.normal(size=(500, 1)), rng.normal(70, 3, (500, 1)))
    assert learn("bc", env, 120, {"data": data}).policy.act(ORIGIN) == pytest.approx(70, abs=1.5)


def test_cloning_mixed_actions_from_nested_observations():
    side = np.random.default_rng(0).integers(2, size=300)
    obs = {"noise": np.zeros((300, 2)), "deep": (side,)}
    data = canter.Dataset.from_arrays(obs, {"gear": 2 * side, "push": side[:, None] - 0.5})
    policy = learn("bc", None, 120, {"data": data}).policy
    for value in (0, 1):
        action = policy.act({"noise": np.zeros(2), "deep": (value,)})
        assert (action["gear"], action["push"]) == (2 * value, pytest.approx(value - 0.5, abs=0.05))


@pytest.mark.parametrize("name", ["ppo", "reinforce"])
def test_unbounded_and_mixed_actions(name):
    space = spaces.Dict(gear=spaces.Discrete(3), push=spaces.Box(-np.inf, np.inf, (1,)))
    env = Bandit(space, lambda _, action: (action["gear"] == 1) - abs(action["push"][0] - 2))
    action = learn(name, env, 200).policy.act(ORIGIN)
    assert (action["gear"], action["push"]) == (1, pytest.approx(2, abs=0.3))


@pytest.mark.parametrize(
    ("name", "space", "remedy"),
    [
        ("sac", spaces.Box(-np.inf, np.inf, (1,)), "finite bounds"),
        ("td3", spaces.Box(0, np.inf, (1,)), "finite bounds"),
        ("sac", spaces.Discrete(2), "Use DQN or PPO"),
        ("td3", spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]), "Use SAC or PPO"),
        ("dqn", spaces.Box(-1, 1, (1,)), "Use SAC"),
        ("dqn", spaces.MultiBinary(40), "Use PPO"),
        ("ppo", spaces.Text(5), "Text"),
    ],
)
def test_an_algorithm_that_does_not_fit_refuses_before_the_first_step(
    name, space, remedy, tmp_path
):
    with pytest.raises(canter.UsageError, match=remedy):
        canter.train(
            name,
            lambda: Bandit(space, lambda *_: pytest.fail("stepped")),
            out=tmp_path / "run",
            workers=0,
        )
    assert not (tmp_path / "run").exists()


def nested(answer):
    return {"noise": np.float32([0.5]), "outer": {"inner": (1, np.float32([answer]))}}


UNIT = spaces.Box(-1, 1, (1,))
OBSERVATIONS = {
    "discrete": (spaces.Discrete(4), [1, 3]),
    "discrete from 10": (spaces.Discrete(3, start=10), [10, 12]),
    "multi-discrete": (
        spaces.MultiDiscrete([[2], [3]], start=[[5], [5]]),
        [np.array([[5], [6]]), np.array([[5], [7]])],
    ),
    "multi-binary": (spaces.MultiBinary((2, 3)), [np.eye(2, 3, k, np.int8) for k in (0, 1)]),
    "scalar": (spaces.Box(-1, 1, (), np.float64), [np.float64(-1), np.float64(1)]),
    "matrix": (spaces.Box(-1, 1, (5, 3)), [np.eye(5, 3, k, np.float32) for k in (0, 1)]),
    "nested": (
        spaces.Dict(noise=UNIT, outer=spaces.Dict(inner=spaces.Tuple([spaces.Discrete(2), UNIT]))),
        [nested(-1), nested(1)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_observations(name, kind):
    def pay(index, action):
        return float(action == index) if name in DISCRETE else -abs(action[0] - (index - 0.5))

    space, shown = OBSERVATIONS[kind]
    policy = learn(name, lambda: Bandit(action_space(name), pay, space, shown), 300).policy
    first, second = (np.ravel(policy.act(obs))[0] for obs in shown)
    assert second - first > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *itertools.product(ONLINE, [(8, 9, 3), (40, 48, 3)]),
        # The layout matters to the encoder, which all share, and to each kind of buffer.
        *itertools.product(["ppo", "dqn"], [(3, 40, 48), (4, 84, 84)]),
    ],
    ids=str,
)
def test_images(name, shape):
    """The critic learns which of two pictures pays, and the actor takes the env's layout."""
    corner = np.zeros(shape, np.uint8)
    corner[tuple(slice(size // 2 + 1) for size in shape)] = 255
    space, shown = spaces.Box(0, 255, shape, np.uint8), [corner, 255 - corner]
    options = {"buffer_size": 500, "batch_size": 8} if name in OFF_POLICY else {"rollout_steps": 16}
    env = Bandit(action_space(name), lambda index, _: index, space, shown)
    run = learn(name, env, 60, lr=canter.Linear(1e-3, 0), activation="elu", **options)
    assert [run.learner.value(obs) for obs in shown] == pytest.approx([0, 1], abs=0.3)
    assert action_space(name).contains(run.policy.act(corner))


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize("convention", ["method", "info", "obs"])
def test_masks_are_obeyed_everywhere(name, convention):
    """The env asserts that each action is legal: in warm-up, exploration and both evaluations."""
    scoring = {"eval_episodes": 4, "eval_every": 10**6}
    lr = canter.Linear(6e-2 if name == "reinforce" else 3e-2, 0)
    run = learn(name, lambda: Masked(convention), 80, scoring, lr=lr)
    env = Masked(convention)
    assert run.score.mean == 2
    canter.evaluate(run.policy, lambda: Masked(convention), 20, deterministic=False)
    obs, mask = env.view(0)[0], None if convention == "obs" else env.mask(0)
    assert run.policy.act(obs, mask=mask) == 700
    assert run.learner.value(obs, mask=mask) == pytest.approx(1.9, abs=0.25)
    if name != "dqn":
        assert max(entropy for _, entropy in run.metrics["policy/entropy"]) < np.log(3) + 1e-4


@pytest.mark.parametrize("name", DISCRETE)
def test_a_mask_over_several_choices(name):
    def make():
        env = Bandit(
            spaces.MultiDiscrete([3, 2]),
            lambda _, action: 1 / int(action[0] != 2 and action[1] == 0) + action[0],
        )
        env.action_masks = lambda: np.array([1, 1, 0, 1, 0], bool)
        return env

    assert learn(name, make, 50).policy.act(ORIGIN, mask=[1, 1, 0, 1, 0]).tolist() == [1, 0]


shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
discrete = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 3), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 3), min_size=1, max_size=2)),
    st.builds(spaces.MultiBinary, st.integers(1, 2)),
)


def boxes(*dtypes):
    return st.builds(
        spaces.Box, st.integers(0, 1), st.integers(2, 5), shapes, st.sampled_from(dtypes)
    )


def trees(leaves):
    def branches(inner):
        by_key = st.dictionaries(st.sampled_from(["a", "b.c", "0"]), inner, min_size=1, max_size=2)
        return by_key.map(spaces.Dict) | st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)

    return st.recursive(leaves, branches, max_leaves=3)


class Anything(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observation_space.sample(), 1.0, False, self.t == 4, {}


@pytest.mark.parametrize("name", ONLINE)
@settings(max_examples=12)
@given(data=st.data())
@pytest.mark.slow
def test_generated_spaces_train_save_and_act(name, data, tmp_path_factory):
    any_box = boxes(np.float16, np.float32, np.float64, np.uint8, np.uint16, np.int32, np.uint64)
    observations = data.draw(trees(any_box | discrete))
    continuous = boxes(np.float32, np.float64, np.int32)
    kinds = [
        leaves
        for leaves, names in ((continuous, CONTINUOUS), (discrete, DISCRETE))
        if name in names
    ]
    actions = data.draw(trees(st.one_of(kinds)))
    options, out = small(name, normalize_obs=True), tmp_path_factory.mktemp("run")
    quick = {**QUIET, "steps": 70, "eval_episodes": 1, "compile": "traced", "n_envs": 2}
    run = canter.train(
        options, lambda: Anything(copy.deepcopy(observations), actions), out=out, **quick
    )
    assert run.learner.engine.backend == "traced" and run.score.mean == 4
    obs = observations.sample()
    action = canter.load(out).act(obs)
    assert actions.contains(action)
    assert gym.utils.env_checker.data_equivalence(action, run.policy.act(obs), exact=True)


class ReusesItsArray(gym.ObservationWrapper):
    array = None

    def observation(self, obs):
        self.array = obs if self.array is None else self.array
        self.array[...] = obs
        return self.array


@pytest.mark.parametrize("name", ONLINE)
def test_an_env_that_reuses_its_array_gives_the_same_run(name):
    env = partial(gym.make, classic_env(name), max_episode_steps=7)
    runs = [learn(name, env, 16, {"wrappers": w}) for w in ([], [ReusesItsArray])]
    assert runs[0].learner.engine.updates
    assert_same_bits(runs[0].learner, runs[1].learner)


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize(("field", "position"), [("obs", 0), ("reward", 1)])
def test_nan_is_named_before_any_update_uses_it(name, field, position):
    class Spoiled(Chain):
        def move(self, action):
            result = list(super().move(action))
            result[position] = result[position] * np.nan if self.t == 50 else result[position]
            return tuple(result)

    with pytest.raises(canter.EnvError, match=rf"(?s)(?=.*env 0)(?=.*step 50)(?=.*{field})"):
        learn(name, lambda: Spoiled(action_space(name), 99))


class OnlyNextStep(gym.vector.VectorWrapper):
    """A vector env that cannot reset some of its rows, and so spends a step on each reset."""

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class Tensors(gym.vector.VectorWrapper):
    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return torch.tensor(obs), info

    def step(self, action):
        assert isinstance(action, torch.Tensor)
        *arrays, info = self.env.step(action.numpy())
        return *map(torch.tensor, arrays), info


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize("kind", ["NextStep", "SameStep", "Disabled", OnlyNextStep, Tensors])
def test_ready_vector_envs_give_the_right_values(name, kind):
    def make():
        makers = [lambda: Chain(action_space(name), 3, first=0)] * 2
        if isinstance(kind, str):
            return gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode(kind))
        return kind(gym.vector.SyncVectorEnv(makers))

    options = {"lr": canter.Linear(3e-2, 0), **({"entropy_coef": 0} if name == "sac" else {})}
    run = learn(name, make, 600, {"eval_episodes": 3}, **options)
    assert {length for _, length in run.metrics["train/length"]} == {3}
    assert run.score.returns.tolist() == [2, 2, 2]
    assert [run.learner.value([x]) for x in (-1.0, 1.0)] == pytest.approx([9, 10], abs=0.4)


@pytest.mark.extras
@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize("vector", [False, True])
def test_real_atari(name, vector, tmp_path):
    def native():
        import ale_py

        return ale_py.AtariVectorEnv("space_invaders", 2, reward_clipping=False)

    options = small(
        name, lr=1e-4, **({"buffer_size": 500, "updates_per_step": 0.05} if name == "dqn" else {})
    )
    quick = {**QUIET, "steps": 192, "n_envs": 2, "eval_episodes": 1, "eval_max_steps": 400}
    run = canter.train(options, native if vector else "ALE/SpaceInvaders-v5", out=tmp_path, **quick)
    assert run.learner.engine.updates and run.score.mean % 5 == 0  # the game pays in fives
    assert run.policy.act(np.zeros((4, 84, 84), np.uint8)) in range(6)


@pytest.mark.extras
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_real_envpool_trains_and_says_that_it_cannot_resume_exactly(name, tmp_path, notices):
    def make():
        import envpool

        return envpool.make_gymnasium(classic_env(name), num_envs=4, seed=0)

    assert learn(name, make, 60, {"out": tmp_path, "eval_episodes": 2}).score.lengths.min() > 5
    assert canter.resume(tmp_path, steps=1000, env=make).steps == 1000
    assert sum("not with the bits" in line for line in notices) == 1


def test_a_mask_that_reset_forgets_is_not_ignored():
    env = Chain(spaces.Discrete(2), 5)
    env.move = lambda action: (env.loop, 0.0, False, False, {"action_mask": [0, 1]})
    with pytest.raises(canter.EnvError, match="Give it in both"):
        learn("ppo", env)
