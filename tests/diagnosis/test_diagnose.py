"""Findings of real runs, and the commands that they offer."""

import shlex
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from games import TwoStep
from plants import play
from probes import python

import canter
from canter.cli.main import main
from canter.diagnosis import stored_findings

FIXTURES = Path(__file__).parents[1] / "fixtures"
STUCK = "train ppo CartPole-v1 --steps 2048 --lr 1e-7 --epochs 2 --no-compile --eval-episodes 2"
QUICK = {"compile": False, "progress": False, "eval_every": 0}


def test_train_ends_with_a_command_that_runs_whatever_the_folder_is_called(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "it's $(a) run; b"
    assert main([*STUCK.split(), "--eval-every", "0", "--out", str(folder)]) == 0
    finding = canter.diagnose(folder)[0]
    assert finding.topic == "low lr"
    assert finding.message.endswith(finding.command)
    assert str(finding) in capsys.readouterr().out
    assert main(["diagnose", str(folder)]) == 0
    assert capsys.readouterr().out.startswith(str(finding))
    words = shlex.split(finding.command)
    assert words == ["canter", "train", "--config", str(folder / "config.toml"), "--lr", "0.001"]
    assert main([*words[1:], "--steps", "256"]) == 0

    script = f"""
import sys
from canter.cli.main import main
assert main(["diagnose", {str(folder)!r}]) == 0 and "torch" not in sys.modules
"""
    assert "low lr" in python("-c", script).stdout
    with open(folder / "metrics.csv", "a") as file:  # as it is being written
        file.write("garbled,train/updates,1\n9999999,train/updates,1")
    assert stored_findings(folder)[0] == finding


def test_a_run_and_its_folder_agree_and_an_env_with_no_name_gets_no_command(tmp_path):
    def unpaid():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 0.0)

    algorithm = canter.A2C(hidden=(8,))
    run = canter.train(algorithm, unpaid, steps=1200, out=tmp_path, **QUICK)
    (finding,) = canter.diagnose(run)
    assert (finding.topic, finding.command) == ("no reward", None)
    assert canter.diagnose(tmp_path) == [finding]
    assert canter.diagnose(canter.train(algorithm, unpaid, steps=1200, **QUICK)) == [finding]


def test_a_run_that_diverged_says_so_first(tmp_path, capsys):
    line = "train td3 Pendulum-v1 --steps 400 --lr 1e30 --learning-starts 64 --no-compile"
    assert main([*line.split(), "--eval-every", "0", "--out", str(tmp_path)]) == 1
    finding = canter.diagnose(tmp_path)[0]
    assert (finding.level, finding.topic) == ("error", "diverged")
    assert str(finding) in capsys.readouterr().out


@pytest.mark.parametrize("record", sorted(FIXTURES.rglob("run.json")), ids=lambda x: x.parent.name)
def test_the_short_runs_of_an_earlier_release_show_nothing(record):
    assert canter.diagnose(record.parent) == []


def test_what_is_no_run_is_refused_and_one_that_has_not_begun_has_no_findings(tmp_path):
    for wrong, message in ((tmp_path, "holds no run"), (canter.PPO(), "cannot diagnose a PPO")):
        with pytest.raises(canter.UsageError, match=message):
            canter.diagnose(wrong)
    shutil.copy(FIXTURES / "run-1" / "config.toml", tmp_path)
    assert canter.diagnose(tmp_path) == []


@pytest.mark.slow
def test_a_live_agent_is_offered_no_command(tmp_path):
    env, stuck = gym.make("CartPole-v1"), canter.A2C(lr=1e-7, hidden=(8,))
    spaces = env.observation_space, env.action_space
    with canter.LiveAgent(stuck, *spaces, steps=1500, out=tmp_path, compile=False) as agent:
        play(agent, env)
    findings = canter.diagnose(tmp_path)
    assert findings[0].topic == "low lr"
    assert not any(finding.command for finding in findings)


@pytest.mark.slow
def test_a_game_and_an_offline_run_are_diagnosed(tmp_path):
    stuck = canter.A2C(lr=1e-7, hidden=(8,))
    canter.train(stuck, TwoStep, steps=1200, policies="separate", out=tmp_path / "game", **QUICK)
    whose = [x.message.split(",")[0] for x in canter.diagnose(tmp_path / "game")]
    assert whose == ["for 'agent_0'", "for 'agent_1'"]

    data = canter.record(lambda obs: int(obs[2] + obs[3] > 0), "CartPole-v1", episodes=2)
    for lr, found in ((1e-8, ["low lr"]), (1e-2, [])):
        run = canter.train(canter.BC(lr=lr, hidden=(8,)), data=data, steps=1000, **QUICK)
        assert [finding.topic for finding in canter.diagnose(run)] == found


def test_a_student_that_cannot_see_what_its_teacher_does_is_offered_a_memory(tmp_path, capsys):
    bc = canter.BC(hidden=(16,), actor_keys=["cue"], batch_size=64, lr=5e-3, updates_per_step=0.2)
    given = {"teacher": "signal_envs:follow", "steps": 2000, "eval_every": 0, "progress": False}
    for hidden in (False, True):
        out, env_kwargs = tmp_path / str(hidden), {"hidden": hidden}
        run = canter.train(bc, "signal_envs:Follow", env_kwargs=env_kwargs, out=out, **given)
        assert run.metrics["policy/teacher_spread"][-1][1] == pytest.approx(0.25, abs=0.02)
    assert canter.diagnose(tmp_path / "False") == []
    finding = canter.diagnose(run)[0]
    assert finding.topic == "teacher" and finding.command.endswith("--memory gru")

    assert main(["diagnose", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"{run.path}\n{finding}") and "findings in 1 of 2 runs" in printed
    assert main(["diagnose", str(tmp_path / "no/such")]) != 0
    assert f"canter diagnose {tmp_path}" in capsys.readouterr().err
