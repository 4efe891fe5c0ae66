import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from probes import assert_same_bits, environment, small

import canter
from canter.cli.main import main

SHORT = {"steps": 256, "eval_every": 128, "eval_episodes": 2, "progress": False}


@pytest.mark.slow
def test_a_sweep_outlives_failures_and_finishes_what_is_left(tmp_path, notices):
    broken = tmp_path / "broken"

    def fragile():
        import gymnasium

        return os._exit(3) if broken.exists() else gymnasium.make("CartPole-v1")

    broken.touch()
    groups = {"base": small("ppo"), "../<b>=1+1_%": small("ppo", clip=0.1), "unfit": "sac"}
    envs = {"pole": "CartPole-v1", "fragile": fragile}
    first = canter.sweep(groups, envs, seeds=[3], out=tmp_path / "s", jobs=2, **SHORT)
    assert [run.status for run in first.runs] == ["finished", "failed"] * 2 + ["failed"] * 2
    assert "exit code 3" in first.runs[1].error and "continuous" in first.runs[4].error
    assert all(
        run.path.is_relative_to(tmp_path / "s") and ".." not in run.path.parts for run in first.runs
    )
    written = (first.runs[0].path / "policy.safetensors").stat().st_mtime_ns
    broken.unlink()
    del groups["unfit"]
    second = canter.sweep(groups, envs, seeds=[3], out=tmp_path / "s", **SHORT)
    assert (
        not second.failed
        and (first.runs[0].path / "policy.safetensors").stat().st_mtime_ns == written
    )
    alone = canter.train(small("ppo"), "CartPole-v1", seed=3, **SHORT)
    assert_same_bits(alone.policy, canter.load(second.runs[1].path))
    cells = {(row["group"], row["env"]) for row in canter.report(tmp_path / "s").table}
    assert cells == {(label, env) for label in groups for env in (*envs, "all envs")}
    with pytest.raises(canter.UsageError, match="its clip is 0.2, not 0.3"):
        canter.sweep({"base": small("ppo", clip=0.3)}, envs, seeds=[3], out=tmp_path / "s", **SHORT)


