"""A live agent is the one loop: every algorithm, and train's settings."""

import csv
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text
from plants import (
    CHOICE,
    OBS,
    PUSH,
    QUICK,
    at,
    buffer_of,
    busy_day,
    idle,
    on_policy,
    play,
    replaying,
    stored,
    weights,
)

import canter
from canter.cli.main import main
from canter.config.registry import NAMES, algorithm_class
from canter.core.options import declared

slow = pytest.mark.slow


def live(algorithm, env_id, **settings):
    env = gym.make(env_id)
    spaces = env.observation_space, env.action_space
    with canter.LiveAgent(algorithm, *spaces, **QUICK | settings) as agent:
        play(agent, env, settings.get("seed", 0))
    return agent


def trained(algorithm, env_id, **settings):
    quiet = {"n_envs": 1, "eval_episodes": 0, "progress": False, "workers": 0}
    return canter.train(algorithm, env_id, **quiet | QUICK | settings)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (replaying(n_step=3), "CartPole-v1", {}),
        (replaying(canter.TD3, noise_process="pink"), "Pendulum-v1", {}),
        pytest.param(replaying(canter.SAC), "Pendulum-v1", {"compile": True}, marks=slow),
        pytest.param(replaying(), "CartPole-v1", {"frame_stack": 3}, marks=slow),
        pytest.param(on_policy(canter.PQN), "CartPole-v1", {}, marks=slow),
        pytest.param(
            replaying(memory="gru", memory_inputs=("action", "reward")),
            "CartPole-v1",
            {},
            marks=slow,
        ),
    ],
)
def test_one_stream_learns_the_very_weights_that_train_does(algorithm, env, settings):
    settings = {"steps": 48, "seed": 3, **settings}
    agent, run = live(algorithm, env, **settings), trained(algorithm, env, **settings)
    assert run.learner.engine.updates and weights(agent.policy) == weights(run.policy)


def test_ppo_does_so_but_for_the_rounding_of_its_lag():
    algorithm = on_policy(lr=0.01)
    ours = live(algorithm, "CartPole-v1", steps=64).policy.state_dict()
    torch.testing.assert_close(
        ours, trained(algorithm, "CartPole-v1", steps=64).policy.state_dict()
    )


def _is_online(kind):
    return not kind.needs.offline and kind.needs.view == "own"


@slow
@pytest.mark.parametrize("name", [x for x in NAMES if _is_online(algorithm_class(x))])
def test_every_algorithm_learns_from_a_busy_day_and_resumes_to_the_same_bits(name, tmp_path):
    kind, settings = algorithm_class(name), {"steps": 40}
    algorithm = replaying(kind, 30) if kind.needs.takes_data else on_policy(kind)
    cheaper = {"critic_hidden": None, "updates_per_step": 0.5}
    algorithm = replace(algorithm, **{k: x for k, x in cheaper.items() if k in declared(kind)})
    is_discrete = name in ("dqn", "rainbow", "qrdqn", "iqn", "pqn", "discretesac")
    spaces, calls = (OBS, CHOICE if is_discrete else PUSH), busy_day(0, 140, masks=is_discrete)

    def run(out, *parts):
        for part in parts:
            given = {"out": out, "if_exists": "resume", **QUICK, **settings}
            with canter.LiveAgent(algorithm, *spaces, **given) as agent:
                for call in part:
                    call(agent)
        assert agent.done and agent.metrics["train/updates"]
        return weights(agent.policy)

    assert run(tmp_path / "a", calls) == run(tmp_path / "b", calls[:75], calls[75:])


@slow
@pytest.mark.parametrize("algorithm", [replaying(lr=0.01, gamma=0.5), on_policy(lr=0.02)])
def test_each_late_reward_is_credited_to_its_own_action(algorithm):
    rng, owed = np.random.default_rng(0), []
    with canter.LiveAgent(algorithm, Discrete(3), CHOICE, steps=1000, compile="traced") as agent:
        for job in range(1020):
            cue = rng.integers(3)
            is_right = agent.act(cue, key=job) == (cue + 1) % 3
            owed.append((agent.defer(None, terminated=True, key=job), is_right))
            if len(owed) > 10:
                agent.reward(*owed.pop(rng.integers(len(owed))))
    assert [agent.policy.act(cue) for cue in range(3)] == [1, 2, 0]


