import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from envs_zoo import Fragile, Locked, SelfSaving, Slow, Unseeded, Walk, stored, trace

from canter.core.errors import EnvError, UsageError
from canter.core.limits import cores
from canter.envs import make_envs
from canter.envs.workers.sizing import suitable_workers

SAFE, FATAL = (np.array([10, 11, 10]),), (np.array([10, 11, 12]),)


def gone(pids):
    """Whether all have ended, given a generous while to do so."""

    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(running, pids))


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert gone([pid])


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_results_and_states_do_not_depend_on_workers():
    outcomes = []
    for workers in (0, 1, 2):
        with make_envs("Pendulum-v1", 3, workers=workers, seed=3) as envs:
            assert envs.workers == workers
            outcomes.append((trace(envs, 210), envs.state_dict()))
    for rows, state in outcomes[1:]:
        assert rows == outcomes[0][0]
        np.testing.assert_equal(state, outcomes[0][1])


def test_local_classes_locks_and_ids_registered_only_here():
    class Local(Locked):
        def pid(self):
            return os.getpid()

    gym.register("OnlyHere-v0", Local)
    try:
        for env in ("OnlyHere-v0", lambda: gym.make("OnlyHere-v0")):
            with make_envs(env, workers=4) as envs:
                assert envs.call("pid") == envs.worker_pids != [os.getpid()]
                with pytest.raises(EnvError, match="cannot pickle.*workers=0"):
                    envs.call("lock")
                assert trace(envs, 3)[-1]["episodes"][0].length == 3
    finally:
        del gym.registry["OnlyHere-v0"]


def test_an_exception_brings_its_traceback():
    with make_envs(partial(Fragile, "raise"), 3, workers=2) as envs:
        with pytest.raises(EnvError, match="env 2, step 1 .*the arm broke") as info:
            envs.step(FATAL)
        assert 'raise ZeroDivisionError("the arm broke")' in str(info.value.__cause__)
        envs.reset()
        assert envs.step(SAFE).reward.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("how", "message"), [("exit", "keeps dying.*exit code 7"), ("hang", "timeout of 1 s")]
)
def test_an_env_that_always_exits_or_hangs_leaves_a_good_state(how, message):
    make = partial(make_envs, partial(Fragile, how), 3)
    with make(workers=2, worker_timeout=1) as envs:
        envs.step(SAFE)
        with pytest.raises(EnvError, match=f"env 2, step 2 .*{message}"):
            envs.step(FATAL)
    with make(workers=0) as fresh:
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert fresh.obs[0][:, 0].tolist() == [1, 1, 1]


def test_an_interrupt_in_mid_step_leaves_the_step_before(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    marker = tmp_path / "hung"
    with make_envs(partial(Fragile, "hang", str(marker)), 3, workers=2) as envs:
        envs.step(SAFE)
        before = signal.signal(signal.SIGALRM, lambda *_: marker.exists() and interrupt())
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            with pytest.raises(KeyboardInterrupt):
                envs.step(FATAL)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
        assert envs.load_state_dict(envs.state_dict()) == []
        assert envs.step(SAFE).next_obs[0][:, 2].tolist() == [20, 22, 20]


def test_failures_while_starting():
    with pytest.raises(EnvError, match="env 0, at its first reset.*exit code 3"):
        make_envs(lambda: sys.exit(3), workers=1)
    with pytest.raises(UsageError, match="not an env"):
        make_envs(lambda: None, workers=1)


def test_a_crash_in_mid_step_changes_nothing(tmp_path, caplog):
    make = partial(make_envs, partial(Fragile, "exit", str(tmp_path / "crashed")), 3)
    with make(workers=2) as envs:
        envs.step(SAFE)
        envs.step(FATAL)
        rows = trace(envs, 5)
    with make(workers=0) as reference:
        reference.step(SAFE)
        reference.step(FATAL)
        assert trace(reference, 5) == rows
    assert (
        len(caplog.messages) == 1 and "env 2, as the process died with exit code 7" in caplog.text
    )


def test_a_killed_worker_gets_its_calls_again():
    outcomes = []
    for workers in (0, 2):
        with make_envs(partial(Walk, None), 3, workers=workers, env_seeding="consecutive") as envs:
            envs.call("shift", 5)
            rows = trace(envs, 9)
            for pid in envs.worker_pids[:1]:
                kill(pid)
            envs.state_dict()
            envs.set_attr("pay", 2.0)
            outcomes.append(rows + trace(envs, 9))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("kind", [Unseeded, SelfSaving])
def test_a_killed_worker_whose_envs_ignore_their_seeds(kind, caplog):
    with make_envs(partial(kind, 50), 2, workers=2) as envs:
        trace(envs, 2)
        envs.state_dict()
        trace(envs, 2)
        kill(envs.worker_pids[1])
        envs.state_dict()
        row = trace(envs, 1)[0]
    if kind is SelfSaving:
        assert row["next_obs"][0][1][:2] == [5, row["obs"][0][1][1]] and row["alive"] is None
    else:
        assert (row["alive"], row["truncated"]) == ([True, False], [False, True])
        assert row["after"][0][1][0] == 0 and "no longer exact" in caplog.text


def test_workers_ignore_stop_signals_and_outlive_the_thread_that_made_them(caplog):
    made = []
    thread = threading.Thread(target=lambda: made.append(make_envs(Slow, workers=1)))
    thread.start()
    thread.join()
    with made[0] as envs:
        (pid,) = envs.worker_pids
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(pid, number)
        trace(envs, 3)
        assert envs.call("process") == [(pid, False)] and not caplog.messages


SCRIPT = """
import multiprocessing, re
multiprocessing.set_start_method("spawn")
import numpy as np
from canter.envs import make_envs
from envs_zoo import Walk

class Stuck(Walk):
    def step(self, action):
        print("stuck", flush=True)
        re.match("(a+)+$", "a" * 99 + "b")  # Never returns, and holds the interpreter lock.

envs = make_envs(Stuck, 2, workers=2)
print(*envs.worker_pids, flush=True)
envs.step((np.array([10, 10]),))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a worker that holds the lock")
def test_hung_workers_of_an_unguarded_script_die_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{SCRIPT}")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as main:
        try:
            pids = [int(pid) for pid in main.stdout.readline().split()]
            assert len(pids) == 2 and "stuck" in main.stdout.readline()
            assert "/memfd:canter-envs (deleted)" in Path(f"/proc/{pids[0]}/maps").read_text()
        finally:
            main.kill()
        assert gone(pids)


def test_auto_uses_workers_only_where_they_pay_and_change_nothing():
    class Global(Slow):
        def observe(self):
            return np.random.rand(3)

    lock, made = threading.Lock(), []

    def chosen(env, n_envs=2):
        with make_envs(env, n_envs) as envs:
            return envs.workers

    assert chosen(Slow) == chosen(Global) == (2 if cores() > 1 else 0)
    assert chosen(Slow, 1) == chosen(Slow()) == 0
    assert chosen(lambda: lock and Slow()) == 0
    assert chosen(lambda: made.append(0) or Slow(len(made))) == 0
    assert suitable_workers(10e-6, 1000) == suitable_workers(1e-3, 8, steps=1000) == 0
