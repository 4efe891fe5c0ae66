"""Collecting from a ``TorchEnv`` in one graph."""

import functools
import math
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from probes import ALL, OFFLINE, QUIET, StopAt, assert_same_bits, small, until_signalled
from torch_envs import Boat, Branching, Everything, Ferry, Leaky, Reach, TorchWalk

import canter
from canter import EnvError, Linear
from canter.cli.main import main
from canter.core.batches import Decision, each_array
from canter.policies.actor import PolicyActor
from canter.run.suitability import suitable_algorithms
from canter.testing.comparing import assert_same_files
from canter.training.collector import Router
from canter.training.native import collector as native
from canter.training.native.collector import NativeCollector, collector_for


class Kept:
    """A writer that keeps each step."""

    def __init__(self):
        self.steps, self.decisions = [], []

    def add(self, step, decision):
        names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "mask", "extras")
        columns = each_array(np.copy, {name: getattr(step, name) for name in names})
        self.steps.append(columns | {"episodes": list(step.episodes)})
        self.decisions.append(each_array(np.copy, decision))

    @property
    def actions(self):
        return np.array([decision.action for decision in self.decisions])


def collecting(algorithm, env, n_envs=3, writer=None, steps=1000, compile="traced", **settings):
    envs = canter.make_envs(env, n_envs, **settings)
    policy = algorithm.build(envs.spec, steps=steps, compile=compile).policy
    writer = Kept() if writer is None else writer(envs.spec)
    getattr(writer, "reserve_state", int)(policy.state_size)
    collector = collector_for(PolicyActor(policy, envs.spec), envs, Router(policy.clock, [writer]))
    assert isinstance(collector, NativeCollector)
    return collector, writer


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        pytest.param(
            Everything,
            small("ppo", action_bound="tanh"),
            {"frame_stack": 2},
            marks=pytest.mark.slow,
        ),
        (Ferry, small("dqn", memory="lstm", epsilon=0.0), {"step_keys": ["cost", "terms/*"]}),
    ],
)
def test_its_steps_are_those_of_a_loop_in_python(env, algorithm, settings):
    collector, kept = collecting(algorithm, env, **settings)
    assert collector.start(90, [12])
    policy, buffer = collector.policy, canter.RolloutBuffer(collector.envs.spec)
    buffer.reserve_state(policy.state_size)
    memory, naive = torch.zeros(3, policy.state_size), Kept()
    with canter.make_envs(env, 3, **settings) as envs, torch.no_grad():
        for row, action in enumerate(kept.actions):
            obs, mask = each_array(torch.tensor, (envs.obs, envs.mask))
            greedy, after = policy.choose(obs, mask, memory if policy.state_size else None)
            if env is Ferry and row >= 4:
                assert action.tolist() == greedy.tolist()
            step = envs.step(policy.layout.decode(torch.tensor(action)))
            decision = Decision(action, () if after is None else (memory.numpy(), after.numpy()))
            naive.add(step, decision)
            buffer.add(step, decision)
            if after is not None:
                memory = after * torch.tensor(~(step.terminated | step.truncated))[:, None]
    assert len(kept.steps) == 30 and sum(len(x["episodes"]) for x in kept.steps) >= 6
    np.testing.assert_equal([kept.steps, kept.decisions], [naive.steps, naive.decisions])
    if env is Everything:  # an illegal gear would have terminated
        assert not any(step["terminated"].any() for step in kept.steps)
    in_blocks, filled = collecting(algorithm, env, writer=canter.RolloutBuffer, **settings)
    in_blocks.start(90, [12])
    torch.testing.assert_close(*(x.state_dict()["steps"] for x in (filled, buffer)), rtol=0, atol=0)
    assert filled.rollout().final_at.tolist() == buffer.rollout().final_at.tolist()


def test_where_blocks_end_changes_nothing(monkeypatch):
    algorithm, traces = small("td3", noise_process="pink", noise=Linear(1, 0, 70)), []
    for ends, rows in (([120], 1024), (range(3, 121, 3), 1024), ([21, 24, 120], 5)):
        monkeypatch.setattr(native, "MAX_ROWS", rows)
        collector, kept = collecting(algorithm, Boat)
        for end in ends:
            collector.start(end, [20])
        traces.append([kept.steps, kept.decisions, collector.metrics()])
    np.testing.assert_equal(traces[1:], [traces[0]] * 2)


