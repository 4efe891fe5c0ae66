import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import gymnasium as gym
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_runs import backdate, holding, store_run, until

import canter
from canter.core.findings import Finding
from canter.status import Survey, logs, survey
from canter.tracking import RunFolder
from canter.tracking.owners import this_process
from canter.tracking.plans import Plan, Planned

FIXTURES = Path(__file__).parents[1] / "fixtures"


def only(path):
    (run,) = Survey(path).look()
    return run


def sign(folder, **changes):
    owner = this_process() | changes
    (folder.path / ".canter.lock").write_text(f" {owner['pid']}\n{json.dumps(owner)}\n")


def test_the_figures_of_a_run_under_way(tmp_path):
    folder = store_run(tmp_path, "running", steps=10_000)
    folder.lock()
    backdate(folder, 60)
    run = only(tmp_path)
    folder.unlock()
    assert (run.state, run.note, run.step, run.steps) == ("running", None, 2400, 10_000)
    assert (run.steps_per_second, run.seconds_left) == (50, 7600 / 50 - 2)
    assert run.recent_return == pytest.approx(22)
    assert run.returns == [2 * part + 1.5 for part in range(12)]


def test_a_slow_run_a_stopped_one_and_a_killed_one_are_told_apart(tmp_path):
    folder, watching = store_run(tmp_path, "running"), Survey(tmp_path)
    with holding(tmp_path) as holder:
        backdate(folder, 7200)
        before = {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}
        (slow,) = watching.look()
        assert (slow.state, slow.seconds_left) == ("running", None)
        assert slow.note.startswith("alive, but nothing written for 2:00:")
        assert before == {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}
        with pytest.raises(canter.StorageError, match=f"process {holder.pid}"):
            folder.lock()
        holder.send_signal(signal.SIGSTOP)
        until(lambda: watching.look()[0].state == "suspended")
        holder.kill()  # and not yet waited for, so it is a zombie
        until(lambda: watching.look()[0].state == "dead")
    assert only(tmp_path).state == "dead"


def test_a_process_that_was_given_a_dead_runs_id_is_not_that_run(tmp_path):
    folder, me = store_run(tmp_path, "running"), this_process()
    sign(folder, began=me["began"] - 3600)  # the clock was set
    assert only(tmp_path).state == "running"
    sign(folder, began=me["began"] - 3600, uptime=me["uptime"] - 3600)
    assert only(tmp_path).state == "dead"


@pytest.mark.parametrize("elsewhere", [{"host": "node7"}, {"namespace": "pid:[1]"}, None])
def test_a_run_whose_process_cannot_be_seen_is_judged_by_its_files(tmp_path, elsewhere):
    folder = store_run(tmp_path, "running")
    if elsewhere:
        sign(folder, **elsewhere)
    else:  # as the first release signed it
        (tmp_path / ".canter.lock").write_text(f"{os.getpid():<11}\n")
    assert only(tmp_path).state == "running"
    backdate(folder, 3600)
    run = only(tmp_path)
    assert run.state == "silent" and "may be dead" in run.note
    assert ("on node7" in run.note) == (elsewhere == {"host": "node7"})


def test_a_run_that_ends_while_it_is_looked_at_is_not_dead(tmp_path, monkeypatch):
    folder, read = store_run(tmp_path, "running"), RunFolder.read_record

    def read_then_end(self):
        record = read(self)
        folder.write_record({**record, "status": "finished"})
        return record

    monkeypatch.setattr(RunFolder, "read_record", read_then_end)
    assert only(tmp_path).state == "finished"


def test_a_sweeps_plan_shows_the_runs_that_have_not_begun(tmp_path):
    def plan(**owner):
        errors = {3: "it crashed"}
        runs = [
            Planned(f"a-1f/Walk/seed-{n}", "a [1]", "Walk", n, 2400, n not in errors, errors.get(n))
            for n in range(4)
        ]
        Plan(runs, this_process() | owner).write(tmp_path)

    def states(root=tmp_path):
        return [run.state for run in Survey(root).look()]

    folder = store_run(tmp_path / "a-1f/Walk/seed-0", rows=1, steps=100)
    folder.write_record(folder.read_record() | {"step": 2400})
    store_run(tmp_path / "a-1f/Walk/seed-1", "interrupted")
    plan()
    assert (
        states() == states(tmp_path / "a-1f/Walk") == ["finished", "waiting", "waiting", "failed"]
    )
    plan(began=0, uptime=-9)
    assert states() == ["finished", "interrupted", "waiting", "failed"]
    _, _, waiting, failed = Survey(tmp_path).look()
    assert (waiting.name, waiting.steps, failed.note) == ("a [1]/Walk/seed-2", 2400, "it crashed")
    assert "sweep has ended" in waiting.note


def test_every_folder_of_an_earlier_release_is_read():
    runs = {run.path: run for run in Survey(FIXTURES).look()}
    assert runs.keys() == {file.parent for file in FIXTURES.rglob("run.json")}
    for path, run in runs.items():
        record = json.loads((path / "run.json").read_text())
        assert (run.state, run.step) == (record["status"], record["step"])
        assert run.steps == record["config"]["steps"] and run.findings == canter.diagnose(path)


