"""Runs of several agents: resumed, stored, played, compared and refused."""

import csv
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from games import (
    ComingAndGoing,
    Dilemma,
    LateReward,
    Mixed,
    Nim,
    TwoStep,
    Unrepeatable,
    perfect,
    timid,
)
from gymnasium import spaces
from probes import QUIET, StopAt, assert_same_bits, small, until_signalled

import canter
from canter import UsageError
from canter.cli.main import main
from canter.storage import from_cell

SPREAD, TICTACTOE = "mpe2.simple_spread_v4:parallel_env", "pettingzoo:classic/tictactoe_v3"
MAPPO = canter.MAPPO(hidden=(8,), rollout_steps=32, epochs=2, batch_size=32)
QMIX = canter.QMIX(
    hidden=(8,), learning_starts=32, random_steps=16, updates_per_step=0.25, n_step=2
)
DQN = small("dqn", updates_per_step=0.25, n_step=2)
SELF_PLAY = {"self_play": True, "snapshot_every": 20, "keep_snapshots": 3}


def train(algorithm, env, **settings):
    return canter.train(algorithm, env, **{**QUIET, "steps": 192, "n_envs": 4, **settings})


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (MAPPO, "games:Mixed", {"policies": {"red_1": DQN, "red_0": "random"}}),
        (QMIX, "games:ComingAndGoing", {}),
        (small("ppo", rollout_steps=32, memory="gru", memory_size=4), "games:Nim", SELF_PLAY),
        pytest.param(MAPPO, SPREAD, {}, marks=pytest.mark.extras),
        pytest.param(DQN, TICTACTOE, SELF_PLAY, marks=pytest.mark.extras),
    ],
    ids=["mixed", "qmix", "self_play", "simple_spread", "tictactoe"],
)
@pytest.mark.slow
def test_the_same_bits_after_a_resume_and_with_workers(algorithm, env, settings, tmp_path, notices):
    settings = {**settings, "eval_every": 96, "eval_episodes": 2}
    whole = train(algorithm, env, out=tmp_path / "whole", **settings)
    assert whole.learner.engine.updates
    train(algorithm, env, out=tmp_path / "parts", callbacks=[StopAt(90)], **settings)
    resumed = canter.resume(tmp_path / "parts", workers=2)
    assert_same_bits(resumed.learner, whole.learner)
    for name in ("episodes.csv", "evaluations.csv"):
        assert table(tmp_path / "parts" / name) == table(tmp_path / "whole" / name)
    assert notices == []


class Interrupting(Nim):
    """Signals its own process at the step that ``countdown`` names."""

    countdown = 0

    def step(self, action):
        Interrupting.countdown -= 1
        if Interrupting.countdown == 0:
            os.kill(os.getpid(), signal.SIGUSR1)
        super().step(action)


def test_a_signal_in_the_middle_of_a_round_loses_no_held_move():
    whole = train(MAPPO, Interrupting, **SELF_PLAY)
    Interrupting.countdown = 70
    part = until_signalled(train, MAPPO, Interrupting, **SELF_PLAY)
    assert part.status == "interrupted" and part.steps % 32
    assert_same_bits(canter.resume(part).learner, whole.learner)


class KillWorker:
    def on_round(self, context):
        if context.step == 16:
            os.kill(context.envs.worker_pids[0], signal.SIGKILL)


def test_episodes_that_cannot_be_replayed_leave_no_false_transition(notices):
    settings = {"steps": 80, "workers": 1, "callbacks": [KillWorker(), StopAt(40)]}
    run = canter.resume(train(DQN, Unrepeatable, **settings), workers=0, callbacks=[])
    assert len(notices) == 2 and "not with the bits" in notices[1]
    (replay,) = run._continuation.histories.values()
    rows = replay.read(*replay.span)
    live = ~rows["idle"]
    turns = zip(*(rows[name][live].argmax(1) for name in ("obs0", "next_obs0")), strict=True)
    seen = {(*turn, reward) for turn, reward in zip(turns, rows["reward"][live], strict=True)}
    assert seen == {(0, 3, 3), (1, 4, 0.5), (2, 5, 0), (3, 6, 1), (4, 6, -1), (5, 6, 0)}


