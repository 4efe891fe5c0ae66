"""Cloning by flow matching, and chunks of actions."""

from functools import partial

import numpy as np
import pytest
from probes import QUIET, Elsewhere, small
from signal_envs import Follow, Line, follow

import canter
from canter import Linear
from canter.datasets.windows import chunk_rows
from canter.testing import checks

SLOW = pytest.mark.slow


def to_either_side():
    """Episodes that keep going left, or right, at 0.8."""
    pushes = np.repeat(np.resize([-0.8, 0.8], 20), 10)[:, None]
    obs = np.zeros((200, 1), np.float32)
    spec = canter.record(lambda _: [0], Line, steps=1).spec
    return canter.Dataset.from_arrays(obs, pushes, truncated=np.arange(200) % 10 == 9, spec=spec)


def test_it_takes_one_of_two_ways_and_keeps_to_it_for_a_chunk():
    train = partial(canter.train, data=to_either_side(), steps=600, holdout=0, **QUIET)
    options = {"hidden": (32, 32), "lr": Linear(1e-2, 0), "batch_size": 64}
    assert abs(train(small("bc", **options)).policy.act([0])[0]) < 0.2
    policy = train(small("bc", flow=True, action_chunk=3, **options)).policy
    assert abs(policy.step([0])[0][0]) == pytest.approx(0.8, abs=0.1)
    state, actions = None, []
    for _ in range(4):
        action, state = policy.step(np.zeros((200, 1)), state, deterministic=False)
        actions.append(action[:, 0])
    assert np.mean(abs(abs(np.array(actions)) - 0.8) < 0.2) > 0.85
    alike = [np.mean(actions[0] * later > 0) for later in actions[1:]]
    assert min(alike[:2]) > 0.95 and alike[2] == pytest.approx(0.5, abs=0.15)
    assert np.mean(actions[0] > 0) == pytest.approx(0.5, abs=0.15)


def test_a_chunk_stays_in_its_episode():
    rows = chunk_rows(to_either_side(), np.array([0, 8, 9, 10, 198]), 3)
    assert rows.tolist() == [[0, 1, 2], [8, 9, 9], [9, 9, 9], [10, 11, 12], [198, 199, 199]]


@pytest.mark.parametrize(
    "check",
    [
        checks.traces_to_the_bits_of_eager,
        checks.resumes_exactly,
        pytest.param(checks.exports, marks=SLOW),
        pytest.param(checks.compiles_and_resumes_in_a_new_process, marks=SLOW),
    ],
)
def test_the_contract_holds(check, libraries):
    data = canter.record(lambda obs: obs[:1], "Pendulum-v1", steps=200)
    inputs = {"env": "Pendulum-v1", "data": data}
    checks.Check(check, Elsewhere("bc", inputs, flow=True, action_chunk=3, flow_steps=2))()
    assert not any(libraries)


@pytest.mark.extras
def test_onnx_plays_the_same_chunks(tmp_path):
    import onnxruntime

    options = small("bc", flow=True, action_chunk=3, flow_steps=3)
    canter.train(options, data=to_either_side(), steps=30, out=tmp_path, **QUIET)
    policy, rng = canter.load(tmp_path), np.random.default_rng(0)
    policy.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    ours, theirs = None, np.zeros((2, policy.state_size), np.float32)
    for obs in rng.standard_normal((7, 2, 1), np.float32):
        wanted, ours = policy.step(obs, ours)
        found, theirs = session.run(None, {"obs": obs, "state": theirs})
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_it_learns_from_a_teacher_and_teaches_in_its_turn():
    student = small("bc", flow=True, action_chunk=1, lr=Linear(1e-2, 0))
    flow = canter.train(student, Follow, teacher=follow, steps=600, **QUIET)
    plain = canter.train(small("bc"), Follow, teacher=flow, steps=200, **QUIET)
    assert canter.evaluate(plain.policy, Follow, 4).mean > 3.3
    for mistake, remedy in [
        (lambda: canter.train(small("ppo"), Follow, init=flow), "as teacher="),
        (lambda: canter.train(small("bc", flow=True), Follow, teacher=follow), "action_chunk=1"),
        (lambda: canter.BC(flow=True, memory="gru"), "action_chunk=1"),
        (
            lambda: canter.train(student, partial(Follow, True), teacher=follow),
            "bounded continuous",
        ),
    ]:
        with pytest.raises(canter.UsageError, match=remedy):
            mistake()
