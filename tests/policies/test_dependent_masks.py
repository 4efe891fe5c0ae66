"""Masks in which the values that one choice may take depend on another's."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from probes import QUIET, small
from set_envs import Machines

import canter
from canter import Linear
from canter.core.gym_spaces import to_space
from canter.core.masks import MaskLayout
from canter.nets.distributions import categoricals

SLOW = pytest.mark.slow
EAGER = {**QUIET, "compile": False}


@given(choices=st.lists(st.integers(2, 4), min_size=2, max_size=3), seed=st.integers(0, 999))
def test_choices_are_made_in_order_among_the_values_that_can_be_completed(choices, seed):
    rng = np.random.default_rng(seed)
    table = rng.random(choices) < 0.4
    table.flat[rng.integers(table.size)] = True
    logits = np.split(rng.normal(size=sum(choices)), np.cumsum(choices)[:-1])
    naive = np.zeros(choices)
    for action in map(tuple, np.argwhere(table)):
        odds = [
            np.exp(own) * table[action[:g]].reshape(len(own), -1).any(1)
            for g, own in enumerate(logits)
        ]
        naive[action] = np.prod([x[value] / x.sum() for x, value in zip(odds, action, strict=True)])

    def under_mask(count):
        mask = MaskLayout(to_space(spaces.MultiDiscrete(choices)), True).flat([table[None]])
        given = torch.tensor(np.hstack(logits), dtype=torch.float32)[None], torch.tensor(mask)
        return categoricals(given[0].expand(count, -1), choices, given[1].expand(count, -1))

    every = torch.tensor([*itertools.product(*map(range, choices))]).float()
    found = under_mask(len(every))
    np.testing.assert_allclose(found.log_prob(every).exp(), naive.ravel(), atol=1e-6)
    assert found.entropy()[0] == pytest.approx(-(naive * np.log(naive + ~table)).sum(), abs=1e-5)
    drawn = under_mask(4000).choose(torch.tensor(rng.gumbel(size=(4000, sum(choices)))).float())
    counts = np.bincount(np.ravel_multi_index(drawn.long().numpy().T, choices), None, table.size)
    assert not counts[~table.ravel()].any() and abs(counts / 4000 - naive.ravel()).max() < 0.04


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("ppo", "table"),
        ("dqn", "parts"),
        ("discretesac", "dict"),
        ("sac", "obs"),
        *(pytest.param(x, "table", marks=SLOW) for x in ("trpo", "rainbow", "iqn", "pqn", "xqc")),
    ],
)
def test_the_best_legal_pair_is_learned_and_no_other_is_tried(name, given):
    env = Machines(given, dial=name in ("sac", "xqc"))
    options = small(name, lr=Linear(2e-2, 0))
    run = canter.train(options, env, steps=1280 if options.family == "on_policy" else 200, **EAGER)
    assert canter.evaluate(run.policy, env, 1).mean == 1.5
    obs, info = env.reset()
    for _ in range(20):
        env.step(run.policy.act(obs, deterministic=False, mask=info.get("action_mask")))
    assert canter.check_env(partial(Machines, given)).ok


def test_a_vector_env_gives_them_too():
    envs = gym.vector.SyncVectorEnv([Machines] * 3)
    assert canter.train(small("dqn"), envs, steps=90, **EAGER).policy.spec.dependent_mask


@pytest.mark.parametrize("name", ["bc", "cql"])
def test_a_dataset_keeps_them(name, tmp_path):
    def any_legal(obs, mask, rng=np.random.default_rng(0)):  # noqa: B008
        return tuple(rng.choice([*np.argwhere(mask), (1, 1), (1, 1)]))

    canter.record(any_legal, Machines, steps=100, out=tmp_path / "data")
    run = canter.train(small(name, lr=1e-2), data=tmp_path / "data", steps=80, **EAGER)
    assert canter.evaluate(run.policy, Machines, 1).mean == 1.5


def test_logged_tables_are_read_and_checked():
    arrays = partial(canter.Dataset.from_arrays, np.zeros((2, 1)), mask=[Machines.TABLE] * 2)
    spec = canter.record(lambda _: (1, 1), Machines, steps=1).spec
    assert arrays((np.array([0, 1]), np.array([2, 0])), spec=spec).spec.dependent_mask
    with pytest.raises(canter.UsageError, match="mask"):
        arrays((np.array([0, 1]), np.array([2, 2])), spec=spec)


@pytest.mark.parametrize("given", ["parts", "obs"])
@pytest.mark.parametrize(
    "suffix", [pytest.param(".pt2", marks=SLOW), pytest.param(".onnx", marks=pytest.mark.extras)]
)
def test_an_export_takes_the_table(given, suffix, tmp_path):
    policy = canter.train(small("ppo"), Machines(given), steps=64, **EAGER).policy
    policy.export(tmp_path / f"policy{suffix}")
    only = np.eye(6, dtype=bool).reshape(6, 2, 3)
    inputs = {"obs": np.zeros((6, 1), np.float32), "action_mask": only}
    if given == "obs":
        inputs = {"action_mask": np.int8(only), "clock": inputs["obs"]}
    if suffix == ".onnx":
        import onnxruntime

        found = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    else:
        module = torch.export.load(tmp_path / "policy.pt2").module()
        tensors = {name: torch.tensor(x) for name, x in inputs.items()}
        found = module(tensors) if given == "obs" else module(*tensors.values())
    assert [x.tolist() for x in found] == [[0, 0, 0, 1, 1, 1], [0, 1, 2] * 2]


def test_a_run_says_how_it_reads_two_by_two_and_how_to_give_a_table(notices):
    class Small(Machines):
        TABLE = np.array([[1, 0], [1, 1]], bool)

    for form, is_dependent in ("parts", True), ("table", False):
        env = Small(form)
        env.action_space = spaces.MultiDiscrete([2, 2])
        with canter.make_envs(env, 2, workers=0) as envs:
            assert envs.spec.dependent_mask == is_dependent
        assert sum("a row for each choice" in line for line in notices) == (not is_dependent)


def test_a_table_whose_axes_could_be_either_is_refused():
    class Square(Machines):
        TABLE = np.eye(3, dtype=bool)

    env = Square()
    env.action_space = spaces.Dict(machine=spaces.Discrete(3), job=spaces.Discrete(3))
    with pytest.raises(canter.UsageError, match="which axis is which"):
        canter.make_envs(env)