class Still(Boat):
    """Always the same, so that all that varies in the actions is noise."""

    max_steps = 20

    def observe(self, state):
        return torch.zeros(len(state["x"]), 2)

    def step(self, state, action, rng):
        return state, 0.0, False


class StillFerry(Still):
    action_space = gym.spaces.Discrete(4)

    def mask(self, state):
        return (torch.arange(4) != 2).expand(len(state["x"]), 4)


def both_ways(algorithm, env, random=False, steps=40):
    """Actions [T, N, A] and metrics: from the graph, and from the exploration on the host."""
    ours, kept = collecting(algorithm, env, 500, steps=500 * steps)
    ours.start(500 * steps, [math.inf if random else 0])
    theirs, naive = collecting(algorithm, env, 500, steps=500 * steps)
    canter.Collector.start(theirs, 500 * steps, [math.inf if random else 0])
    return (kept.actions, ours.metrics()), (naive.actions, theirs.actor.metrics())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ppo", {}),
        ("sac", {"noise_process": "ou"}),
        ("td3", {"noise_process": "pink", "noise": Linear(0.3, 0.1)}),
    ],
)
@pytest.mark.slow
def test_continuous_noise_is_like_that_of_the_host(name, options):
    found = []
    for actions, metrics in both_ways(small(name, **options), Still):
        x = actions[..., 0]
        # Within an episode, far apart in one, across the start of one, and across envs.
        pairs = [(x[:19], x[1:20]), (x[:10], x[10:20]), (x[19], x[20]), (x[:, 1:], x[:, :-1])]
        related = [np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in pairs]
        found.append(([x.mean(), x[:10].std(), x[30:].std(), *related], metrics))
    (ours, our_metrics), (theirs, their_metrics) = found
    assert ours[1:3] == pytest.approx(theirs[1:3], rel=0.07)
    assert ours == pytest.approx(theirs, abs=0.12)
    assert our_metrics == pytest.approx(their_metrics, rel=0.3, abs=0.02)


@pytest.mark.parametrize(
    ("name", "options", "random"),
    [("ppo", {}, False), ("dqn", {"epsilon": Linear(1, 0.1)}, False), ("dqn", {}, True)],
)
@pytest.mark.slow
def test_discrete_choices_are_as_likely_as_on_the_host(name, options, random):
    (ours, our_metrics), (theirs, metrics) = both_ways(
        small(name, **options), StillFerry, random, 20
    )
    for part in (slice(10), slice(10, 20)):
        shares = [
            np.bincount(x[part].astype(int).ravel(), minlength=4) / 5000 for x in (ours, theirs)
        ]
        assert shares[0][2] == 0 and shares[0] == pytest.approx(shares[1], abs=0.035)
    assert our_metrics == metrics


@pytest.mark.slow
def test_random_actions_of_every_kind_are_like_those_of_the_host():
    (ours, _), (theirs, _) = both_ways(small("ppo", action_bound="tanh"), Everything, True, 10)
    for measure in (np.mean, np.std):
        assert measure(ours, (0, 1)) == pytest.approx(measure(theirs, (0, 1)), abs=0.07)


def test_noisy_weights_are_drawn_anew_at_each_step_for_all_envs_alike():
    collector, kept = collecting(small("rainbow", epsilon=0.0), StillFerry)
    collector.start(300, [0])
    assert (kept.actions == kept.actions[:, :1]).all() and len(np.unique(kept.actions)) > 1


@functools.cache
def env_for(name):
    with canter.make_envs(Boat) as envs:
        return Boat if name in suitable_algorithms(envs.spec) else Ferry


