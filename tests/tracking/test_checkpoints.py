import itertools
import multiprocessing
import shutil
import signal
import sys

import numpy as np
import pytest

from canter import storage
from canter.core.errors import StorageError, UsageError
from canter.storage.migrations import CHECKPOINT_VERSION
from canter.tracking import Checkpoints, RunFolder
from canter.tracking.segments import MAX_BYTES, MAX_SMALL, SMALL_BYTES, plan_segments


class Ring:
    """A history whose every row is filled with its own number, plus an offset."""

    def __init__(self, capacity, width=2):
        self.table = np.full((capacity, width), -1, np.int64)
        self.stop = 0
        self.reads = []

    @property
    def span(self):
        return max(0, self.stop - len(self.table)), self.stop

    def add(self, count, offset=0):
        rows = np.arange(self.stop, self.stop + count)
        self.table[rows % len(self.table)] = rows[:, None] + offset
        self.stop += count

    def read(self, start, stop):
        assert self.span[0] <= start < stop <= self.stop
        self.reads.append(stop - start)
        return {"obs": self.table[np.arange(start, stop) % len(self.table)]}

    def write(self, start, rows):
        stop = start + len(rows["obs"])
        assert self.span[0] <= start < stop <= self.stop
        self.table[np.arange(start, stop) % len(self.table)] = rows["obs"]

    def values(self):
        return self.table[np.arange(*self.span) % len(self.table), -1].tolist()


def advance(checkpoints, ring, *counts, offset=0):
    for count in counts:
        ring.add(count, offset)
        checkpoints.save(ring.stop, {"stop": ring.stop}, {"replay": ring})


def resume(folder, capacity, width=2):
    checkpoints, ring = Checkpoints(folder), Ring(capacity, width)
    if checkpoint := checkpoints.load():
        ring.stop = checkpoint.state["stop"]
        assert checkpoint.step == ring.stop
        checkpoint.restore({"replay": ring})
    return checkpoints, ring


def saves(folder):
    return sorted(folder.checkpoints.glob("step-*"))


def segments(folder):
    """The row range of each segment file."""
    names = (path.name.split("-") for path in folder.segments.iterdir())
    return sorted((int(name[2]), int(name[3])) for name in names)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_there_is_none_before_the_first_save(folder):
    assert Checkpoints(folder).load() is None
    with pytest.raises(UsageError, match="at least 1"):
        Checkpoints(folder, keep=0)


def test_a_wrapped_history_comes_back_and_unneeded_files_go(folder):
    advance(Checkpoints(folder), Ring(25), 0, 10, 10, 10, 10, 10)
    assert resume(folder, 25)[1].values() == list(range(25, 50))
    assert len(saves(folder)) == 2
    assert segments(folder) == [(10, 20), (20, 30), (30, 40), (40, 50)]


def test_more_rows_than_the_history_holds_between_two_saves(folder):
    advance(Checkpoints(folder, keep=1), Ring(25), 10, 100)
    assert resume(folder, 25)[1].values() == list(range(85, 110))
    assert segments(folder) == [(85, 110)]


def test_a_save_writes_only_the_new_rows_after_a_resume_too(folder):
    advance(Checkpoints(folder), Ring(200_000), 200_000)
    checkpoints, ring = resume(folder, 200_000)
    advance(checkpoints, ring, 7)
    assert segments(folder) == [(0, 200_000), (200_000, 200_007)]
    assert max(ring.reads) == 7