def test_self_play_fills_its_pool_and_learns_only_from_its_own_moves():
    run = train(DQN, Nim, steps=400, env_kwargs={"stones": 4}, snapshot_share=1, **SELF_PLAY)
    state = run._continuation.state["loop"]["collector"]
    first, *others = state["self_play"]["taken_at"]
    assert first == 0 and len(others) == 2 and max(others) == 400
    weights = [next(iter(each[0].values())) for each in state["self_play"]["pool"]]
    assert not any(torch.equal(weights[0], later) for later in weights[1:])
    replay = run._continuation.histories["replay-0"]
    assert 0.4 < (~replay.read(*replay.span)["idle"]).sum() / 400 < 0.6
    assert {np.sign(x) for _, x in run.metrics["train/return"]} >= {-1, 1}


NAMES = ("=cmd|' /c',0", '../"blue"\n<b>', "@red 1")


@pytest.mark.slow
def test_logs_scores_and_files_are_by_agent_and_names_stay_text(tmp_path, capsys):
    kwargs = {"names": NAMES}
    run = train(MAPPO, "games:Mixed", env_kwargs=kwargs, out=tmp_path / "run", eval_episodes=4)
    for row in table(tmp_path / "run" / "episodes.csv"):
        returns = [float(row[f"return/{name}"]) for name in NAMES]
        assert float(row["return"]) == pytest.approx(np.mean(returns))
    cells = {row["name"] for row in table(tmp_path / "run" / "metrics.csv")}
    assert not any(cell.startswith(("=", "@")) for cell in cells)
    assert {f"eval/return/{NAMES[1]}", f"loss/actor/{NAMES[1]}"} <= set(map(from_cell, cells))

    loaded = canter.load(tmp_path / "run")
    assert canter.evaluate(loaded, Mixed, 4, env_kwargs=kwargs).episodes == run.score.episodes
    assert main(["eval", str(tmp_path / "run"), "--episodes", "4"]) == 0
    assert (
        f'return/../"blue"\\n<b>: {run.score.value(f"return/{NAMES[1]}"):.6g}'
        in capsys.readouterr().out
    )

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out" / "a.pt2")]) == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["a-_blue_b_.pt2", "a-_cmd_c_0_1.pt2"]
    exported = torch.export.load(tmp_path / "out" / "a-_blue_b_.pt2").module()
    expected = run.policy.act({"cue": 1}, agent=NAMES[1])
    assert exported({"cue": torch.tensor([1, 0])})[0].numpy() == pytest.approx(expected)


@pytest.mark.slow
def test_a_sweep_and_its_report(tmp_path):
    settings = {**QUIET, "steps": 64, "eval_episodes": 1, "seeds": 2}
    canter.sweep({"a": MAPPO, "b": QMIX}, "games:ComingAndGoing", out=tmp_path, **settings)
    for metric, score in (("return", 8 / 3), ("eval/return/leaves", 2)):
        rows = canter.report(tmp_path, metric=metric).table
        assert [row["iqm"] for row in rows] == pytest.approx([score, score])


