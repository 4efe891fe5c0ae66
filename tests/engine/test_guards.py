"""Wherever a module keeps a Python number that changes, a traced run ends like an eager one."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from games import Nim
from probes import QUIET

import canter
from canter.testing.comparing import assert_same_bits

HOMES = {
    "class": (lambda m: m.shared, lambda m: setattr(m, "shared", m.shared + 1)),
    "dict": (lambda m: m.table["k"], lambda m: m.table.update(k=m.table["k"] + 1)),
    "list": (lambda m: m.row[-1], lambda m: m.row.append(m.row[-1] + 1)),
    "tuple": (lambda m: m.pair[0], lambda m: setattr(m, "pair", (m.pair[0] + 1, 0))),
    "namespace": (lambda m: m.space.k, lambda m: setattr(m.space, "k", m.space.k + 1)),
    "array": (lambda m: torch.tensor(m.array), lambda m: np.add(m.array, 1, out=m.array)),
    "none": (lambda m: m.unset or 1.0, lambda m: setattr(m, "unset", (m.unset or 1.0) + 1)),
    "function": (lambda m: m.get(), lambda m: setattr(m, "get", (m.get() + 1).__abs__)),
}


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("changed_by", ["callback", "forward"])
def test_a_changing_number_is_noticed(home, changed_by, notices):
    read, change = HOMES[home]

    class Scaling(torch.nn.Module):
        shared = 1.0

        def __init__(self, obs_spec):
            super().__init__()
            self.table, self.row, self.pair = {"k": 1.0}, [1.0], (1.0, 0)
            self.space, self.array = SimpleNamespace(k=1.0), np.ones(4, np.float32)
            self.unset, self.get = None, (1.0).__abs__

        def forward(self, x):
            if changed_by == "forward" and self.training:
                change(self)
            return x * read(self)

    class Changing:
        def on_round(self, context):
            if changed_by == "callback":
                change(context.learner.policy.network.encoding.encoder)

    algorithm = canter.PPO(encoder=Scaling, hidden=(4,), rollout_steps=16, epochs=2)
    settings = {**QUIET, "steps": 48, "n_envs": 2, "callbacks": [Changing()]}
    traced, eager = (
        canter.train(algorithm, "CartPole-v1", compile=compile, **settings).learner
        for compile in ("traced", False)
    )
    assert_same_bits(traced, eager, "a traced run and an eager one")
    assert any("Python attribute Scaling." in line for line in notices)


class Gated(torch.nn.Module):
    def __init__(self, obs_spec):
        super().__init__()
        self.layer, self.cache = torch.nn.Linear(4, 4), None
        self.idle = torch.nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("gate", torch.ones(4))

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.linspace(1, 2, 4)
        return self.layer(x) * self.gate * self.idle * self.cache


def changed(change, compile):
    class Changing:
        @torch.no_grad()
        def on_round(self, context):
            if context.step == 16:
                change(context.learner.policy.network.encoding.encoder)

    algorithm = canter.DQN(encoder=Gated, hidden=(4,), learning_starts=8, target_every=8)
    settings = {**QUIET, "steps": 48, "n_envs": 2, "callbacks": [Changing()]}
    return canter.train(algorithm, "CartPole-v1", compile=compile, **settings).learner


def test_changes_in_place_stay_traced(notices):
    def change(module):
        module.gate.mul_(0.5)
        module.layer.weight.data.mul_(0.5)
        module.layer.load_state_dict({"bias": torch.ones(4)}, strict=False)

    traced = changed(change, "traced")
    assert (traced.engine.backend, notices) == ("traced", [])
    assert_same_bits(traced, changed(change, False), "a traced run and an eager one")


def test_a_buffer_that_is_bound_anew_acts_like_one_changed_in_place(notices):
    rebound = changed(lambda m: setattr(m, "gate", m.gate * 0.5), "traced")
    assert_same_bits(rebound, changed(lambda m: m.gate.mul_(0.5), False), "the two runs")
    assert len(notices) == 1 and "Gated.gate" in notices[0]


UNSEEN = pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "layer", torch.nn.Linear(4, 4)), r"layer was replaced.*in place"),
        (lambda m: setattr(m.layer, "bias", torch.nn.Parameter(m.idle + 1)), r"bias was replaced"),
        (lambda m: setattr(m.layer.bias, "data", m.layer.bias * 0.5), r"bias\.data was replaced"),
        (lambda m: m.add_module("more", torch.nn.Tanh()), r"more was added.*factory"),
        (lambda m: m.register_parameter("more", m.idle), r"more was added"),
        (lambda m: m.layer.requires_grad_(False), r"layer\.weight was frozen.*init"),
        (lambda m: m.idle.requires_grad_(True), r"idle was unfrozen.*init"),
    ],
)


@UNSEEN
def test_a_change_that_no_update_would_see_is_refused(change, message):
    with pytest.raises(canter.UsageError, match=message):
        changed(change, "traced")


@pytest.fixture
def by_hand():
    """A maker of like learners, and a replay for them."""
    with canter.make_envs("CartPole-v1", n_envs=2) as envs:

        def build():
            algorithm = canter.DQN(encoder=Gated, hidden=(4,), batch_size=4)
            return algorithm.build(envs.spec, compile="traced")

        replay = canter.ReplayBuffer(envs.spec, 100)
        canter.Collector(build().policy, envs, replay).collect(steps=20, random=True)
        yield build, replay


@UNSEEN
@pytest.mark.parametrize(("before", "allowed"), [(0, 0), (1, 63)])
def test_a_loop_by_hand_is_refused_it_too(change, message, before, allowed, by_hand):
    build, replay = by_hand
    learner = build()
    for _ in range(before):
        learner.update(replay)
    change(learner.policy.network.encoding.encoder)
    with pytest.raises(canter.UsageError, match=message):
        for _ in range(64):
            learner.update(replay)
    assert learner.engine.updates == before + (0 if "frozen" in message else allowed)


def test_a_learner_is_copied_through_its_state(by_hand):
    build, replay = by_hand
    learner, twin = build(), build()
    for copier in (copy.deepcopy, pickle.dumps):
        with pytest.raises(canter.UsageError, match="build another learner and load"):
            copier(learner)
    learner.update(replay)
    twin.load_state_dict(learner.state_dict())
    for each in (learner, twin):
        each.update(replay)
    assert_same_bits(twin, learner, "a learner and its copy")


def test_a_callback_is_refused_it_in_a_game():
    class Freezing:
        def on_start(self, context):
            context.learner.members[0].policy.requires_grad_(False)

    with pytest.raises(canter.UsageError, match="was frozen"):
        canter.train(canter.DQN(hidden=(4,)), Nim, steps=8, callbacks=[Freezing()], **QUIET)


def test_a_second_run_unfreezes_an_encoder():
    def weight(learns, **more):
        algorithm = canter.PPO(encoder=lambda _: torch.nn.Linear(4, 4).requires_grad_(learns))
        run = canter.train(algorithm, "CartPole-v1", **{**QUIET, "steps": 64, **more})
        return run, run.policy.network.encoding.encoder.weight

    first, before = weight(False)
    moved = (weight(True, init=first, seed=1)[1] - before).abs().max()
    assert 0 < moved < 0.01


def test_the_notice_names_the_line_that_reads_a_value(notices):
    class Coded(torch.nn.Module):
        def __init__(self, obs_spec):
            super().__init__()

        def forward(self, x):
            return torch.nn.functional.one_hot(x.argmax(1), 4).float()

    canter.train(
        canter.PPO(encoder=Coded), "CartPole-v1", compile="traced", **{**QUIET, "steps": 64}
    )
    line = Coded.forward.__code__.co_firstlineno + 1
    assert any(f"at test_guards.py:{line} " in said for said in notices)
