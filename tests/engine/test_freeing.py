"""Dropping a run frees all that it holds, with no help from the cycle collector."""

import gc
import weakref

import pytest
import torch
from games import Nim
from probes import ALL, QUIET, inputs, small

import canter
from canter import parts
from canter.training.loop import Loop


@pytest.fixture(autouse=True)
def no_cycle_collection():
    gc.disable()
    yield
    gc.enable()


class Witness:
    """Keeps weak references to the parts of a run, and to the memory of its tensors."""

    def __init__(self):
        self.held = {}

    def on_end(self, context):
        learner = context.learner
        (loop,) = [
            x for x in gc.get_objects() if type(x) is Loop and x.clock is learner.engine.clock
        ]
        things = dict(learner.named_modules()) | {"context": context, "loop": loop}
        things |= {"collector": loop.collector, "envs": loop.collector.envs}
        tensors = dict(learner.named_parameters()) | dict(learner.named_buffers())
        for number, data in enumerate(trainee.data for trainee in loop.trainees):
            if not isinstance(data, canter.Dataset):  # which is the caller's
                things[f"buffer {number}"] = data
            if isinstance(data, canter.ReplayBuffer):
                tensors |= data.tables()
        things |= {f"memory of {name}": x.untyped_storage() for name, x in tensors.items()}
        self.held = {name: weakref.ref(x) for name, x in things.items() if x is not None}

    @property
    def alive(self):
        return [name for name, held in self.held.items() if held() is not None]


def assert_freed(algorithm, backend="traced", **settings):
    witness = Witness()
    settings = {**QUIET, "steps": 32, "compile": backend, "callbacks": [witness], **settings}
    run = canter.train(algorithm, **settings)
    assert run.learner.engine.updates and run.learner.engine.backend == backend
    assert "engine" in witness.alive
    del run
    assert witness.alive == []


def brief(name, **changes):
    options = vars(small(name))
    sizes = {"learning_starts": 24, "rollout_steps": 16, "epochs": 1, "n_critics": 2}
    return small(name, **{k: x for k, x in sizes.items() if k in options}, **changes)


QUICK = ("trpo", "rainbow", "bc")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in ALL]
)
def test_a_dropped_run_is_freed_at_once(name):
    assert_freed(brief(name), **inputs(name))


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_so_is_one_with_a_folder_and_evaluation(backend, tmp_path):
    settings = {"out": tmp_path, "eval_episodes": 1, "eval_every": 16}
    assert_freed(brief("dqn"), backend, env="CartPole-v1", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("dqn", {"memory": "gru"}, {"env": "CartPole-v1"}),
        ("ppo", {}, {"env": "CartPole-v1", "overlap": True}),
        ("ppo", {}, {"env": "CartPole-v1", "workers": 1}),
        ("ppo", {}, {"env": Nim}),
        ("dqn", {}, {"env": Nim, "self_play": True, "steps": 128}),
    ],
)
def test_so_are_other_kinds_of_run(name, changes, settings):
    assert_freed(brief(name, **changes), **settings)


@pytest.mark.slow
def test_so_is_one_that_compiles_and_one_that_loads_its_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path))
    for _ in range(2):
        assert_freed(brief("dqn", hidden=()), "inductor", env="CartPole-v1")


class Halving(parts.PPOLearner):
    share = 0.5

    def actor_loss(self, log_ratio, advantage):
        return super().actor_loss(log_ratio, self.share * advantage)


@parts.options
class Halved(canter.PPO):
    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(Halving, self, spec)


class Branching(torch.nn.Module):
    def __init__(self, obs_spec):
        super().__init__()

    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_so_is_a_learner_of_the_users_and_one_that_cannot_be_traced():
    assert_freed(Halved(hidden=(4,), rollout_steps=16, epochs=1), env="CartPole-v1")
    witness = Witness()
    settings = {**QUIET, "steps": 32, "compile": "traced", "callbacks": [witness]}
    canter.train(brief("dqn", encoder=Branching), "CartPole-v1", **settings)
    assert witness.held and witness.alive == []


def test_an_engine_outlives_its_learner_only_to_report():
    run = canter.train(brief("dqn"), "CartPole-v1", **QUIET, steps=32, compile="traced")
    engine, step, policy = run.learner.engine, run.learner.step, run.policy
    del run
    assert engine.backend == "traced" and engine.updates
    assert policy.act([0.0] * 4) in (0, 1)
    with pytest.raises(canter.UsageError, match="Keep the learner"):
        step(torch.zeros(1))
