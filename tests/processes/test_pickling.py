import pickle

import canter
from canter.processes.pickling import dumps

CELL = """
import functools, gymnasium as gym, numpy as np

COST = 1.0

class Receipt:
    def total(self):
        return COST

class Toll(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -COST, True, False, {}

    @functools.cached_property
    def receipt(self):
        return Receipt()
"""


def notebook():
    scope = {"__name__": "__main__"}
    exec(CELL, scope)
    return scope


def test_a_class_still_sees_its_globals_after_a_copy_of_it_is_timed():
    scope = notebook()
    assert pickle.loads(dumps(scope["Toll"])) is scope["Toll"]
    for scope["COST"] in (1.0, 100.0):
        with canter.make_envs(scope["Toll"], 8) as envs:
            assert set(envs.step(envs.spec.action.zeros(8)).reward) == {-scope["COST"]}


def test_nor_is_it_changed_by_an_object_that_a_worker_sends_back():
    scope = notebook()
    with canter.make_envs(scope["Toll"], 1, workers=1) as envs:
        (receipt,) = envs.call("receipt")
    scope["COST"] = 100.0
    assert type(receipt) is scope["Receipt"] and receipt.total() == 100
