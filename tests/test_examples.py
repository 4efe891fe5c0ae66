"""An algorithm from outside the package is treated like a built-in one."""

import ast
from pathlib import Path

import pytest

from canter.cli.main import main
from canter.testing import contract

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "predictive_sac.py"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)


def test_the_example_is_short_uses_public_names_and_is_the_one_in_the_manual():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) < 60 and text in (ROOT / "docs/your-algorithm.md").read_text()
    nodes = list(ast.walk(ast.parse(text)))
    assert {x.module for x in nodes if isinstance(x, ast.ImportFrom)} == {
        "typing",
        "torch",
        "canter",
    }
    assert {x.attr for x in nodes if isinstance(x, ast.Attribute) and x.attr[0] == "_"} == {
        "__init__"
    }


@pytest.mark.slow
def test_it_keeps_the_whole_contract():
    for check in contract("predictive_sac:PredictiveSAC"):
        check()


def test_its_option_is_a_flag_and_its_run_resumes_by_name(tmp_path):
    flags = "--hidden 8 --prediction-coef 2 --learning-starts 20 --steps 30 --eval-episodes 0"
    name, out = "predictive_sac:PredictiveSAC", str(tmp_path)
    assert main(["train", name, "Pendulum-v1", *flags.split(), "--out", out]) == 0
    assert main(["resume", out, "--steps", "40"]) == 0
    assert "prediction_coef = 2" in (tmp_path / "config.toml").read_text()
    assert "\n40,loss/prediction," in (tmp_path / "metrics.csv").read_text()
