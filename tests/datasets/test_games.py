"""Datasets of games, and each agent's own transitions in them."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from games import ComingAndGoing, LateReward, Mixed, Nim, Secret, TwoStep

from canter import Dataset, UsageError, make_envs, record
from canter.core.seeds import derive, episode_seed


class Costly(LateReward):
    def info(self, agent):
        return {"cost": self.t}


def spec_of(game):
    with make_envs(game, 2, workers=0) as envs:
        return envs.spec


def test_a_transition_runs_from_a_move_to_the_next_turn():
    data = record("random", Costly, episodes=2, step_keys=["cost"])
    assert len(data) == 12 and data.extras["cost"].shape == (12, 3)
    own = data.for_agents("b", "a")
    assert own.obs[0][:].argmax(1).tolist() == [0, 3, 1, 4] * 2
    assert own.next_obs[0][:].argmax(1).tolist() == [3, 6, 4, 6] * 2
    assert own.reward.tolist() == [3, 1, 0.5, -1] * 2 and own.returns.tolist() == [4, -0.5] * 2
    assert own.terminated.tolist() == [False, True] * 4 and not own.truncated.any()
    paid = data.extras["cost"]
    sums = [paid[:3, 0].sum(), paid[3:6, 0].sum(), paid[1:4, 1].sum(), paid[4:6, 1].sum()]
    assert own.extras["cost"].tolist() == sums * 2 and all(sums)


def test_agents_come_and_go():
    own = record("random", ComingAndGoing, episodes=1).for_agents()
    assert own.returns.tolist() == [5, 2, 1]
    assert np.flatnonzero(own.truncated).tolist() == [4]
    assert np.flatnonzero(own.terminated).tolist() == [6, 7]


def test_a_move_whose_outcome_is_not_in_the_log_is_no_transition():
    stopped = record("random", LateReward, steps=10).for_agents()
    assert stopped.obs[0][:].argmax(1).tolist() == [0, 3, 1, 4, 2, 5, 0, 1]
    assert not stopped.finished[6:].any() and stopped.ends[6:].all()
    assert stopped.returns.tolist() == [4, -0.5, 0]
    capped = record("random", LateReward, episodes=1, max_steps=4).for_agents()
    assert capped.reward.tolist() == [3, 0.5] and capped.truncated.all()
    with pytest.raises(UsageError, match="stops before the second turn"):
        record("random", LateReward, steps=2).for_agents()


def test_joint_steps_are_saved_split_and_joined(tmp_path):
    data = record("random", Mixed, episodes=10, step_keys="cue", out=tmp_path)
    assert json.loads((tmp_path / "dataset.json").read_text())["version"] == 3
    again = Dataset.load(tmp_path, spec=spec_of(Mixed))
    assert again.spec.game == data.spec.game and again.fingerprint() == data.fingerprint()
    both = Dataset.concatenate(again.split(0.3, np.random.default_rng(0)))
    for team, count in (("red", 2), ("blue", 1)):
        own = both.for_agents(team)
        assert len(own) == 30 * count and own.spec.game is None
        assert sorted(own.returns) == sorted(data.for_agents(team).returns)
    red = again.split(0.3, np.random.default_rng(0))[1].for_agents("red_1")
    assert red.mask[:].tolist() == [[True, True, False]] * 9
    assert (red.reward == (red.obs[0][:].argmax(1) == red.action[0][:])).all()
    assert (red.extras["cue"] == red.next_obs[0][:].argmax(1)).all()


def test_a_state_that_the_env_lacks_is_dropped_and_one_that_it_has_is_needed():
    stated, stateless = (record("random", partial(Secret, x), episodes=8) for x in (False, True))
    assert (stated.spec.game.split(stated.obs).state[0][:, 0] == stated.reward).all()
    for data in (stated.for_spec(stateless.spec), Dataset.concatenate([stated, stateless])):
        assert data.spec.game.state is None and len(data.obs) == len(stated.obs) - 1
    with pytest.raises(UsageError, match=r"has a state\(\), and the dataset has none"):
        stateless.for_spec(stated.spec)


def test_what_does_not_fit_is_refused():
    data = record("random", Mixed, episodes=1)
    red, game = data.for_agents("red"), spec_of(TwoStep).game
    for call, message in [
        (data.for_agents, r"one pair of spaces.* for_agents\('red_0'\)"),
        (lambda: data.for_agents("green"), "unknown agent or team 'green'"),
        (red.for_agents, "steps of one agent"),
        (lambda: data.for_spec(red.spec), "joint steps of a game"),
        (lambda: red.for_spec(data.spec), "this env has several"),
        (lambda: data.for_spec(spec_of(Nim)), "parallel game in which .* turn-based game"),
        (lambda: Dataset.concatenate([red, data]), "this env has several"),
        (
            lambda: record("random", TwoStep, steps=2).for_spec(
                replace(game, groups=(replace(game.groups[0], agents=("x", "y")),)).spec(1)
            ),
            "'x', 'y' observe",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def choose(obs, agent):
    """A legal action that follows from the observation alone."""
    legal = np.flatnonzero(obs["action_mask"]) if isinstance(obs, dict) else np.arange(5)
    seen = obs["observation"] if isinstance(obs, dict) else obs
    return int(legal[int(abs(seen.ravel() @ np.arange(seen.size)) * 7) % len(legal)])


def by_hand(env, seed):
    """Each agent's (obs, action, reward, next_obs, terminated, truncated), as PettingZoo has it."""
    found, held = {agent: [] for agent in env.possible_agents}, {}
    first = env.reset(seed=seed)
    if hasattr(env, "agent_iter"):
        for agent in env.agent_iter():
            obs, reward, *flags, _ = env.last()
            if agent in held:
                found[agent].append((*held[agent], reward, obs, *flags))
            held[agent] = obs, None if any(flags) else choose(obs, agent)
            env.step(held[agent][1])
        return found
    obs = first[0]
    while env.agents:
        actions = {agent: choose(obs[agent], agent) for agent in env.agents}
        after, *outcomes, _ = env.step(actions)
        for agent, action in actions.items():
            reward, *flags = (each[agent] for each in outcomes)
            found[agent].append((obs[agent], action, reward, after[agent], *flags))
        obs = after
    return found


