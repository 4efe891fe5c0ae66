"""Who competes with whom is found out: for a score that ranks policies, and for a mixer's team."""

import json
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from games import Dilemma, Lock, Mixed, Nim, Race, TwoStep, perfect, timid
from probes import QUIET, StopAt, assert_same_bits, small

import canter
from canter.cli.main import main
from canter.envs import EnvSource
from canter.multiagent.random_play import interests_in

FIXTURES = Path(__file__).parents[1] / "fixtures" / "rivals-1"
SETTINGS = {**QUIET, "n_envs": 4, "compile": False}
FOUR = [f"player_{number}" for number in range(4)]
COLOURS = ["red_0", "red_1", "blue_0", "blue_1"]


def mixing(name="qmix", **changes):
    usual = {"hidden": (8,), "learning_starts": 32, "random_steps": 32, "batch_size": 32}
    return canter.preset(name, **{**usual, "updates_per_step": 0.25, "lr": 2e-2, **changes})


def teams(run):
    by_learner = {}
    for agent in run.policy.agents:
        by_learner.setdefault(run.learner[agent], []).append(agent)
    return sorted(by_learner.values())


def eager(obs):
    return 1


@pytest.mark.parametrize(
    ("game", "best", "worst"),
    [
        (Race, 0.5, -0.5),
        (partial(Race, win=1, draw=0.5, loss=0), 0.75, 0.25),
        (partial(Race, FOUR, [0, 1, 0, 1]), 0.75, -0.75),
        pytest.param(
            partial(Race, FOUR[:3], [0, 1, 2], win=1, loss=0), 0.25, 0, marks=pytest.mark.slow
        ),
        (partial(Race, win=1, loss=-3), 0.5, -1.5),
    ],
    ids=["zero_sum", "constant_sum", "unnamed_teams", "three_sides", "mixed"],
)
def test_among_rivals_the_score_is_what_a_side_earns_against_chance(game, best, worst):
    means = [canter.evaluate(player, game, 64).mean for player in (eager, timid)]
    assert means == pytest.approx([best, worst], abs=0.25) and means[0] > means[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pay", "scores"),
    [
        ({}, [1, 0]),
        ({"shared": True}, [1, 0]),
        ({"win": 1, "draw": 0.5, "loss": 0}, [1, 0.5]),
        ({"loss": -3}, [1, 0]),
        ({"step": -0.125}, [-1, -2]),
        ({"loss": 0, "step": -0.125}, [-2, -2]),
    ],
)
def test_a_reward_that_chance_never_reaches_still_ranks(pay, scores):
    with canter.Evaluator(partial(Lock, **pay), 2) as evaluator:
        evaluator.submit(eager)
        evaluator.submit(timid)
        assert [score.mean for score in evaluator.wait()] == scores


def test_agents_that_share_a_reward_keep_their_joint_score():
    assert canter.evaluate(eager, TwoStep, 2).mean == 8


@pytest.mark.slow
def test_agents_with_rewards_of_their_own_keep_their_joint_score():
    score = canter.evaluate("random", Mixed, 2)
    returns = [score.value(f"return/{agent}") for agent in Mixed().possible_agents]
    assert score.mean == pytest.approx(np.mean(returns)) and "win" not in score.info


def test_the_rest_of_an_episode_is_the_policys_game_with_itself():
    score, alone = (canter.evaluate(perfect, Nim, 8, opponent=x) for x in (None, "self"))
    versus = canter.evaluate(perfect, Nim, 8, opponent="random")
    assert alone.mean == 0 and score.returns.tolist() == versus.returns.tolist()
    assert score.value("win") == versus.value("win") > 0.5
    assert score.info["return/player_0"].tolist() == alone.info["return/player_0"].tolist()


