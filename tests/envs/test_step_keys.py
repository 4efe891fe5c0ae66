import csv
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs_zoo import Opaque, SelfSaving, Spoiled, Walk, stored, trace
from games import ComingAndGoing, LateReward
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probes import QUIET, small

import canter
from canter.core.scores import Score
from canter.envs import EnvSource, EpisodeRunner, make_envs
from canter.envs.info_keys import InfoCheck
from canter.envs.masks import first_legal, joint_action

KEYS = ["cost", "terms/*", "a/b"]


class Costly(Walk):
    """Step t costs t. Its second step has a term, and so has its third if it began above 0.5."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"cost": 100.0}

    def step(self, action):
        *rest, _ = super().step(action)
        terms = {"name": "text", "pair": np.zeros(2), "_hidden": 1.0}
        if self.t == 2:
            terms["second"] = np.True_
        if self.t == 3 and self.drawn > 0.5:
            terms["deep"] = {"lucky": np.float32([0.5])}
        return *rest, {"cost": float(self.t), "terms": terms, "a/b": 2}


class SavingCostly(Costly, SelfSaving):
    pass


def sync(mode, wrapper=lambda env: env):
    return lambda: wrapper(SyncVectorEnv([partial(Costly, None)] * 3, autoreset_mode=mode))


ENVS = {
    "single": partial(Costly, None),
    "next step": sync(AutoresetMode.NEXT_STEP),
    "same step": sync(AutoresetMode.SAME_STEP, gym.vector.VectorWrapper),
    "list": sync(AutoresetMode.SAME_STEP, gym.wrappers.vector.DictInfoToList),
    "idle rows": lambda: Opaque(partial(Costly, None), 3),
}


def sums_of(length, drawn):
    terms = {"terms/second": length >= 2, "terms/deep/lucky": 0.5 * (length >= 3 and drawn > 0.5)}
    return {"cost": length * (length + 1) / 2, "a/b": 2 * length, **terms}


def nonzero(numbers):
    return {name: value for name, value in numbers.items() if value}


@pytest.mark.parametrize("name", ENVS)
def test_each_step_has_its_own_numbers_and_each_episode_their_sums(name):
    with make_envs(ENVS[name], 3, workers=0, step_keys=KEYS) as envs:
        rows = trace(envs, 30)
    assert list(rows[0]["extras"]) == ["a/b", "cost"]
    assert list(rows[-1]["extras"]) == ["a/b", "cost", "terms/deep/lucky", "terms/second"]
    for row in rows:
        for env, (t, drawn, _) in enumerate(row["next_obs"][0]):
            now, before = sums_of(t, drawn), sums_of(t - 1, drawn)
            is_real = row["alive"] is None or row["alive"][env]
            expected = {key: (now[key] - before[key]) * is_real for key in now}
            assert nonzero({k: x[env] for k, x in row["extras"].items()}) == nonzero(expected)
        for episode in row["episodes"]:
            drawn = row["obs"][0][episode.env][1]
            assert nonzero(episode.info) == nonzero(sums_of(episode.length, drawn))


@pytest.mark.parametrize("name", ["single", "same step"])
def test_evaluation_keeps_them_and_a_sum_that_never_came_is_0(name):
    with EpisodeRunner(EnvSource(ENVS[name], step_keys=KEYS), 8) as runner:
        action = first_legal(runner.spec.action, None, runner.spec.n_envs)
        played = runner.play(range(8), lambda *_: action, max_steps=9, keep_transitions=True)
    score = Score.from_json(Score(tuple(played)).to_json())
    expected = [sums_of(each.length, each.transitions["obs"][0, 1]) for each in played]
    assert 0 < score.value("terms/deep/lucky") < 0.5
    for key in expected[0]:
        assert score.info[key].tolist() == [each[key] for each in expected]
    for episode in played:
        assert episode.transitions["extras"]["cost"].tolist() == [*range(1, episode.length + 1)]
        assert {len(x) for x in episode.transitions["extras"].values()} == {episode.length}


@pytest.mark.parametrize("env", [partial(Costly, 5), partial(SavingCostly, 5)])
def test_sums_and_names_survive_a_checkpoint(env):
    envs, fresh = (make_envs(env, step_keys=["cost", "terms/s*"]) for _ in range(2))
    trace(envs, 3)
    assert fresh.load_state_dict(stored(envs.state_dict())) == []
    rows = trace(fresh, 2, 3)
    assert rows[0]["extras"] == {"cost": [4.0], "terms/second": [0.0]}
    assert rows[1]["episodes"][0].info == {"cost": 15.0, "terms/second": 1.0}


@pytest.mark.slow
def test_workers_give_the_same_even_if_one_is_killed():
    make = partial(make_envs, ENVS["single"], 3, step_keys=KEYS)
    with make(workers=0) as reference, make(workers=2) as envs:
        assert trace(envs, 7) == trace(reference, 7)
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        assert trace(envs, 20, 7) == trace(reference, 20, 7)


def test_a_pattern_leaves_out_bookkeeping_and_overwrites_no_metric():
    info = {"length": 7, "t": torch.tensor([2.0]), "episode": {"r": 1.0}, "action_mask": None}
    env = partial(Spoiled, 1, 1, info=info | {"TimeLimit.truncated": False, "final_obs": 1.0})
    (row,) = trace(make_envs(env, step_keys="*", info_keys="t"), 1)
    assert row["extras"] == {"length": [7.0], "t": [2.0]}
    assert row["episodes"][0].info == {"t": 2.0, "sum/length": 7.0, "sum/t": 2.0}


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(
    ("value", "message"),
    [("high", "is 'high'"), (np.ones(3), "is array"), ({"a": 1}, "'cost/*'"), (np.inf, "finite")],
)
def test_a_named_entry_that_is_no_finite_number_is_refused(value, message, is_vector):
    one = partial(Spoiled, 2, info={"cost": value})
    envs = make_envs(SyncVectorEnv([one] * 2) if is_vector else one, step_keys=["cost"])
    with pytest.raises(canter.EnvError, match=r"step 2.*info\['cost'\]") as caught:
        trace(envs, 2)
    assert message in str(caught.value)


class PaidTurns(LateReward):
    def info(self, agent):
        return {"paid": self.owed[agent], "moves": 1}


class PaidMoves(ComingAndGoing):
    def info(self, agent):
        return {"paid": 1, "moves": 1}


@pytest.mark.parametrize(("env", "length", "moves"), [(PaidTurns, 6, 2), (PaidMoves, 5, 3)])
def test_an_agents_numbers_come_once_and_with_its_reward(env, length, moves):
    with make_envs(env, 2, workers=0, step_keys=["moves", "p*"]) as envs:
        game, total = envs.spec.game, np.zeros((2, 3))
        for _ in range(length):
            step = envs.step(joint_action(game, envs.obs, first_legal))
            total += step.extras.get("paid", 0)
            if game.turn_based:
                assert (step.extras.get("paid", 0) == game.split(step.next_obs).reward).all()
    info = step.episodes[1].info
    assert (info["paid"], info["moves"]) == (total[1].sum() / 3, moves)


def check(env, key, episodes, is_last):
    with make_envs(env, step_keys=[key]) as envs:
        ended = [episode for row in trace(envs, 3 * episodes) for episode in row["episodes"]]
        InfoCheck(()).look(ended, None, [envs.source], is_last)


@pytest.mark.parametrize(
    ("key", "message"),
    [("cots", "mean 'cost'"), ("term/*", r"mean 'terms/\*'"), ("speed", "gives 'a/b', 'cost'")],
)
def test_a_key_that_the_code_does_not_spell_is_refused_early(key, message):
    check(Costly, key, 9, False)
    with pytest.raises(canter.UsageError, match=message):
        check(Costly, key, 10, False)


def test_a_rare_key_is_waited_for_until_the_end():
    class Rare(Walk):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {f"crash_{self.t}": 1} if self.real_steps == 40 else {}

    check(Rare, "crash_1", 12, False)
    check(Rare, "crash_1", 14, True)
    with pytest.raises(canter.UsageError, match="no step has had .* 'crash_1'"):
        check(Rare, "crash_1", 12, True)


def test_a_run_logs_the_sums_scores_by_one_and_resumes_to_the_same_file(tmp_path):
    settings = {**QUIET, "step_keys": KEYS, "score_by": "cost", "eval_episodes": 2}
    train = partial(canter.train, small("dqn"), Costly, **settings)
    run = train(steps=120, out=tmp_path / "whole")
    assert run.score.value("cost") == 6.0
    assert {value for _, value in run.metrics["train/cost"] + run.metrics["eval/cost"]} == {6.0}
    train(steps=64, out=tmp_path / "parts")
    canter.resume(tmp_path / "parts", steps=120)
    whole, parts = ((tmp_path / x / "episodes.csv").read_text() for x in ("whole", "parts"))
    assert whole == parts
    assert {row["terms/deep/lucky"] for row in csv.DictReader(whole.split())} == {"0.0", "0.5"}


@pytest.mark.extras
def test_envpool_gives_reward_terms():
    with make_envs("envpool:HalfCheetah-v4", 2, step_keys=["reward_*"]) as envs:
        (row,) = trace(envs, 1)
    assert list(row["extras"]) == ["reward_ctrl", "reward_run"]
    assert np.sum([*row["extras"].values()], 0) == pytest.approx(row["reward"])
