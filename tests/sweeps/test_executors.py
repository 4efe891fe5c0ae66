import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import psutil
import pytest
from probes import environment, small, until_signalled

import canter
from canter.cli.main import main
from canter.tracking import RunFolder

SHORT = {"steps": 256, "eval_every": 128, "eval_episodes": 2, "compile": False, "progress": False}
SPACE = {"clip": (0.1, 0.3)}


def assert_unbroken(path, tmp_path, **settings):
    whole = canter.train(small("ppo"), "CartPole-v1", out=tmp_path / "whole", **SHORT, **settings)
    for name in ("policy.safetensors", "evaluations.csv", "episodes.csv"):
        assert (path / name).read_bytes() == (whole.path / name).read_bytes(), name


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Upset:
    """Once, early in the run, signals processes: those that ``whom`` gives, from the run's own."""

    def __init__(self, number, whom):
        self.number, self.whom = number, whom

    def on_start(self, context):
        with open(context.path / "starts", "a") as file:
            print(context.step, file=file)

    def on_round(self, context):
        if not (context.path / "upset").exists():
            (context.path / "upset").touch()
            for pid in self.whom():
                os.kill(pid, self.number)
            until(lambda: context._stopping.signal)


def starts(path):
    return [int(step) for step in (path / "starts").read_text().split()]


@pytest.mark.slow
def test_a_run_that_crashes_breaks_no_process_pool(tmp_path):
    envs = {"crash": lambda: os._exit(3), "pole": "CartPole-v1"}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        done = canter.sweep(small("ppo"), envs, seeds=[3], out=tmp_path, executor=pool, **SHORT)
    assert [run.status for run in done.runs] == ["failed", "finished"]
    assert "exit code 3" in done.failed[0].error
    assert_unbroken(done.runs[1].path, tmp_path, seed=3)
    with pytest.raises(canter.CanterError, match="refused a job .*after shutdown"):
        canter.sweep(small("ppo"), envs, seeds=[3], out=tmp_path, executor=pool, **SHORT)


@pytest.mark.extras
def test_an_interrupted_search_tells_no_trial_and_goes_on(tmp_path):
    upset = Upset(signal.SIGINT, lambda pid=os.getpid(): [pid])  # noqa: B008
    settings = {**SHORT, "space": SPACE, "confirm_seeds": 0, "callbacks": [upset], "trials": 2}
    with ThreadPoolExecutor(1) as pool:
        first = until_signalled(
            canter.tune, small("ppo"), "CartPole-v1", out=tmp_path, executor=pool, **settings
        )
        assert first.signal == signal.SIGINT
        assert [trial.state.name for trial in first.study.trials] == ["RUNNING"] * 2
        assert RunFolder(tmp_path / "trials/0").read_record()["status"] == "interrupted"
        assert not RunFolder(tmp_path / "trials/1").exists
        (tmp_path / "trials/1/upset").touch()
        second = canter.tune(small("ppo"), "CartPole-v1", out=tmp_path, executor=pool, **settings)
    assert [trial.state.name for trial in second.study.trials] == ["COMPLETE"] * 2
    assert all(list(trial.intermediate_values) == [0, 128, 256] for trial in second.study.trials)
    assert starts(tmp_path / "trials/0")[1] > 0


@pytest.mark.extras
def test_a_trial_on_an_executor_is_pruned(tmp_path):
    import optuna

    settings = {**SHORT, "space": SPACE, "confirm_seeds": 0, "out": tmp_path}
    study = canter.tune(small("ppo"), "CartPole-v1", trials=1, **settings).study
    for _ in range(5):
        study.add_trial(optuna.trial.create_trial(value=-1, intermediate_values={0: 1e3, 128: 1e3}))
    with ThreadPoolExecutor(1) as pool:
        study = canter.tune(small("ppo"), "CartPole-v1", trials=7, executor=pool, **settings).study
    assert (study.trials[6].state.name, study.trials[6].last_step) == ("PRUNED", 128)
    record = RunFolder(tmp_path / "trials/6").read_record()
    assert (record["status"], record["step"]) == ("stopped", 128)


@pytest.mark.extras
def test_a_job_that_submitit_requeues_ends_as_an_unbroken_run(tmp_path):
    import submitit

    # As SLURM does, to every process of the job.
    upset = Upset(signal.SIGUSR2, lambda: [os.getpid(), os.getppid()])
    executor = submitit.AutoExecutor(tmp_path / "logs", cluster="local")
    settings = {**SHORT, "callbacks": [upset], "executor": executor}
    (run,) = canter.sweep(small("ppo"), "CartPole-v1", seeds=1, out=tmp_path, **settings).runs
    assert run.status == "finished"
    assert "Requeued job" in next(tmp_path.glob("logs/*.out")).read_text()
    assert 0 < starts(run.path)[1] < 256
    assert_unbroken(run.path, tmp_path)


@pytest.mark.extras
def test_a_sweep_takes_over_the_job_of_one_that_was_killed(tmp_path):
    import submitit

    script = f"""
import os, time, canter, submitit
from probes import small

class Orphan:
    def on_round(self, context, sweep=os.getpid()):
        if not (context.path / "job").exists():
            (context.path / "job").write_text(str(os.getppid()))
            os.kill(sweep, 9)
            deadline = time.monotonic() + 120
            while not context._stopping.signal and time.monotonic() < deadline:
                time.sleep(0.02)

executor = submitit.LocalExecutor("logs")
canter.sweep(small("ppo"), "CartPole-v1", seeds=1, out=".", executor=executor,
             callbacks=[Orphan()], **{SHORT})
"""
    killed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment())
    assert killed.returncode == -9
    orphan = psutil.Process(int(next(tmp_path.glob("*/*/seed-0/job")).read_text()))
    settings = {**SHORT, "executor": submitit.LocalExecutor(tmp_path / "logs")}
    (run,) = canter.sweep(small("ppo"), "CartPole-v1", seeds=1, out=tmp_path, **settings).runs
    assert run.status == "finished"
    until(lambda: not orphan.is_running() or orphan.status() == "zombie")
    assert_unbroken(run.path, tmp_path)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("out", "parameter", "message"),
    [
        ("a", "time=1:30:00", "whole number of minutes"),
        ("a", "time=1", "told to stop as it began"),
        ("a", "nodes=2", "nodes must be 1"),
        ("a", "comment=a\nb", "'comment' holds a line break"),
        ("a\nb", "time=10", "'folder' holds a line break"),
        ("50%j", "time=10", "as patterns"),
        ("a", "time=10", "srun is not on the path"),
    ],
)
def test_slurm_parameters_are_checked(out, parameter, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    command = ["sweep", "ppo", "CartPole-v1", "--out", str(tmp_path / out), "--slurm", parameter]
    assert main(command) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("study", [canter.sweep, canter.tune])
def test_a_wrong_executor_and_torchrun_are_refused(study, tmp_path, monkeypatch):
    with pytest.raises(canter.UsageError, match="executor is 'slurm'. Pass a concurrent"):
        study("ppo", "CartPole-v1", out=tmp_path, executor="slurm")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(canter.UsageError, match=f"{study.__name__} cannot run under torchrun"):
        study("ppo", "CartPole-v1", out=tmp_path)