@pytest.mark.parametrize("policies", ["shared", pytest.param("separate", marks=pytest.mark.slow)])
def test_train_evaluate_and_the_command_agree_and_the_best_is_the_best(policies, tmp_path, capsys):
    class Spoil:
        def on_round(self, context):
            if context.step == 256:
                for member in context.learner.policy.members:
                    member.network.body[-1].bias.data[0] = 100

    algorithm = small("dqn", lr=2e-2, updates_per_step=0.25)
    settings = {**SETTINGS, "steps": 256, "eval_every": 128, "eval_episodes": 8}
    run = canter.train(
        algorithm, "games:Race", policies=policies, out=tmp_path, callbacks=[Spoil()], **settings
    )
    assert run.best_policy.clock.step == 128 and run.best_score.mean > 0 > run.score.mean
    assert canter.evaluate(canter.load(tmp_path), Race, 8).episodes == run.score.episodes
    assert main(["eval", str(tmp_path), "--best", "--episodes", "8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == run.best_score.returns.tolist()


@pytest.mark.slow
def test_learners_that_compete_beside_a_fixed_agent_are_ranked_too():
    game = partial(Race, FOUR[:3], [0, 1, 2])
    run = canter.train(small("dqn"), game, policies={"player_2": timid}, steps=4, **SETTINGS)
    with torch.no_grad():
        run.policy["player_0"].network.body[-1].bias[1] = 100
    # It draws with itself, and beats a random rival half of the time while the third plays 0.
    assert canter.evaluate(run.policy, game, 64).mean == pytest.approx(0.5, abs=0.15)


class Windy(Race):
    def observe(self, agent):
        return np.float32([np.random.rand()])


def test_finding_out_moves_no_generator_of_the_process():
    source = EnvSource(Windy)
    before = np.random.get_state()[1:3]
    assert interests_in(source, tuple(FOUR[:2])).compete
    np.testing.assert_equal(np.random.get_state()[1:3], before)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [small("ppo"), mixing()], ids=["ppo", "qmix"])
def test_what_was_found_changes_no_bit_and_survives_a_resume(algorithm, tmp_path):
    settings = {**SETTINGS, "steps": 128, "env_kwargs": {"names": FOUR, "sides": [0, 1, 0, 1]}}
    plain = canter.train(algorithm, Race, **settings)
    settings |= {"eval_every": 64, "eval_episodes": 4}
    whole = canter.train(algorithm, Race, **settings)
    canter.train(algorithm, "games:Race", out=tmp_path, callbacks=[StopAt(64)], **settings)
    resumed = canter.resume(tmp_path)
    assert_same_bits(resumed.learner, plain.learner)
    assert [x.episodes for x in resumed.evaluations] == [x.episodes for x in whole.evaluations]


def test_a_run_that_the_first_release_began_keeps_its_one_team_and_its_scores(tmp_path):
    folder = shutil.copytree(FIXTURES, tmp_path / "run")
    for steps in (48, 64):  # the first of these rewrites the record
        run = canter.resume(folder, steps=steps)
        assert teams(run) == [["red_0", "blue_0"]]
        assert {score.mean for score in run.evaluations} == {0} and len(run.evaluations) > 2


@pytest.mark.parametrize(
    ("name", "names", "sides"),
    [pytest.param("qmix", COLOURS, None, marks=pytest.mark.slow), ("vdn", FOUR, [0, 1, 1, 0])],
)
def test_opposing_teams_do_not_collude(name, names, sides):
    game = partial(Dilemma, names, sides)
    run = canter.train(mixing(name, epsilon=1.0), game, steps=400, **SETTINGS)
    assert [run.policy.act([0], agent=agent) for agent in names] == [1] * 4
    ours = {agent: [0] for agent in next(team for team in teams(run) if names[0] in team)}
    assert run.learner.value(ours) == pytest.approx(2 - 3, abs=0.9)  # the others explore


@pytest.mark.parametrize(
    ("game", "policies", "expected"),
    [
        (partial(Race, ["red_0", "blue_0"]), "shared", [["blue_0"], ["red_0"]]),
        (Race, "team", [["player_0"], ["player_1"]]),
        (partial(Race, FOUR, [0, 1, 0, 1]), "separate", [FOUR[::2], FOUR[1::2]]),
        (partial(Race, FOUR, range(4), win=3), "shared", [[agent] for agent in FOUR]),
        (partial(Dilemma, ["speaker", "listener"], [0, 0]), "shared", [["speaker", "listener"]]),
        (partial(Dilemma, "abc", [0, 1, 0]), "shared", [["a", "c"], ["b"]]),
        (Race, {"*": "qmix"}, [FOUR[:2]]),
        pytest.param(
            partial(Lock, COLOURS, [0, 0, 1, 1]),
            "shared",
            [COLOURS[2:], COLOURS[:2]],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_mixer_has_those_who_share_a_reward_whatever_their_names(game, policies, expected):
    assert teams(canter.train(mixing(), game, policies=policies, steps=4, **SETTINGS)) == expected


def test_teams_are_asked_for_where_the_env_cannot_be_played_beside_training():
    env = Race(["red_0", "blue_0"])
    env.lock = threading.Lock()  # which cannot be copied
    settings = {**SETTINGS, "n_envs": 1, "steps": 4}
    with pytest.raises(canter.UsageError, match="policies='team'"):
        canter.train(mixing(), env, **settings)
    assert len(teams(canter.train(mixing(), env, policies="team", **settings))) == 2


@pytest.mark.slow
def test_evaluation_workers_find_the_same():
    scores = [canter.evaluate(perfect, Nim, 10, workers=count) for count in (0, 1)]
    assert scores[0].episodes == scores[1].episodes and scores[0].mean > 0


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_a_team_that_only_training_shows_to_be_rivals_is_refused(shared):
    class Teach:
        def on_start(self, context):
            for agent, action in zip(FOUR[:2], (1, 0), strict=True):
                context.learner.policy[agent].network.body[-1].bias.data[action] = 100

    algorithm = mixing("vdn", random_steps=0, epsilon=0.0, lr=0)
    settings = {**SETTINGS, "steps": 256, "policies": "separate", "callbacks": [Teach()]}
    train = partial(canter.train, algorithm, partial(Lock, shared=shared), **settings)
    if shared:
        assert teams(train()) == [FOUR[:2]]
    else:
        with pytest.raises(canter.UsageError, match=r"collude.*policies=\{'player_0': 'vdn'"):
            train()


@pytest.mark.extras
@pytest.mark.parametrize(
    ("task", "count", "compete"),
    [
        ("simple_tag_v4", 2, True),
        ("simple_adversary_v3", 2, True),
        ("simple_spread_v4", 1, False),
        ("simple_speaker_listener_v4", 1, False),
    ],
)
def test_the_particle_games(task, count, compete):
    settings = {**SETTINGS, "steps": 4, "eval_episodes": 2}
    run = canter.train(mixing(), f"mpe2.{task}:parallel_env", **settings)
    assert (len(teams(run)), "win" in run.score.info) == (count, compete)


@pytest.mark.extras
@pytest.mark.parametrize("env", ["pettingzoo:classic/tictactoe_v3", "mpe2.simple_tag_v4:env"])
def test_rivals_who_take_turns(env):
    assert "win" in canter.evaluate("random", env, 2).info
