import fcntl
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from canter.core.errors import StorageError
from canter.tracking import Checkpoints, RunFolder, RunLog, new_folder

HOLDER = """
import os, sys
from canter.tracking import RunFolder
RunFolder(sys.argv[1]).lock()
if os.fork() == 0:
    print("locked", flush=True)
    sys.stdin.read()
    print("the child outlived its parent", flush=True)
else:
    os.wait()
"""


def test_a_lock_names_its_holder_and_dies_with_it_although_a_child_lives_on(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    folder = RunFolder(tmp_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(StorageError, match=f"in use by process {holder.pid}\\."):
            folder.lock()
        holder.kill()
        holder.wait()
        folder.lock()
        holder.stdin.close()
        assert holder.stdout.read() == b"the child outlived its parent\n"
    folder.unlock()


def test_a_lock_excludes_this_process_too_and_survives_a_copy_of_the_folder(folder, tmp_path):
    shutil.copytree(folder.path, tmp_path / "backup")
    folder.lock()
    second = RunFolder(folder.path)
    second.unlock()
    with pytest.raises(StorageError, match=rf"in this process \({os.getpid()}\)"):
        second.lock()
    folder.unlock()
    second.lock()
    second.unlock()
    assert not list(folder.path.iterdir())


def test_a_lock_is_the_one_that_earlier_releases_take(tmp_path):
    folder = RunFolder(tmp_path)
    with open(tmp_path / ".canter.lock", "w") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        with pytest.raises(StorageError, match="in use by another process"):
            folder.lock()
    folder.lock()
    with open(tmp_path / ".canter.lock") as theirs, pytest.raises(BlockingIOError):
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
    folder.unlock()


def test_a_forked_child_cannot_unlock_its_parents_folder(folder):
    child = multiprocessing.get_context("fork").Process(target=folder.unlock)
    child.start()
    child.join()
    assert child.exitcode == 0
    with pytest.raises(StorageError, match="in this process"):
        RunFolder(folder.path).lock()


def test_only_the_lock_holder_removes_half_written_files(folder):
    folder.segments.mkdir(parents=True)
    stale, users = folder.segments / ".canter-00ff.tmp", folder.path / "notes.tmp"
    stale.touch()
    users.touch()
    with pytest.raises(StorageError):
        RunFolder(folder.path).lock()
    assert stale.exists()
    folder.unlock()
    folder.lock()
    assert users.exists() and not stale.exists()


def test_clear_removes_the_run_and_none_of_the_users_files(folder):
    users = [folder.path / "notes.md", folder.checkpoints / "mine.safetensors"]
    folder.checkpoints.mkdir()
    for path in users:
        path.touch()
    assert not folder.exists
    for path in (folder.config, folder.policy, folder.best):
        path.touch()
    folder.write_record({"status": "running"})
    RunLog(folder).start({}, 0)
    Checkpoints(folder).save(1, {}, {})
    assert folder.exists and folder.read_record() == {"status": "running"}
    folder.clear()
    assert not folder.exists
    with pytest.raises(StorageError, match="in use"):
        RunFolder(folder.path).lock()
    folder.unlock()
    assert {path for path in folder.path.rglob("*") if path.is_file()} == set(users)


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "run").touch()
    assert not RunFolder(tmp_path / "run").exists
    with pytest.raises(StorageError, match="A file is in the way"):
        RunFolder(tmp_path / "run").lock()


def test_racing_callers_each_get_their_own_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda _: new_folder(tmp_path, "ppo", "CartPole-v1"), range(24)))
    assert {path.name for path in paths} == {f"ppo-CartPole-v1-{n}" for n in range(1, 25)}


@pytest.mark.parametrize(
    ("algorithm", "env", "name"),
    [
        ("dqn", "ALE/Pong-v5", "dqn-ALE-Pong-v5-1"),
        ("my_pkg:MySAC", "<lambda>", "my_pkg-MySAC-lambda-1"),
        ("..", "../../up", "up-1"),
        ("", "", "run-1"),
        ("ppo", "x" * 500, f"ppo-{'x' * 30}-1"),
    ],
    ids=range(5),
)
def test_a_new_folder_has_a_safe_name(tmp_path, algorithm, env, name):
    assert new_folder(tmp_path / "runs", algorithm, env) == tmp_path / "runs" / name
    assert (tmp_path / "runs" / name).is_dir()
