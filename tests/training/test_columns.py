"""Step keys and relabeled columns, on their way from the envs to batches and callbacks."""

import json

import numpy as np
import pytest
import torch
from games import LateReward
from gymnasium import spaces
from pairs import Walk, Walkers
from probes import QUIET, Probe, StopAt, assert_same_bits, small

import canter
from canter import parts
from canter.buffers.gathering import gathered
from canter.cli.main import main


class Counter(Probe):
    """Episodes of four steps. Step t costs t, and from the third episode on also has a ``late``."""

    observation_space, action_space, episodes = spaces.Box(0, 4, (1,)), spaces.Discrete(2), 0

    def begin(self):
        self.episodes += 1
        return np.float32([0]), {}

    def move(self, action):
        terms = {"cost": self.t} | ({"late": 1} if self.episodes > 2 else {})
        return np.float32([self.t]), 1.0, self.t == 4, False, {"terms": terms}


def collected(algorithm, steps, **settings):
    with canter.make_envs(Counter, step_keys=["terms/*"], workers=0, **settings) as envs:
        learner, buffer = algorithm.build(envs.spec), algorithm.make_buffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(steps)
    return learner, buffer


def test_a_rollout_has_each_steps_numbers_and_zeros_before_a_key_came():
    _, buffer = collected(small("ppo"), 24)  # more than it first has room for
    extras = buffer.rollout().extras
    assert extras["terms/cost"][:, 0].tolist() == [1, 2, 3, 4] * 6
    late = extras["terms/late"][:, 0].tolist()
    assert late == sorted(late) and late[0] == 0 and late[-1] == 1


def test_a_replay_discounts_them_over_n_steps_as_it_does_rewards():
    _, replay = collected(small("dqn"), 16)
    for n_step, expected in ((1, [1, 2, 3, 4]), (3, [2.75, 4.5, 5, 4])):
        batch = gathered(replay.at(np.arange(4), 0.5, n_step))
        assert batch.extras["terms/cost"].tolist() == expected
    fresh = small("dqn").make_buffer(replay.spec)
    fresh.load_state_dict(replay.state_dict())
    torch.testing.assert_close(fresh.tables(), replay.tables())


@parts.options
class Taxed(canter.DQN):
    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(TaxedLearner, self, spec)


class TaxedLearner(parts.DQNLearner):
    seen = 0

    def relabel(self, steps):
        self.seen += len(steps.reward)
        tax = steps.extras["terms/cost"] + steps.next_obs[0][:, 0]
        return {"reward": steps.reward - tax, "tax": tax}


def test_each_step_of_a_replay_is_relabeled_once_and_returns_sum_the_new_rewards():
    learner, replay = collected(Taxed(hidden=(4,), batch_size=4), 8)
    for _ in range(2):
        learner.update(replay)
    batch = gathered(replay.at(np.arange(4), 1.0, 2))
    assert (learner.seen, batch.reward.tolist()) == (8, [-4, -8, -12, -7])
    assert batch.extras["tax"].tolist() == [6, 10, 14, 8]
    assert learner.normalization.reward_scale == pytest.approx(np.sqrt(np.mean([1, 9, 25, 49])))


def test_rows_that_were_saved_before_they_were_relabeled_or_had_a_key_resume_exactly(tmp_path):
    algorithm = Taxed(hidden=(4,), random_steps=0, learning_starts=20, buffer_size=32)
    settings = {**QUIET, "steps": 50, "step_keys": ["terms/*"], "checkpoint_every": 4}
    whole = canter.train(algorithm, Counter, **settings)
    canter.train(algorithm, Counter, out=tmp_path, callbacks=[StopAt(6)], **settings)
    canter.resume(tmp_path, algorithm=algorithm, env=Counter, callbacks=[StopAt(30)])
    resumed = canter.resume(tmp_path, algorithm=algorithm, env=Counter, callbacks=[])
    assert_same_bits(whole.learner, resumed.learner)


@pytest.mark.parametrize(
    "wrong", [lambda x: x, lambda x: {"reward": x[:, None]}, lambda x: {"a": x / 0}]
)
def test_columns_that_are_not_one_finite_number_a_step_are_refused(wrong):
    learner, buffer = collected(small("ppo"), 4)
    learner.relabel = lambda steps: wrong(steps.reward)
    with pytest.raises(canter.UsageError, match="relabel (returned|gave)"):
        learner.update(buffer)


class Terms(Walk):
    def step(self, action):
        *rest, info = super().step(action)
        crash = {"crash": 1} if self.t > 5 else {}
        return *rest, {"terms": {**info, **crash}}


@pytest.mark.parametrize(("recorded", "run"), [([], ["terms/*"]), (["terms/cost"], [])])
def test_no_batch_has_made_up_zeros_for_a_key_that_the_data_or_the_run_lacks(recorded, run):
    data = canter.record(lambda obs: 1, Terms, steps=10, step_keys=recorded)
    algorithm = Taxed(hidden=(4,), learning_starts=2)
    with pytest.raises(canter.UsageError, match="no extra column 'terms/cost'.*step_keys"):
        canter.train(algorithm, Terms, data=data, step_keys=run, **{**QUIET, "steps": 8})


