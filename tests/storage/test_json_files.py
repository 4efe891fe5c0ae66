import json
import math
import pickle

import numpy as np
import pytest

from canter.core.errors import StorageError
from canter.storage import NewerFormatError, load_json, save_json


def test_the_file_is_strict_readable_json_and_round_trips(tmp_path):
    path = tmp_path / "run.json"
    content = {"name": "é", "steps": np.int64(3), "bounds": np.array([-np.inf, 1]), "x": math.nan}
    save_json(path, content, kind="run", version=2)
    text = path.read_text(encoding="utf-8")
    assert text.startswith('{\n  "format": "canter.run",\n  "version": 2,\n  "name": "é",')
    json.loads(text, parse_constant=pytest.fail)
    loaded = load_json(path, kind="run", version=3)
    assert math.isnan(loaded.pop("x"))
    assert loaded == {"name": "é", "steps": 3, "bounds": [-math.inf, 1.0]}


def test_a_path_that_is_not_unicode_round_trips(tmp_path):
    save_json(tmp_path / "a", {"path": "caf\udce9"}, kind="run", version=1)
    assert load_json(tmp_path / "a", kind="run", version=1) == {"path": "caf\udce9"}


def test_the_files_own_keys_are_refused(tmp_path):
    with pytest.raises(StorageError, match="'version' is kept"):
        save_json(tmp_path / "a", {"version": 7}, kind="run", version=1)


def test_a_byte_order_mark_from_an_editor_is_accepted(tmp_path):
    (tmp_path / "a").write_text('{"format": "canter.run", "version": 1, "a": 1}', "utf-8-sig")
    assert load_json(tmp_path / "a", kind="run", version=1) == {"a": 1}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b'{"format": "canter.run",\n"vers', "truncated or stops being valid JSON at line 2"),
        (pickle.dumps({}), "a pickle"),
        (b"[" * 100_000, "format other than JSON"),
        (b"[1]", "another program's JSON"),
        (b'{"format": "canter.sweep", "version": 1}', "a Canter sweep file, where a run file"),
        (b'{"format": "canter.run", "version": "1"}', "its format version is '1'"),
        (b'{"format": "canter.run", "version": 2}', "newer Canter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_bad_file_has_its_own_line(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(StorageError, match=message) as caught:
        load_json(tmp_path / "a", kind="run", version=1)
    assert "\n" not in str(caught.value)
    assert isinstance(caught.value, NewerFormatError) == (message == "newer Canter")
