"""What a fork shares with the next, in a real child and without PyTorch."""

import os
import signal
import sys

import pytest

from canter.envs import Child, ChildDied

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

SERVER = """
from canter.processes.forks import Forks

def serve(connection, prepare):
    forks, state = Forks(), {}
    exec(prepare, state)
    while True:
        text = connection.recv()
        forks.call(lambda: connection.send(eval(text, state)))
"""
IMPORTS = "import atexit, os, signal, sys, threading, time, numpy as np; seen = []\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "forking_server.py").write_text(SERVER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda prepare="": Child("forking_server:serve", IMPORTS + prepare)


def ask(child, text):
    child.send(text)
    return child.recv(60)


def test_a_fork_leaves_only_its_files_and_imports_behind(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")  # whose threads do not stand in the way
    prepare = "log = open('log', 'w'); log.write('a'); atexit.register(log.write, 'z')"
    with server(prepare) as child:
        leak = "seen.append(0), log.write('b'), atexit.register(log.write, 'c') and os.getpid()"
        pids = {ask(child, leak)[-1] for _ in range(2)}
        assert ask(child, "seen") == [] and len(pids - {child.pid}) == 2
        assert ask(child, "np.random.rand()") != ask(child, "np.random.rand()")
        assert ask(child, "'wave' in sys.modules, __import__('wave').__name__") == (False, "wave")
        assert ask(child, "'wave' in sys.modules")
        child.close(grace=60)
    assert (tmp_path / "log").read_text() == "abcbcz"


def test_a_seed_that_an_import_sets_holds_in_every_fork(server):
    with server("np.random.seed(0)") as child:
        assert ask(child, "np.random.randint(99)") == ask(child, "np.random.randint(99)") == 44


def test_a_process_with_a_thread_does_the_work_itself(server):
    with server("threading.Thread(target=time.sleep, args=[99], daemon=True).start()") as child:
        assert ask(child, "os.getpid()") == child.pid


@pytest.mark.parametrize(("end", "code"), [("os._exit(0)", 0), ("os.kill(os.getpid(), 9)", -9)])
def test_the_death_of_a_fork_is_the_childs(server, end, code):
    with server() as child, pytest.raises(ChildDied) as death:
        ask(child, end)
    assert death.value.exit_code == code


def test_a_fork_dies_with_its_child(server):
    prepare = """
def wait():
    connection = sys._getframe(2).f_locals["connection"]
    connection.send(os.getpid())
    while True:
        time.sleep(0.01)
"""
    with server(prepare) as child:
        assert ask(child, "wait()") != child.pid
        os.kill(child.pid, signal.SIGKILL)
        assert child.connection.poll(60)  # the socket closes once the fork has gone too
        with pytest.raises(EOFError):
            child.connection.recv()
