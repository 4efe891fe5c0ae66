import csv

import numpy as np
import pytest

from canter import storage
from canter.core.batches import Episode
from canter.core.errors import StorageError
from canter.core.scores import Score
from canter.tracking import RunLog


def score(step, *returns):
    return Score(tuple(Episode(0, value, 5, seed) for seed, value in enumerate(returns)), step)


def play(log, *steps):
    for step in steps:
        log.episodes(step, [Episode(0, step / 3, 4)])
        log.metrics(step, {"loss": 1 / step})
        log.evaluation(score(step - 1, 2.0))
        log.episodes(step, [Episode(1, 0.0, 2)])


def contents(folder):
    return {path.name: path.read_text() for path in folder.path.glob("*.csv")}


def test_the_files_hold_exactly_these_rows(folder):
    log = RunLog(folder, info_keys=["=cost", "is_success", "length"])
    log.start({}, 0)
    log.metrics(np.int64(8), {"loss": np.float64(0.1) + 0.2, "kl": float("nan")})
    log.episodes(8, [Episode(1, np.float32(-1.5), 3, info={"is_success": True, "length": 9})])
    log.episodes(9, [Episode(0, 2, 4)])
    log.evaluation(score(4, 1.0, 1e-20))
    log.final(score(1, 9.0), score(1, 9.0))
    log.final(score(9, 3.0), score(4, 4.0))
    log.close()
    assert contents(folder) == {
        "metrics.csv": "step,name,value\n8,loss,0.30000000000000004\n8,kl,nan\n",
        "episodes.csv": "step,env,return,length,is_success,'=cost,info/length\n"
        "8,1,-1.5,3,1.0,,9.0\n9,0,2.0,4,,,\n",
        "evaluations.csv": "step,seed,return,length\n4,0,1.0,5\n4,1,1e-20,5\n",
        "scores.csv": "policy,step,seed,return,length,is_success,'=cost,info/length\n"
        "last,9,0,3.0,5,,,\nbest,4,0,4.0,5,,,\n",
    }


def test_a_late_sum_gets_a_column_which_a_rewind_takes_back(folder):
    def episode(**sums):
        return [Episode(0, 1.0, 2, info=sums, summed=tuple(sums))]

    log = RunLog(folder)
    log.episodes(1, episode())
    log.episodes(2, episode(b=3))
    log.flush()
    state, before = log.state_dict(), contents(folder)
    log.episodes(3, episode(a=4))
    log.close()
    after = contents(folder)
    assert after["episodes.csv"] == (
        "step,env,return,length,is_success,b,a\n"
        "1,0,1.0,2,,0.0,0.0\n2,0,1.0,2,,3.0,0.0\n3,0,1.0,2,,0.0,4.0\n"
    )
    resumed = RunLog(folder)
    resumed.load_state_dict(state)
    assert contents(folder) == before
    resumed.episodes(3, episode(a=4))
    resumed.close()
    assert contents(folder) == after


def test_any_metric_name_stays_text_and_comes_back(folder):
    names = ["=1+1", "'a", 'b,"c"', "two\nlines", "return\rcarriage", "名前"]
    log = RunLog(folder)
    log.metrics(1, dict.fromkeys(names, 2.0))
    with open(folder.metrics, newline="", encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=1+1", "''a", *names[2:]]
    assert log.history == {name: [(1, 2.0)] for name in names}


@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_resumed_log_equals_an_unbroken_one(folder, caplog, checkpoint):
    log = RunLog(folder)
    log.start({}, 0)
    play(log, 1, 2)
    state = log.state_dict() if checkpoint else None
    play(log, 3, 4)
    log.close()
    unbroken = contents(folder)
    with open(folder.metrics, "a") as file:
        file.write("5,lo")

    log = RunLog(folder)
    log.load_state_dict(state)
    log.start({}, 2 if checkpoint else 0)
    play(log, *((3, 4) if checkpoint else (1, 2, 3, 4)))
    log.close()
    assert contents(folder) == unbroken
    assert not caplog.messages


def test_a_shortened_or_missing_log_is_reported_and_stays_well_formed(folder, caplog):
    log = RunLog(folder)
    play(log, 1, 2)
    state = log.state_dict()
    folder.metrics.write_text(folder.metrics.read_text()[:-2])
    folder.evaluations.unlink()
    log = RunLog(folder)
    log.load_state_dict(state)
    play(log, 4)
    assert contents(folder)["metrics.csv"] == "step,name,value\n1,loss,1.0\n4,loss,0.25\n"
    assert contents(folder)["evaluations.csv"] == "step,seed,return,length\n3,0,2.0,5\n"
    first, second = caplog.messages
    assert "metrics.csv is missing or shorter" in first and "evaluations.csv" in second


def test_a_full_disk_leaves_no_half_row(folder, file_size_limit):
    log = RunLog(folder)
    play(log, 1)
    before = folder.metrics.read_text()
    with file_size_limit(len(before) + 3), pytest.raises(StorageError, match="metrics.csv"):
        log.metrics(2, {"loss": 0.5})
    assert folder.metrics.read_text() == before
    log.close()
    assert log.history == {"loss": [(1, 1.0), (2, 0.5)]}


def test_episodes_are_buffered_but_not_without_bound(folder):
    log = RunLog(folder)
    log.start({}, 0)
    log.episodes(1, [Episode(0, 1.0, 1)])
    assert folder.episodes.read_text().count("\n") == 1
    log.episodes(2, [Episode(0, 1.0, 1)] * 5000)
    assert folder.episodes.read_text().count("\n") == 5002


@pytest.mark.parametrize("gains_a_folder", [False, True])
def test_with_no_folder_the_state_carries_the_history(folder, tmp_path, gains_a_folder):
    log = RunLog(None)
    log.start({}, 0)
    play(log, 1, 2)
    log.final(score(2, 1.0), score(2, 1.0))
    storage.save(tmp_path / "state", log.state_dict(), kind="log", version=1)
    play(log, 3)
    log = RunLog(folder) if gains_a_folder else log
    log.load_state_dict(storage.load(tmp_path / "state", kind="log", version=1))
    play(log, 4)
    log.close()
    assert log.history == {"loss": [(1, 1.0), (2, 0.5), (4, 0.25)]}


class Recorder:
    def __init__(self, fails=()):
        self.calls, self.fails = [], fails

    def note(self, *call):
        self.calls.append(call)
        if call[0] in self.fails:
            raise ConnectionError("no route\nto the server")

    def start(self, config, step):
        self.note("start", config, step)

    def log(self, step, metrics):
        self.note("log", step, metrics)

    def close(self):
        self.note("close")


def test_a_failing_logger_gets_one_notice_and_the_others_carry_on(caplog):
    unstarted, flaky, sound = Recorder(["start"]), Recorder(["log", "close"]), Recorder()
    log = RunLog(None, [unstarted, flaky, sound])
    log.start({"lr": 1}, 0)
    play(log, 1, 2)
    log.close()
    log.close()
    calls = [("start", {"lr": 1}, 0), ("log", 1, {"loss": 1}), ("log", 2, {"loss": 0.5})]
    assert sound.calls == flaky.calls == [*calls, ("close",)]
    assert unstarted.calls == calls[:1]
    first, second = caplog.messages
    assert "failed in start() (ConnectionError: no route)" in first and "in log()" in second
