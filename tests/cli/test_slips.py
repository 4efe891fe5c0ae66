"""What a newcomer mistypes in the shell, and is told."""

import shutil

from set_envs import Pick

import canter
from canter.cli.main import main

QUICK = ["--steps", "8", "--no-compile", "--eval-episodes", "0"]
PPO = [*QUICK, "--rollout-steps", "8", "--batch-size", "8"]


def test_a_file_in_place_of_an_env(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "yard.py").touch()
    for name in ("yard.py", "yard"):
        assert main(["train", "ppo", name]) != 0
        assert "yard:MyEnv" in capsys.readouterr().err


def test_values_that_are_joined_by_commas(tmp_path, caplog):
    words = ["sweep", "ppo", "No-v0", "--out", str(tmp_path), "--vary"]
    main([*words, "env_kwargs.size=1,2", "env_kwargs.size=3,4"])
    assert "one value" not in caplog.text
    main([*words, "env_kwargs.size=1,2"])
    assert "--vary env_kwargs.size=1 env_kwargs.size=2" in caplog.text


def test_entities_with_no_picked_by(caplog):
    for more in (["picked_by=pick"], []):
        assert "picked_by" not in caplog.text
        ppo, table = canter.PPO(rollout_steps=8, batch_size=8), ["things", *more]
        canter.train(ppo, Pick("full"), entities=table, steps=8, eval_episodes=0, compile=False)
    assert "each of the 4 rows of 'things'. If it picks one, name it as picked_by" in caplog.text


def test_a_teacher_that_has_moved(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "ppo", "Acrobot-v1", *PPO, "--out", "old"]) == 0
    assert main(["train", "bc", "Acrobot-v1", *QUICK, "--teacher", "old", "--out", "student"]) == 0
    shutil.move("old", "new")
    assert main(["resume", "student", "--steps", "16"]) != 0
    assert "resume it with teacher= or --teacher" in capsys.readouterr().err
    assert main(["resume", "student", "--steps", "16", "--teacher", "new"]) == 0
    assert "at step 16" in capsys.readouterr().out
