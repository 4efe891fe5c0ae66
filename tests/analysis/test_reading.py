import pytest

from canter.analysis import report
from canter.core.errors import StorageError, UsageError


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_runs_are_found_once_by_any_route(write_run, runs):
    first = write_run(seed=0)
    write_run(seed=1)
    (runs / "loop").symlink_to(runs)
    found = report(runs, first.path, str(runs))
    assert found.scores == {"A-v0": {"base": {0: 101, 1: 101}}}
    assert len(found.warnings) == 1
    assert report(first.path).scores == {"A-v0": {"base": {0: 101}}}


def test_the_records_name_for_the_env_is_preferred(write_run, runs):
    write_run().write_record({"status": "finished", "step": 1000, "env": "Arm"})
    assert list(report(runs).scores) == ["Arm"]


@pytest.mark.parametrize("torn", ["750,0,7", "750,0,74.0,1", "750,0,74.0,10\n750,1,7", "\0\0\0"])
def test_an_evaluation_that_is_half_written_is_ignored(write_run, runs, torn):
    append(write_run(until=500).evaluations, torn)
    (row,) = report(runs).table
    assert (row["step"], row["iqm"]) == (500, 50)


def test_a_metric_that_is_half_written_is_ignored(write_run, runs):
    append(write_run(until=500).metrics, "750,loss/actor,7")
    (row,) = report(runs, metric="loss/actor").table
    assert (row["step"], row["iqm"], row["metric"]) == (500, 50, "loss/actor")


def test_a_run_with_only_a_config_has_no_score_yet(write_run, runs):
    folder = write_run(until=0)
    for path in set(folder.path.iterdir()) - {folder.config}:
        path.unlink()
    assert report(runs).table == []
    assert "No run has a score to compare" in str(report(runs))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config", b"seed = = 1"),
        ("config", b"\xff\xfe"),
        ("config", b""),
        ("config", b"version = 3"),
        ("config", b"theme = 'dark'"),
        ("config", b"seed = 'x'\n[algorithm]\nname = 'ppo'"),
        ("record", b"{"),
        ("scores", b"a,b\n1,2\n"),
    ],
)
def test_an_unreadable_run_is_named_and_left_out(write_run, runs, file, content):
    write_run(seed=0)
    broken = write_run(seed=1)
    getattr(broken, file).write_bytes(content)
    found = report(runs)
    assert found.scores == {"A-v0": {"base": {0: 101}}}
    assert any(f"{broken.path} cannot be read" in warning for warning in found.warnings)
    with pytest.raises(StorageError, match=getattr(broken, file).name):
        report(broken.path)


def test_paths_without_runs_are_refused(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        report(tmp_path / "typo")
    with pytest.raises(UsageError, match="there is no run under"):
        report(tmp_path)
    with pytest.raises(UsageError, match="no path"):
        report()


def test_a_label_cannot_steer_the_terminal(write_run, runs):
    write_run("a\x1b[31m\nb")
    assert "a\\x1b[31m\\nb" in str(report(runs))
