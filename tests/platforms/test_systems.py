"""Whole commands on stand-ins for Windows and macOS give what they give here, bit for bit.

On any system but Linux, they run as they are.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from probes import environment, small

import canter
from canter.cli.main import COMMANDS, main
from canter.testing.comparing import assert_same_files

IS_LINUX = sys.platform == "linux"
SMALL = ["--hidden", "8", "--rollout-steps", "32", "--batch-size", "32", "--epochs", "1"]
SMALL += ["--n-envs", "4", "--eval-episodes", "2", "--threads", "1", "--compile", "false"]


def systems(*names):
    return pytest.mark.parametrize("system", names if IS_LINUX else ["own"], indirect=True)


@pytest.fixture
def system(request, tmp_path, monkeypatch):
    """Starts Python there, in the test's folder, with a cp1252 pipe for its output."""
    monkeypatch.chdir(tmp_path)
    (temporary := tmp_path / "temporary").mkdir()
    variables = environment(PYTHONIOENCODING="cp1252", TMPDIR=str(temporary))
    if IS_LINUX:
        variables["PYTHONPATH"] += f":{Path(__file__).with_name('stand_in')}"
        variables |= {"STAND_IN": request.param, "STAND_IN_MEMORY": str(tmp_path)}
        variables |= {"PYTHONWARNDEFAULTENCODING": "1"}
    started = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "cp1252"}
        command = [sys.executable, *arguments]
        started.append(subprocess.Popen(command, env=variables, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def output(process, status=0):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == status and "Traceback" not in errors, errors
    return out + errors


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


WORKERS = """
import os, sys, time
import numpy as np, psutil
from canter import EnvError
from canter.envs import make_envs
from envs_zoo import Walk

class Stalling(Walk):
    def step(self, action):
        if action == 11:
            time.sleep(999)
        return super().step(action)

def steps(envs, count):
    return [envs.step((np.array([10, 10]),)).reward.tolist() for _ in range(count)]

with make_envs(lambda: Stalling(), 2, workers=0) as envs:
    expected = steps(envs, 20)
with make_envs(lambda: Stalling(), 2, workers=2, worker_timeout=1) as envs:
    found = steps(envs, 10)
    os.kill(envs.worker_pids[1], 9)
    assert found + steps(envs, 10) == expected
    try:
        envs.step((np.array([11, 10]),))
    except EnvError as error:
        print(error, flush=True)
assert not os.listdir("temporary") and not psutil.Process().children()
envs = make_envs(Stalling, 2, workers=2)
print(*envs.worker_pids, flush=True)
envs.step((np.array([11, 11]),))
"""


@pytest.mark.slow
@systems("windows", "bare", "macos")
def test_workers_of_an_unguarded_script_are_replaced_timed_out_and_die_with_it(system):
    Path("script.py").write_text(WORKERS)
    script = system("script.py")
    assert "it hung" in script.stdout.readline(), output(script)
    pids = [int(pid) for pid in script.stdout.readline().split()]
    assert len(pids) == 2 and not any(map(is_gone, pids)), output(script)
    script.kill()
    script.wait()
    wait_for(lambda: all(map(is_gone, pids)))
    assert "nothing changes" in script.stderr.read()


HOLDER = """
import os, sys, time
from canter.tracking import RunFolder

RunFolder("run").lock()
print(os.getpid(), flush=True)
time.sleep(float(sys.argv[1]))
"""


@pytest.mark.slow
@systems("bare")
def test_a_folder_is_locked_until_its_holder_is_killed(system):
    holder = system("-c", HOLDER, "999")
    pid = int(holder.stdout.readline())
    assert f"in use by process {pid}." in system("-c", HOLDER, "0").communicate()[1]
    holder.kill()
    holder.wait()
    output(system("-c", HOLDER, "0"))


IN_TURN = """
import json, sys
from canter.cli.main import main

for command in json.loads(sys.argv[1]):
    assert main(command) == 0, command
"""


def commands(system, *each):
    return output(system("-c", IN_TURN, json.dumps(each)))


@pytest.mark.slow
@systems("windows")
def test_a_run_with_every_kind_of_process_is_stopped_resumed_and_used(system):
    train = ["train", "ppo", "CartPole-v1", *SMALL, "--steps", "1024", "--overlap"]
    train += ["--eval-every", "256"]
    assert main([*train, "--out", "here"]) == 0
    Path("data").mkdir()
    said = commands(
        system,
        [*train, "--workers", "2", "--eval-workers", "1", "--stop-at", "512", "--out", "λ 東"],
        ["resume", "λ 東"],
        ["record", "λ 東", "data", "--episodes", "2"],
        *([command, "--help"] for command in COMMANDS),
    )
    assert "lambda \\u6771" in said and "±" in said
    assert_same_files(Path("here"), Path("λ 東"))
    assert canter.Dataset.load("data").spec.obs.size == 4


LEAKY = """
import os, time
import gymnasium

class Meddler:
    def on_round(self, context):
        time.sleep(0.5 * (context.step > 256 and os.path.exists("slowly")))

    def on_end(self, context):
        gymnasium.envs.registry["CartPole-v1"].max_episode_steps = 5
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it sends Ctrl-C as a terminal does on POSIX")
@systems("windows")
def test_ctrl_c_saves_a_sweep_and_no_run_sees_another(system):
    Path("leaky.py").write_text(LEAKY)
    task = ["ppo", "CartPole-v1", *SMALL, "--steps", "2048", "--eval-every", "256"]
    sweep = ["sweep", *task, "--seeds", "2", "--callbacks", "leaky:Meddler", "--out", "s"]
    Path("slowly").touch()
    first = system("-m", "canter", *sweep)
    wait_for(lambda: first.poll() is not None or list(Path().glob("s/*/*/*/best.safetensors")))
    os.killpg(first.pid, signal.SIGINT)
    output(first, 130)
    Path("slowly").unlink()
    record = json.loads(Path("s/ppo/CartPole-v1/seed-0/run.json").read_bytes())
    assert record["status"] == "interrupted" and 0 < record["step"] < 2048
    assert "2 finished" in commands(system, sweep, ["report", "s/*"])
    for seed in "01":
        assert main(["train", *task, "--seed", seed, "--out", seed]) == 0
        assert_same_files(Path(seed), Path(f"s/ppo/CartPole-v1/seed-{seed}"))


SEARCH = """
import sys
from concurrent.futures import ThreadPoolExecutor
import canter
from probes import small

settings = dict(steps=256, eval_every=128, eval_episodes=2, progress=False)
canter.tune(small("ppo"), "CartPole-v1", trials=2, confirm_seeds=0, out="there", **settings)
with ThreadPoolExecutor(1) as pool:
    assert not canter.sweep(
        {"a": small("ppo")}, "CartPole-v1", seeds=1, out="pool", executor=pool, **settings
    ).failed
"""


@pytest.mark.extras
@systems("bare")
def test_a_search_and_an_executor(system):
    Path("script.py").write_text(SEARCH)
    output(system("script.py"))
    settings = {"steps": 256, "eval_every": 128, "eval_episodes": 2, "progress": False}
    canter.tune(small("ppo"), "CartPole-v1", trials=2, confirm_seeds=0, out="here", **settings)
    for trial in "01":
        assert_same_files(Path("here/trials", trial), Path("there/trials", trial))
    canter.train(small("ppo"), "CartPole-v1", threads=1, out="alone", **settings)
    assert_same_files(Path("alone"), Path("pool/a/CartPole-v1/seed-0"))
