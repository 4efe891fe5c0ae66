"""What holds for every algorithm. A new one is tested by being in the registry."""

import copy
import random

import numpy as np
import pytest
import torch
from probes import (
    ALL,
    OFF_POLICY,
    ONLINE,
    QUIET,
    Chain,
    Encoder,
    StopAt,
    action_space,
    assert_same_bits,
    body,
    classic_env,
    inputs,
    learn,
    python,
    small,
    tensors,
)

import canter
from canter import Linear


def short_run(name, options=None, **settings):
    algorithm = small(name, normalize_obs=True, **{"lr": Linear(1e-3, 1e-4), **(options or {})})
    return canter.train(algorithm, **{**inputs(name), **QUIET, "steps": 192, **settings})


@pytest.mark.parametrize("name", ALL)
def test_traced_and_eager_runs_have_the_same_bits(name):
    eager, traced = short_run(name, compile=False), short_run(name, compile="traced")
    assert traced.learner.engine.backend == "traced" and traced.learner.engine.updates
    assert_same_bits(eager.learner, traced.learner)


def updated_on_the_same_batches(name, **setup):
    """Learners on each back end after the same updates, on data that none of them chose."""
    learners = []
    with canter.make_envs(inputs(name)["env"], 4, workers=0) as envs:
        data = inputs(name).get("data")
        if data is None:
            data = canter.ReplayBuffer(envs.spec, 999, device=setup.get("device", "cpu"))
            data = data if name in OFF_POLICY else canter.RolloutBuffer(envs.spec)
            canter.Collector(small(name).build(envs.spec).policy, envs, data).collect(100)
        for backend in ("eager", "inductor"):
            options = small(name, lr=1e-3, **({"n_step": 3} if name in OFF_POLICY else {}))
            learners.append(options.build(envs.spec, compile=backend, **setup))
            while learners[-1].engine.updates < 20:
                learners[-1].update(data)
            assert learners[-1].engine.backend == backend
    return learners


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ALL)
def test_inductor_agrees_with_eager_on_the_same_batches_and_noise(name, device):
    eager, compiled = updated_on_the_same_batches(name, device=device)
    torch.testing.assert_close(tensors(compiled), tensors(eager), atol=1e-5, rtol=1e-3)
    assert compiled.engine.metrics() == pytest.approx(eager.engine.metrics(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", ALL)
def test_a_run_is_a_function_of_its_seed_and_leaves_the_global_generators_alone(name):
    def globals_now():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    runs = []
    for global_seed, seed in ((1, 7), (2, 7), (2, 8)):
        random.seed(global_seed), np.random.seed(global_seed), torch.manual_seed(global_seed)
        before = globals_now()
        runs.append(
            short_run(name, {"encoder": Encoder}, seed=seed, eval_episodes=1, eval_max_steps=5)
        )
        assert globals_now() == before
    assert_same_bits(runs[0].learner, runs[1].learner)
    with pytest.raises(AssertionError):
        assert_same_bits(runs[1].learner, runs[2].learner)


@pytest.mark.parametrize("name", ONLINE)
def test_workers_change_no_bit(name):
    runs = [short_run(name, n_envs=3, workers=workers) for workers in (0, 1, 2)]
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
        700,
        lr=Linear(3e-2, 0),
        **plain,
    )
    assert run.learner.value([1.0]) == pytest.approx(value, abs=1.2 if terminates else 0.2)


@pytest.mark.parametrize("name", ONLINE)
def test_the_final_observation_is_the_one_that_is_bootstrapped_from(name):
    options = (
        {"compact_replay": True, "n_step": 2, "normalize_reward": True}
        if name in OFF_POLICY
        else {}
    )
    options |= (
        {"entropy_coef": 0, "lr": Linear(3e-2, 0)} if name == "sac" else {"lr": Linear(3e-2, 0)}
    )
    run = learn(name, lambda: Chain(action_space(name), 3, first=0), 800, **options)
    assert [run.learner.value([x]) for x in (-1.0, 1.0)] == pytest.approx([9, 10], abs=0.25)


@pytest.mark.parametrize("name", ALL)
def test_the_users_own_networks_go_through_the_engine(name, tmp_path, notices):
    roles = {"dqn": ["critic"], "bc": ["actor"]}.get(name, ["actor", "critic"])
    options = {"encoder": Encoder, **dict.fromkeys(roles, body)}
    run = short_run(name, options, compile="traced", out=tmp_path)
    assert run.learner.engine.backend == "traced"
    assert not [line for line in notices if "data" not in line]
    assert_same_bits(run.learner, short_run(name, options, compile=False).learner)
    obs = np.ones(run.policy.spec.obs.shape, np.float32)
    assert (
        run.policy.act(obs) == run.policy.act(obs) == canter.load(tmp_path, allow="probes").act(obs)
    )
    means = {key: x for key, x in tensors(run.learner).items() if key.endswith("running_mean")}
    assert all(x.any() for x in means.values()) and means


@pytest.mark.parametrize("name", ALL)
def test_a_policy_can_be_copied_and_called_as_a_module(name):
    policy = short_run(name).policy
    batch = np.random.default_rng(0).normal(size=(5, *policy.spec.obs.shape)).astype(np.float32)
    np.testing.assert_allclose(
        copy.deepcopy(policy)(torch.tensor(batch)).detach(), policy.act(batch), atol=1e-6
    )
    np.testing.assert_allclose(policy.act(batch[2]), policy.act(batch)[2], atol=1e-5)
    assert len({str(policy.act(batch[0], deterministic=False)) for _ in range(60)}) > 1


SCHEDULES = {
    "dqn": {"epsilon": Linear(1, 0.1), "tau": None, "target_period": 50, "n_step": 2},
    "td3": {"noise": Linear(0.5, 0.1), "noise_process": "ou", "normalize_reward": True},
    "sac": {"buffer_size": 100, "compact_replay": True},
    "ppo": {"entropy_coef": Linear(0.1, 0), "encoder": Encoder},
}
RESUME = """
import canter, probes, sys
given = probes.inputs(sys.argv[2])
canter.resume(sys.argv[1], **{name: given[name] for name in given.keys() & {"data"}})
"""


def assert_same_files(first, second):
    for file in (
        "policy.safetensors",
        "best.safetensors",
        "evaluations.csv",
        "episodes.csv",
        "scores.csv",
        "config.toml",
    ):
        assert (first / file).read_bytes() == (second / file).read_bytes(), file
    rows = [
        [row for row in (folder / "metrics.csv").read_text().splitlines() if ",time/" not in row]
        for folder in (first, second)
    ]
    assert rows[0] == rows[1]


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
    return whole


@pytest.mark.parametrize("name", ALL)
def test_stopped_mid_episode_and_resumed_in_a_new_process(name, tmp_path):
    resumes_exactly(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_a_compiled_run_with_workers_resumes_exactly(name, tmp_path):
    run = resumes_exactly(name, tmp_path, compile=True, workers=2, eval_workers=1)
    assert run.learner.engine.backend == "inductor"


@pytest.mark.extras
@pytest.mark.parametrize("name", [name for name in ONLINE if name != "dqn"])
def test_a_mujoco_run_resumes_exactly(name, tmp_path):
    resumes_exactly(name, tmp_path, env="Hopper-v5")


@pytest.mark.parametrize("name", ALL)
def test_stopped_three_times_with_no_folder(name):
    whole = short_run(name, SCHEDULES.get(name), steps=400)
    run = short_run(name, SCHEDULES.get(name), steps=400, callbacks=[StopAt(100)])
    for stop in ([StopAt(170)], [StopAt(300)], []):
        run = canter.resume(run, callbacks=stop)
    assert_same_bits(whole.learner, run.learner)
    untimed = [
        {k: x for k, x in each.metrics.items() if not k.startswith("time/")}
        for each in (whole, run)
    ]
    assert untimed[0] == untimed[1]


@pytest.mark.parametrize("name", ONLINE)
def test_metric_names_are_shared(name):
    names = canter.train(
        small(name), classic_env(name), steps=400, n_envs=1, progress=False, eval_max_steps=5
    ).metrics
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


@pytest.mark.parametrize("name", ALL)
def test_an_encoder_may_work_in_place_and_a_frozen_one_keeps_its_statistics(name):
    def encoder(in_place):
        def make(spec):
            frozen = torch.nn.BatchNorm1d(spec.size).requires_grad_(False)
            return torch.nn.Sequential(torch.nn.LeakyReLU(0.5, in_place), frozen)

        return make

    runs = [short_run(name, {"encoder": encoder(x)}, steps=80) for x in (True, False)]
    assert_same_bits(runs[0].learner, runs[1].learner)
    assert not runs[0].policy.network.encoding.encoder[1].running_mean.any()
