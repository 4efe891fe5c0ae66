"""A folder is never taken for another run than the one that is asked for."""

import json
import os
import shutil
import sys
import time
import types
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from drifting import Days
from probes import OFFLINE, QUIET, StopAt, assert_same_bits, python, small

import canter
from canter import UsageError

PAY, SETTINGS, LOG = 2, {"pay": 2, "steps": 64}, []
ARGUMENTS = types.SimpleNamespace(pay=2, steps=64)
HERE = sys.modules[__name__]


class Paying(Days):
    BONUS = 0

    def __init__(self, pay=2, file=None):
        self.pay = pay if file is None else float(Path(file).read_text())

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        LOG.append(action)
        return np.zeros(2, np.float32), float(np.sum(self.pay)) + self.BONUS, True, False, {}


def by_global():
    return Paying(PAY)


def by_key():
    return Paying(SETTINGS["pay"])


def by_attribute():
    return Paying(ARGUMENTS.pay)


def closing_over(pay):
    return lambda: Paying(pay)


def scaling(by, env):
    return gym.wrappers.TransformReward(env, lambda reward: by * reward)


def by_file(pay, patch, folder):
    (folder / "pay.txt").write_text(str(pay))
    return {"env": Paying, "env_kwargs": {"file": folder / "pay.txt"}}


def by_computed_name(pay, patch, folder):
    (folder / "pay.txt").write_text(str(pay))
    patch.chdir(folder)
    return {"env": lambda: Paying(file=Path.cwd() / ".".join(["pay", "txt"]))}


class Tariff:
    def __init__(self, price):
        self.price, self.calls = price, 0

    def make(self):
        self.calls += 1
        return Paying(self.price)


WAYS = {
    "computed name": by_computed_name,
    "helper": lambda pay, *_: {
        "env": lambda tariff: tariff.make(),
        "env_kwargs": {"tariff": Tariff(pay)},
    },
    "partial": lambda pay, *_: {"env": partial(Paying, pay=pay)},
    "closure": lambda pay, *_: {"env": closing_over(pay)},
    "instance": lambda pay, *_: {"env": Paying(pay)},
    "array": lambda pay, *_: {"env": Paying, "env_kwargs": {"pay": np.full(1, pay)}},
    "wrapper": lambda pay, *_: {"env": partial(Paying, 1), "wrappers": [partial(scaling, pay)]},
    "global": lambda pay, patch, _: patch.setattr(HERE, "PAY", pay) or {"env": by_global},
    "key": lambda pay, patch, _: patch.setitem(SETTINGS, "pay", pay) or {"env": by_key},
    "attribute": lambda pay, patch, _: (
        patch.setattr(ARGUMENTS, "pay", pay) or {"env": by_attribute}
    ),
    "class": lambda pay, patch, _: patch.setattr(Paying, "BONUS", pay - 2) or {"env": Paying},
    "file": by_file,
}


def train(folder, algorithm="ppo", **settings):
    settings = {**QUIET, "steps": 64, "eval_episodes": 1, "compile": False, **settings}
    return canter.train(small(algorithm), out=folder / "run", if_exists="resume", **settings)


@pytest.mark.parametrize("callbacks", [[], [StopAt(8)]], ids=["finished", "stopped"])
@pytest.mark.parametrize("way", WAYS)
def test_a_changed_value_is_another_experiment(way, callbacks, tmp_path, monkeypatch):
    def paying(pay, **settings):
        return train(tmp_path, **WAYS[way](pay, monkeypatch, tmp_path), **settings)

    assert paying(2, steps=72, callbacks=callbacks).score.mean == 2
    files = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    with pytest.raises(UsageError, match="another experiment: .* has changed.*accept_changes"):
        paying(3, steps=72)
    assert files == {path: path.read_bytes() for path in files}
    assert paying(2, steps=72).score.mean == 2


def test_what_the_env_does_not_read_or_itself_changes_is_no_part_of_it(tmp_path, monkeypatch):
    train(tmp_path, env=lambda: (by_key(), by_attribute())[0])
    monkeypatch.setitem(SETTINGS, "steps", 128)
    monkeypatch.setattr(ARGUMENTS, "steps", 128)
    LOG.append("more")
    assert train(tmp_path, env=lambda: (by_key(), by_attribute())[0], steps=128).steps == 128
    assert json.loads((tmp_path / "run/run.json").read_text())["inexact"] == []


def test_nor_are_the_time_the_name_of_a_log_and_settings_that_it_never_names(tmp_path):
    def make(settings, log):
        log.write_text(str(settings.began))
        return Paying(settings.pay)

    for steps in (64, 128):
        settings = types.SimpleNamespace(pay=2, steps=steps, began=time.time())
        arguments = {"settings": settings, "log": Path(os.path.relpath(tmp_path / f"{steps}.log"))}
        assert train(tmp_path, env=partial(make, **arguments), steps=steps).steps == steps


def test_a_finished_run_is_not_that_of_a_callback_with_other_arguments(tmp_path):
    class Raise:
        def __init__(self, pay):
            self.pay = pay

        def on_start(self, context):
            context.envs.set_attr("pay", self.pay)

    for _ in range(2):
        train(tmp_path, env=Paying, callbacks=[Raise(3)])
    with pytest.raises(UsageError, match="the callback Raise's pay has changed"):
        train(tmp_path, env=Paying, callbacks=[Raise(4)])


