import numpy as np
import pytest

from canter import Dataset, UsageError
from canter.core.specs import EnvSpec, Space

LOG = """episode,obs_0,obs_1,action,reward,terminated,truncated
a,0.5,1200.25,0.25,1,false,false
a,1.5,-2,-0.5,2,true,false
b,2.5,3,0.75,3,false,false
b,3.5,4,1,4,false,true
c,4.5,5,0,5,true,false
"""
GERMAN = LOG.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Dataset.from_table(tmp_path / "log.csv", **options)

    return read


def check(data):
    assert data.obs[0][:].tolist() == [[0.5, 1200.25], [1.5, -2], [2.5, 3], [4.5, 5]]
    assert data.next_obs[0][:, 0].tolist() == [1.5, 1.5, 3.5, 4.5]
    assert data.action[0][:].tolist() == [[0.25], [-0.5], [0.75], [0]]
    assert data.reward.tolist() == [1, 2, 3, 5]
    assert data.terminated.tolist() == [False, True, False, True]
    assert data.truncated.tolist() == [False, False, True, False]


SAME = {
    "plain": LOG,
    "decimal commas": GERMAN,
    "quoted decimal commas": "\n".join(f'"{x}"' for x in GERMAN.split()).replace(";", '","'),
    "tabs in UTF-16": LOG.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": LOG.encode("utf-16-le"),
    "cp1252 far down": LOG.replace("\nc,", "\n" * 200_000 + "ç,").encode("cp1252"),
    "BOM and CRLF": "\ufeff" + LOG.replace("\n", "\r\n"),
    "old Mac lines": LOG.replace("\n", "\r"),
    "cp1252": LOG.replace("a,", "ä,").encode("cp1252"),
    "titles": 'sep=;\n"State, action and reward log";;\n\n' + GERMAN,
    "blank rows": LOG.replace("\nb", "\n\n,,,,,,\nb") + "\n\n",
    "spreadsheet flags": GERMAN.replace("true", "WAHR").replace("false", "FALSE"),
    "number flags": LOG.replace("true", "1.0").replace("false", "0"),
    "padding": LOG.replace(",", " , ").replace("\n", ",,\n"),
    "other names": "# " + LOG.replace("obs_0,obs_1", "State[0],State[1]").replace("rew", "Rew"),
    "spaced thousands": GERMAN.replace("1200", "1\u00a0200").replace("-", "\u2212"),
    "done and truncated": LOG.replace("terminated", "done").replace("false,true", "true,true"),
    "episode alone truncates": "\n".join(line.rpartition(",")[0] for line in LOG.split()),
    "columns reversed": "\n".join(",".join(line.split(",")[::-1]) for line in LOG.split()),
}


@pytest.mark.parametrize("form", SAME)
def test_every_way_of_saving_gives_the_same_dataset(read, form):
    check(read(SAME[form]))


