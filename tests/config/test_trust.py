"""A folder from someone else runs no code that the user did not write or allow."""

import json
import shutil
import sys
import tomllib

import pytest
import tomli_w
from probes import QUIET, small

import canter
from canter.cli.main import main

MARKING = "open('marker', 'w').close()\ndef make(*_): ...\n"
OWN = """
import gymnasium
from os import mkdir
import os
def make():
    return gymnasium.make("CartPole-v1")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trust") / "run"
    return canter.train(small("ppo"), "CartPole-v1", steps=32, n_envs=2, out=out, **QUIET).path


@pytest.fixture
def shared(trained, tmp_path, monkeypatch):
    """Gives a copy of the run, in the current folder, whose config and record say otherwise."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    (tmp_path / "my_envs.py").write_text(OWN)

    def make(options=None, **settings):
        folder = shutil.copytree(trained, tmp_path / "theirs")
        (folder / "trap.py").write_text(MARKING)
        table = tomllib.loads((folder / "config.toml").read_text()) | settings
        table["algorithm"] |= options or {}
        (folder / "config.toml").write_text(tomli_w.dumps(table))
        record = json.loads((folder / "run.json").read_text()) | {"config": table}
        (folder / "run.json").write_text(json.dumps(record))
        return "theirs"

    yield make
    for name in ("my_envs", "theirs", "theirs.trap", "trap"):
        sys.modules.pop(name, None)


COMMANDS = [
    ["eval", "theirs"],
    ["play", "theirs", "--video", "a.gif"],
    ["record", "theirs", "data"],
    ["arena", "theirs", "random"],
    ["resume", "theirs"],
    ["train", "--config", "theirs/config.toml"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "os:mkdir", "env_kwargs": {"path": "marker"}},
        {"env": "my_envs:mkdir", "env_kwargs": {"path": "marker"}},
        {"env": "my_envs:os.mkdir", "env_kwargs": {"path": "marker"}},
        {"env": "numpy:savetxt", "env_kwargs": {"fname": "marker", "X": [1]}},
        {"env": "gymnasium:make", "env_kwargs": {"id": "theirs.trap:A-v0"}},
        {"env": "theirs.trap:CartPole-v1"},
        {"eval_env": "theirs.trap:make"},
        {"wrappers": ["theirs.trap:make"]},
        {"wrappers": ["theirs.trap:make(size=1.5)"]},
        {"wrappers": ["my_envs:os.mkdir(path='marker')"]},
        {"wrappers": ["gymnasium.wrappers:RecordVideo(video_folder='marker')"]},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_no_command_calls_what_the_config_names(command, settings, shared, capsys, tmp_path):
    shared(**settings)
    assert main(command) == 2 and "--allow" in capsys.readouterr().err
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"callbacks": ["theirs.trap:make"]},
        {"policies": {"a": "theirs.trap:make"}},
        {"eval_opponent": "theirs.trap:make"},
        {"options": {"name": "theirs.trap:make"}},
        {"options": {"encoder": " theirs.trap:make"}},
        {"loggers": [{"type": "wandb", "settings": {"base_url": "http://localhost:1"}}]},
    ],
    ids=str,
)
def test_nor_does_resuming_or_starting_from_it(settings, shared, tmp_path):
    with pytest.raises(canter.UsageError, match="allow="):
        canter.resume(shared(**settings))
    canter.train(small("ppo"), "CartPole-v1", steps=8, init="theirs", **QUIET)
    assert not (tmp_path / "marker").exists()


def test_a_parenthesis_in_a_folders_name_hides_no_module(shared, tmp_path):
    shutil.move(shared(env="theirs (1).trap:make"), "theirs (1)")
    assert main(["eval", "theirs (1)"]) == 2 and not (tmp_path / "marker").exists()


def test_reading_a_config_with_a_mistake_imports_nothing(shared, tmp_path):
    assert main(["eval", shared({"name": "theirs.trap:make"}, lr=1)]) == 2
    assert not (tmp_path / "marker").exists()


def test_a_module_in_the_folder_is_not_the_users_from_inside_it(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(shared(env="trap:make"))
    assert main(["eval", "."]) == 2 and not (tmp_path / "theirs/marker").exists()


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"env": "my_envs:make"}, []),
        ({"env": "gymnasium.envs.classic_control:CartPoleEnv"}, ["--max-steps", "9"]),
        ({"env": "gymnasium:CartPole-v1", "wrappers": ["gymnasium.wrappers:OrderEnforcing"]}, []),
        ({"env": "gymnasium:make", "env_kwargs": {"id": "CartPole-v1"}}, ["--allow", "gymnasium"]),
        ({"env": "os:mkdir"}, ["--env", "CartPole-v1"]),
    ],
)
def test_own_code_envs_and_what_is_allowed_run(settings, flags, shared):
    assert main(["eval", shared(**settings), "--episodes", "1", *flags]) == 0


def test_an_allowed_module_does_not_vouch_for_what_it_imports(shared, tmp_path):
    shared(env="my_envs:os.mkdir", env_kwargs={"path": "marker"})
    assert main(["eval", "theirs", "--allow", "my_envs"]) == 2
    assert not (tmp_path / "marker").exists()


def test_what_the_user_trained_with_needs_no_word_but_only_with_its_arguments(shared):
    making = {"env": "gymnasium:make", "env_kwargs": {"id": "CartPole-v1"}}
    canter.train(small("ppo"), steps=8, out="mine", **making, **QUIET)
    assert main(["eval", "mine", "--episodes", "1"]) == 0
    assert main(["eval", shared(**making | {"env_kwargs": {"id": "theirs.trap:A-v0"}})]) == 2


def test_a_project_whose_code_lies_on_the_way_to_its_run_may_be_moved(
    shared, tmp_path, monkeypatch
):
    (tmp_path / "old/theirs").mkdir(parents=True)
    (tmp_path / "old/theirs/trap.py").write_text(OWN)
    monkeypatch.chdir("old")
    canter.train(small("ppo"), "theirs.trap:make", steps=8, out="theirs/runs/a", **QUIET)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    del sys.modules["theirs"], sys.modules["theirs.trap"]
    assert main(["eval", "theirs/runs/a", "--episodes", "1"]) == 0


@pytest.mark.parametrize("name", ["a:/x", "a:\\x"])
def test_a_windows_path_imports_no_module_of_its_drives_name(name, tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(canter.UsageError, match="neither an import name"):
        canter.make_envs(name)