@pytest.mark.parametrize(
    ("second", "settings", "message"),
    [
        ("Acrobat-v1", {}, "Did you mean 'Acrobot-v1'"),
        ("probes:Bandid", {}, "Bandid"),
        ("Acrobot-v1", {"eval_env": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
    ],
)
def test_a_mistyped_env_is_refused_before_any_run(tmp_path, second, settings, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.sweep("ppo", ["CartPole-v1", second], out=tmp_path / "s", **SHORT, **settings)
    assert not (tmp_path / "s").exists()


@pytest.mark.slow
def test_seeds_with_other_callbacks_are_not_pooled_in_silence(tmp_path, notices):
    class Curriculum:
        def on_start(self, context):
            context.envs.set_attr("force_mag", 5.0)

    settings = {"out": tmp_path, **SHORT}
    canter.sweep(small("ppo"), "CartPole-v1", seeds=1, **settings)
    canter.sweep(small("ppo"), "CartPole-v1", seeds=2, callbacks=[Curriculum()], **settings)
    assert any("callbacks were [], not ['Curriculum']" in line for line in notices)
    assert any("differ in callbacks" in line for line in canter.report(tmp_path).warnings)


@pytest.mark.slow
def test_from_an_idea_to_a_table_in_two_commands_with_an_interrupt(tmp_path, capsys):
    command = [
        "sweep",
        "ppo",
        "CartPole-v1",
        "--vary",
        "clip=0.1,hidden=8,8",
        "--seeds",
        "2",
        "--steps",
        "6k",
    ]
    command += ["--eval-episodes", "1", "--out", str(tmp_path / "s")]
    process = subprocess.Popen([sys.executable, "-m", "canter", *command], env=environment())
    while not list(tmp_path.glob("s/*/*/*/best.safetensors")):
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143
    assert main(command) == 0
    assert main(["report", str(tmp_path / "s"), "--out", str(tmp_path / "table.csv")]) == 0
    assert "4 finished" in capsys.readouterr().out
    assert "ppo clip=0.1,hidden=8,8" in (tmp_path / "table.csv").read_text()


@pytest.mark.extras
def test_tune_prunes_goes_on_and_confirms_its_winner(tmp_path):
    settings = {
        **SHORT,
        "steps": 1536,
        "eval_every": 256,
        "space": {
            "lr": (3e-3, 1e-2, "log"),
            "value_coef": [0.5, 1],
            "clip": (0.1, 0.3),
            "max_grad_norm": [1e-12, 0.5, 1, 2, None],
        },
    }

    def search(name, trials, confirm_seeds=0):
        out = tmp_path / name
        return canter.tune(
            small("ppo"),
            "CartPole-v1",
            out=out,
            trials=trials,
            confirm_seeds=confirm_seeds,
            **settings,
        )

    search("a", 3)
    parts, whole = search("a", 7).study, search("b", 7).study
    assert [trial.params for trial in parts.trials] == [trial.params for trial in whole.trials]
    parts.enqueue_trial({"max_grad_norm": "1e-12"})  # it learns nothing
    tuned = search("a", 8, confirm_seeds=2)
    assert len(tuned.study.trials) == 8
    pruned = [trial for trial in tuned.study.trials if trial.state.name == "PRUNED"]
    assert pruned[-1].number == 7 and all(trial.last_step < 1536 for trial in pruned)
    assert {path.name for path in tmp_path.glob("a/confirmation/*/*/*")} == {"seed-1", "seed-2"}
    assert len(tuned.confirmation.table) == 2
    assert main(["train", "--config", str(tuned.config), "--out", str(tmp_path / "again")]) == 0
    assert_same_bits(
        canter.load(tmp_path / "again"),
        canter.load(tmp_path / f"a/trials/{tuned.study.best_trial.number}"),
    )
    with pytest.raises(canter.UsageError, match="differs in space"):
        canter.tune(
            small("ppo"),
            "CartPole-v1",
            out=tmp_path / "a",
            **{**settings, "space": {"gamma": [0.5]}},
        )


@pytest.mark.extras
def test_tune_goes_on_after_a_torn_line_in_its_log(tmp_path):
    def search(trials):
        settings = {**SHORT, "steps": 64, "space": {"lr": (1e-4, 1e-2)}, "confirm_seeds": 0}
        tuned = canter.tune(small("ppo"), "CartPole-v1", out=tmp_path, trials=trials, **settings)
        return [(trial.state.name, trial.params, trial.value) for trial in tuned.study.trials]

    wanted, log = search(2), tmp_path / "study.log"
    whole = log.read_bytes()
    lines = whole.splitlines(keepends=True)
    for data in (whole[:-1], whole + bytes(30), whole + lines[-1][:25] + lines[0], whole[:-9]):
        log.write_bytes(data)
        assert search(2) == wanted
    # Torn in the second trial's draw, before its run began.
    drawn = max(i for i, line in enumerate(lines) if b'"param_name"' in line)
    log.write_bytes(b"".join(lines[:drawn]) + lines[drawn][:30])
    shutil.rmtree(tmp_path / "trials/1")
    assert search(2) == search(2) == wanted
    log.write_bytes(b"".join([*lines[:2], b"{\n", *lines[3:]]))
    with pytest.raises(canter.StorageError, match="study.log is damaged in line 3"):
        search(2)


@pytest.mark.extras
def test_the_tune_command_takes_up_a_trial_that_was_killed(tmp_path, capsys):
    command = [
        "tune",
        "ppo",
        "CartPole-v1",
        "--trials",
        "2",
        "--steps",
        "4k",
        "--confirm-seeds",
        "0",
    ]
    command += ["--space", "lr=1e-4:1e-2:log", "epochs=2/3", "--out", str(tmp_path)]
    process = subprocess.Popen([sys.executable, "-m", "canter", *command], env=environment())
    while not (tmp_path / "trials/0/best.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert main(command) == 0
    assert "winner: lr=Linear(" in capsys.readouterr().out
    assert ['"finished"' in path.read_text() for path in tmp_path.glob("trials/*/run.json")] == [
        True
    ] * 2
