"""The runs of a sweep share their imports and compiled libraries, and nothing else."""

import sys

import pytest
from probes import python

import canter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

MODULE = '''
import os, pathlib, time
import gymnasium, torch

HERE, STARTED = pathlib.Path(__file__).parent, time.time()
with open(HERE / "imports", "a") as file:
    print(os.getpid(), file=file)


def make():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.force_mag = 10.0 + 0 * STARTED
    return env


class Meddler:
    """As its run ends it changes what it can for the next, or else kills it."""

    def on_end(self, context):
        gymnasium.envs.registry["CartPole-v1"].max_episode_steps = 5
        torch.set_default_dtype(torch.float64)
        if "EDIT" in os.environ:
            source = pathlib.Path(__file__)
            source.write_text(source.read_text().replace("10.0 +", "1.0 +", 1))

    def on_round(self, context):
        if context.path.name == os.environ.get("KILL") and context.step > 128:
            os.kill(os.getpid(), 9)
'''
PRELUDE = """
import canter
from probes import small
settings = dict(steps=256, eval_every=128, eval_episodes=2, checkpoint_every=64, progress=False)
"""
SWEEP = f"""{PRELUDE}
done = canter.sweep({{"a": small("ppo")}}, {{"b": "leaky:make"}}, seeds=3, out="runs",
                    callbacks=["leaky:Meddler"], **settings)
print([run.error or run.status for run in done.runs])
"""
ALONE = f"""{PRELUDE}
for seed in range(3):
    canter.train(small("ppo"), "leaky:make", seed=seed, out=f"seed-{{seed}}", threads=1, **settings)
"""
FILES = ("policy.safetensors", "best.safetensors", "episodes.csv", "evaluations.csv", "scores.csv")


def assert_same_files(ours, theirs):
    for name in FILES:
        assert (ours / name).read_bytes() == (theirs / name).read_bytes(), (ours, name)


@pytest.mark.slow
def test_leaks_edits_and_kills_touch_no_other_run(tmp_path):
    for name in ("alone", "edited", "killed"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "leaky.py").write_text(MODULE)
    python("-c", ALONE, cwd=tmp_path / "alone")
    finished = str(["finished"] * 3)

    assert finished in python("-c", SWEEP, cwd=tmp_path / "edited", EDIT="").stdout
    assert "10.0 +" not in (tmp_path / "edited/leaky.py").read_text().partition("class")[0]
    assert len((tmp_path / "edited/imports").read_text().split()) == 2  # the sweep, and one job

    first = python("-c", SWEEP, cwd=tmp_path / "killed", KILL="seed-1").stdout
    assert "['finished', 'the process died with exit code -9 (SIGKILL)', 'finished']" in first
    assert finished in python("-c", SWEEP, cwd=tmp_path / "killed").stdout
    for name in ("edited", "killed"):
        for run in (f"seed-{seed}" for seed in range(3)):
            assert_same_files(tmp_path / name / "runs/a/b" / run, tmp_path / "alone" / run)


@pytest.mark.slow
def test_compiled_seeds_share_their_libraries_and_keep_their_bits(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("CANTER_CACHE", str(cache))
    task = canter.PPO(hidden=(8,), rollout_steps=64, batch_size=32), "canter/CartPole-v1"
    settings = {"steps": 512, "eval_episodes": 2, "compile": True, "progress": False}
    alone = canter.train(*task, seed=2, threads=1, out=tmp_path / "alone", **settings)
    assert alone.learner.engine.backend == "inductor"
    libraries = sorted(cache.rglob("*.so"))
    swept = canter.sweep(*task, seeds=4, jobs=2, out=tmp_path / "swept", **settings)
    assert not swept.failed and libraries and sorted(cache.rglob("*.so")) == libraries
    assert_same_files(swept.runs[2].path, alone.path)