@settings(max_examples=25)
@given(st.sampled_from(["run.json", "metrics.csv", "episodes.csv"]), st.floats(0, 1), st.data())
def test_no_torn_file_hides_a_run(name, share, data):
    junk = st.sampled_from(
        [b"", b"\0" * 9, b"\xff\n", b",time/elapsed,nan\n9,train/return,1e999\n"]
    )
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(FIXTURES / "run-1", scratch, dirs_exist_ok=True)
        whole = (FIXTURES / "run-1" / name).read_bytes()
        Path(scratch, name).write_bytes(whole[: int(share * (len(whole) - 2))] + data.draw(junk))
        run = only(scratch)
    assert run.state == ("damaged" if name == "run.json" else "finished") and run.step <= 150
    json.dumps([run.returns, run.recent_return, run.steps_per_second], allow_nan=False)


@pytest.mark.parametrize("edit", [{"config": 3}, {"step": "x", "env": []}, {"status": ["a"]}])
def test_a_record_with_odd_values_is_shown(tmp_path, edit):
    folder = store_run(tmp_path)
    folder.write_record(folder.read_record() | edit)
    assert only(tmp_path).step == 2400


def test_a_half_written_row_is_left_out(tmp_path):
    with open(store_run(tmp_path).metrics, "a") as file:
        file.write("2500,train/return,25.0\n2500,time/elapsed,5")
    assert only(tmp_path).steps_per_second == 50


def test_of_a_long_log_a_bounded_part_gives_the_whole_curve(tmp_path):
    folder = store_run(tmp_path, rows=0)
    with open(folder.metrics, "a") as file:
        for row in range(1, 60_001):
            file.write(f"{100 * row},train/return,{row}\n{100 * row},time/elapsed,{2 * row}\n")
    assert len(logs._sample(folder.metrics)) < logs.WHOLE_BYTES < folder.metrics.stat().st_size / 9
    logged = logs.read_logs(folder)
    assert (logged.step, logged.speed) == (6_000_000, 50)
    assert logged.curve == pytest.approx([5000 * part + 2500 for part in range(12)], abs=5000)


def test_long_logs_are_diagnosed_as_the_allowance_goes_and_only_once(tmp_path, monkeypatch):
    size = max(store_run(tmp_path / name).metrics.stat().st_size for name in "abc")
    asked, found = [], [Finding("warning", "reward", "none")]
    monkeypatch.setattr(survey, "stored_findings", lambda path: asked.append(path.name) or found)
    monkeypatch.setattr(survey, "DIAGNOSED_BYTES", 2 * size)
    watching = Survey(tmp_path)
    assert [run.findings for run in watching.look()] == [found, found, None]
    assert [run.findings for run in watching.look()] == [found] * 3 and asked == [*"abc"]
    assert [run.findings for run in Survey(tmp_path, diagnose_all=True).look()] == [found] * 3


def test_links_are_followed_once_and_others_files_are_no_runs(tmp_path):
    store_run(tmp_path / "far/run")
    (tmp_path / "runs/other").mkdir(parents=True)
    (tmp_path / "runs/other/run.json").write_text("{}")
    (tmp_path / "runs/link").symlink_to(tmp_path / "far")
    (tmp_path / "runs/loop").symlink_to(tmp_path / "runs")
    assert only(tmp_path / "runs").name == "link/run"


def test_a_live_agent_runs_until_it_is_closed(tmp_path):
    env, algorithm = gym.make("CartPole-v1"), canter.DQN(hidden=[4])
    spaces = env.observation_space, env.action_space
    with canter.LiveAgent(algorithm, *spaces, out=tmp_path, steps=300, compile=False) as agent:
        obs, _ = env.reset(seed=0)
        for _ in range(6):
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
            agent.observe(reward, obs, terminated, truncated)
        run = only(tmp_path)
        assert (run.state, run.step, run.env) == ("running", 6, "live")
    assert only(tmp_path).state == "stopped"


@pytest.mark.slow
def test_a_sweeps_log_ends_with_the_table_and_its_plan_stays_only_for_a_failure(capsys, tmp_path):
    quick = {"seeds": 1, "steps": 8, "n_envs": 1, "eval_episodes": 0, "compile": False}
    groups = {"a b": canter.PPO(rollout_steps=8, batch_size=8), "unfit": "sac"}
    (failed,) = canter.sweep(groups, "CartPole-v1", out=tmp_path, **quick).failed
    *_, done, unfit, totals = capsys.readouterr().err.splitlines()
    assert done.split()[:4] == ["a", "b/CartPole-v1/seed-0", "finished", "8/8"]
    assert unfit.endswith(failed.error) and totals == "2 runs: 1 failed, 1 finished."
    assert [run.note for run in Survey(tmp_path).look()] == [None, failed.error]
    canter.sweep({"a b": groups["a b"]}, "CartPole-v1", out=tmp_path, **quick)
    assert len(list(tmp_path.glob(".canter-sweep-*"))) == 1
