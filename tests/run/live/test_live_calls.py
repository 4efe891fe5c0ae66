"""What a live agent makes of its calls, whatever their order."""

import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from plants import (
    CHOICE,
    OBS,
    PUSH,
    QUICK,
    at,
    buffer_of,
    busy_day,
    idle,
    legal,
    on_policy,
    pay,
    replaying,
    stored,
    weights,
)

import canter


@pytest.mark.parametrize("seed", range(4))
def test_each_paid_step_is_stored_once_and_joined_only_to_its_own_next(seed):
    calls = busy_day(seed, 900, masks=seed % 2)
    with idle(steps=300) as agent:
        for call in calls:
            call(agent)
        rows = stored(agent)
    obs, following, goes_on = rows["obs0"], rows["next_obs0"], ~rows["first"][1:]
    assert 300 - 4 * (seed % 2) <= len(np.unique(obs, axis=0)) == len(obs) <= agent.step == 300
    assert (following == obs + at(0, 1)).all() and (rows["reward"] == pay(*obs.T)).all()
    assert (obs[1:] == following[:-1])[goes_on].all() and goes_on.mean() > 0.5
    assert rows["terminated"].any() and not (following[rows["terminated"], 1] % 7).any()
    if seed % 2:
        assert (rows["mask"] == [legal(*x) for x in obs]).all()
        assert rows["mask"][np.arange(len(obs)), rows["action"][:, 0].astype(int)].all()
        assert (rows["next_mask"][:-1] == rows["mask"][1:])[goes_on].all()


def test_each_rollout_is_full_and_its_advantages_see_each_steps_own_next(monkeypatch):
    rounds = []

    def update(learner, buffer):
        rollout = buffer.rollout()
        steps, ends = rollout.transitions(1.0), (rollout.terminated | rollout.truncated)[:-1, 0]
        assert (steps.next_obs[0] == steps.obs[0] + torch.tensor([0, 1])).all()
        assert (steps.obs[0][1:] == steps.next_obs[0][:-1])[~ends].all()
        rounds.append(len(steps.reward))

    monkeypatch.setattr("canter.algorithms.ppo.PPOLearner.update", update)
    with canter.LiveAgent(on_policy(rollout_steps=32), OBS, PUSH, steps=200, **QUICK) as agent:
        for call in busy_day(0, 600):
            call(agent)
    assert rounds == [32] * 6 + [8]


def test_streams_that_never_end_are_learned_from_in_pieces_as_they_go():
    with idle() as agent:
        for time in range(100):
            for key in range(4):
                agent.act(at(key, time), key=key)
                agent.observe(0, at(key, time + 1), key=key)
        first = stored(agent)["first"]
    assert len(first) >= 400 * 7 / 8 and first[-100:].sum() < 10


def test_a_lost_episode_keeps_its_steps_and_has_no_end(tmp_path):
    with idle(out=tmp_path) as agent:
        agent.act(at(0, 0))
        agent.observe(1, at(0, 1))
        agent.act(at(0, 1))
        agent.drop()
        agent.drop()
        assert agent.keys == []
        agent.act(at(0, 1))
        agent.observe(5, at(0, 2), truncated=True)
        rows = stored(agent)
    assert rows["first"].all() and not rows["terminated"].any() and len(rows["first"]) == 2
    assert (tmp_path / "episodes.csv").read_text().splitlines()[1:] == ["2,0,5.0,1,"]


@pytest.mark.parametrize(
    ("offsets", "first"), [([0, 0, 0, 9, 0], [1, 0, 0, 1, 0]), ([0.1] * 5, [1, 0, 0, 0, 0])]
)
def test_a_jump_is_a_gap_unless_the_caller_always_reads_anew(offsets, first, notices):
    with idle() as agent:
        for time, offset in enumerate(offsets):
            agent.act(at(0, time + offset))
            agent.observe(0, at(0, time + 1))
        assert stored(agent)["first"].tolist() == first
    assert sum("call drop" in line for line in notices) == sum(first) - 1


def refusals(agent):
    """Calls that are wrong while the stream "a" waits for its outcome."""
    obs, nan = at(0, 0), np.array([0, np.nan])
    return {
        "twice for the key 'a'": lambda: agent.act(obs, key="a"),
        "Call act first": lambda: agent.observe(0, obs, key="b"),
        "no action is waiting": lambda: agent.defer(obs),
        "no reward is due": lambda: agent.reward(0, 1.0),
        "for the ticket 'x'": lambda: agent.drop(ticket="x"),
        "Name a stream": lambda: agent.act(obs, key=object()),
        "in act, observation holds NaN": lambda: agent.act(nan),
        "holds inf": lambda: agent.act(np.array([0, 1e300])),
        r"shape \(3,\)": lambda: agent.act(np.zeros(3)),
        r"shape \(2, 2\)": lambda: agent.act(np.zeros((2, 2))),
        "observation alone": lambda: agent.act((obs, {})),
        "no legal action": lambda: agent.act(obs, [0, 0, 0]),
        "has 2 entries": lambda: agent.act(obs, [1, 1]),
        "reward is nan": lambda: agent.observe(np.nan, obs, key="a"),
        "reward is 1e\\+300": lambda: agent.observe(1e300, obs, key="a"),
        "call defer": lambda: agent.observe(None, obs, key="a"),
        "Give one number": lambda: agent.observe(obs, 1.0, key="a"),
        "in observe, observation holds NaN": lambda: agent.observe(0, nan, key="a"),
        "observation is None": lambda: agent.observe(0, None, truncated=True, key="a"),
        "terminated is 'no'": lambda: agent.observe(0, obs, "no", key="a"),
        "truncated is {}": lambda: agent.observe(0, obs, False, {}, key="a"),
        "info is 3": lambda: agent.observe(0, obs, info=3, key="a"),
        "outside Discrete": lambda: agent.observe(0, obs, key="a", action=3),
        "mask rules out": lambda: agent.observe(0, obs, key="a", action=0),
    }


