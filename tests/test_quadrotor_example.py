"""The quadrotor example, against closed forms, and as a user runs it."""

import runpy
from pathlib import Path

import pytest
import torch

from canter.envs.tensor.rng import Rng

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/quadrotor.py"))
ENV = EXAMPLE["Quadrotor"](gusts=0.0)


def fly(action, steps, attitude=(1.0, 0, 0, 0), spin=(0.0, 0, 0)):
    """From rest at the origin, in still air."""
    state = {"position": torch.zeros(1, 3), "velocity": torch.zeros(1, 3)}
    state |= {"attitude": torch.tensor([attitude]), "spin": torch.tensor([spin])}
    for step in range(steps):
        state, *rest = ENV.step(state, torch.tensor([action]), Rng.from_seeds([0], step + 1))
    return {name: value[0].tolist() for name, value in state.items()}, *rest


def near(values, within=1e-4):
    return pytest.approx(torch.tensor(values).tolist(), abs=within)


def test_hover_thrust_holds_it_still():
    state, reward, lost, keys = fly([0.0] * 4, 100)
    assert state["position"] == near([0, 0, 0]) and state["attitude"] == [1, 0, 0, 0]
    assert reward.item() == near(1) and not lost and keys["on_target"]


def test_it_falls_freely_and_is_lost():
    state, _, lost, _ = fly([-1.0] * 4, 50)
    assert state["velocity"] == near([0, 0, -9.81]) and lost
    assert state["position"] == near([0, 0, -9.81 / 2 * 1.0 * (1.0 + ENV.dt)])


@pytest.mark.parametrize(
    ("action", "axis", "lever"),
    [([0, 0.1, 0, -0.1], 0, 0.17), ([-0.1, 0, 0.1, 0], 1, 0.17), ([0.1, -0.1] * 2, 2, 2 * 0.016)],
)
def test_uneven_thrust_turns_it_about_one_axis(action, axis, lever):
    state, *_ = fly(action, 10)
    rate = 0.2 * 0.5 * 9.81 / 4 * lever / ENV.inertia[axis].item()
    half_angle, along = torch.tensor(rate * 0.2 * 0.22 / 4), torch.eye(3)[axis]
    assert state["spin"] == near((rate * 0.2 * along).tolist())
    assert state["attitude"] == near([half_angle.cos(), *(half_angle.sin() * along).tolist()])


def test_tilted_thrust_pushes_it_sideways_and_it_sees_that_from_its_own_frame():
    rolled = (0.5**0.5, 0.5**0.5, 0, 0)  # by a right angle, so that its left rotor is on top
    state, *_ = fly([0.0] * 4, 10, rolled)
    assert state["velocity"] == near([0, -1.962, -1.962])
    obs = ENV.observe({name: torch.tensor([value]) for name, value in state.items()})
    assert obs[0, 3:9].tolist() == near([0, -1.962, 1.962, 0, 1, 0])


def test_a_free_spin_precesses_as_a_symmetric_tops_does():
    state, *_ = fly([-1.0] * 4, 50, spin=(0.1, 0, 1.0))
    angle = torch.tensor((0.012 - 0.007) / 0.007)
    assert state["spin"] == near([0.1 * angle.cos(), 0.1 * angle.sin(), 1.0], 1e-3)


@pytest.mark.slow
def test_it_learns_to_hover(tmp_path):
    run = EXAMPLE["main"](["--steps", "600000", "--out", str(tmp_path)])
    assert run.learner.engine.backend == "inductor"
    assert run.score.mean > 215 and run.score.value("on_target") > 60
