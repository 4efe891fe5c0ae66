import gymnasium as gym
import pytest
from probes import QUIET, small

import canter
from canter.cli.main import main
from canter.config.reading import read_config


class Paid(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, size=1, bonus=0):
        self.pay = size + bonus

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, True, False, {}


ENV = f"{__name__}:Paid"


@pytest.fixture
def planned(monkeypatch):
    """The config of each run that a sweep would start, by label."""
    configs = {}

    def run_jobs(jobs, *_):
        configs.update({job.config.label: job.config for job in jobs})

    monkeypatch.setattr("canter.sweeps.sweep.run_jobs", run_jobs)
    return configs


@pytest.mark.slow
def test_each_combination_is_trained_stored_and_taken_up_again(tmp_path):
    vary = {"n_envs": [1, 2], "env_kwargs.size": [5, 7]}
    settings = {**QUIET, "steps": 32, "eval_episodes": 1, "compile": False, "out": tmp_path}
    settings |= {"seeds": 1, "env_kwargs": {"bonus": 100}}
    result = canter.sweep(small("ppo"), Paid, vary=vary, **settings)
    stored = [read_config(run.path / "config.toml").settings for run in result.runs]
    assert [x["n_envs"] for x in stored] == [1, 1, 2, 2]
    assert canter.report(result).scores["Paid"] == {
        f"ppo n_envs={n},env_kwargs.size={size}": {0: 100 + size} for n in (1, 2) for size in (5, 7)
    }
    times = [(run.path / "run.json").stat().st_mtime_ns for run in result.runs]
    assert canter.sweep(small("ppo"), Paid, vary=vary, **settings).runs == result.runs
    assert times == [(run.path / "run.json").stat().st_mtime_ns for run in result.runs]
    with pytest.raises(canter.UsageError, match="another experiment"):
        canter.sweep(small("ppo"), Paid, vary=vary | {"n_envs": {"1": 4}}, **settings)


def test_names_objects_and_changes_vary_alike(planned, tmp_path):
    groups = {"a": canter.PPO(epochs=2), "b": ("dqn", {"frame_stack": 2, "env_kwargs.bonus": 1})}
    vary = {"clip": [0.1, 0.3], "hidden": [(8, 8)], "n_envs": {"few": 2}}
    canter.sweep(groups, Paid, vary=vary, seeds=1, n_envs=5, out=tmp_path)
    labels = ["a clip=0.1,hidden=8,8,n_envs=few", "a clip=0.3,hidden=8,8,n_envs=few"]
    assert list(planned) == [*labels, "b hidden=8,8,n_envs=few"]
    _, a, b = planned.values()
    assert a.algorithm == canter.PPO(epochs=2, clip=0.3, hidden=(8, 8))
    assert (a.n_envs, a.frame_stack, a.env_kwargs) == (2, 1, None)
    assert (b.n_envs, b.frame_stack, b.env_kwargs) == (2, 2, {"bonus": 1})


def test_the_shell_varies_one_at_a_time_or_in_a_grid(planned, tmp_path):
    line = ["sweep", "ppo", ENV, "--out", str(tmp_path), "--env-kwargs", "bonus=1", "--vary"]
    wrapper = "gymnasium.wrappers:ClipReward(min_reward=0,max_reward=1)"
    values = ["n-envs=2", "env-kwargs.size=[1,2],steps=2k", f"wrappers={wrapper}", "limits=cost=5"]
    assert main([*line, *values]) == 0
    plain, few, sized, wrapped, limited = planned.values()
    assert (plain.label, few.label, few.n_envs) == ("ppo", "ppo n_envs=2", 2)
    assert (sized.env_kwargs, sized.steps) == ({"bonus": 1, "size": [1, 2]}, 2000)
    assert (wrapped.wrappers, limited.limits) == ((wrapper,), {"cost": 5})
    planned.clear()
    assert (
        main([*line, "lr=1e-3", "lr=1e-2", "env_kwargs.size=5", "env_kwargs.size=7", "--grid"]) == 0
    )
    assert {label: (x.algorithm.lr, x.env_kwargs["size"]) for label, x in planned.items()} == {
        f"ppo lr={lr},env_kwargs.size={size}": (float(lr), size)
        for lr in ("1e-3", "1e-2")
        for size in (5, 7)
    }


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"n_env": [1]}, "Did you mean 'n_envs'"),
        ({"size": [1]}, "write env_kwargs.size"),
        ({"env_kwargs.sise": [1]}, "Did you mean 'size'"),
        ({"seed": [1]}, "Give seeds"),
        ({"n_envs": 4}, "Give a list"),
        ({"n_envs": []}, "one or more"),
        ({"n_envs": [2, 0]}, "at least 1"),
        ({"wrappers": [[lambda env: env], [lambda env: env]]}, "dict by label"),
        (["n_envs"], "Give a dict"),
    ],
)
def test_a_mistake_is_found_before_any_run_starts(tmp_path, vary, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.sweep("ppo", ENV, vary=vary, out=tmp_path / "s")
    assert not (tmp_path / "s").exists()


def test_the_arguments_of_a_torch_env_are_checked_too(planned, tmp_path):
    class Boat(canter.TorchEnv):
        def __init__(self, drag=0.0):
            self.drag = drag

    canter.sweep("ppo", Boat, vary={"env_kwargs.drag": [0.1]}, out=tmp_path)
    assert planned["ppo env_kwargs.drag=0.1"].env_kwargs == {"drag": 0.1}
    with pytest.raises(canter.UsageError, match="Did you mean 'drag'"):
        canter.sweep("ppo", Boat, vary={"env_kwargs.drg": [0.1]}, out=tmp_path)
