"""Wrappers named with their arguments, and ids that another package has yet to register."""

import sys
import tomllib
from functools import partial

import gymnasium as gym
import pytest
from probes import QUIET, small

import canter
from canter import UsageError
from canter.cli.main import main
from canter.core.names import call_name, resolve_call

LIMIT = "gymnasium.wrappers:TimeLimit(max_episode_steps=5)"
CLIP = "gymnasium.wrappers:ClipReward(min_reward=-0.25, max_reward=-0.25)"


def test_the_shell_gives_wrappers_their_arguments_and_the_folder_keeps_them(tmp_path, capsys):
    line = f"train ppo Pendulum-v1 --steps 16 --eval-episodes 1 --out {tmp_path} --wrappers"
    assert main([*line.split(), LIMIT, CLIP, "gymnasium.wrappers:ClipAction"]) == 0
    assert tomllib.loads((tmp_path / "config.toml").read_text())["wrappers"][:2] == [LIMIT, CLIP]
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", "2"]) == 0
    assert "return: -1.25 ± 0" in capsys.readouterr().out


def test_a_partial_is_stored_by_name_and_so_resumes_unasked(tmp_path):
    wrappers = [partial(gym.wrappers.TimeLimit, max_episode_steps=5)]
    settings = {**QUIET, "steps": 16, "eval_episodes": 1, "wrappers": wrappers}
    canter.train(small("ppo"), "Pendulum-v1", out=tmp_path, **settings)
    assert canter.resume(tmp_path, steps=32).score.lengths == [5]


def test_a_wrapper_with_no_name_is_asked_for_again(tmp_path):
    canter.train(
        small("ppo"), "Pendulum-v1", wrappers=[lambda x: x], out=tmp_path, steps=8, **QUIET
    )
    with pytest.raises(UsageError, match="wrappers=..."):
        canter.resume(tmp_path, steps=16)


def test_one_name_with_commas_is_one_wrapper():
    run = canter.train(
        small("ppo"), "Pendulum-v1", wrappers=CLIP, **QUIET | {"eval_episodes": 1}, steps=8
    )
    assert run.score.mean == -50


@pytest.mark.parametrize("value", [1e-3, "it's (a), b", None, (1, [2.5, True]), {"k": "v"}])
def test_plain_arguments_come_back_as_they_were(value):
    found = resolve_call(call_name(partial(gym.make, given=value)))
    assert (found.func, found.keywords) == (gym.make, {"given": value})


@pytest.mark.parametrize("bound", [((), {"f": abs}), ((1,), {}), ((), {"x": float("inf")})])
def test_other_arguments_have_no_name(bound):
    assert call_name(partial(gym.make, *bound[0], **bound[1])) is None


@pytest.mark.parametrize(
    "given", ["(5)", "(mode=fast)", "(a=1", "(a=open('x'))", "(a=1)(b=2)", "(**{})", "(a=1, a=2)"]
)
def test_arguments_are_only_read_and_never_run(given):
    with pytest.raises(UsageError, match="cannot read the arguments"):
        canter.make_envs("CartPole-v1", wrappers=[f"gymnasium.wrappers:TimeLimit{given}"])


def test_an_installed_package_that_would_register_the_id_is_found(tmp_path, monkeypatch):
    (tmp_path / "reef").mkdir()
    (tmp_path / "reef/__init__.py").write_text(
        "import gymnasium\ngymnasium.register(\n    id='Reef-v2', entry_point='envs_zoo:Walk')\n"
    )
    (info := tmp_path / "reef-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: reef\nVersion: 1\nRequires-Dist: gymnasium>=1\n")
    (info / "RECORD").write_text("reef/__init__.py,,\nreef/gone.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(UsageError, match="unknown env 'Lagoon-v0'"):
            canter.make_envs("Lagoon-v0")
        assert "reef" not in sys.modules
        with canter.make_envs("Reef-v2") as envs:
            assert envs.spec.obs.shape == (3,)
    finally:
        gym.registry.pop("Reef-v2", None), sys.modules.pop("reef", None)


def test_a_known_suite_that_is_missing_is_named():
    with pytest.raises(UsageError, match="one of the package panda_gym, which could not be"):
        canter.make_envs("PandaReach-v3")
