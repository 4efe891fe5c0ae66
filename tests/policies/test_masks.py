"""A policy that was trained with masks never acts without one."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from probes import small

import canter
from canter.core.specs import RANDOM, EnvSpec
from canter.envs import to_space
from canter.multiagent.policy import MultiAgentPolicy, Role

VECTOR, OBS = Box(-1, 1, (2,)), np.zeros(2, np.float32)
SOURCES = {"method": r"mask=env\.action_masks\(\)", "info": r"mask=info\['action_mask'\]"}


def masked(source, name="ppo", obs=VECTOR, **changes):
    spec = EnvSpec(to_space(obs), to_space(Discrete(3)), mask=source)
    return small(name, **changes).build(spec, compile=False).policy


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize("source", SOURCES)
def test_every_way_to_act_asks_for_the_mask(name, source, tmp_path):
    masked(source, name).save(tmp_path / "policy")
    policy = canter.load(tmp_path / "policy")
    team = MultiAgentPolicy([Role("a", ("a",), policy.spec, policy, learned=True)])
    for act in (
        *(lambda each=each, **mask: each.act(OBS, **mask) for each in (policy, team)),
        *(lambda each=each, **mask: each.step(OBS, **mask)[0] for each in (policy, team)),
        *(lambda each=each, **mask: each(torch.zeros(1, 2), **mask) for each in (policy, team)),
        lambda **mask: policy.act(OBS[None], deterministic=False, **mask),
    ):
        with pytest.raises(canter.UsageError, match=SOURCES[source]):
            act()
        assert [act(mask=mask[None]).item() for mask in torch.eye(3)] == [0, 1, 2]


def test_a_recurrent_policy_asks_too():
    with pytest.raises(canter.UsageError, match=SOURCES["info"]):
        masked("info", memory="gru").step(OBS)


@pytest.mark.parametrize("source", ["obs", "method"])
def test_a_mask_in_the_observation_is_enough(source):
    policy = masked(source, obs=Dict(action_mask=MultiBinary(3), x=VECTOR))
    obs = {"action_mask": np.eye(3, dtype=np.int8), "x": np.zeros((3, 2), np.float32)}
    assert policy.act(obs).tolist() == [0, 1, 2]
    assert policy({key: torch.tensor(x) for key, x in obs.items()}).tolist() == [0, 1, 2]


def test_a_fixed_opponent_asks_if_it_goes_by_the_mask():
    players = {"a": RANDOM, "b": lambda obs, mask: np.argmax(mask), "c": lambda obs: 2}
    spec = masked("info").spec
    team = MultiAgentPolicy([Role(name, (name,), spec, x) for name, x in players.items()])
    for agent in "ab":
        with pytest.raises(canter.UsageError, match=SOURCES["info"]):
            team.act(OBS, agent=agent)
        assert team.act(OBS, mask=[0, 1, 0], agent=agent) == 1
    assert team.act(OBS, agent="c") == 2


def test_an_env_that_lacks_the_masks_is_refused():
    class Bare(gym.Env):
        observation_space, action_space = VECTOR, Discrete(3)

        def reset(self, *, seed=None, options=None):
            return OBS.copy(), {}

        def step(self, action):
            return OBS.copy(), 0.0, True, False, {}

    with pytest.raises(canter.UsageError, match="this env gives none"):
        canter.evaluate(masked("method"), Bare)
