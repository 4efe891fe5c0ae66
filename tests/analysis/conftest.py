"""Run folders with known scores, written through the classes that training uses."""

import itertools

import pytest
import tomli_w

from canter.analysis import baselines
from canter.core.batches import Episode
from canter.core.scores import Score
from canter.tracking import RunFolder, RunLog


def played(step, mean):
    return Score(tuple(Episode(0, mean + d, 10, seed=i) for i, d in enumerate((-1.0, 1.0))), step)


def episodes(step, returns, seeds=None):
    pairs = zip(returns, seeds or range(len(returns)), strict=True)
    return Score(tuple(Episode(0, float(total), 10, seed=seed) for total, seed in pairs), step)


@pytest.fixture
def write_baseline(runs, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    serial = itertools.count()

    def write(label, returns, *, seeds=None, env="A-v0", player="rule", **config):
        folder = runs / f"baseline-{next(serial)}"
        about = {"label": label, "player": player, "env": env, "config": {"env": env, **config}}
        baselines.write_baseline(folder, about | {"code": {}}, episodes(0, returns, seeds))
        return folder

    return write


@pytest.fixture
def write_run(tmp_path, monkeypatch):
    """A run whose evaluations rise in a line from 0 to ``score`` at the end of its budget.

    Its held-out scores are ``score + 1`` (last) and ``score + 2`` (best), and its training episodes
    lie 5 below its evaluations, so that a number shows where it came from. ``returns`` are other
    held-out episodes.
    """
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    serial = itertools.count()

    def write(
        label="base",
        score=100.0,
        *,
        seed=0,
        env="A-v0",
        steps=1000,
        until=None,
        every=250,
        status=None,
        held_out=None,
        algorithm=None,
        record=None,
        returns=None,
        **options,
    ):
        status = status or ("finished" if until is None else "running")
        until = steps if until is None else until
        folder = RunFolder(tmp_path / "runs" / f"run-{next(serial):03}" / f"seed-{seed}")
        folder.write_record({"status": status, "step": until, "env": env, **(record or {})})
        config = {"version": 1, "env": env, "seed": seed, "steps": steps, "label": label or "none"}
        config |= {"eval_every": every, "stop_at": "none", **options}
        config["algorithm"] = {"name": "ppo", "lr": 0.001, **(algorithm or {})}
        folder.config.write_text(tomli_w.dumps(config), encoding="utf-8")
        log = RunLog(folder)
        log.start(config, 0)
        for step in range(0, until + 1, every) if every else ():
            log.evaluation(played(step, score * step / steps))
        for step in range(250, until + 1, 250):
            log.episodes(step, [Episode(0, score * step / steps - 5, 10)])
            log.metrics(step, {"time/elapsed": step / 100, "loss/actor": step / 10})
        if returns is not None:
            log.final(*[episodes(until, returns)] * 2)
        elif status in ("finished", "stopped") if held_out is None else held_out:
            log.final(played(until, score + 1), played(until, score + 2))
        log.close()
        return folder

    return write


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def awkward_labels():
    return ["<b>=1+1_%", "$x_$ and $y$", "_hidden", "=SUM(A1)", "[red]a,b\\&#"]


@pytest.fixture
def awkward(write_run, runs, awkward_labels):
    """Two envs, with a group for each label that some format would take for markup."""
    for (rank, label), env, seed in itertools.product(enumerate(awkward_labels), "AB", range(2)):
        write_run(label, -10.0 * rank - seed, seed=seed, env=f"<i>{env}$_$", n_envs=rank)
    return runs
