"""A shared policy that is told which agent it plays."""

import numpy as np
import pytest
from probes import QUIET, StopAt, assert_same_bits, small
from set_envs import Twins

import canter

SETTINGS = {**QUIET, "compile": False, "eval_episodes": 2}
ZERO = np.zeros(1, np.float32)


@pytest.mark.parametrize(
    "name", ["ppo", *(pytest.param(x, marks=pytest.mark.slow) for x in ("mappo", "dqn", "vdn"))]
)
def test_twins_act_apart_only_when_told_who_they_are(name, tmp_path):
    steps = 640 if "ppo" in name else 300
    canter.train(small(name), Twins, agent_id=True, steps=steps, out=tmp_path, **SETTINGS)
    policy = canter.load(tmp_path)
    assert canter.evaluate(policy, Twins, 2).mean == 1
    assert [policy.act(ZERO, agent=agent) for agent in Twins.possible_agents] == [0, 1, 2]
    assert canter.train(small(name), Twins, steps=96, **SETTINGS).score.mean == pytest.approx(1 / 3)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_resumes_exactly(compile, tmp_path):
    settings = {**SETTINGS, "agent_id": True, "steps": 128, "compile": compile}
    whole = canter.train(small("dqn"), Twins, **settings)
    part = canter.train(small("dqn"), Twins, out=tmp_path, callbacks=[StopAt(80)], **settings)
    assert_same_bits(whole.learner, canter.resume(part, callbacks=[]).learner, "it and a whole run")


@pytest.mark.extras
def test_an_export_takes_the_agents_number(tmp_path):
    import onnxruntime

    run = canter.train(small("dqn"), Twins, agent_id=True, steps=300, **SETTINGS)
    run.policy["twin_0"].export(tmp_path / "twins.onnx")
    inputs = {"obs": np.zeros((3, 1), np.float32), "agent_id": np.arange(3)}
    assert onnxruntime.InferenceSession(tmp_path / "twins.onnx").run(None, inputs)[0].tolist() == [
        0,
        1,
        2,
    ]


def test_init_brings_the_numbers_and_refuses_others():
    class Reordered(Twins):
        possible_agents = Twins.possible_agents[::-1]

    first = canter.train(small("ppo"), Twins, agent_id=True, steps=640, **SETTINGS)
    assert canter.train(small("ppo"), Twins, init=first, steps=8, **SETTINGS).score.mean == 1
    assert canter.evaluate(first.policy, Reordered, 1).mean == 1
    with pytest.raises(canter.UsageError, match="numbers its agents"):
        canter.train(small("ppo"), Reordered, init=first, **SETTINGS)
    assert first.policy["twin_0"].act({"obs": ZERO, "agent_id": 2}) == 2
    with pytest.raises(canter.UsageError, match="agent_id is a place in"):
        first.policy["twin_0"].act(ZERO)


def test_it_needs_a_game():
    with pytest.raises(canter.UsageError, match="agent_id"):
        canter.train("ppo", "CartPole-v1", agent_id=True)
