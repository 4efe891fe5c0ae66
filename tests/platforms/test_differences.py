"""Encodings, names and files, where Windows or macOS treats them otherwise than Linux."""

import builtins
import errno
import io
import os
import socket
import sys
import threading
from pathlib import Path, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter import StorageError, UsageError
from canter.cli.main import COMMANDS, main
from canter.core.names import resolve
from canter.processes.channel import Channel
from canter.processes.child import ChildDied
from canter.storage import files
from canter.sweeps.folder_names import FolderNames
from canter.tracking.tables import append


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
def test_help_is_spelled_out_where_the_output_lacks_a_character(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding))
    for command in [*([name] for name in COMMANDS), ["train", "ppo"], ["train", "rainbow"]]:
        assert main([*command, "--help"]) == 0
    print("1 ± 2 in 東", flush=True)
    text = " ".join(written.getvalue().decode(encoding).split())
    assert "lambda-return" in text and ("σ0." if encoding == "cp437" else "sigma0.") in text
    assert text.endswith(f"1 {'+/-' if encoding == 'ascii' else '±'} 2 in \\u6771")
    assert text.count("\\u") == 1


LABELS = st.sampled_from(["a", "A", "aux", "AUX", "con.1", "Nul.tar.gz", "com1", "b.", "B:", "b?"])


@given(st.lists(LABELS | st.text("aA.é É/", max_size=3), unique=True))
def test_each_label_has_a_folder_that_windows_allows_and_keeps_apart(labels):
    names = FolderNames()
    found = [names.within(Path("no such sweep"), label).name for label in labels]
    assert len({name.casefold() for name in found}) == len(labels)
    assert found == [names.within(Path("no such sweep"), label).name for label in labels]
    for name in found:
        assert name == name.rstrip(". ") and not set(name) & set('<>:"/\\|?*')
        assert name.partition(".")[0].upper() not in ("AUX", "CON", "NUL", "COM1")
        assert PureWindowsPath(name).parts == (name,)


def test_a_label_finds_its_folder_again_whatever_the_order(tmp_path):
    names = FolderNames()
    first = {label: names.within(tmp_path, label) for label in ("PPO", "ppo")}
    assert first["PPO"].name == "PPO"
    for made in ("ppo", "PPO"):
        first[made].mkdir()
        assert FolderNames().within(tmp_path, "ppo") == first["ppo"]
    assert FolderNames().within(tmp_path, "PPO") == first["PPO"]


@pytest.mark.skipif(sys.platform != "linux", reason="no other system could have stored them")
def test_a_stored_sweep_keeps_folders_that_only_linux_allows(tmp_path):
    for label in ("PPO", "ppo", "aux"):
        (tmp_path / label).mkdir()
    for label in ("PPO", "ppo", "aux"):
        assert FolderNames().within(tmp_path, label) == tmp_path / label


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (r"C:\runs\a", "Check the path"),
        ("C:/runs/a", "Check the path"),
        (r".\envs\maze.py:make", "not an import name"),
        (r"envs\maze.py:make", "Name its module: 'envs.maze:make'"),
    ],
)
def test_a_windows_path_is_not_imported(name, message):
    with pytest.raises(UsageError, match=message):
        resolve(name)


def denying(monkeypatch, owner, name, times):
    """As Windows does while another program has the file open."""
    real, left = getattr(owner, name), iter(range(times))

    def act(*args, **keywords):
        if next(left, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return real(*args, **keywords)

    monkeypatch.setattr(owner, name, act)


def test_a_file_that_another_program_holds_is_waited_for(tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    monkeypatch.setattr(files, "READING_PATIENCE", 60)
    for owner, name in ((os, "replace"), (Path, "read_bytes"), (Path, "unlink")):
        denying(monkeypatch, owner, name, 3)
    files.write_bytes(path, b"new")
    denying(monkeypatch, builtins, "open", 3)
    assert append(path, b"er") == 5 and files.read_bytes(path) == b"newer"
    files.remove(path)
    assert not os.listdir(tmp_path)


def test_a_file_that_stays_held_is_kept_and_named(tmp_path, monkeypatch):
    files.write_bytes(path := tmp_path / "run.json", b"old")
    monkeypatch.setattr(files, "WRITING_PATIENCE", 0.02)
    denying(monkeypatch, os, "replace", 10**9)
    with pytest.raises(StorageError, match="run.json.*no other program has the file open"):
        files.write_bytes(path, b"new")
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["run.json"]
    with pytest.raises(StorageError, match="Name a file, not a folder"):
        files.write_bytes(tmp_path, b"new")


def test_a_crash_on_windows_is_given_as_its_code_is_known():
    assert str(ChildDied(3221225477)).endswith("3221225477 (0xC0000005)")


def test_messages_of_any_length_arrive_whole_and_then_the_end():
    ours, theirs = map(Channel, socket.socketpair())
    messages = [os.urandom(size) for size in (0, 1, 2**14, 2**14 + 1, 5_000_000)]
    assert not ours.poll()
    sender = threading.Thread(target=lambda: [*map(theirs.send_bytes, messages), theirs.hang_up()])
    sender.start()
    assert [ours.recv_bytes() for _ in messages] == messages
    with pytest.raises(EOFError):
        ours.recv()
    sender.join()
    ours.close()
