"""A live agent loses nothing that it has acknowledged, in the foreground or the background."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box
from plants import (
    CHOICE,
    OBS,
    PUSH,
    QUICK,
    at,
    busy_day,
    idle,
    on_policy,
    replaying,
    stored,
    weights,
)

import canter

slow = pytest.mark.slow


def opened(algorithm, out, action=CHOICE, **settings):
    settings = {"steps": 60, "out": out, "if_exists": "resume", **QUICK, **settings}
    return canter.LiveAgent(algorithm, OBS, action, **settings)


@pytest.mark.parametrize(
    ("algorithm", "action"),
    [
        (replaying(starts=40, n_step=2), CHOICE),
        pytest.param(on_policy(memory="gru", sequence_length=4), CHOICE, marks=slow),
        pytest.param(replaying(canter.TD3, 40, noise_process="ou"), PUSH, marks=slow),
    ],
)
def test_the_folder_at_any_moment_goes_on_to_the_same_bits(algorithm, action, tmp_path):
    calls = busy_day(1, 180, masks=action == CHOICE)
    with opened(algorithm, tmp_path / "whole", action) as agent:
        answers = [call(agent) for call in calls]
    expected, episodes = weights(agent.policy), (tmp_path / "whole/episodes.csv").read_text()
    assert agent.done
    for start in range(0, 120, 24):
        with opened(algorithm, tmp_path / f"{start}", action, checkpoint_every=16) as agent:
            stop = None if start == 96 else start + 24
            np.testing.assert_equal(
                [call(agent) for call in calls[start:stop]], answers[start:stop]
            )
            shutil.copytree(agent.path, tmp_path / f"{start + 24}")  # as a kill would leave it
    assert (
        weights(agent.policy) == expected and (agent.path / "episodes.csv").read_text() == episodes
    )


def test_after_a_restart_an_episode_goes_on_only_from_where_it_stood(tmp_path):
    with idle(out=tmp_path) as agent:
        for key in range(4):
            agent.act(at(key, 0), key=key)
            agent.observe(0, at(key, 1), key=key)
        agent.act(at(2, 1), key=2)
        agent.act(at(3, 1), key=3)
    with idle(out=tmp_path, if_exists="resume") as agent:
        assert (agent.keys, agent.step, agent.done) == ([0, 1, 2, 3], 4, False)
        for key, time in ((0, 1), (1, 0), (2, 1)):  # as it stood; begun anew; asked again
            agent.act(at(key, time), key=key)
        for key in range(4):
            agent.observe(0, at(key, 2), terminated=True, key=key)
        assert len(stored(agent)["reward"]) == 8
    lines = (tmp_path / "episodes.csv").read_text().splitlines()[1:]
    assert [line.split(",")[3] for line in lines] == ["2", "1", "1", "2"]


def steps(agent, count):
    for time in range(agent.step, agent.step + count):
        agent.act(at(0, time))
        agent.observe(1, at(0, time + 1))


@slow
def test_the_journal_stays_short_and_covers_a_damaged_checkpoint(tmp_path, monkeypatch, notices):
    monkeypatch.setattr("canter.tracking.journal.FILE_BYTES", 1000)
    monkeypatch.setattr("canter.tracking.journal.SYNC_SECONDS", 0)
    for if_exists in ("error", "resume", "resume"):
        with idle(out=tmp_path, checkpoint_every=20, if_exists=if_exists) as agent:
            steps(agent, 110 * (if_exists == "error"))
    assert len([*tmp_path.glob("checkpoints/journal-*")]) < 8
    max(tmp_path.glob("checkpoints/step-*")).write_bytes(b"damaged")
    with idle(out=tmp_path, if_exists="resume") as agent:
        assert agent.step == 110 and any("going back" in line for line in notices)
    with idle(out=tmp_path, if_exists="overwrite") as agent:
        assert agent.step == 0


def test_another_experiment_or_a_second_writer_is_refused(tmp_path):
    with idle(out=tmp_path), pytest.raises(canter.StorageError, match="in use"):
        idle(out=tmp_path, if_exists="resume")
    with pytest.raises(canter.UsageError, match="already holds"):
        idle(out=tmp_path)
    for words, other in (("seed", {"seed": 1}), ("observation_space", {"obs": Box(0, 1, (2,))})):
        with pytest.raises(canter.UsageError, match=words):
            idle(out=tmp_path, if_exists="resume", **other)


def test_one_that_is_let_go_saves_and_a_larger_budget_goes_on(tmp_path):
    steps(idle(out=tmp_path, steps=5), 3)
    steps(idle(out=tmp_path, steps=5, if_exists="resume"), 4)
    with idle(out=tmp_path, steps=9, if_exists="resume") as agent:
        assert (agent.step, agent.done) == (5, False)


class Fails:
    def on_round(self, context):
        if context.step == 3:
            raise OSError("the gauge is off")


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=slow)])
def test_an_error_in_learning_reaches_the_caller_and_loses_nothing(background, tmp_path):
    with idle(out=tmp_path, callbacks=[Fails()], background=background) as agent:
        with pytest.raises((OSError, canter.CanterError), match="the gauge is off"):
            steps(agent, 3)
            agent.wait()
        with pytest.raises(canter.UsageError, match="has failed"):
            agent.act(at(0, 0))
    assert '"failed"' in (tmp_path / "run.json").read_text()
    with idle(out=tmp_path, if_exists="resume") as agent:
        assert agent.step == 3


@slow
@pytest.mark.parametrize("algorithm", [replaying(), on_policy(memory="gru")])
def test_the_background_learns_what_the_foreground_would_from_those_calls(algorithm, tmp_path):
    calls = busy_day(2, 200, masks=True)
    with opened(algorithm, tmp_path, background=True, checkpoint_every=0) as agent:
        first = weights(agent.policy)
        for number, call in enumerate(calls):
            call(agent)
            if number == 100:
                agent.wait()
                assert weights(agent.policy) != first
    assert (agent.step, agent.done) == (60, True) and agent.policy.spec.mask
    assert weights(agent.policy) == weights(canter.load(tmp_path))
    with opened(algorithm, tmp_path) as again:  # with no checkpoint, from the journal alone
        assert weights(again.policy) == weights(agent.policy)


@slow
def test_the_death_of_the_background_reaches_the_caller(tmp_path):
    with idle(out=tmp_path, background=True) as agent:
        psutil.Process(agent._learning._remote.child.pid).kill()
        with pytest.raises(canter.CanterError, match="background has ended"):
            steps(agent, 1)
            agent.wait()
    with idle(out=tmp_path, if_exists="resume") as agent:
        assert agent.step == 1


LIFE = """
import os, sys, time
from plants import at, idle
agent = idle(out=sys.argv[1], if_exists="resume", steps=10**6, checkpoint_every=50,
             background=sys.argv[2] == "True")
while True:
    os.write(1, b"%d\\n" % agent.step)
    agent.act(at(0, agent.step))
    agent.observe(1, at(0, agent.step + 1))
    time.sleep(0.001)
"""


@slow
@pytest.mark.parametrize(("background", "system"), [(False, ""), (True, ""), (True, "windows")])
def test_a_kill_loses_no_step(background, system, tmp_path):
    tests = Path(__file__).parents[2]
    stand_in = [tests / "platforms/stand_in"] * bool(system and sys.platform == "linux")
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [*stand_in, tests, *sys.path]))}
    variables |= {"STAND_IN": system, "STAND_IN_MEMORY": str(tmp_path)}
    command, known = [sys.executable, "-c", LIFE, tmp_path, str(background)], 0
    for count in (120,) if system else (30, 120):
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as life:
            said = [life.stdout.readline() for _ in range(count)]
            life.kill()
            said += life.stdout.readlines()  # until a learning process has ended too
        assert known <= int(said[0]) <= known + 1
        known = int(said[-1])
    with idle(out=tmp_path, if_exists="resume", steps=10**6) as agent:
        times = stored(agent)["obs0"][:, 1]
        assert known <= agent.step <= known + 1
        assert times.tolist() == [*range(agent.step)][-2000:]
