import pytest
from games import Mixed, Nim, TwoStep

import canter
from canter.run.suitability import suitable_algorithms


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (TwoStep, ["ppo", "dqn", "mappo", "vdn", "qmix"]),
        (Nim, ["ppo", "dqn", "mappo"]),  # its agents take turns
        (Mixed, ["ppo", "mappo"]),  # some have continuous actions, and some discrete
    ],
)
def test_a_game_suits_the_algorithms_that_build_for_all_its_agents(env, expected):
    with canter.make_envs(env) as envs:
        names = suitable_algorithms(envs.spec)
    assert [x for x in names if x in ("ppo", "dqn", "sac", "mappo", "vdn", "qmix")] == expected
