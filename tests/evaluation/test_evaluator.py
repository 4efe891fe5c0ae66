import csv
import os
import signal
import time

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from probes import (
    QUIET,
    Bandit,
    BySeed,
    Chain,
    Masked,
    StopAt,
    assert_same_bits,
    small,
    tensors,
    until_signalled,
)

import canter
from canter.core.seeds import HELD_OUT_SEEDS


def untrained(env):
    with canter.make_envs(env) as envs:
        return canter.PPO().build(envs.spec).policy


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def run_of(**settings):
    defaults = {"steps": 384, "eval_every": 128, "eval_episodes": 3, "progress": False}
    return canter.train(small("ppo"), **{"env": "CartPole-v1", **defaults, **settings})


@pytest.mark.parametrize("callable_", [False, True])
def test_each_seed_is_played_exactly_once(callable_):
    policy = (lambda obs: 0) if callable_ else untrained(BySeed)
    score = canter.evaluate(policy, BySeed, seeds=range(20), info_keys=["shortfall"])
    assert (score.seeds, score.lengths.tolist()) == (list(range(20)), [1, 100] * 10)
    assert (score.mean, score.std) == (50.5, 49.5)
    assert (score.info["is_success"].mean(), score.info["shortfall"].min()) == (0.5, -100)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.slow
def test_workers_change_no_score(deterministic):
    policy = canter.train(small("sac"), "Pendulum-v1", steps=70, **QUIET).policy
    counts = (0, 1, 3) if deterministic else (0, 2)
    episodes = 5 if deterministic else 11
    scores = [
        canter.evaluate(policy, "Pendulum-v1", episodes, workers=n, deterministic=deterministic)
        for n in counts
    ]
    assert scores[0].seeds == list(HELD_OUT_SEEDS[:episodes])
    assert all(score.returns.tolist() == scores[0].returns.tolist() for score in scores)


@pytest.mark.slow
def test_eval_workers_change_no_file(tmp_path):
    runs = [run_of(out=tmp_path / str(n), eval_workers=n, eval_episodes=9) for n in (0, 1, 2)]
    assert [score.step for score in runs[2].evaluations] == [0, 128, 256, 384]
    for file in ("evaluations.csv", "scores.csv", "best.safetensors", "policy.safetensors"):
        assert len({(run.path / file).read_bytes() for run in runs}) == 1, file
    assert runs[0].metrics["eval/return"] == runs[2].metrics["eval/return"]


def test_an_evaluation_in_flight_survives_an_interrupt(tmp_path):
    class Interrupt:
        def on_round(self, context):
            if context.step == 192:
                os.kill(os.getpid(), signal.SIGUSR1)

    whole = run_of(out=tmp_path / "whole")
    part = until_signalled(run_of, out=tmp_path / "parts", eval_workers=1, callbacks=[Interrupt()])
    assert (part.status, [score.step for score in part.evaluations]) == ("interrupted", [0])
    canter.resume(part.path, eval_workers=0)
    assert rows(part.path / "evaluations.csv") == rows(whole.path / "evaluations.csv")


def test_the_evaluator_keeps_order_outlives_a_dead_worker_and_brings_an_errors_cause(tmp_path):
    gate = tmp_path / "open"

    def make():
        while not gate.exists():
            time.sleep(0.01)
        return Bandit(spaces.Box(-9, 9, (1,)), lambda _, x: x[0] if x[0] > 0 else 1 / 0)

    policy, before = untrained(Bandit(spaces.Box(-9, 9, (1,)), None)), psutil.Process().children()
    with canter.Evaluator(make, 2, workers=1) as evaluator:
        for step in (1, 2, 3):
            policy.network.body[-1].bias.data.fill_(step / 9)
            evaluator.submit(policy, step)
        assert evaluator.poll() == []
        (worker,) = set(psutil.Process().children()) - set(before)
        worker.kill()
        gate.touch()
        assert [(s.step, round(s.mean, 4)) for s in evaluator.wait()] == [(1, 1), (2, 2), (3, 3)]
        assert evaluator.poll() == []
        evaluator.submit(lambda obs: [-9.0])
        with pytest.raises(canter.EnvError, match="ZeroDivisionError"):
            evaluator.wait()
    assert set(psutil.Process().children()) <= set(before)