def test_frequent_saves_keep_both_files_and_rewriting_bounded(folder):
    row_bytes, capacity = 8 * 1024, 600
    checkpoints, ring = Checkpoints(folder), Ring(capacity, row_bytes // 8)
    for _ in range(160):
        ring.reads.clear()
        advance(checkpoints, ring, 5)
        assert sum(ring.reads) <= 5 + 1 + SMALL_BYTES // row_bytes
        assert len(segments(folder)) <= capacity * row_bytes // SMALL_BYTES + MAX_SMALL + 3
    assert resume(folder, capacity, row_bytes // 8)[1].values() == list(range(200, 800))


def test_many_new_rows_are_cut_into_bounded_segments():
    ring = Ring(1000, 2**14)
    ring.stop = 1000
    planned = plan_segments("replay", ring, [], serial=1)
    assert [(s.start, s.stop) for s in planned] == [(0, 250), (250, 500), (500, 750), (750, 1000)]
    assert 250 * ring.table[0].nbytes <= MAX_BYTES < 334 * ring.table[0].nbytes


def test_a_second_save_at_one_step_supersedes_the_first(folder):
    checkpoints, ring = Checkpoints(folder), Ring(25)
    advance(checkpoints, ring, 10, 10)
    checkpoints.save(20, {"stop": 20, "again": True}, {"replay": ring})
    assert Checkpoints(folder).load().state["again"]
    assert resume(folder, 25)[1].values() == list(range(20))
    assert [int(path.name.split("-")[1]) for path in saves(folder)] == [10, 20]


def test_a_history_that_began_again_is_written_afresh(folder):
    checkpoints, ring = Checkpoints(folder), Ring(25)
    advance(checkpoints, ring, 20)
    ring.stop = 0
    advance(checkpoints, ring, 5, offset=100)
    assert resume(folder, 25)[1].values() == list(range(100, 105))


@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("target", ["step-*30-save-3*", "segments/*-save-3*"])
def test_damage_falls_back_and_the_abandoned_future_is_forgotten(folder, caplog, target, damage):
    advance(Checkpoints(folder), Ring(100), 10, 10, 10)
    (path,) = folder.checkpoints.glob(target)
    damage(path)
    checkpoints, ring = resume(folder, 100)
    (message,) = caplog.messages
    assert "checkpoint at step 20" in message and path.name in message
    assert ring.values() == list(range(20))

    advance(checkpoints, ring, 5, offset=100)
    assert resume(folder, 100)[1].values() == [*range(20), *range(120, 125)]
    assert [int(path.name.split("-")[1]) for path in saves(folder)] == [20, 25]
    assert segments(folder) == [(0, 10), (10, 20), (20, 25)]
    assert len(caplog.messages) == 1


def test_nothing_usable_is_an_error_and_not_a_fresh_start(folder, caplog):
    advance(Checkpoints(folder), Ring(100), 10, 10)
    next(folder.segments.glob("*-0-10-*")).unlink()
    with pytest.raises(StorageError, match="no checkpoint .* can be used: .*does not exist"):
        Checkpoints(folder).load()
    for path in saves(folder):
        path.unlink()
    with pytest.raises(StorageError, match="their files are gone"):
        Checkpoints(folder).load()
    assert not caplog.messages


def test_a_newer_format_is_refused_and_kept(folder):
    advance(Checkpoints(folder), Ring(100), 10, 10)
    storage.save(saves(folder)[-1], {}, kind="checkpoint", version=CHECKPOINT_VERSION + 1)
    with pytest.raises(storage.NewerFormatError):
        Checkpoints(folder).load()
    with pytest.raises(storage.NewerFormatError):
        Checkpoints(folder).save(30, {}, {})
    assert len(saves(folder)) == 2


def test_restoring_into_other_histories_is_refused(folder):
    advance(Checkpoints(folder), Ring(100), 10)
    with pytest.raises(StorageError, match=r"holds the histories \['replay'\]"):
        Checkpoints(folder).load().restore({})


def test_a_failed_save_harms_nothing_and_the_next_one_works(folder, file_size_limit):
    checkpoints, ring = Checkpoints(folder, keep=1), Ring(100)
    advance(checkpoints, ring, 10)
    before = set(folder.path.rglob("*"))
    ring.add(10)
    with file_size_limit(4000), pytest.raises(StorageError, match="cannot write .*step-"):
        checkpoints.save(20, {"weights": np.zeros(1000)}, {"replay": ring})
    assert set(folder.path.rglob("*")) == before
    assert resume(folder, 100)[1].values() == list(range(10))
    advance(checkpoints, ring, 10)
    assert resume(folder, 100)[1].values() == list(range(30))
    assert segments(folder) == [(0, 10), (10, 30)]


def save_until_killed(folder, operation):
    """Die by SIGKILL just before that many-th file is opened, renamed or removed."""
    count = itertools.count()

    def audit(event, _):
        if event in ("open", "os.rename", "os.remove") and next(count) == operation:
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(audit)
    advance(Checkpoints(folder, keep=1), Ring(15), 10, 10, 0, 10)


def test_a_kill_at_any_file_operation_leaves_the_latest_whole_checkpoint(tmp_path, caplog):
    folder, reached = RunFolder(tmp_path / "run"), []
    for operation in itertools.count():
        child = multiprocessing.get_context("fork").Process(
            target=save_until_killed, args=(folder, operation)
        )
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        folder.lock()
        checkpoints, ring = resume(folder, 15)
        assert ring.values() == list(range(*ring.span))
        reached.append(ring.stop)
        advance(checkpoints, ring, 20, 20, offset=100)
        assert resume(folder, 15)[1].values() == [100 + row for row in range(*ring.span)]
        folder.unlock()
        assert sum(path.is_file() for path in folder.path.rglob("*")) == 4
        shutil.rmtree(folder.path)
    assert child.exitcode == 0
    assert reached == sorted(reached) and set(reached) == {0, 10, 20, 30}
    assert not caplog.messages
