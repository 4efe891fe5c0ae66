import errno

import pytest

from canter.core.errors import StorageError
from canter.storage import NewerFormatError
from canter.tracking import RunFolder
from canter.tracking.journal import Journal, prune_journal, read_journal


def write(folder, numbers):
    journal = Journal(folder)
    for number in numbers:
        journal.append(number, b"call %d" % number)
    journal.close()


def read(folder, start=0):
    return [int(record.split()[1]) for record in read_journal(folder, start)]


def test_a_last_record_that_is_torn_at_any_byte_is_left_out(tmp_path):
    write(folder := RunFolder(tmp_path), range(3))
    whole = (path := folder.checkpoints / "journal-1.bin").read_bytes()
    for lost in range(1, 23):
        for padding in (b"", bytes(40)):  # a power cut may leave zeros
            path.write_bytes(whole[:-lost] + padding)
            assert read(folder) == [0, 1]
    write(folder, [2, 3])
    assert read(folder, 1) == [1, 2, 3]


def test_a_write_that_fails_half_way_leaves_no_trace(tmp_path):
    class Full:
        name, calls = "journal", 0

        def write(self, data):
            self.calls += 1
            if self.calls > 1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return file.write(data[:30])

    journal = Journal(folder := RunFolder(tmp_path))
    file, journal._file = journal._file, Full()
    with pytest.raises(StorageError, match="Free some space"):
        journal.append(0, bytes(100))
    journal._file = file
    for number in range(2):
        journal.append(number, b"call %d" % number)
    journal.close()
    assert read(folder) == [0, 1]


def test_what_lies_beyond_a_gap_never_comes_back(tmp_path, notices):
    write(folder := RunFolder(tmp_path), [0, 1])
    write(folder, [3, 4])
    assert read(folder) == [0, 1] and "gap" in notices[0]
    write(folder, [2])
    assert read(folder) == [0, 1, 2]


@pytest.mark.parametrize(("start", "left"), [(1, 4), (2, 2), (3, 2), (4, 1), (9, 1)])
def test_only_files_that_are_not_needed_are_pruned(start, left, tmp_path):
    for numbers in ([0, 1], [], [2, 3], [4]):
        write(folder := RunFolder(tmp_path), numbers)
    prune_journal(folder, start)
    assert read(folder, start) == [*range(start, 5)]
    assert len([*folder.checkpoints.iterdir()]) == left


def test_a_newer_format_is_refused(tmp_path):
    write(folder := RunFolder(tmp_path), [0])
    path = folder.checkpoints / "journal-1.bin"
    path.write_bytes(path.read_bytes().replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(NewerFormatError):
        read(folder)
