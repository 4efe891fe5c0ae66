import numpy as np
import pytest
from games import ComingAndGoing, LateReward, Mixed, Nim, Secret, TwoStep

import canter
from canter.envs.masks import first_legal, joint_action


def steps(env, count, **settings):
    """Each step's scene, as lists, with the episodes that it ended."""
    with canter.make_envs(env, **settings) as envs:
        game = envs.spec.game
        for _ in range(count):
            step = envs.step(joint_action(game, envs.obs, first_legal))
            scene = game.split(step.next_obs)
            yield (
                scene._replace(**{k: getattr(scene, k)[0].tolist() for k in scene._fields[2:6]}),
                step,
            )


def test_a_turn_is_a_step_and_rewards_reach_an_agent_at_its_next_turn():
    seen = [(scene, step.episodes) for scene, step in steps(LateReward, 6)]
    assert [np.flatnonzero(s.acting).tolist() for s, _ in seen] == [[1], [2], [0], [1], [2], []]
    paid = [[0, 0, 0], [0, 0, 0], [3, 0, 0], [0, 0.5, 0], [0, 0, 0], [1, -1, 0]]
    assert [scene.reward for scene, _ in seen] == paid
    last, (episode,) = seen[-1]
    assert last.terminated == [True] * 3
    assert (episode.length, episode.total_reward) == (6, pytest.approx(3.5 / 3))
    assert [episode.info[f"return/{agent}"] for agent in "abc"] == [4, -0.5, 0]


def test_what_is_paid_before_the_first_move_counts_for_the_first_to_move_too():
    antes = broken(LateReward, begin=lambda self: self.owed.update(a=-10, b=-20))
    *_, (_, step) = steps(antes, 6)
    assert [step.episodes[0].info[f"return/{agent}"] for agent in "abc"] == [-6, -20.5, 0]


def test_agents_leave_and_join():
    rows = [(*s[2:6], bool(step.truncated[0])) for s, step in steps(ComingAndGoing, 5)]
    acting, reward, terminated, truncated, cut_short = zip(*rows, strict=True)
    assert acting == ([1, 1, 0], [1, 0, 0], [1, 0, 1], [1, 0, 0], [0, 0, 0])
    assert reward == ([1, 1, 0], [1, 1, 0], [1, 0, 0], [1, 0, 1], [1, 0, 0])
    assert np.argwhere(terminated).tolist() == [[1, 1], [3, 2]]
    assert np.argwhere(truncated).tolist() == [[4, 0]]
    assert cut_short == (False, False, False, False, True)


def test_agents_are_grouped_by_spaces_and_teams_by_name():
    with canter.make_envs(Mixed) as envs:
        game = envs.spec.game
    assert [(g.agents, g.spec.mask) for g in game.groups] == [
        (("red_0", "red_1"), "info"),
        (("blue_0",), None),
    ]
    *_, (_, step) = steps(Mixed, 3, info_keys=["cue"])
    info = step.episodes[0].info
    assert info["team_return/red"] == (info["return/red_0"] + info["return/red_1"]) / 2
    assert info["cue"] in (0, 1 / 3, 2 / 3, 1)


def test_the_state_is_shown_where_there_is_one_and_attributes_are_reached():
    with canter.make_envs(Secret, 4) as envs:
        assert envs.spec.game.split(envs.obs).state[0][:, 0].tolist() == envs.call("coin")
    with canter.make_envs(Secret, env_kwargs={"told": True}) as envs:
        assert envs.spec.game.state is None


@pytest.mark.parametrize("env", [Nim, Mixed, ComingAndGoing])
def test_check_finds_nothing_wrong_and_plays_only_legal_moves(env, monkeypatch):
    monkeypatch.setattr("canter.envs.check.STEPS", 50)
    assert {finding.level for finding in canter.check_env(env).findings} == {"ok"}


def broken(game, **members):
    return type("Broken", (game,), members)


def late(bad, good):
    return lambda self, agent: bad if self.t and agent == self.possible_agents[1] else good


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (broken(TwoStep, observe=late(np.nan, 0)), "env 0, step 1.*'agent_1'.*nan"),
        (broken(Secret, observe=late([0, 0], [0])), "'agent_1'.*shape"),
        (broken(TwoStep, observe=late(3, 0)), "'agent_1'.*outside Discrete"),
        (broken(TwoStep, move=lambda *_: ({"agent_0": np.inf}, [], [])), "'agent_0', reward"),
        (broken(TwoStep, state=lambda self: [np.nan if self.t else 0.0]), r"state\(\).*NaN"),
        (broken(TwoStep, state=lambda self: self.positon), r"state\(\) raised AttributeError"),
        (broken(TwoStep, info=late({"action_mask": [1, 1]}, {})), "Give it in both"),
        (broken(Mixed, info=lambda *_: {"action_mask": [0, 0, 0]}), "'red_0'.*no legal action"),
        (broken(Nim, possible_agents=["a", "a"]), "each agent once"),
        (broken(Secret, reset=lambda *_, **__: {}), r"\(observations, infos\)"),
        (
            broken(TwoStep, begin=lambda self: self.agents.append("x"), position=0),
            "possible_agents",
        ),
        (broken(Nim, step=lambda self, action: setattr(self, "over", True)), "does not remove it"),
    ],
)
def test_a_fault_names_its_agent_and_cause(env, message):
    with pytest.raises(canter.CanterError, match=message) as error:
        list(steps(env, 2))
    assert "\n" not in str(error.value)
