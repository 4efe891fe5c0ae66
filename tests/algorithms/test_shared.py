"""The layers that algorithms share, beyond the contract, under one algorithm of each kind."""

import copy

import numpy as np
import pytest
import torch
from probes import (
    ALL,
    OFF_POLICY,
    OFFLINE,
    ONLINE,
    QUIET,
    Chain,
    Encoder,
    StopAt,
    action_space,
    assert_same_bits,
    classic_env,
    inputs,
    learn,
    python,
    small,
)

import canter
from canter import Linear
from canter.testing.comparing import assert_same_files


def short_run(name, options=None, **settings):
    algorithm = small(name, normalize_obs=True, **{"lr": Linear(1e-3, 1e-4), **(options or {})})
    return canter.train(algorithm, **{**inputs(name), **QUIET, "steps": 192, **settings})


@pytest.mark.parametrize("name", ONLINE)
def test_workers_change_no_bit(name):
    steps = 78 if name in OFF_POLICY else 144
    runs = [short_run(name, n_envs=3, workers=workers, steps=steps) for workers in (0, 1, 2)]
    assert runs[0].learner.engine.updates
    assert_same_bits(runs[0].learner, runs[1].learner)
    assert_same_bits(runs[0].learner, runs[2].learner)


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 3.6)])
def test_a_time_limit_is_not_an_end(name, terminates, value):
    """With real ends as the control: one value for five states, so it depends on the estimator."""
    plain = {"sac": {"entropy_coef": 0}, "dqn": {"loss": "squared"}}.get(name, {})
    run = learn(
        name,
        lambda: Chain(action_space(name), 5, terminates=terminates),
        175 if terminates or name in ("ppo", "sac") else 420,
        lr=Linear(3e-2, 0),
        **plain,
    )
    assert run.learner.value([1.0]) == pytest.approx(value, abs=1.2 if terminates else 0.2)


@pytest.mark.parametrize("name", [*ONLINE, "bc"])
def test_a_policy_can_be_copied_and_called_as_a_module(name):
    policy = short_run(name, steps=8 if name in OFFLINE else 72).policy
    batch = np.random.default_rng(0).normal(size=(5, *policy.spec.obs.shape)).astype(np.float32)
    np.testing.assert_allclose(
        copy.deepcopy(policy)(torch.tensor(batch)).detach(), policy.act(batch), atol=1e-6
    )
    np.testing.assert_allclose(policy.act(batch[2]), policy.act(batch)[2], atol=1e-5)
    assert len({str(policy.act(batch[0], deterministic=False)) for _ in range(60)}) > 1


SCHEDULES = {
    "dqn": {"epsilon": Linear(1, 0.1), "tau": None, "target_every": 50, "n_step": 2},
    "td3": {"noise": Linear(0.5, 0.1), "noise_process": "ou", "normalize_reward": True},
    "sac": {"buffer_size": 100, "compact_replay": True},
    "ppo": {"entropy_coef": Linear(0.1, 0), "encoder": Encoder},
}
RESUME = """
import canter, probes, sys
given = probes.inputs(sys.argv[2])
canter.resume(sys.argv[1], **{name: given[name] for name in given.keys() & {"data"}})
"""


def resumes_exactly(name, folder, **settings):
    settings = {
        "steps": 500,
        "eval_every": 128,
        "eval_episodes": 2,
        "eval_max_steps": 30,
        **settings,
    }
    if name in ONLINE:
        settings.setdefault("n_envs", 2)
    whole = short_run(name, SCHEDULES.get(name), out=folder / "whole", **settings)
    part = short_run(
        name, SCHEDULES.get(name), out=folder / "parts", callbacks=[StopAt(170)], **settings
    )
    assert (part.status, whole.status) == ("stopped", "finished") and part.steps < 200
    assert "bits" not in python("-c", RESUME, folder / "parts", name).stderr
    assert_same_files(folder / "whole", folder / "parts")
    assert len({(folder / each / "config.toml").read_text() for each in ("whole", "parts")}) == 1
    return whole


@pytest.mark.parametrize("name", [*ONLINE, "bc"])
@pytest.mark.slow
def test_stopped_mid_episode_and_resumed_in_a_new_process(name, tmp_path):
    resumes_exactly(name, tmp_path)


@pytest.mark.slow
def test_a_compiled_run_with_evaluation_in_the_background_resumes_exactly(tmp_path):
    run = resumes_exactly("dqn", tmp_path, compile=True, workers=2, eval_workers=1)
    assert run.learner.engine.backend == "inductor"


@pytest.mark.extras
@pytest.mark.parametrize("name", [name for name in ONLINE if name != "dqn"])
def test_a_mujoco_run_resumes_exactly(name, tmp_path):
    resumes_exactly(name, tmp_path, env="Hopper-v5")


@pytest.mark.parametrize("name", [name for name in ALL if name not in OFFLINE])
def test_metric_names_are_shared(name):
    settings = {**QUIET, "eval_episodes": 1, "env_kwargs": {"max_episode_steps": 5}}
    names = canter.train(small(name), classic_env(name), steps=68, n_envs=1, **settings).metrics
    shared = {
        "train/return",
        "eval/return",
        "loss/critic",
        "schedule/lr",
        "time/env",
        "time/update",
        "time/acting",
        "time/evaluation",
    }
    assert shared <= names.keys()


@pytest.mark.parametrize("name", [*ONLINE, "bc"])
def test_an_encoder_may_work_in_place_and_a_frozen_one_keeps_its_statistics(name):
    def encoder(in_place):
        def make(spec):
            frozen = torch.nn.BatchNorm1d(spec.size).requires_grad_(False)
            return torch.nn.Sequential(torch.nn.LeakyReLU(0.5, in_place), frozen)

        return make

    steps = 8 if name in OFFLINE else 72
    runs = [short_run(name, {"encoder": encoder(x)}, steps=steps) for x in (True, False)]
    assert_same_bits(runs[0].learner, runs[1].learner)
    assert not runs[0].policy.network.encoding.encoder[1].running_mean.any()


@pytest.mark.parametrize("name", ["ppo", "rainbow", "td3", "bc"])
def test_stopped_three_times_with_no_folder(name):
    fewer = {"updates_per_step": 0.25} if name in ("rainbow", "td3") else {}
    options = {**SCHEDULES.get(name, {}), **fewer}
    whole = short_run(name, options, steps=400)
    run = short_run(name, options, steps=400, callbacks=[StopAt(100)])
    for stop in ([StopAt(170)], [StopAt(300)], []):
        run = canter.resume(run, callbacks=stop)
    assert_same_bits(whole.learner, run.learner)
    untimed = [
        {k: x for k, x in each.metrics.items() if not k.startswith("time/")}
        for each in (whole, run)
    ]
    assert untimed[0] == untimed[1]


@pytest.mark.parametrize("name", ONLINE)
def test_the_final_observation_is_the_one_that_is_bootstrapped_from(name):
    replayed = {"compact_replay": True, "n_step": 2, "normalize_reward": True}
    options = {"lr": Linear(3e-2, 0), **(replayed if name in OFF_POLICY else {})}
    options |= {"entropy_coef": 0} if name == "sac" else {}
    updates = 400 if name in ("reinforce", "td3") else 200
    run = learn(name, lambda: Chain(action_space(name), 3, first=0), updates, **options)
    assert [run.learner.value([x]) for x in (-1.0, 1.0)] == pytest.approx([9, 10], abs=0.25)
