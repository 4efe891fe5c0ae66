import json
import os
import struct
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w

from canter.core.errors import UsageError
from canter.tracking import RunFolder, RunLog, TensorBoard, WandB, describe_logger, make_loggers

OFFLINE = {
    "mode": "offline",
    "silent": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
}


def test_a_users_object_needs_only_log():
    seen = []
    mine = SimpleNamespace(log=lambda *row: seen.append(row))
    assert make_loggers(mine, None) == make_loggers(("CSV", mine), None) == [mine]
    assert make_loggers("csv", None) == make_loggers(None, None) == []
    assert describe_logger(mine) is None
    log = RunLog(None, [mine])
    log.start({}, 0)
    log.metrics(3, {"a": 1})
    log.close()
    assert seen == [(3, {"a": 1.0})]


@pytest.mark.parametrize(
    ("logger", "message"),
    [
        ("tensorbord", "Did you mean 'tensorboard'"),
        ({"type": "wandb", "projet": "x"}, "Did you mean 'project'"),
        ({"type": "wandb", "project": 3}, "project is 3"),
        ({"project": "x"}, "as its 'type'"),
        (WandB, r"is a class. Pass WandB\(\)"),
        (print, "is not a logger"),
        ("tensorboard", "nowhere to write"),
    ],
)
def test_a_wrong_logger_is_refused_when_it_is_made(logger, message):
    with pytest.raises(UsageError, match=message):
        make_loggers(logger, None)


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_is_named(folder, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError, match=f"Install Canter's '{name}' extra"):
        make_loggers(name, folder)


def test_descriptions_survive_toml_and_leave_out_the_api_key():
    wandb = WandB("p", group="g", settings={"mode": "offline", "api_key": "not-a-real-key"})
    loggers = ["csv", TensorBoard(), TensorBoard(Path("tb")), wandb]
    described = [describe_logger(logger) for logger in loggers]
    assert described == [
        "csv",
        "tensorboard",
        {"type": "tensorboard", "out": "tb"},
        {"type": "wandb", "project": "p", "group": "g", "settings": {"mode": "offline"}},
    ]
    stored = tomllib.loads(tomli_w.dumps({"loggers": described}))["loggers"]
    assert [describe_logger(item) for item in stored] == described
    assert "api_key" in wandb.settings


def started(folder, logger, state=None, step=0):
    log = RunLog(folder, make_loggers(logger, folder))
    log.load_state_dict(state)
    log.start({"lr": 0.1}, step)
    return log


def read_events(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(directory)).Reload()


def points(events, tag):
    return [(point.step, point.value) for point in events.Scalars(tag)]


@pytest.mark.extras
def test_tensorboard_shows_each_point_once_across_a_resume(folder, caplog):
    def after_the_checkpoint(log):
        log.metrics(15, {"eval": 1.5})
        log.metrics(20, {"eval": 2.0})
        log.metrics(30, {"loss": 3.0})

    log = started(folder, ["tensorboard", TensorBoard()])
    log.metrics(10, {"loss": 1.0})
    log.metrics(20, {"loss": 2.0})
    log.metrics(5, {"eval": 0.5})
    state = log.state_dict()
    after_the_checkpoint(log)
    log.metrics(40, {"loss": 4.0})
    before = read_events(folder.tensorboard)
    assert len(points(before, "loss")) == 4
    (path,) = folder.tensorboard.iterdir()
    path.write_bytes(path.read_bytes()[:-9])

    for _ in range(2):
        after_the_checkpoint(started(folder, "tensorboard", state, 20))
    events = read_events(folder.tensorboard)
    assert points(events, "loss") == [(10, 1.0), (20, 2.0), (30, 3.0)]
    assert points(events, "eval") == [(5, 0.5), (15, 1.5), (20, 2.0)]
    assert events.Scalars("loss")[:2] == before.Scalars("loss")[:2], "wall times are kept"
    (config,) = events.Tensors("config")
    assert json.loads(config.tensor_proto.string_val[0]) == {"lr": 0.1}
    assert not [record for record in caplog.records if record.name == "canter"]
    folder.clear()
    assert not folder.tensorboard.exists()


@pytest.mark.extras
def test_runs_that_share_a_tensorboard_directory_keep_each_others_files(tmp_path):
    shared = TensorBoard(tmp_path / "shared")
    for step, name in enumerate(["a", None, "b"]):
        started(name and RunFolder(tmp_path / name), shared).metrics(step, {"loss": 1.0})
    assert [step for step, _ in points(read_events(shared.out), "loss")] == [0, 1, 2]


WANDB_RUN = """
import json, sys
from canter.tracking import RunFolder, RunLog, make_loggers
folder = RunFolder(sys.argv[1])
for step in (0, 20):
    log = RunLog(folder, make_loggers(json.loads(sys.argv[2]), folder))
    log.start({"lr": 0.1}, step)
    log.metrics(step + 20, {"loss": 2.0})
    log.metrics(step + 10, {"eval": 1.0})
    log.close()
"""


def wandb_records(path):
    """A small offline log: a 7-byte header, then records each led by a CRC, length and type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position = path.read_bytes(), 7
    while position < len(data):
        _, length, whole = struct.unpack_from("<IHB", data, position)
        assert whole == 1
        yield Record.FromString(data[position + 7 : position + 7 + length])
        position += 7 + length


@pytest.mark.extras
def test_wandb_keeps_late_points_and_its_id_across_a_resume(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", os.fspath(tmp_path / name))
    logger = describe_logger(WandB("project", "entity", "group", settings=OFFLINE))
    command = [sys.executable, "-c", WANDB_RUN, folder.path, json.dumps(logger)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "canter:" not in done.stderr

    paths = sorted(folder.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in paths for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    names = {(run.project, run.entity, run.run_group, run.display_name) for run in runs}
    assert names == {("project", "entity", "group", "run")}
    assert {item.key: item.value_json for item in runs[0].config.update}["lr"] == "0.1"
    assert ("*", "global_step") in {(r.metric.glob_name, r.metric.step_metric) for r in records}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    found = [(row["global_step"], row.get("loss"), row.get("eval")) for row in rows]
    assert found == [(20, 2, None), (10, None, 1), (40, 2, None), (30, None, 1)]


@pytest.mark.extras
def test_wrong_wandb_settings_are_refused_before_training(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with pytest.raises(UsageError, match="wandb refuses the settings .*moed"):
        make_loggers(WandB(settings={**OFFLINE, "moed": "offline"}), None)