def train(algorithm, env=Boat, **settings):
    usual = {"steps": 200, "n_envs": 2, "compile": "traced", "eval_episodes": 0}
    return canter.train(algorithm, env, **{**QUIET, **usual, **settings})


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALL if name not in OFFLINE])
def test_every_algorithm_trains_on_one_in_a_graph(name, notices, monkeypatch):
    monkeypatch.delattr(canter.Collector, "_step")
    run = train(small(name), env_for(name), steps=100, step_keys=["cost"], eval_episodes=1)
    assert run.learner.engine.updates and run.score.value("cost") > 0 and not notices
    assert {"train/cost", "train/is_success", "train/return"} <= run.metrics.keys()


@pytest.mark.slow
def test_hindsight_asks_for_rewards_in_tensors():
    alone = Reach().as_gymnasium().compute_reward(np.zeros(2), np.array([3.0, 4.0]), {})
    run = train(small("sac", hindsight=True, updates_per_step=0.1), Reach, steps=80)
    assert alone == -5 and run.learner.engine.updates


class Curriculum:
    def __init__(self):
        self.costs, self.episodes = [], []

    def on_round(self, context):
        self.costs += context.extras["cost"].tolist()
        self.episodes += context.train_score.episodes
        if context.step % 32 == 0:
            context.envs.set_attr("wind", context.step / 1000)
            context.envs.set_attr("max_steps", 5 + context.step // 32)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (small("ppo", memory="gru", rollout_steps=32), Ferry),
        (small("td3", noise_process="ou", random_steps=90, updates_per_step=0.25), Boat),
    ],
)
@pytest.mark.slow
def test_a_run_with_a_curriculum_resumes_bit_for_bit(algorithm, env, tmp_path, notices):
    settings = {"step_keys": ["cost"], "eval_episodes": 2, "eval_every": 96, "log_every": 48}
    first, second = Curriculum(), Curriculum()
    whole = train(algorithm, env, out=tmp_path / "a", callbacks=[first], **settings)
    train(algorithm, env, out=tmp_path / "b", callbacks=[second, StopAt(70)], **settings)
    resumed = canter.resume(tmp_path / "b", callbacks=[second])
    assert_same_bits(whole.learner, resumed.learner)
    assert_same_files(tmp_path / "a", tmp_path / "b")
    assert vars(first) == vars(second) and len(first.costs) == 100 and not notices
    assert 6 in [episode.length for episode in first.episodes]


class Signalling(Branching):
    """Raises a signal at one of its calls, in the middle of a round."""

    calls = []

    def step(self, state, action, rng):
        if len(state["x"]) == 2 and self.calls and not self.calls.pop():
            signal.raise_signal(signal.SIGTERM)
        return super().step(state, action, rng)


def test_an_env_that_cannot_be_traced_has_the_same_bits_and_pauses_within_a_round(
    tmp_path, notices, monkeypatch
):
    monkeypatch.setattr(native, "BLOCK_SECONDS", 1e-9)
    algorithm = small("ppo", rollout_steps=64)
    whole = train(algorithm, steps=128)
    Signalling.calls[:] = [0] + [1] * 45
    paused = until_signalled(train, algorithm, Signalling, steps=128, out=tmp_path, eval_episodes=1)
    assert paused.status == "interrupted" and 64 < paused.steps < 128
    (said,) = [line for line in notices if "eagerly" in line]
    assert "Signalling runs eagerly" in said
    assert_same_bits(whole.learner, canter.resume(tmp_path).learner)