def test_a_trainer_made_by_hand_resumes_only_with_its_options_and_data(tmp_path):
    def run(data, lr, **settings):
        learner = small("bc", lr=lr).build(data.spec, compile=False)
        more = {"out": tmp_path, "if_exists": "resume", "progress": False, **settings}
        return canter.OfflineTrainer(learner, data, steps=4, **more).run()

    run(log(0), 0.1), run(log(0), 0.1)
    for data, lr, changed in ((log(0), 0.2, "lr"), (log(1), 0.1, "the dataset")):
        with pytest.raises(UsageError, match=f"{changed} has changed"):
            run(data, lr)
    assert run(log(0), 0.2, accept_changes=True).status == "finished"


def test_a_change_that_is_accepted_is_recorded(tmp_path):
    train(tmp_path, env=partial(Paying, pay=2))
    with pytest.raises(UsageError, match="Paying's argument pay"):
        canter.resume(tmp_path / "run", 128, env=partial(Paying, pay=3))
    run = canter.resume(tmp_path / "run", 128, env=partial(Paying, pay=3), accept_changes=True)
    assert run.score.mean == 3 and "accept_changes" not in (run.path / "config.toml").read_text()
    assert "argument pay" in json.loads((run.path / "run.json").read_text())["inexact"][0]


def test_another_instance_of_an_installed_env_is_another_experiment(tmp_path):
    train(tmp_path, env=gym.make("CartPole-v1"))
    assert train(tmp_path, env=gym.make("CartPole-v1")).status == "finished"
    heavy = gym.make("CartPole-v1")
    heavy.unwrapped.gravity = 20.0
    with pytest.raises(UsageError, match="gravity"):
        train(tmp_path, env=heavy)


def test_other_first_weights_are_another_experiment(tmp_path):
    first, second = (canter.train(small("ppo"), Paying, steps=8, seed=k, **QUIET) for k in (0, 1))
    train(tmp_path, env=Paying, init=first.policy)
    assert train(tmp_path, env=Paying, init=first.policy).status == "finished"
    with pytest.raises(UsageError, match="its init has changed"):
        train(tmp_path, env=Paying, init=second.policy)


def log(seed):
    actions = gym.make("Pendulum-v1").action_space
    actions.seed(seed)
    return canter.record(lambda obs: actions.sample(), "Pendulum-v1", steps=80)


@pytest.mark.parametrize("name", ["bc", "sac"])
def test_other_data_is_another_experiment(name, tmp_path):
    settings = {"env": "Pendulum-v1", "steps": 4, "eval_episodes": 0}
    for _ in range(2):
        train(tmp_path, name, data=log(0), **settings)
    with pytest.raises(UsageError, match="data(set)? has changed"):
        train(tmp_path, name, data=log(1), **settings)


@pytest.mark.parametrize("name", OFFLINE)
def test_a_project_that_is_moved_resumes(name, tmp_path):
    def script(project, **settings):
        data = {"data": project / "data/log", "steps": 8, "eval_episodes": 0}
        return train(project / "runs", name, **data, **settings)

    log(0).save(tmp_path / "old/data/log")
    shutil.copytree(tmp_path / "old", tmp_path / "whole")
    script(tmp_path / "old", callbacks=[StopAt(3)])
    (tmp_path / "deeper").mkdir()
    (tmp_path / "old").rename(tmp_path / "deeper/new")
    shutil.copytree(tmp_path / "deeper/new", tmp_path / "again")
    whole = script(tmp_path / "whole")
    assert_same_bits(canter.resume(tmp_path / "deeper/new/runs/run").learner, whole.learner)
    assert_same_bits(script(tmp_path / "again").learner, whole.learner)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_file_that_the_env_is_given_moves_with_it(kind, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/pay.txt").write_text("5")
    arguments = {"file": kind(tmp_path / "old/pay.txt")}
    train(tmp_path / "old", env=Paying, env_kwargs=arguments)
    (tmp_path / "old").rename(tmp_path / "new")
    assert canter.resume(tmp_path / "new/run", 128).score.mean == 5


@pytest.mark.slow
@pytest.mark.parametrize("search", [False, pytest.param(True, marks=pytest.mark.extras)])
def test_sweeps_and_searches_refuse_changed_values_too(search, tmp_path):
    settings = {"out": tmp_path, "steps": 64, "eval_episodes": 1, "progress": False}

    def run(pay, number=1):
        if search:
            more = {"trials": number, "confirm_seeds": 0, "space": {"lr": [0.1, 0.2]}}
            return canter.tune(small("ppo"), partial(Paying, pay=pay), **more, **settings)
        return canter.sweep(small("ppo"), partial(Paying, pay=pay), seeds=[number], **settings)

    run(2), run(2)
    for number in (1, 2):
        with pytest.raises(UsageError, match="argument pay, in its env, has changed"):
            run(3, number)


SHOP = """
from run.test_identity import Paying
PAY = 2
def make():
    return Paying(PAY)
"""
SCRIPT = """
import canter, shop
from probes import small
shop.PAY = 7
run = canter.train(small("ppo"), shop.make, steps=64, workers=1, eval_workers=1, eval_episodes=1)
swept = canter.sweep(small("ppo"), "shop:make", out="s", seeds=1, steps=64, eval_episodes=1)
print(run.metrics["train/return"][0][1], run.score.mean)
print(canter.resume(swept.runs[0].path).score.mean, open(swept.runs[0].path / "scores.csv").read())
"""


@pytest.mark.slow
def test_a_global_that_a_script_sets_reaches_workers_and_sweeps(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    first, second = python("-c", SCRIPT, cwd=tmp_path).stdout.split("\n", 1)
    assert first == "7.0 7.0" and second.startswith("7.0") and ",7.0," in second
