import os
import threading
import time

import pytest

from canter.core.errors import UsageError
from canter.processes.child import ChildDied
from canter.processes.remote import TICK, KeepAlive, Remote, RemoteTraceback, encode


class Counter:
    def __init__(self, total, path):
        self.total, self.path = total, path

    def tick(self, number):
        self.total += number

    def run(self, function, scale=1):
        return function(self.total * scale)

    def work(self, seconds):
        alive = KeepAlive(0.0)
        for _ in range(50):
            alive()
            time.sleep(seconds / 50)
        return "done"

    def close(self):
        self.path.write_text(str(self.total))


def refuse(total):
    raise UsageError(f"{total} is too many")


def test_calls_ticks_errors_and_signs_of_life(tmp_path):
    remote = Remote(Counter, 20, tmp_path / "closed", explain=lambda error: KeyError(str(error)))
    remote.send(TICK[1])
    assert remote.busy and remote.receive() is None and not remote.busy
    assert remote.call("run", lambda x: (x, os.getpid()), scale=2) == (42, remote.child.pid)
    with pytest.raises(UsageError, match="21 is too many") as info:
        remote.call("run", refuse)
    assert isinstance(info.value.__cause__, RemoteTraceback)
    assert "in refuse" in str(info.value.__cause__)
    with pytest.raises(KeyError, match="division by zero"):
        remote.call("run", lambda x: x / 0)
    with pytest.raises(KeyError, match="cannot pickle"):
        remote.call("run", lambda x: threading.Lock())
    remote.send(encode("work", 1.2))
    assert remote.receive(timeout=1.0) == "done"
    remote.close(grace=60)
    assert (tmp_path / "closed").read_text() == "21"
    with pytest.raises(ChildDied):
        remote.call("run", abs)


def test_a_silent_child_times_out_and_a_dead_one_is_reported(tmp_path):
    remote = Remote(Counter, 600, tmp_path / "closed", explain=RuntimeError)
    remote.send(encode("run", time.sleep))
    assert not remote.ready()
    with pytest.raises(TimeoutError):
        remote.receive(0.1)
    os.kill(remote.child.pid, 9)
    with pytest.raises(ChildDied, match="SIGKILL"):
        remote.receive()
    remote.close()