def test_fixed_opponents_are_stored_and_their_returns_are_not_the_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--steps", "64", "--hidden", "8", "--eval-episodes", "4", "--env-kwargs", "stones=6"]
    assert (
        main(
            [
                "train",
                "ppo",
                "games:Nim",
                *flags,
                "--out",
                "a",
                "--policies",
                "player_1=games:perfect",
            ]
        )
        == 0
    )
    assert {row["return"] for row in table("a/episodes.csv")} == {"-1.0"}
    assert {row["return"] for row in table("a/scores.csv")} == {"-1.0"}
    with pytest.raises(UsageError, match="allow='games'"):
        canter.evaluate(canter.load("a"), Nim)
    assert (
        canter.evaluate(canter.load("a"), Nim, opponent=perfect, env_kwargs={"stones": 6}).mean
        == -1
    )
    assert main(["eval", "a", "--episodes", "2"]) == main(["resume", "a", "--steps", "128"]) == 0

    run = train(DQN, "games:Nim", policies={"player_0": Path("a"), "player_1": "ppo"}, out="b")
    assert_same_bits(canter.load("b")["player_0"], canter.load("a")["player_0"])
    assert type(run.learner["player_1"].options) is canter.PPO
    assert canter.resume("b", steps=256).status == "finished"


def test_init_starts_each_policy_from_its_agents(tmp_path):
    first = train(MAPPO, "games:Mixed", out=tmp_path)
    second = train(canter.PPO(lr=0, normalize_obs=True), Mixed, init=tmp_path, steps=4, seed=1)
    for agent in ("red_0", "blue_0"):
        assert_same_bits(second.policy[agent].network, first.policy[agent].network)


def test_against_an_opponent_the_sides_take_turns():
    six = {"env_kwargs": {"stones": 6}, "opponent": perfect}
    score = canter.evaluate(perfect, Nim, 4, **six)
    assert score.returns.tolist() == [-1, 1, -1, 1] and score.value("win") == 0.5
    assert canter.evaluate(perfect, Nim, 4, side="player_1", **six).mean == 1


def test_evaluation_workers_change_no_score():
    policy = train(DQN, Nim, steps=4).policy
    scores = [canter.evaluate(policy, Nim, 10, opponent="random", workers=n) for n in (0, 1)]
    assert scores[0].episodes == scores[1].episodes


def test_the_arena_swaps_sides_and_ranks(notices):
    players = {"best": perfect, "twin": perfect, "timid": timid, "chance": "random"}
    results = canter.arena(players, Nim, 40, env_kwargs={"stones": 7})
    assert vars(results.record("best", "twin", "player_0")) == {"wins": 20, "draws": 0, "losses": 0}
    assert vars(results.record("best", "twin")) == {"wins": 20, "draws": 0, "losses": 20}
    assert results.record("timid", "best").losses == 40
    ratings = results.ratings
    assert min(ratings["best"].low, ratings["twin"].low) > ratings["chance"].high
    assert "100.0% [91.2%, 100.0%]" in str(results)
    assert len(notices) == 1 and "one game repeated" in notices[0]


def test_with_three_sides_each_player_takes_each_alone():
    record = canter.arena(["random", timid], LateReward, 12).record("random", "timid")
    assert vars(record) == {"wins": 6, "draws": 0, "losses": 6}


