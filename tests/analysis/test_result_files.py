"""Every way in which a real run's files can be damaged, or saved again with no harm."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from probes import QUIET, small

import canter
from canter.analysis import report

TABLES = ["scores.csv", "evaluations.csv", "metrics.csv", "episodes.csv"]
SETTINGS = {**QUIET, "steps": 192, "eval_every": 64, "eval_episodes": 3, "compile": False}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    for seed in range(2):
        out = root / str(seed)
        canter.train(small("ppo"), "CartPole-v1", seed=seed, n_envs=2, out=out, **SETTINGS)
        shutil.rmtree(out / "checkpoints")
    return root


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def read(root, **arguments):
    return report(root, resamples=10, **arguments)


def curve(found):
    return found.curves["CartPole-v1"]["ppo"]["iqm"]


def by_line(change):
    return lambda data: b"".join(change(data.splitlines(keepends=True)))


def with_cell(text):
    def change(data):
        header, *rows = [line.split(b",") for line in data.splitlines()]
        rows[1][header.index(b"value" if b"value" in header else b"return")] = text
        return b"".join(b",".join(row) + b"\n" for row in (header, *rows))

    return change


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:7],
    "only the header": by_line(lambda lines: lines[:1]),
    "cut at a line": by_line(lambda lines: lines[: len(lines) // 2 + 1]),
    "cut at the last lines": by_line(lambda lines: lines[:-3]),
    "cut in a line": by_line(lambda lines: [*lines[:-1], lines[-1][:8]]),
    "NULs at the end": lambda data: data[:-20] + bytes(20),
    "NULs inside": lambda data: data[:70] + bytes(9) + data[79:],
    "rows twice": by_line(lambda lines: lines + lines[1:]),
    "the file twice": lambda data: data * 2,
    "lines joined": by_line(lambda lines: [lines[0], lines[1].rstrip(), *lines[2:]]),
    "text": with_cell(b"#VALUE!"),
}
# Metrics may be NaN, and no number is a mean over their rows.
EPISODE_DAMAGE = {
    "NaN": with_cell(b"nan"),
    "infinity": with_cell(b"inf"),
    "a blank": with_cell(b""),
    "a row missing": by_line(lambda lines: lines[:2] + lines[3:]),
    "a row twice": by_line(lambda lines: lines[:3] + lines[2:]),
    "a row in place of another": by_line(lambda lines: [*lines[:2], lines[1], *lines[3:]]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_damaged_file_is_named_and_never_averaged(trained, copy, name):
    path, clean = copy / "1" / name, read(trained).scores["CartPole-v1"]["ppo"]
    data, alone = path.read_bytes(), read(trained / "0")
    for kind, damage in (DAMAGE | ({} if name == "metrics.csv" else EPISODE_DAMAGE)).items():
        path.write_bytes(damage(data))
        found = read(copy)
        assert [x for x in found.warnings if "is damaged" in x and str(path) in x], kind
        assert sum("is damaged" in x for x in found.warnings) == 1, kind
        kept = {0: clean[0]} if name == "scores.csv" else clean
        assert found.scores["CartPole-v1"]["ppo"] == kept, kind
        if name == "evaluations.csv":
            assert curve(found) == curve(alone), kind
        if name == "metrics.csv":
            assert read(copy, metric="loss/actor").table[0]["seeds"] == 1, kind


def test_no_cut_of_the_scores_gives_another_score(trained, copy):
    path, clean = copy / "1/scores.csv", read(trained / "1", best=True).scores
    data = path.read_bytes()
    for end in [*range(0, len(data) - 40, 7), *range(len(data) - 40, len(data) - 1)]:
        path.write_bytes(data[:end])
        with pytest.raises(canter.StorageError, match="scores.csv is damaged"):
            read(copy / "1")
    path.write_bytes(data[:-1])
    assert read(copy / "1", best=True).scores == clean


def test_a_last_cell_that_may_be_cut_is_not_used(copy):
    path = copy / "1/evaluations.csv"
    path.write_bytes(path.read_bytes()[:-2])
    found = read(copy, metric="length")
    assert any(f"{path} is damaged" in warning for warning in found.warnings)
    assert curve(found) == curve(read(copy / "0", metric="length"))
    assert found.table[0]["seeds"] == 2


def resaved(
    text, delimiter=",", encoding="utf-8", end="\r\n", quoting=0, decimal=".", change=lambda x: x
):
    def shown(cell):
        try:
            number = f"{float(cell):.11G}"
        except ValueError:
            return cell
        return number.replace(".", decimal)

    file, (header, *rows) = io.StringIO(), csv.reader(io.StringIO(text))
    writer = csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting)
    writer.writerows([header, *change([[*map(shown, row)] for row in rows])])
    return file.getvalue().encode(encoding)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: resaved(text, encoding="utf-8-sig"),
        lambda text: resaved(text, delimiter=";", decimal=","),
        lambda text: resaved(text, decimal=","),
        lambda text: resaved(text, delimiter="\t", encoding="utf-16"),
        lambda text: resaved(text, end="\r", quoting=csv.QUOTE_ALL),
        lambda text: resaved(text).rstrip(),
        lambda text: resaved(text, end="\n").rstrip(),
        lambda text: resaved(text, change=lambda rows: [*sorted(rows), [""] * 3, []]),
        lambda text: resaved(text).replace(b",\r\n", b"\r\n"),
    ],
)
def test_what_a_spreadsheet_has_saved_reads_as_before(trained, copy, save):
    for name in TABLES:
        (copy / "1" / name).write_bytes(save((copy / "1" / name).read_text()))
    for metric in ("return", "loss/actor"):
        found, clean = (read(root, metric=metric) for root in (copy, trained))
        assert found.warnings == clean.warnings
        assert found.table == [pytest.approx(row) for row in clean.table]
        assert curve(found) == pytest.approx(curve(clean))


def edit_record(folder, **changes):
    record = json.loads((folder / "run.json").read_text()) | changes
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("torn", [b"", b"25", b"256,1,9.0,9\n256,2,1", bytes(40)])
def test_a_run_that_was_killed_may_end_in_a_torn_line(trained, copy, torn):
    edit_record(copy / "1", status="running")
    for name in TABLES[1:]:
        tail = torn if name == "evaluations.csv" else torn.rpartition(b"\n")[2]
        (copy / "1" / name).write_bytes((copy / "1" / name).read_bytes() + tail)
    found = read(copy)
    assert found.curves == read(trained).curves
    assert not any("damaged" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    "changes", [{"status": None}, {"step": "192"}, {"notices": "a"}, {"config": []}, {"code": 1}]
)
def test_a_damaged_record_is_named(copy, changes):
    edit_record(copy / "1", **changes)
    found = read(copy)
    assert found.table[0]["seeds"] == 1
    assert any(f"{copy / '1/run.json'} has no valid" in warning for warning in found.warnings)


@pytest.mark.parametrize("name", ["run.json", "scores.csv"])
def test_a_missing_file_is_named_beside_the_fallback(copy, name):
    (copy / "1" / name).unlink()
    found = read(copy)
    assert found.table[0]["source"] == "evaluation + held-out"
    assert any(f"{copy / '1' / name} is missing" in warning for warning in found.warnings)


def test_a_logged_value_that_is_not_finite_is_pointed_out(write_run, runs):
    with write_run().metrics.open("a") as file:
        file.write("1000,loss/actor,nan\n")
    warnings = report(runs, metric="loss/actor").warnings
    assert any("metrics.csv is not finite for loss/actor in 1 row" in each for each in warnings)


def is_sound(root):
    return not any(".csv" in warning or "run.json" in warning for warning in read(root).warnings)


def test_the_stored_runs_are_sound():
    assert is_sound(Path(__file__).parents[1] / "fixtures")


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_round(self, context):
        if context.step >= self.step:
            self.step = float("inf")
            context.stop()


@pytest.mark.slow
def test_a_run_that_collects_and_evaluates_in_other_processes_is_sound(tmp_path):
    settings = {**SETTINGS, "overlap": True, "eval_workers": 1}
    canter.train(small("dqn"), "CartPole-v1", out=tmp_path, **settings)
    assert is_sound(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize(
    "changes",
    [
        {"eval_every": 0},
        {"eval_episodes": 0},
        {"eval_seeds": [1, 2], "n_envs": 3, "log_every": 50},
    ],
)
def test_runs_that_stop_and_go_on_are_sound(name, changes, tmp_path):
    settings = {**SETTINGS, **changes, "callbacks": [stop := StopAt(70)]}
    assert canter.train(small(name), "CartPole-v1", out=tmp_path, **settings).status == "stopped"
    assert is_sound(tmp_path)
    for steps in (None, None, 300):
        canter.resume(tmp_path, steps, callbacks=[stop])
        assert is_sound(tmp_path)
