import io
import math
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from canter.core.errors import StorageError
from canter.storage import NewerFormatError, check_storable, load, save

POLICY = {"kind": "policy", "version": 1}

arrays = hnp.arrays(
    st.sampled_from(["?", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8"]),
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)
keys = st.sampled_from(["", "a", "a/a", "a~", "0", "__metadata__", 'é"\n', "\udce9"])
trees = st.recursive(
    arrays | keys | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=10,
)


def exact(tree):
    """A form in which equality covers types, order, shapes and every bit of an array."""
    if isinstance(tree, dict):
        return "dict", [(key, exact(value)) for key, value in tree.items()]
    if isinstance(tree, list):
        return "list", [exact(value) for value in tree]
    if isinstance(tree, np.ndarray):
        return tree.dtype, tree.shape, tree.tobytes()
    return repr(tree)


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    path = tmp_path_factory.mktemp("trees") / "tree.safetensors"

    def run(tree):
        save(path, tree, **POLICY)
        return load(path, **POLICY)

    return run


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "policy.safetensors"
    save(path, {"weights": {"actor.0.weight": np.arange(3.0)}, "lr": 1e-3}, **POLICY)
    return path


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(tree=trees)
def test_any_tree_round_trips(round_trip, tree):
    assert exact(round_trip(tree)) == exact(tree)


def test_arrays_whose_paths_read_alike_stay_apart(round_trip):
    tree = {"a/b": np.array(1), "a": {"b": np.array(2)}, "__metadata__": np.array(3)}
    assert exact(round_trip(tree)) == exact(tree)


def test_numpy_scalars_tuples_and_odd_layouts(round_trip):
    grid = np.arange(6, dtype=np.int32).reshape(2, 3)
    odd = (grid.T, grid[:, ::-1], grid.astype(">i4"), np.broadcast_to(np.int32(7), (2,)))
    loaded = round_trip({"odd": odd, "scalars": (np.float32(0.5), np.int8(3), np.True_, -math.inf)})
    assert exact(loaded["scalars"]) == exact([0.5, 3, True, -math.inf])
    assert [array.tolist() for array in loaded["odd"]] == [array.tolist() for array in odd]
    assert all(array.flags.writeable and array.dtype == np.int32 for array in loaded["odd"])


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_generator_goes_on_from_its_stored_state(round_trip, kind):
    first, second = kind(1), kind(2)
    second.state = round_trip(first.state)
    assert first.random_raw(3).tolist() == second.random_raw(3).tolist()


def test_tensors_that_share_memory_or_need_gradients(round_trip):
    import torch

    flat = torch.arange(6.0, requires_grad=True)
    tree = [flat, flat.view(2, 3).T, flat[4], flat[:0], torch.tensor([1.5], dtype=torch.bfloat16)]
    expected = [[0, 1, 2, 3, 4, 5], [[0, 3], [1, 4], [2, 5]], 4, [], [1.5]]
    assert exact(round_trip(tree)) == exact([np.array(item, np.float32) for item in expected])
    with pytest.raises(StorageError, match="no NumPy form.* found at 'a'"):
        check_storable({"a": torch.eye(2).to_sparse()})


def test_any_safetensors_reader_finds_the_weights(path):
    found = safetensors.numpy.load_file(path)
    assert exact(found) == exact({"weights/actor.0.weight": np.arange(3.0)})


def test_another_process_writes_the_same_bytes_without_loading_torch(path):
    code = """
import sys, numpy as np, canter.tracking, canter.storage
tree = {"weights": {"actor.0.weight": np.arange(3.0)}, "lr": 1e-3}
canter.storage.save(sys.argv[1], tree, kind="policy", version=1)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, path.with_name("again")], check=True)
    assert path.with_name("again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1, 2}, "type set"),
        (b"bytes", "type bytes"),
        (1j, "type complex"),
        ({3: "x"}, "key 3 is not a string"),
        (np.array([None]), "dtype object"),
        (np.datetime64("2020-01-01"), "type datetime64"),
        (np.ma.masked_array([1], [True]), "masked array"),
    ],
)
def test_an_unstorable_value_is_named_by_its_path(tmp_path, value, message):
    tree = {"callbacks": [None, {"seen": value}]}
    for attempt in (lambda: check_storable(tree), lambda: save(tmp_path / "a", tree, **POLICY)):
        with pytest.raises(StorageError, match=f"{message}, found at 'callbacks/1/seen'"):
            attempt()
    assert not list(tmp_path.iterdir())


def test_a_tree_that_contains_itself_is_refused():
    tree = {}
    tree["loop"] = tree
    with pytest.raises(StorageError, match="contains itself"):
        check_storable(tree)


def test_every_truncation_is_called_one(path):
    data = path.read_bytes()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(StorageError, match="truncated"):
            load(path, **POLICY)


def test_no_flipped_bit_changes_what_is_loaded_or_passes_for_a_newer_format(path):
    data, expected, harmless = path.read_bytes(), exact(load(path, **POLICY)), 0
    with open(path, "r+b", buffering=0) as file:
        for bit in range(8 * len(data)):
            flipped = bytearray(data)
            flipped[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(flipped)
            try:
                assert exact(load(path, **POLICY)) == expected
                harmless += 1
            except StorageError as error:
                assert not isinstance(error, NewerFormatError) and "\n" not in str(error)
    assert harmless == 0


def test_a_flipped_weight_fails_the_checksum(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\x41")
    with pytest.raises(StorageError, match="damaged: its checksum"):
        load(path, **POLICY)


def zip_archive():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("data.pkl", "")
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (pickle.dumps({"a": 1}), "a pickle"),
        (pickle.dumps({"a": 1}, protocol=2), "a pickle"),
        (zip_archive(), "a zip archive"),
        (b"hello", "format other than safetensors"),
        (bytes(4096), "format other than safetensors"),
        (safetensors.numpy.save({"a": np.ones(1)}), "another program's safetensors"),
        (safetensors.numpy.save({"a": np.ones(1)}, {"format": "pt"}), "another program's"),
        (safetensors.numpy.save({}, {"canter": "[]"}), "header does not describe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_for_what_it_is(path, data, message):
    path.write_bytes(data)
    with pytest.raises(StorageError, match=message) as caught:
        load(path, **POLICY)
    assert str(caught.value).startswith(str(path))


def test_a_missing_file_a_folder_and_another_kind(path):
    with pytest.raises(StorageError, match="does not exist"):
        load(path.with_name("absent"), **POLICY)
    with pytest.raises(StorageError, match="is a folder"):
        load(path.parent, **POLICY)
    with pytest.raises(StorageError, match="a Canter policy file, where a checkpoint file"):
        load(path, kind="checkpoint", version=1)


def test_an_older_version_opens_and_a_newer_one_is_refused(path):
    assert load(path, kind="policy", version=2)["lr"] == 1e-3
    save(path, {}, kind="policy", version=2)
    with pytest.raises(NewerFormatError, match="version is 2.* up to 1. Upgrade"):
        load(path, **POLICY)