def test_the_arena_command_takes_its_env_from_a_run(tmp_path, capsys):
    train(DQN, "games:Nim", steps=4, out=tmp_path, env_kwargs={"stones": 6})
    assert main(["arena", "games:perfect", str(tmp_path), "--episodes", "4", "--json"]) == 0
    (pair,) = json.loads(capsys.readouterr().out)["pairs"]
    assert pair["by_side"]["player_1"] == {"wins": 2, "draws": 0, "losses": 0}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("mappo", "CartPole-v1", {}, "MAPPO is for several agents"),
        ("ppo", "CartPole-v1", {"self_play": True}, "self_play is for several agents"),
        ("qmix", Nim, {}, "move at once"),
        ("qmix", TwoStep, {"self_play": True}, "one team"),
        ("qmix", Mixed, {}, "needs discrete actions"),
        ("dqn", Mixed, {}, "for 'blue_0', DQN needs discrete actions"),
        ("ppo", Mixed, {"policies": {"bleu": "sac"}}, "Did you mean 'blue'"),
        ("ppo", Mixed, {"policies": {"red": "dqn", "*_0": "random"}}, "'red_0' twice"),
        ("ppo", Mixed, {"policies": {"*": "random"}}, "none would learn"),
        ("ppo", Mixed, {"policies": {"red": "dqm"}}, "Did you mean 'dqn'"),
        ("ppo", Mixed, {"policies": {"red": "runs/none"}}, "neither 'random' nor a run folder"),
        ("ppo", Mixed, {"policies": {"red": 3}}, "cannot play"),
        ("ppo", Mixed, {"policies": {"red": "bc"}}, "learns offline"),
        ("ppo", Mixed, {"policies": "seperate"}, "Did you mean 'separate'"),
        ("ppo", Nim, {"policies": {"player_1": timid}, "self_play": True}, "two sides"),
        ("ppo", Nim, {"policies": {"player_1": lambda obs: "left"}}, "no action of Discrete"),
        (canter.DQN(hindsight=True), Nim, {}, "for 'player_0'.* Dict observation with"),
        ("ppo", Nim, {"data": "somewhere"}, "Clone the data with BC"),
        (canter.VDN(hindsight=True), TwoStep, {}, "no agent's goal accounts for"),
        ("ppo", Nim, {"eval_env": TwoStep, "eval_episodes": 1}, "none of them has the spaces"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(algorithm, env, settings, message):
    with pytest.raises(UsageError, match=message) as error:
        train(algorithm, env, **settings)
    assert "\n" not in str(error.value)


def test_a_state_that_does_not_fit_is_not_blamed_on_the_observation():
    learner = train(MAPPO, TwoStep, steps=4).learner
    assert np.isfinite(learner.value(0, state=[1, 0, 0]))
    for state in ([1, 0], [[1, 0, 0]] * 2, [np.nan, 0, 0]):
        with pytest.raises(UsageError, match=r"^state is \[.*Box.*env.state\(\)"):
            learner.value(0, state=state)


def test_a_policy_of_several_agents_says_how_to_use_it():
    policy = train(MAPPO, Mixed, steps=4).policy
    for call, message in [
        (lambda: policy.act([0, 1]), "Pass agent="),
        (lambda: policy.act([0, 1], agent="red_2"), "unknown agent"),
        (lambda: policy.act({"red_0": [0, 1]}, agent="red_0"), "one agent's observation"),
        (lambda: canter.evaluate(policy, "CartPole-v1"), "has one agent"),
        (lambda: canter.evaluate(policy, ComingAndGoing), "env_kwargs that it was trained with"),
        (lambda: canter.train("ppo", "CartPole-v1", init=policy), "policy of several agents"),
        (lambda: canter.arena([policy], Mixed), "two or more"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_an_agent_that_a_policy_does_not_know_is_played_by_its_own_team():
    names = ["blue_0", "red_0"]
    policy = train(DQN, Dilemma, env_kwargs={"names": names}, policies="team", steps=4).policy
    for action, name in enumerate(names):
        with torch.no_grad():
            policy[name].network.body[-1].bias[action] = 100
    larger = {"names": [*names, "blue_1", "red_1"]}
    score = canter.evaluate(policy, Dilemma, 1, env_kwargs=larger, opponent="self")
    assert (score.value("team_return/red"), score.value("team_return/blue")) == (2, -6)
    with pytest.raises(UsageError, match=r"does not know 'green_0'.*policy\['blue_0'\]"):
        canter.evaluate(policy, Dilemma, 1, env_kwargs={"names": ["red_0", "green_0"]})


def test_a_random_opponent_does_not_act_without_its_mask():
    policy = train(MAPPO, Mixed, policies={"red": "random"}, steps=4).policy
    assert {int(policy.act([0, 1], mask=[1, 1, 0], agent="red_0")) for _ in range(20)} == {0, 1}
    with pytest.raises(UsageError, match="Pass mask="):
        policy.act([0, 1], agent="red_0")


def by_global_chance(obs, mask):
    return int(np.random.rand() + random.random() + torch.rand(()) > 1.5 and mask[1])


def by_own_chance():
    rng = np.random.default_rng(0)
    return lambda obs, mask: int(rng.integers(2) and mask[1])


class Alternating:
    moves = 0

    def __call__(self, obs, mask):
        self.moves += 1
        return int(self.moves % 7 < 3 and mask[1])

    def state_dict(self):
        return {"moves": self.moves}

    def load_state_dict(self, state):
        self.moves = state["moves"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: by_global_chance, by_own_chance, Alternating])
def test_an_opponent_that_draws_or_remembers_resumes_exactly_however_it_is_evaluated(
    make, tmp_path
):
    def played(name, **settings):
        settings |= {"policies": {"player_1": make()}, "compile": False, "steps": 96}
        train(DQN, "games:Nim", out=tmp_path / name, if_exists="resume", **settings)
        return table(tmp_path / name / "episodes.csv")

    whole, evaluated = played("whole"), {"eval_every": 32, "eval_episodes": 2}
    played("parts", callbacks=[StopAt(48)], **evaluated)
    assert played("parts", **evaluated) == whole


@pytest.mark.extras
def test_an_id_gives_the_parallel_form_and_takes_a_preset():
    with canter.make_envs("mpe2:mpe/simple_spread_v4", env_kwargs={"N": 4}) as envs:
        assert len(envs.spec.agents) == 4 and not envs.spec.game.turn_based
    assert canter.preset("qmix", "mpe2:mpe/simple_spread_v4") == canter.preset("qmix", SPREAD)
    assert canter.preset("qmix", SPREAD) != canter.QMIX()
    with pytest.raises(UsageError, match="Did you mean 'classic/tictactoe-v3'"):
        canter.make_envs("pettingzoo:classic/tictactoe_v9")


@pytest.mark.extras
@pytest.mark.parametrize("form", ["parallel_env", "env"])
def test_scores_are_those_of_pettingzoos_own_loop(form):
    from mpe2 import simple_adversary_v3

    name = f"mpe2.simple_adversary_v3:{form}"
    policy = train(MAPPO, name, steps=32).policy
    env = simple_adversary_v3.env()
    env.reset(seed=5)
    returns = dict.fromkeys(env.agents, 0.0)
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        returns[agent] += reward
        env.step(None if terminated or truncated else policy.act(obs, agent=agent))
    score = canter.evaluate(policy, name, seeds=[5])
    assert {agent: score.value(f"return/{agent}") for agent in returns} == pytest.approx(returns)
    assert score.lengths.tolist() == [25 if form == "parallel_env" else 75]


class Rivals(TwoStep):
    possible_agents = ["red_0", "blue_0"]

    def move(self, actions):
        return {"red_0": 1, "blue_0": -1}, self.agents * (self.t == 1), []


def test_a_map_of_policies_loses_nothing_in_silence(notices):
    policies = {"red": {"name": "ppo", "lr": 0.1}, "blue": canter.DQN(hidden=(4,))}
    run = train(small("ppo"), Rivals, policies=policies, steps=8, compile=False)
    assert run.learner["red_0"].options == small("ppo", lr=0.1)
    assert sum("'blue_0' took no update" in line for line in notices) == 1
    apart = train(small("ppo"), Rivals, policies="separate", steps=8, compile=False)
    with pytest.raises(UsageError, match="share a policy here, but not in init"):
        train(small("ppo"), Rivals, init=apart)
    with pytest.raises(UsageError, match="Did you mean 'random'"):
        train(small("ppo"), Rivals, policies={"red": "randon"})
    with pytest.raises(UsageError, match="for 'red_0', the policy returned 7"):
        train(small("ppo"), Rivals, policies={"red": lambda obs: 7})

    class Wider(Rivals):
        actions = spaces.Discrete(3)

    with pytest.raises(UsageError, match=r"acts in Discrete\(2\), not in Discrete\(3\)"):
        canter.evaluate(apart.policy, Wider, 1)
    assert "at most 1 in size" in [finding.message for finding in canter.check_env(Rivals).findings]