def test_the_best_is_chosen_on_one_seed_set_and_scored_on_another(tmp_path):
    seen = []

    class Watched(BySeed):
        def reset(self, *, seed=None, options=None):
            seen.append(seed)
            return super().reset(seed=seed)

    first, second = run_of(out=tmp_path), run_of(seed=1, env=Watched, eval_env=BySeed, workers=0)
    selection = {tuple(score.seeds) for run in (first, second) for score in run.evaluations}
    assert len(selection) == 1 and first.score.seeds == second.score.seeds
    assert len({*selection.pop(), *first.score.seeds, *seen}) == 6 + len(seen)
    best = max(reversed(first.evaluations), key=lambda score: score.mean)
    again = canter.evaluate(canter.load(tmp_path, best=True), "CartPole-v1", seeds=best.seeds)
    assert (again.step, again.returns.tolist()) == (best.step, best.returns.tolist())
    stored = [float(row["return"]) for row in rows(tmp_path / "scores.csv")]
    assert stored == [*first.score.returns, *first.best_score.returns]


def test_evaluation_changes_neither_training_nor_the_normaliser():
    run = run_of()
    assert_same_bits(run.learner, run_of(eval_every=0, eval_episodes=0).learner)
    assert tensors(run.policy)["prepare.leaves.0.1.moments.count"] == 384


def test_switching_evaluation_off_and_choosing_its_seeds(notices):
    assert [score.step for score in run_of(eval_every=0).evaluations] == [384]
    assert (run_of(eval_episodes=0).evaluations, notices) == ([], [])
    run = run_of(eval_seeds=[1, 50], env_seeding="consecutive")
    assert [score.seeds for score in run.evaluations] == [[1, 50]] * 4
    assert len(notices) == 1 and "[1]" in notices[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_at_and_score_by(workers):
    def make():
        env = Bandit(spaces.Discrete(2), None)
        env.move = lambda action: (env.shown[0], action, True, False, {"gain": 10.0 * action})
        return env

    run = run_of(
        env=make, steps=5000, eval_every=64, score_by="gain", stop_at=10, eval_workers=workers
    )
    assert (run.status, run.steps, run.evaluations[-1].info["gain"].mean()) == ("stopped", 64, 10)
    with pytest.raises(canter.UsageError, match="no episode has 'gian'"):
        run_of(env=make, score_by="gian")


@pytest.mark.slow
def test_an_env_that_never_ends_is_capped_and_that_is_said(notices):
    score = canter.evaluate(lambda obs: 0, lambda: Chain(spaces.Discrete(2), None), 1)
    assert (score.lengths.tolist(), score.capped) == ([27_000], 1)
    assert len(notices) == 1 and "27,000" in notices[0]


def test_transitions_are_kept_on_request_with_their_seeds():
    kept = run_of(eval_transitions=True, callbacks=[StopAt(1)]).evaluations[0]
    assert [each["seed"] for each in kept.transitions] == kept.seeds
    assert [each["reward"].sum() for each in kept.transitions] == kept.returns.tolist()
    np.testing.assert_array_equal(
        kept.transitions[0]["obs"][1:], kept.transitions[0]["next_obs"][:-1]
    )


def test_a_callable_is_given_the_mask_and_a_bad_one_is_named():
    assert (
        canter.evaluate(lambda obs, mask: np.flatnonzero(mask)[1], lambda: Masked("info")).mean == 2
    )
    with pytest.raises(canter.UsageError, match="Return the action alone"):
        canter.evaluate(lambda obs: (0, None), "CartPole-v1")
    with pytest.raises(canter.UsageError, match="the policy's observations are"):
        canter.evaluate(untrained("CartPole-v1"), "Acrobot-v1")
    with pytest.raises(canter.UsageError, match="Did you mean 'episodes'"):
        canter.evaluate(lambda obs: 0, "CartPole-v1", episods=3)


@pytest.mark.parametrize(
    ("action", "arguments", "message"),
    [
        (0.9, {}, "no action of Discrete"),
        (np.nan, {}, "no action of Discrete"),
        (0, {"seeds": 5}, "use episodes"),
        (0, {"seeds": [1, 2], "episodes": 5}, "seeds or episodes"),
        (0, {"episodes": 0}, "at least 1"),
    ],
)
def test_what_would_be_misread_is_refused(action, arguments, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.evaluate(lambda obs: action, "CartPole-v1", **arguments)


def test_clipping_is_said_once(notices):
    canter.evaluate(lambda obs: [50.0], "Pendulum-v1", 9)
    assert len(notices) == 1 and "clipped" in notices[0]