@pytest.mark.parametrize("what", ["reward", "observation", "raise"])
def test_a_bad_step_in_a_block_is_named_and_the_run_is_saved_before_it(what, tmp_path):
    with pytest.raises(EnvError, match=r"step 5\b.*(holds NaN|the hull broke)") as failure:
        train(small("ppo"), Leaky, env_kwargs={"what": what}, n_envs=4, out=tmp_path)
    assert failure.value.result.steps == 16 and any((tmp_path / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_bad_index_in_a_compiled_step_says_how_to_find_it():
    with pytest.raises(canter.CanterError, match=r"in Leaky failed .*bounds.*compile=False"):
        train(small("ppo"), Leaky("index"), n_envs=4, compile=True)


def test_a_policy_that_diverges_is_named():
    collector, kept = collecting(small("sac"), Boat)
    collector.start(9, [0])
    with torch.no_grad():
        next(collector.policy.parameters()).fill_(math.nan)
    with pytest.raises(canter.DivergedError, match="action is not finite"):
        collector.start(90, [0])
    assert len(kept.steps) == collector.envs.steps == 3


@pytest.mark.slow
def test_a_trainer_made_by_hand_collects_in_the_graph_too():
    algorithm = small("ppo")
    with canter.make_envs(Boat, 2) as envs:
        learner = algorithm.build(envs.spec, steps=200, compile="traced")
        collector = canter.Collector(learner.policy, envs, algorithm.make_buffer(envs.spec))
        canter.OnPolicyTrainer(learner, collector, progress=False).run()
        assert_same_bits(learner, train(algorithm).learner)
        assert len(collector.collect(episodes=3).episodes) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (small("ppo", memory="gru"), Ferry),
        (small("td3", noise_process="pink", random_steps=30), Boat),
        (small("dqn", epsilon=Linear(1, 0), random_steps=30), TorchWalk),
    ],
)
def test_compiled_it_is_one_native_loop_with_the_same_steps(algorithm, env, libraries, notices):
    runs = []
    for backend in ("traced", "inductor"):
        collector, kept = collecting(algorithm, env, compile=backend, step_keys=["*"])
        for number, end in enumerate((60, 90, 120)):
            collector.start(end, [30])
            collector.envs.set_attr("pay" if env is TorchWalk else "wind", 0.1 * (number + 1))
        episodes = [(x.seed, x.length) for step in kept.steps for x in step.pop("episodes")]
        runs.append([[x.pop("mask") is None or 0 for x in kept.steps], kept.steps, episodes])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)
    assert len(libraries) == 2 and not any(libraries) and not notices


@pytest.mark.slow
def test_ppo_learns_to_steer_and_resumes_compiled(tmp_path):
    class Long(Boat):
        max_steps = 60

    settings = {"steps": 60_000, "n_envs": 16, "compile": True, "env_kwargs": {"edge": math.inf}}
    run = train(canter.PPO(), Long, eval_episodes=20, **settings)
    idle = canter.evaluate(lambda obs: [-0.25], Long(math.inf), 20)
    assert run.score.mean > idle.mean / 3
    paused = train(canter.PPO(), Long, callbacks=[StopAt(20_000)], **settings)
    assert_same_bits(run.learner, canter.resume(paused, callbacks=[]).learner)


@pytest.mark.slow
def test_overlap_and_evaluation_workers_take_one_and_resume(tmp_path):
    settings = {"overlap": True, "eval_episodes": 2, "step_keys": ["cost"]}
    whole = train(small("ppo"), Ferry, eval_workers=1, **settings)
    train(small("ppo"), Ferry, out=tmp_path, callbacks=[StopAt(70)], **settings)
    resumed = canter.resume(tmp_path, callbacks=[])
    assert_same_bits(whole.learner, resumed.learner)
    assert whole.score.returns.tolist() == resumed.score.returns.tolist()


@pytest.mark.slow
def test_the_commands_take_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, flags = "torch_envs:Drawn", ["--steps", "64", "--rollout-steps", "32"]
    assert main(["train", "ppo", env, *flags, "--env-kwargs", "edge=3", "--out", "run"]) == 0
    assert main(["eval", "run"]) == main(["check", env]) == 0
    assert main(["record", "run", "data", "--steps", "20"]) == 0
    assert main(["play", "run", "--video", "boat.gif"]) == 0
    assert (tmp_path / "boat.gif").stat().st_size
    swept = canter.sweep(small("ppo"), [env], seeds=2, out="all", steps=64, jobs=1)
    assert [run.status for run in swept.runs] == ["finished"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "env"), [("ppo", Ferry), ("td3", Boat)])
def test_on_a_gpu_it_is_a_cuda_graph_and_its_steps_stay_there(name, env, notices):
    seen = []

    class Watch:
        def on_round(self, context):
            seen.append(context.envs.obs[0].device.type)
            context.envs.set_attr("wind", context.step / 1000)

    run = train(small(name), env, device="cuda", callbacks=[Watch()], eval_episodes=1)
    assert run.learner.engine.updates and set(seen) == {"cuda"} and not notices
