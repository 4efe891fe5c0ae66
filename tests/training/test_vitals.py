"""What a run measures about its learner is right, and changes nothing."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from games import TwoStep
from torch import nn
from torch_envs import Boat, Everything

import canter
from canter.algorithms.actor_critic import _explained_variance
from canter.training import vitals

QUICK = {"compile": False, "progress": False, "eval_every": 0, "eval_episodes": 1, "workers": 0}
MEASURED = ("policy/dead_units", "policy/saturation", "critic/explained_variance")
REPLAY = {"hidden": (8,), "batch_size": 8, "learning_starts": 32, "updates_per_step": 0.1}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(vitals, "MIN_PERIOD", 1)


def train(algorithm, env, steps=256, **settings):
    return canter.train(algorithm, env, steps=steps, **{"log_every": 8, **QUICK, **settings})


def timeless(run):
    return {name: x for name, x in run.metrics.items() if not name.startswith("time/")}


class Restless(nn.Module):
    """It draws and counts at every call, in any mode."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        torch.rand(1)
        return self.body(x)


class Counted(gym.Wrapper):
    calls = 0

    def step(self, action):
        Counted.calls += 1
        return super().step(action)

    def reset(self, **settings):
        Counted.calls += 1
        return super().reset(**settings)


PPO = {"rollout_steps": 64, "epochs": 1, "hidden": (8,)}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (canter.PPO(**PPO, actor=Restless), "Pendulum-v1", {"wrappers": [Counted]}),
        (canter.DQN(**REPLAY, prioritized=True), "CartPole-v1", {"wrappers": [Counted]}),
        pytest.param(canter.PPO(**PPO, memory="gru"), Everything, {}, marks=slow),
        pytest.param(canter.PPO(**PPO), Boat, {"compile": True}, marks=slow),
        pytest.param(canter.PPO(**PPO), "CartPole-v1", {"overlap": True}, marks=slow),
        pytest.param(canter.SAC(**REPLAY, memory="lstm"), Boat, {}, marks=slow),
        pytest.param(canter.CrossQ(**REPLAY, critic_hidden=(8,)), Boat, {}, marks=slow),
        pytest.param(canter.Rainbow(**REPLAY), "CartPole-v1", {"frame_stack": 2}, marks=slow),
        pytest.param(canter.IQN(**REPLAY), "CartPole-v1", {}, marks=slow),
        pytest.param(canter.REINFORCE(rollout_steps=64), Boat, {}, marks=slow),
    ],
)
def test_measuring_changes_no_bit_and_plays_no_env(algorithm, env, settings, monkeypatch, notices):
    runs, calls = [], []
    for period in (1, 10**9):
        monkeypatch.setattr(vitals, "MIN_PERIOD", period)
        Counted.calls = 0
        runs.append(train(algorithm, env, **settings))
        calls.append(Counted.calls)
    measured, plain = map(timeless, runs)
    assert "policy/dead_units" in measured.keys() - plain.keys()
    assert {name: x for name, x in measured.items() if name not in MEASURED} == plain
    assert all(map(torch.equal, *(run.learner.parameters() for run in runs)))
    assert all(map(torch.equal, *(run.policy.buffers() for run in runs)))
    assert calls[0] == calls[1]
    assert not [line for line in notices if "measured" in line]


@slow
@pytest.mark.parametrize(
    "algorithm", [canter.MAPPO(**PPO), canter.QMIX(**REPLAY), canter.VDN(**REPLAY, memory="gru")]
)
def test_central_critics_and_teams_are_measured(algorithm, monkeypatch, notices):
    monkeypatch.setattr(vitals, "MIN_KINDS", 1)
    assert "policy/dead_units" in train(algorithm, TwoStep).metrics
    assert not [line for line in notices if "measured" in line]


def test_a_resumed_run_measures_the_same(tmp_path):
    def stop(context):
        if context.step == 192:
            raise KeyboardInterrupt

    algorithm, given = canter.PPO(**PPO), {"steps": 512, "log_every": 100, "eval_every": 150}
    whole = train(algorithm, Boat, **given)
    hook = type("Stop", (), {"on_checkpoint": staticmethod(stop)})()
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, Boat, out=tmp_path, checkpoint_every=64, callbacks=[hook], **given)
    resumed = canter.resume(tmp_path, callbacks=[])
    assert set(MEASURED) <= whole.metrics.keys()
    assert timeless(resumed) == timeless(whole)
    assert resumed._evidence.opening == whole._evidence.opening


def test_dead_units_and_saturation_are_counted():
    def actor(inputs, outputs):
        first, last = nn.Linear(inputs, 8), nn.Linear(8, outputs)
        with torch.no_grad():
            first.bias.copy_(torch.tensor([-1e3] * 6 + [1e2] * 2))
            last.bias.fill_(1e4)
        return nn.Sequential(first, nn.ReLU(), last)

    metrics = train(canter.TD3(**REPLAY, actor=actor), Boat).metrics
    assert {x for _, x in metrics["policy/dead_units"]} == {0.75}
    assert {x for _, x in metrics["policy/saturation"]} == {1.0}


def test_explained_variance_is_that_of_the_rows_in_which_something_acted():
    target, value = torch.tensor([1.0, 2, 6, 99]), torch.tensor([2.0, 2, 4, 0])
    found = _explained_variance(target - value, target, torch.tensor([True, True, True, False]))
    assert found == pytest.approx(1 - np.var([-1, 0, 2]) / np.var([1, 2, 6]))


def test_a_measurement_that_fails_ends_no_run(monkeypatch, notices):
    monkeypatch.setattr(vitals, "snapshot", lambda policy: 1 / 0)
    assert train(canter.PPO(**PPO), Boat).status == "finished"
    assert sum("could not be measured" in line for line in notices) == 1
