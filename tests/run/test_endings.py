"""However a run ends, nothing is lost, and nothing goes on as if it had finished."""

import json
import pickle
import signal
import subprocess
import sys

import gymnasium as gym
import pytest
from probes import ALL, QUIET, assert_same_bits, environment, inputs, python, small, until_signalled

import canter
from canter.core.seeds import HELD_OUT_SEEDS, SELECTION_SEEDS


class Signalling:
    def __init__(self, number, hook="on_round"):
        setattr(self, hook, lambda context: signal.raise_signal(number))


def record(folder):
    return json.loads((folder / "run.json").read_text())


def train(name="ppo", **settings):
    defaults = {**QUIET, **inputs(name), "steps": 128, "compile": False}
    return canter.train(small(name), **defaults | settings)


LOOP = """
import signal, sys, canter
from run.test_endings import Signalling, train
signal.signal(signal.SIGHUP, signal.SIG_IGN if sys.argv[2:] else signal.SIG_DFL)
for seed in range(2):
    train(seed=seed, out=f"run{seed}", callbacks=[Signalling(int(sys.argv[1]))])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -2), (signal.SIGHUP, 129)]
)
def test_a_signal_ends_a_loop_over_seeds_once_the_run_is_saved(number, status, tmp_path):
    assert python("-c", LOOP, int(number), cwd=tmp_path, check=False).returncode == status
    assert [path.name for path in tmp_path.iterdir()] == ["run0"]
    assert record(tmp_path / "run0")["status"] == "interrupted"
    assert_same_bits(canter.resume(tmp_path / "run0").learner, train().learner)


@pytest.mark.slow
def test_a_hangup_under_nohup_ends_nothing(tmp_path):
    python("-c", LOOP, int(signal.SIGHUP), "nohup", cwd=tmp_path)
    assert record(tmp_path / "run1")["status"] == "finished"


@pytest.mark.slow
def test_at_a_prompt_an_interrupt_gives_the_run():
    lines = "from run.test_endings import *\nprint(train(callbacks=[Signalling(2)]).status)"
    command = [sys.executable, "-i"]
    done = subprocess.run(command, input=lines + "\n", env=environment(), **_CAPTURED)
    assert done.stdout.strip() == "interrupted"


_CAPTURED = {"capture_output": True, "text": True}


def test_a_signal_that_comes_too_late_to_stop_the_run_still_ends_the_script():
    run = until_signalled(train, callbacks=[Signalling(signal.SIGTERM, "on_end")])
    assert (run.status, run.signal) == ("finished", signal.SIGTERM)


def test_a_programs_own_handler_decides_what_follows():
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: heard.append(number))
    try:
        run = train(callbacks=[Signalling(signal.SIGUSR1)])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (run.status, heard) == ("interrupted", [signal.SIGUSR1])


class Failing(gym.Wrapper):
    """Raises in the episode of the seed in ``armed``, once that many such have been played."""

    armed = ()

    def reset(self, *, seed=None, options=None):
        if Failing.armed and seed == Failing.armed[0]:
            Failing.armed[1] -= 1
            if Failing.armed[1] < 0:
                raise ConnectionError("the licence server is gone")
        return super().reset(seed=seed)


@pytest.mark.parametrize("has_folder", [True, False])
@pytest.mark.parametrize("name", ["ppo", "dqn", "bc"])
@pytest.mark.parametrize(
    ("seed", "after"), [(SELECTION_SEEDS[0], 1), (SELECTION_SEEDS[0], 2), (HELD_OUT_SEEDS[0], 0)]
)
@pytest.mark.slow
def test_a_failing_evaluation_loses_nothing(name, seed, after, has_folder, tmp_path, monkeypatch):
    settings = {"wrappers": [Failing], "eval_every": 64, "eval_episodes": 1, "eval_max_steps": 5}
    whole = train(name, **settings)
    monkeypatch.setattr(Failing, "armed", [seed, after])
    with pytest.raises(canter.EnvError, match="licence server") as error:
        train(name, **settings, out=tmp_path if has_folder else None)
    Failing.armed, failed = (), error.value.result
    assert (failed.status, failed.steps) == ("failed", 64 if after == 1 else 128)
    if has_folder:
        assert_same_bits(canter.load(tmp_path), failed.policy)
    resumed = canter.resume(failed)
    assert_same_bits(resumed.learner, whole.learner)
    assert [x.mean for x in (*resumed.evaluations, resumed.score)] == [
        x.mean for x in (*whole.evaluations, whole.score)
    ]


def test_a_callback_that_raises_leaves_the_policy(tmp_path):
    class Broken:
        def on_round(self, context):
            assert context.step < 128

    with pytest.raises(AssertionError) as error:
        train(out=tmp_path, callbacks=[Broken()])
    assert_same_bits(canter.load(tmp_path), error.value.result.policy)
    assert_same_bits(canter.load(tmp_path), train().policy)


@pytest.mark.parametrize("name", [name for name in ALL if small(name).family == "off_policy"])
def test_a_budget_that_ends_before_the_first_update_is_untrained(name):
    assert train(name, steps=2).status == "untrained"


@pytest.mark.parametrize("name", ["ppo", "a2c", "reinforce", "pqn"])
def test_so_is_one_whose_rate_is_0_by_then_and_the_report_says_so(name, tmp_path):
    algorithm = small(name, rollout_steps=64, lr=canter.Linear(1e-3, 0))
    settings = {**QUIET, "steps": 64, "eval_episodes": 1, "compile": False, "out": tmp_path}
    assert canter.train(algorithm, "CartPole-v1", **settings).status == "untrained"
    assert record(tmp_path)["status"] == "untrained"
    assert "nothing was learned: lr was 0" in record(tmp_path)["notices"][0]
    assert "learned" in " ".join(canter.report(tmp_path).warnings)
    assert canter.resume(tmp_path, 256).status == "finished"
    assert not any("nothing was learned" in line for line in record(tmp_path)["notices"])


def test_notices_are_kept_across_a_resume(tmp_path):
    train(out=tmp_path, keep_snapshots=2, steps=64)
    canter.resume(tmp_path, 128, threads=2)
    first, second = record(tmp_path)["notices"]
    assert "keep_snapshots does nothing" in first and "threads was 1" in second


def test_a_context_that_is_kept_shows_how_the_run_ended():
    class Keeping:
        def on_start(self, context):
            self.context = context

    train(callbacks=[keeping := Keeping()])
    assert keeping.context.step == 128


def test_an_exception_that_has_a_result_can_leave_its_process():
    with pytest.raises(canter.UsageError) as error:
        train(info_keys=["typo"], steps=2000)
    sent = pickle.loads(pickle.dumps(error.value))
    assert error.value.result.steps and (sent.args, sent.result) == (error.value.args, None)
