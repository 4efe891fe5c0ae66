import os

import pytest

from canter.envs import Child, ChildDied


def test_a_child_answers_times_out_and_reports_its_exit(tmp_path, monkeypatch):
    (tmp_path / "calculator.py").write_text(
        "def serve(connection, base):\n"
        "    while True:\n"
        "        connection.send(connection.recv()(base))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with Child("calculator:serve", 20) as child:
        child.send(lambda base: (base + 1, os.getpid()))
        assert child.recv(60) == (21, child.pid)
        assert not child.poll()
        with pytest.raises(TimeoutError):
            child.recv(0.01)
        child.send(lambda base: os._exit(base))
        with pytest.raises(ChildDied, match="exit code 20") as info:
            child.recv()
        assert info.value.exit_code == 20 and child.poll()
        with pytest.raises(ChildDied):
            child.send(None)
    with Child("calculator:serve", 0) as child:
        child.send(abs)
        child.recv(60)
        child.close(grace=60)
    assert child.exit_code == 0