def tag():
    from mpe2 import simple_tag_v4

    return simple_tag_v4.parallel_env(max_cycles=6)


def four_in_a_row():
    import pettingzoo

    return pettingzoo.make("aec", "classic/connect_four_v3")


@pytest.mark.extras
@pytest.mark.parametrize(("make", "team"), [(tag, "adversary"), (four_in_a_row, "player")])
def test_transitions_are_those_of_a_loop_over_pettingzoo(make, team):
    seeds = [episode_seed(derive(0, "record"), 0, i) for i in range(3)]
    data, env = record(choose, make, episodes=3), make()
    own = data.for_agents(team)
    played = [by_hand(env, seed) for seed in seeds]
    rows = [row for each in played for agent in data.spec.game.teams[team] for row in each[agent]]
    obs, action, reward, after, terminated, truncated = zip(*rows, strict=True)
    for leaves, values in ((own.obs, obs), (own.next_obs, after)):
        expected = zip(*map(own.spec.obs.flatten, values), strict=True)
        assert all(np.array_equal(x, y) for x, y in zip(leaves, expected, strict=True))
    assert (own.action[0][:].tolist(), own.reward.tolist()) == (list(action), list(reward))
    assert (tuple(own.terminated), tuple(own.truncated)) == (terminated, truncated)
    if own.spec.mask:
        assert np.array_equal(own.mask, [x["action_mask"] for x in obs])
        assert (own.next_mask[:] == [x["action_mask"] for x in after])[~own.terminated].all()