def test_each_stream_has_a_memory_of_its_own():
    algorithm = replaying(starts=10**6, memory="gru", normalize_obs=False)
    with canter.LiveAgent(algorithm, OBS, CHOICE, steps=100, **QUICK) as agent:
        for time in range(4):
            for key in (1, 2):
                agent.act(at(key, time), key=key)
                agent.observe(0, at(key, time + 1), truncated=time == 3, key=key)
        rows = stored(agent)
    for (key, time), kept in zip(rows["obs0"], rows["state"], strict=True):
        state = np.zeros_like(kept)
        for earlier in range(int(time)):
            state = agent.policy.step(at(key, earlier), state)[1]
        np.testing.assert_allclose(kept, state, atol=1e-6)
    assert len(rows["state"]) == 8 and rows["state"][-1].any()


def test_a_step_that_waits_past_an_update_keeps_the_probability_that_it_had():
    with canter.LiveAgent(on_policy(lr=0.1), OBS, CHOICE, steps=100, **QUICK) as agent:
        agent.act(at(0, 0), key="slow")  # blind, and so all but uniform
        for time in range(16):
            agent.observe(float(agent.act(at(1, time)) == 0), at(1, time + 1))
        agent.observe(0, None, terminated=True, key="slow")
        rollout = buffer_of(agent).rollout()
        now = agent.policy.log_prob(rollout.obs, rollout.action, None, None)
    assert rollout.log_prob.exp().item() == pytest.approx(1 / 3, abs=0.01)
    assert abs(now.exp().item() - 1 / 3) > 0.03


@slow
@pytest.mark.parametrize("algorithm", [canter.preset("auto", batch_size=4), on_policy()])
@pytest.mark.parametrize(
    ("obs", "settings"),
    [
        (Dict(level=Box(0, 1, (2,), np.float64), mode=Discrete(4), note=Text(8)), {}),
        (Dict(x=Box(0, 1, (2,)), action_mask=MultiBinary(3)), {"frame_stack": 2}),
        (Box(0, 255, (16, 16, 1), np.uint8), {}),
        (Sequence(Box(0, 1, (2,))), {}),
        (
            Dict(jobs=Box(0, 1, (3, 2)), present=MultiBinary(3)),
            {"entities": [canter.Entities("jobs", present="present", picked_by="action")]},
        ),
    ],
)
def test_any_observation_serves(algorithm, obs, settings):
    def sample():
        found = obs.sample()
        for name in {"action_mask", "present"} & {*getattr(obs, "spaces", ())}:
            found[name] = np.array([0, 1, 1], np.int8)
        return found

    obs.seed(0)
    picks = "entities" in settings
    action = Dict(action=CHOICE) if picks else CHOICE
    with canter.LiveAgent(algorithm, obs, action, steps=20, **QUICK, **settings) as agent:
        chosen = []
        while not agent.done:
            chosen.append(agent.act(sample()))
            agent.observe(1.0, sample())
    assert all(x in action for x in chosen) and agent.metrics["train/updates"]
    assert not settings or all(x["action"] if picks else x for x in chosen)


def test_a_mask_in_which_one_choice_depends_on_another():
    given, table = (on_policy(), OBS, MultiDiscrete([2, 3])), np.eye(2, 3, dtype=bool)
    with pytest.raises(canter.UsageError, match="masks='dependent'"):
        canter.LiveAgent(*given, **QUICK).act(at(0, 0), table)
    with canter.LiveAgent(*given, masks="dependent", **QUICK) as agent:
        for _ in range(20):
            assert table[tuple(agent.act(at(0, 0), table))]
            agent.observe(0, at(0, 0))


def test_a_policy_needs_masks_only_if_it_was_given_some(tmp_path):
    for name, mask in (("plain", None), ("masked", [0, 0, 1])):
        with idle(out=tmp_path / name) as agent:
            agent.act(at(0, 0), mask)
    assert canter.load(tmp_path / "plain").act(at(0, 0)) in CHOICE
    with pytest.raises(canter.UsageError, match="mask"):
        canter.load(tmp_path / "masked").act(at(0, 0))


def test_step_keys_are_columns_and_sums_even_where_they_come_late(tmp_path, notices):
    with idle(out=tmp_path, step_keys=["terms/*", "cots"], limits={"cost": 5}) as agent:
        agent.act(at(0, 0), key=7)
        with pytest.raises(canter.UsageError, match="'cost'"):
            agent.observe(1, at(0, 1), key=7)
        agent.observe(1, at(0, 1), info={"cost": 2}, key=7)
        agent.act(at(0, 1), key=7)
        ticket = agent.defer(at(0, 2), True, info={"terms": {"a": 4}, "is_success": True}, key=7)
        agent.reward(ticket, 10, {"cost": 3})
        rows = stored(agent)
    assert [rows[f"extras/{x}"].tolist() for x in ("cost", "terms/a")] == [[2, 3], [0, 4]]
    (row,) = csv.DictReader((tmp_path / "episodes.csv").open())
    expected = {"step": 2, "env": 7, "return": 11, "length": 2, "is_success": 1}
    assert {k: float(x) for k, x in row.items()} == expected | {"cost": 5, "terms/a": 4}
    assert any("'cots'" in line for line in notices)


