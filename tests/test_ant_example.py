"""The example of Tianshou's recipe trains from its command line."""

import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "ant_tianshou.py"


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore:.*Ant-v4 is out of date")
def test_a_round_of_the_recipe_updates_the_policy():
    pytest.importorskip("mujoco")
    run = runpy.run_path(str(EXAMPLE))["main"](["--steps", "2048", "--eval-episodes", "0"])
    assert (run.status, run.steps) == ("finished", 2048)
    assert run.learner.engine.updates == 10 * 2048 // 64