def test_a_refused_call_changes_nothing_and_nor_does_an_array_that_is_reused():
    def run(is_clumsy):
        obs, mask = at(0, 0), np.array([0, 1, 1])
        with canter.LiveAgent(replaying(), OBS, CHOICE, steps=12, **QUICK) as agent:
            for time in range(12):
                agent.act(obs if is_clumsy else obs.copy(), mask, key="a")
                obs[1] += 1
                for words, call in refusals(agent).items() if is_clumsy else ():
                    with pytest.raises(canter.UsageError, match=words):
                        call()
                agent.observe(time, obs if is_clumsy else obs.copy(), key="a")
        return weights(agent.policy)

    assert run(True) == run(False)


@pytest.mark.parametrize("algorithm", [replaying(canter.SAC, 100), on_policy()])
def test_a_replay_gets_the_action_that_was_applied_and_a_rollout_the_sampled_one(algorithm):
    with canter.LiveAgent(algorithm, OBS, PUSH, **QUICK) as agent:
        action = agent.act(at(0, 0))
        proposed = action.item()
        action[...] = 1.0  # by a safety layer
        agent.observe(0, at(0, 1), action=action)
        if algorithm.needs.takes_data:
            assert stored(agent)["action"].item() == 0.5
        else:
            assert buffer_of(agent).rollout().action.clip(-1, 1).item() == proposed / 2


def test_after_its_steps_it_acts_greedily_and_learns_no_more(tmp_path):
    settings = {"steps": 10, "out": tmp_path, "if_exists": "resume", **QUICK}
    for times in (range(15), range(15, 18)):
        with canter.LiveAgent(replaying(canter.SAC), OBS, PUSH, **settings) as agent:
            for time in times:
                assert (agent.step, agent.done) == (min(time, 10), time >= 10)
                action = agent.act(at(0, time))
                assert np.allclose(action, agent.policy.act(at(0, time))) == agent.done
                agent.observe(1, at(0, time + 1))
            assert weights(agent.policy) == weights(canter.load(tmp_path))
    assert '"finished"' in (tmp_path / "run.json").read_text()
    with pytest.raises(canter.UsageError, match="is closed"):
        agent.act(at(0, 0))


def test_it_starts_no_thread_and_leaves_the_callers_generators_and_threads_alone():
    def state():
        generators = random.getstate(), np.random.get_state()[1], torch.get_rng_state()
        return str(generators), threading.active_count(), torch.get_num_threads()

    before = state()
    with canter.LiveAgent(replaying(), OBS, CHOICE, steps=12, threads=2, **QUICK) as agent:
        for time in range(12):
            assert state() == before
            with torch.inference_mode() if time % 2 else torch.no_grad():
                agent.act(at(0, time))
                agent.observe(1, at(0, time + 1))
    assert state() == before and agent.metrics["train/updates"] == 4


def test_threads_may_share_it():
    def work(key):
        for time in range(50):
            agent.act(at(key, time), key=key)
            agent.observe(pay(key, time), at(key, time + 1), key=key)

    with canter.LiveAgent(replaying(starts=180), OBS, CHOICE, steps=200, **QUICK) as agent:
        threads = [threading.Thread(target=work, args=(key,)) for key in range(4)]
        for method in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                method(thread)
        rows = stored(agent)
    assert len(np.unique(rows["obs0"], axis=0)) == 200 and agent.metrics["train/updates"] == 20
    assert (rows["reward"] == pay(*rows["obs0"].T)).all()


def test_a_callback_that_calls_the_agent_is_told_so():
    class Meddler:
        def on_round(self, context):
            with pytest.raises(canter.UsageError, match="within another"):
                agent.act(at(0, 0))

    with idle(callbacks=[Meddler()]) as agent:
        agent.act(at(0, 0))
        agent.observe(0, at(0, 1))


def test_a_ticket_from_after_its_end_pays_no_action_of_a_longer_run(tmp_path):
    def opened(steps):
        spaces = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
        settings = {"out": tmp_path, "if_exists": "resume", "compile": False}
        return canter.LiveAgent(canter.DQN(hidden=(8,)), *spaces, steps=steps, **settings)

    with opened(2) as agent:
        while not agent.done:
            agent.act([1])
            agent.observe(1, [1])
        agent.act([1], key="late")
        late = agent.defer([1], key="late")
        agent.act([1], key="unanswered")
    with opened(2) as agent:
        agent.reward(late, 1)
        agent.observe(1, [1], key="unanswered")
    with opened(9) as agent:
        agent.act([1], key="new")
        new = agent.defer([1], key="new")
        agent.reward(late, -100)
        assert (agent.step, agent.tickets) == (2, [new])
        with pytest.raises(canter.UsageError, match=rf"call drop\(ticket={new}\)"):
            agent.drop(new)
        with pytest.raises(canter.UsageError, match="and then the reward"):
            agent.reward(-1.0, new)
