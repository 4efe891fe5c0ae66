import multiprocessing
import os
import resource
import signal
import stat
import sys

import pytest

from canter.core.errors import StorageError
from canter.storage.files import read_text, write_bytes


def test_replaces_a_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "new" / "folder" / "file"
    write_bytes(path, b"a longer first version")
    write_bytes(str(path), b"second")
    assert path.read_bytes() == b"second"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_permissions_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        write_bytes(tmp_path / "file", b"x")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


def test_running_out_of_room_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    write_bytes(path, b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StorageError) as caught:
            write_bytes(path, bytes(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(caught.value).startswith(f"cannot write {path}: File too large. Raise the limit")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("folder", "Name a file, not a folder"),
        ("file/inside", "A file is in the way"),
        ("x" * 300, "Choose a shorter name"),
    ],
    ids=["folder", "through a file", "long"],
)
def test_an_impossible_path_names_its_remedy(tmp_path, name, remedy):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=remedy):
        write_bytes(tmp_path / name, b"x")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]


def test_a_kill_just_before_the_rename_keeps_the_old_file(tmp_path):
    def write_and_die():
        sys.addaudithook(lambda event, _: event == "os.rename" and signal.raise_signal(9))
        write_bytes(tmp_path / "file", b"new")

    write_bytes(tmp_path / "file", b"old")
    child = multiprocessing.get_context("fork").Process(target=write_and_die)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"new", b"old"]
    assert (tmp_path / "file").read_bytes() == b"old"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("word", ["plain", "Größe", "€5", "20°", "“ppo”", "coding: cp1252 é"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, word, encoding):
    text = f'label = "{word}"\r\n'
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (b"1,a\n" * 60_000 + b"2,\xe9\n", "1,a\n" * 60_000 + "2,é\n"),
        ("1,größe\n2,grö".encode()[:-1], "1,größe\n2,gr"),
        ("1,größe\n".encode() + bytes(99), "1,größe\n" + "\0" * 99),
        ("a,b\n1,、\n".encode("shift_jis"), "a,b\n1,\x81A\n"),
    ],
    ids=["empty", "late accent", "torn character", "after a power cut", "unknown code page"],
)
def test_unusual_text_keeps_its_digits(tmp_path, data, text):
    (tmp_path / "file").write_bytes(data)
    assert read_text(tmp_path / "file") == text