def test_hindsight_refuses_a_reward_that_was_made_for_another_goal():
    algorithm = Taxed(hidden=(4,), learning_starts=2, hindsight=True)
    with pytest.raises(canter.UsageError, match="hindsight swaps"):
        canter.train(algorithm, Terms, step_keys=["terms/*"], **{**QUIET, "steps": 8})


def test_a_rare_match_can_be_scored_by_and_commands_take_the_runs_keys(tmp_path, capsys):
    settings = {**QUIET, "steps": 16, "n_envs": 1, "eval_episodes": 2, "step_keys": ["terms/*"]}
    ppo = small("ppo", rollout_steps=8)
    run = canter.train(ppo, Terms, score_by="terms/crash", **settings)
    assert (run.status, run.score.value("terms/crash")) == ("finished", 0)
    settings |= {"step_keys": ["cost"], "score_by": "cost", "eval_deterministic": False}
    run = canter.train(ppo, "pairs:Walk", out=tmp_path / "run", **settings)
    assert main(["eval", str(run.path), "--episodes", "2", "--no-deterministic", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["info"] == {"cost": [*run.score.info["cost"]]}
    assert main(["record", str(run.path), str(tmp_path / "data"), "--steps", "5"]) == 0
    assert list(canter.Dataset.load(tmp_path / "data").extras) == ["cost"]


class Keep:
    def __init__(self):
        self.rounds = []

    def on_round(self, context):
        self.rounds.append(context.extras)


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_callback_sees_the_rounds_numbers(overlap):
    keep, settings = Keep(), {**QUIET, "steps": 24, "n_envs": 2, "overlap": overlap}
    algorithm = small("ppo", rollout_steps=12)
    run = canter.train(algorithm, Counter, step_keys=["terms/cost"], callbacks=[keep], **settings)
    first, second = (each["terms/cost"].T.tolist() for each in keep.rounds)
    assert (first, second) == ([[1, 2, 3, 4, 1, 2]] * 2, [[3, 4, 1, 2, 3, 4]] * 2)
    assert run.metrics["train/terms/cost"][-1][1] == 10


def test_a_key_that_never_comes_ends_the_run_only_once_it_is_saved(tmp_path):
    with pytest.raises(canter.UsageError, match="cots"):
        canter.train(
            small("ppo", rollout_steps=8),
            Walk,
            step_keys=["cots"],
            out=tmp_path,
            **{**QUIET, "steps": 8, "n_envs": 1},
        )
    assert list((tmp_path / "checkpoints").glob("step-000000000008-*"))


def rows_of(run):
    history = run._continuation.histories["replay-0"]
    rows = history.read(*history.span)
    return {name: column[~rows["idle"]] for name, column in rows.items()}


class Billed(LateReward):
    def info(self, agent):
        return {"paid": self.owed[agent]}


def test_in_a_game_they_add_up_between_an_agents_turns_as_its_rewards_do():
    run = canter.train(small("dqn"), Billed, step_keys=["paid"], **{**QUIET, "steps": 30})
    rows = rows_of(run)
    assert rows["extras/paid"].tolist() == rows["reward"].tolist() and rows["reward"].any()


@pytest.mark.parametrize("name", ["dqn", "vdn"])
def test_a_games_data_fills_the_replay_with_the_steps_that_were_recorded(name):
    data = canter.record(lambda obs, agent: int(agent[-1]), Walkers, steps=10, step_keys=["cost"])
    settings = {**QUIET, "steps": 1, "step_keys": ["cost"]}
    rows = rows_of(canter.train(small(name), Walkers, data=data, **settings))
    if name == "dqn":  # each agent's own, and then the step that the run took
        assert sorted(rows["action"][:20, 0]) == [0] * 10 + [1] * 10
        assert (rows["extras/cost"][:20] == rows["action"][:20, 0]).all()
    else:
        assert rows["action"][:10].tolist() == [[0, 1]] * 10
        assert rows["extras/cost"][:10].tolist() == [0.5] * 10
        assert rows["reward"][:10].tolist() == pytest.approx(data.reward)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Walkers, Billed])
def test_while_the_policy_stands_still_overlap_changes_nothing_in_a_game(env):
    settings = {**QUIET, "steps": 96, "n_envs": 2, "log_every": 96, "compile": False}
    still = {"lr": 0, "normalize_obs": False, "memory": "gru"}
    dqn, mappo = small("dqn", update_every=8, **still), small("mappo", rollout_steps=18, **still)
    ours, theirs = (rows_of(canter.train(dqn, env, overlap=x, **settings)) for x in (True, False))
    np.testing.assert_equal(ours, theirs)
    ours, theirs = (canter.train(mappo, env, overlap=x, **settings).metrics for x in (True, False))
    assert ours["loss/critic"] == theirs["loss/critic"] and ours["policy/lag_kl"][0][1] < 1e-9
