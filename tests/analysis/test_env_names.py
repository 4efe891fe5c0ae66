import importlib
from functools import partial

import gymnasium as gym
import pytest
from probes import QUIET, small

import canter
from canter.analysis import report

SHOP = """
import gymnasium as gym

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, PAY, True, False, {}
"""


def seeds(found):
    return {
        env: [seed for x in groups.values() for seed in x] for env, groups in found.scores.items()
    }


def test_real_runs_are_on_one_env_however_they_name_it(tmp_path, monkeypatch):
    (tmp_path / "mall").mkdir()
    (tmp_path / "mall/__init__.py").write_text("from mall.shop import Shop")
    (tmp_path / "mall/shop.py").write_text(SHOP.replace("PAY", "1.0"))
    (tmp_path / "market.py").write_text(SHOP.replace("PAY", "5.0"))
    monkeypatch.syspath_prepend(tmp_path)
    shop = importlib.import_module("mall").Shop
    envs = ["mall:Shop", shop, shop(), partial(shop), "market:Shop"]
    envs += ["CartPole-v1", "gymnasium:CartPole-v1", "CartPole", gym.make("CartPole-v1")]
    settings = {**QUIET, "steps": 1, "eval_episodes": 1, "checkpoint_every": 0, "compile": False}
    for seed, env in enumerate(envs):
        canter.train(small("dqn"), env, seed=seed, out=tmp_path / f"runs/{seed}", **settings)
    found = report(tmp_path / "runs")
    assert seeds(found) == {
        "CartPole-v1": [5, 6, 7, 8],
        "mall:Shop": [0, 1, 2, 3],
        "market:Shop": [4],
    }
    assert [row["iqm"] for row in found.table[1:3]] == [1, 5]


def stored(source, name=None, code=None, **options):
    """A run with ``source`` in its config, and ``name`` in its record."""
    record = {"env": name or source, "code": {"env": f"3.11/0.1:{code}"} if code else {}}
    return {"env": source, "record": record, **options}


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ([stored("shop:Shop"), stored("shop:Shop", "Shop")], {"Shop": [0, 1]}),
        ([stored("shop:Shop"), stored("shop:Shop")], {"shop:Shop": [0, 1]}),
        ([stored("a:Shop", "Shop"), stored("b:Shop", "Shop")], {"a:Shop": [0], "b:Shop": [1]}),
        ([stored("a:Shop", "Store"), stored("b:make", "Store")], {"Store": [0, 1]}),
        ([stored("a:Shop-v0"), stored("Shop-v0")], {"Shop-v0": [0, 1]}),
        ([stored("CartPole"), stored("CartPole-v0")], {"CartPole": [0], "CartPole-v0": [1]}),
        ([stored("a:Shop"), stored("Shop-v0")], {"Shop-v0": [1], "a:Shop": [0]}),
        ([stored("a:Shop", code="1"), stored("a:Shop", "Shop", "2")], {"Shop": [0, 1]}),
        (
            [stored("a:Shop", code="1"), stored("a.hard:Shop", code="2")],
            {"a.hard:Shop": [1], "a:Shop": [0]},
        ),
        (
            [stored("a:Shop"), stored("b:Shop"), stored("<unnamed: Shop>", "Shop")],
            {"Shop": [2], "a:Shop": [0], "b:Shop": [1]},
        ),
        (
            [stored("a:Shop", code="1"), stored("<unnamed: Shop>", "Shop", "2")],
            {"Shop code=2": [1], "Shop code=none": [0]},
        ),
        (
            [stored("<unnamed: lambda>", "<lambda>", code) for code in "121"],
            {"<lambda> code=1": [0, 2], "<lambda> code=2": [1]},
        ),
        (
            [stored("a:Shop", env_kwargs={"pay": 2}), stored("a:Shop", "Shop")],
            {"Shop pay=2": [0], "Shop pay=none": [1]},
        ),
        (
            [stored("A-v0", wrappers=[]), stored("A-v0", code="1", wrappers=["a:double"])],
            {"A-v0 wrappers=[a:double]": [1], "A-v0 wrappers=none": [0]},
        ),
    ],
)
def test_stored_runs_are_sorted_into_envs(write_run, runs, written, wanted):
    for seed, arguments in enumerate(written):
        write_run(seed=seed, **arguments)
    assert seeds(report(runs)) == wanted


def test_labels_may_compare_wrappers_but_not_modules(write_run, runs):
    write_run("base", **stored("a:Shop", "Shop", wrappers=[]))
    write_run("scaled", seed=1, **stored("a:Shop", "Shop", wrappers=["a:scale"]))
    write_run("other", seed=2, **stored("b:Shop", "Shop", wrappers=[]))
    assert seeds(report(runs)) == {"a:Shop": [0, 1], "b:Shop": [2]}


def test_a_reference_may_spell_an_env_as_any_of_its_runs_does(write_run, runs):
    write_run(score=49, **stored("shop:Shop"))
    write_run(score=49, seed=1, **stored("shop:Shop", "Shop"))
    write_run(score=49)
    found = report(runs, reference={"shop:Shop": (0, 100), "A-v0": (0, 100)})
    assert found.table[-1]["iqm"] == 0.5