@slow
def test_its_folder_is_an_ordinary_one(tmp_path, capsys):
    out, dqn = tmp_path / "live", replaying()
    agent = live(dqn, "CartPole-v1", steps=60, out=out)
    assert weights(canter.load(out)) == weights(agent.policy)
    assert not (out / "best.safetensors").exists()
    assert "live" in str(canter.report(out))
    assert main(["eval", str(out), "CartPole-v1", "--episodes", "2"]) == 0
    assert main(["export", str(out), str(tmp_path / "policy.pt2")]) == 0
    assert main(["resume", str(out)]) != 0 and "if_exists='resume'" in capsys.readouterr().err
    with pytest.raises(canter.UsageError, match="LiveAgent"):
        trained(dqn, "CartPole-v1", out=out, if_exists="resume")
    run = trained(replaying(starts=100), "CartPole-v1", steps=1, init=out, out=tmp_path / "env")
    assert weights(run.policy) == weights(agent.policy)
    again = live(replaying(starts=100), "CartPole-v1", steps=1, init=run.path)
    assert weights(again.policy) == weights(agent.policy)
    with pytest.raises(canter.UsageError, match="not a live agent's"):
        live(dqn, "CartPole-v1", out=run.path, if_exists="resume")


@slow
@pytest.mark.parametrize("algorithm", [replaying(), on_policy(), "auto"])
def test_it_takes_data_signals_and_a_simulator_to_be_scored_in(algorithm, tmp_path):
    data = canter.record(lambda obs: int(obs[2] > 0), "CartPole-v1", steps=50)
    settings = {"data": data, "rewards": [canter.RND()], "eval_env": "CartPole-v1"}
    settings |= {"eval_episodes": 1, "eval_every": 20, "out": tmp_path}
    agent = live(algorithm, "CartPole-v1", steps=40, **settings)
    assert agent.metrics["eval/return"] and (tmp_path / "best.safetensors").exists()
    assert algorithm != replaying() or len(buffer_of(agent).kept) == 50


@slow
def test_it_copies_a_teacher():
    settings = {"steps": 300, "teacher": lambda obs: 1, "compile": "traced"}
    assert (
        live(canter.BC(hidden=(8,), lr=0.01), "CartPole-v1", **settings).policy.act(np.zeros(4))
        == 1
    )


def test_callbacks_and_loggers_hear_the_run_and_can_stop_it():
    heard = []

    class Listener:
        def log(self, step, metrics):
            heard.append(step)

        def on_round(self, context):
            if context.step == 5:
                context.stop()

        def on_end(self, context):
            heard.append("end")

    with idle(callbacks=[Listener()], loggers=[Listener()], log_every=2) as agent:
        for time in range(8):
            agent.act(at(0, time))
            agent.observe(0, at(0, time + 1))
        assert (agent.step, agent.done, heard) == (5, True, [2, 4, 5, "end"])


@pytest.mark.parametrize(
    ("algorithm", "settings", "words"),
    [
        ("ppo", {"n_envs": 4}, "key="),
        ("ppo", {"overlap": True}, "background=True"),
        ("ppo", {"action_repeat": 2}, "Hold each action"),
        ("ppo", {"eval_every": 100}, "eval_env"),
        ("ppo", {"stop_at": 3}, "eval_env"),
        ("ppo", {"self_play": True}, "games"),
        ("ppo", {"setps": 3}, "of LiveAgent: 'setps'. Did you mean 'steps'"),
        ("ppo", {"lr": 0.1}, "option of the algorithm"),
        ("ppo", {"masks": "yes"}, "dependent"),
        ("ppo", {"rewards": ["diayn"]}, "DIAYN"),
        ("bc", {}, "offline"),
        ("qmix", {}, "games"),
        ("sac", {}, "SAC"),
        (canter.DQN(hindsight=True), {}, "compute_reward"),
    ],
)
def test_what_makes_no_sense_is_refused_before_anything_is_written(
    algorithm, settings, words, tmp_path
):
    with pytest.raises(canter.UsageError, match=words):
        canter.LiveAgent(algorithm, OBS, CHOICE, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