REFUSED = [
    (LOG.replace("action", "torque"), "no action column among episode, obs_0, obs_1, torque"),
    (LOG.replace("obs_1", "obs_2"), "no number 1"),
    (LOG.replace("obs_1", "obs_0"), "two columns named 'obs_0'"),
    (LOG.replace("episode", "next_obs_0"), "no column next_obs_1"),
    ("title\n\n" + LOG.replace("2.5", "NaN"), r"obs_0 in line 6 of .*log.csv \(nan\)"),
    (LOG.replace("0.75", ""), "action in line 4 of .* is empty"),
    (LOG.replace("0.75", "75%"), r"action in line 4 of .* \('75%'\) is not a number"),
    (LOG.replace("5,true", "5,2"), r"terminated in line 6 of .* is neither"),
    (LOG.replace("0.75", "0,75"), "line 4 of .* has 8 cells.*decimal commas in quotes"),
    (LOG[:-10], "line 6 of .* has 6 cells"),
    (LOG.replace("b,2", '"b,2'), "line 4 of .* is not valid CSV"),
    (LOG + LOG, "line 7 of .* repeats the header"),
    (LOG.replace("b,3", ",3"), "episode in line 5 of .* is empty"),
    (GERMAN.replace(";3;0", ";1.234;0"), r"line 4 of .* \(1.234\) has a point and .* has a comma"),
    (GERMAN.replace("1200", "1.200"), "line 2 of .* If it separates thousands"),
    ("obs;action\n1,234;1\n", r"line 2 of .* \(1,234\) could hold decimals or thousands"),
    ("obs;action\n1.234;1\n", "could hold decimals or thousands"),
    (
        "obs,action\n[1. 2.],1\n[1.],1\n",
        "obs in line 3 of .* has 1 entries, but earlier rows have 2",
    ),
    ("obs,action\n[[1 2] [3]],1\n", "obs in line 2 of .* is neither a number nor an array"),
    ("obs,action\n[1. nan],1\n", r"obs in line 2 of .* \(nan\)"),
    ("obs,action\n[0. 1. ... 8. 9.],1\n", "obs in line 2 of .* values are lost"),
    ("step,obs,action,reward\n0,1,1,1\n2,1,1,1\n1,1,1,1\n", "line 4 of .* is 1, after 2"),
    (LOG.split()[0], "a header and no rows"),
    ("", "is empty"),
    (b"PK\x03\x04....", "zip archive"),
    (bytes(range(256)), "Save it as UTF-8"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_doubtful_table_is_refused_with_its_cause(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_the_decimal_mark_can_be_given(read):
    check(read(GERMAN.replace("1200", "1.200"), decimal=","))
    for decimal, value in {",": 1.125, ".": 1125}.items():
        assert read("obs;action\n1,125;1\n", decimal=decimal).obs[0][0] == value
    with pytest.raises(UsageError, match="given as ','"):
        read(LOG, decimal=",")


def test_columns_can_be_named(read, notices):
    text = LOG.replace("obs_", "joint ").replace("action,reward", "u,gain")
    data = read(text, obs="joint *", action=["u"], reward="gain")
    check(data)
    assert data.source is None and read(LOG).source.endswith("log.csv")
    read(text, obs="joint *", action="u")
    assert "are not used: gain" in notices[-1]
    with pytest.raises(UsageError, match="unknown column 'gian'. Did you mean 'gain'"):
        read(text, obs="joint *", action="u", reward="gian")


def test_an_action_outside_the_envs_range_is_reported_with_its_line(read):
    data = read(LOG.replace("c,4.5,5,0", "\nc,4.5,5,7"))
    with pytest.raises(UsageError, match=r"action in line 7 of .*log.csv \(7.0\) is outside"):
        data.for_spec(EnvSpec(Space("box", (2,)), Space("box", (1,), "float32", -1, 1)))


def test_whole_actions_are_choices_however_they_are_spelled(read):
    text = "obs,action,action_prob,action_mask_0,action_mask_1\n3,1.0,0.5,0,1\n0,0.0,0.5,1,1\n"
    data = read(text)
    assert data.spec.action.choices == (2,) and data.mask.tolist() == [[0, 1], [1, 1]]
    assert read(text, discrete=False, mask=[]).spec.action.kind == "box"
    grid = data.for_spec(EnvSpec(Space("discrete", (), "int64", 0, 3), data.spec.action))
    (obs,) = next(grid.obs_chunks())
    assert (obs.dtype, obs.tolist()) == (np.int64, [3, 0])


def test_a_step_counter_shows_restarts_and_missing_rows(read):
    rows = [f"{step},{obs},0.5,1" for obs, step in enumerate([0, 1, 2, 0, 1, 5, 6])]
    data = read("\n".join(["step,obs,action,reward", *rows]), terminated=False)
    assert data.obs[0][:, 0].tolist() == [0, 1, 3, 5]
    assert data.ends.tolist() == [False, True, True, True]
    assert data.truncated.tolist() == [False, True, False, False]


def test_interleaved_episodes_are_not_chained_even_where_they_join_up(read):
    rows = ["a,0,1,0", "b,1,2,0", "a,1,2,1", "b,2,3,1"]
    text = "\n".join(["episode,obs,next_obs,terminated,action,reward", *(f"{x},1,1" for x in rows)])
    data = read(text)
    assert data.in_order.obs[0][:, 0].tolist() == [0, 1, 1, 2] and not data.truncated.any()
    assert data.returns.tolist() == [2, 2]


@pytest.mark.parametrize(
    "cell",
    [
        "[ 0.  -0.5  1.   2. ]",
        "[ 0.e+00 -5.e-01\n  1.e+00  2.e+00]",
        "[0, -0.5, 1, 2]",
        "(0.0, -0.5, 1.0, 2.0)",
        "[[ 0.  -0.5]\n [ 1.   2. ]]",
        "[array([ 0. , -0.5], dtype=float32), array([1., 2.])]",
        "[np.float32(0.0), np.float32(-0.5), True, np.int64(2)]",
        "tensor([ 0.0000, -0.5000,  1.0000,  2.0000], device='cuda:0')",
    ],
)
def test_a_cell_may_hold_a_printed_array(read, cell):
    data = read(f';obs;action;reward\n0;"{cell}";[0.25];1,5\n1;"{cell}";[-1.];2\n')
    assert data.obs[0].reshape(2, 4).tolist() == [[0, -0.5, 1, 2]] * 2
    assert data.obs[0].ndim == (3 if cell.count("[") > 1 else 2)
    assert (data.action[0].tolist(), data.reward.tolist()) == ([[0.25], [-1]], [1.5, 2])


@pytest.mark.extras
@pytest.mark.parametrize("shape", [(2,), (40,), (3, 4)])
@pytest.mark.parametrize("cell", [np.asarray, np.ndarray.tolist, list])
def test_a_dataframe_of_arrays_is_read_however_it_is_saved(tmp_path, shape, cell):
    import pandas as pd

    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(7, *shape)).astype(np.float32), rng.uniform(-1, 1, (6, 2))
    arrays = {"state": obs[:6], "action": action, "next_state": obs[1:]}
    frame = pd.DataFrame({name: [cell(row) for row in x] for name, x in arrays.items()})
    frame = frame.assign(reward=range(6), terminated=[False] * 5 + [True], note="fine")
    frame.to_csv(tmp_path / "log.csv")
    frame.map(lambda x: np.asarray(x).tolist()).to_parquet(tmp_path / "log.parquet")
    for data in (
        *map(Dataset.load, (frame, tmp_path / "log.csv", tmp_path / "log.parquet")),
        Dataset.from_table(pd.read_csv(tmp_path / "log.csv")),
        Dataset.from_arrays(*(frame[x] for x in ("state", "action", "reward", "next_state"))),
    ):
        for ours, theirs in zip(
            (data.obs, data.action, data.next_obs), arrays.values(), strict=True
        ):
            np.testing.assert_allclose(ours[0], theirs, atol=1e-6)
        assert data.reward.tolist() == list(range(6))


@pytest.mark.extras
def test_a_dataframe_keeps_its_pictures_and_its_named_index(tmp_path):
    import pandas as pd

    eye = np.random.default_rng(0).integers(256, size=(4, 20, 20, 3), dtype=np.uint8)
    frame = pd.DataFrame({"episode": list("abab"), "obs": list(eye), "action": [0, 1, 1, 0]})
    frame = frame.assign(reward=[1, 2, 3, 4], terminated=[0, 0, 1, 1]).set_index("episode")
    data = Dataset.from_table(frame)
    assert data.spec.obs.is_image and data.returns.tolist() == [4, 6]
    assert (data.next_obs[0][0] == eye[2]).all()
    frame.to_csv(tmp_path / "log.csv")
    with pytest.raises(UsageError, match="shortened to '...' .* values are lost"):
        Dataset.load(tmp_path / "log.csv")


@pytest.mark.extras
def test_parquet_takes_plain_and_list_columns(tmp_path):
    import pyarrow as pa
    from pyarrow import csv, parquet

    def load(table):
        parquet.write_table(table, tmp_path / "log.parquet", row_group_size=2)
        return Dataset.load(tmp_path / "log.parquet")

    table = csv.read_csv(pa.BufferReader(LOG.encode()))
    check(load(table))
    obs = np.column_stack([table["obs_0"], table["obs_1"]]).tolist()
    rest = table.drop_columns(["obs_0", "obs_1"])
    check(load(rest.append_column("observation", pa.array(obs))))
    for row, message in [(None, "is empty"), ([1.0], "has 1 entries"), ([1.0, None], r"\(nan\)")]:
        with pytest.raises(UsageError, match=f"obs in row 3 of .*log.parquet {message}"):
            load(rest.append_column("obs", pa.array([*obs[:3], row, obs[4]])))
