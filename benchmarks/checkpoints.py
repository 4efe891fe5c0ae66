"""What checkpoints cost, and whether memory stays flat.

python benchmarks/checkpoints.py [share] [replay] [memory] [atari]
"""

import gc
import statistics
import sys
import tempfile
import time

import numpy as np
import psutil

import canter
from canter.core.batches import Decision, Transition
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.tracking import Checkpoints, RunFolder
from canter.training.metrics import Metrics


def resident() -> int:
    return psutil.Process().memory_info().rss


def share() -> None:
    """Default checkpoints, the last one included, as a share of the whole run."""
    for name, env, steps in (("ppo", "CartPole-v1", 100_000), ("sac", "Pendulum-v1", 40_000)):
        with tempfile.TemporaryDirectory() as out:
            watch = Seconds()
            canter.train(name, env, steps=steps, out=out, progress=False, callbacks=[watch])
        spent, total = watch.totals
        cost = f"{spent:.3f} s of {total:.1f} s, {spent / total:.2%}"
        print(f"{name} {env}: {watch.count} checkpoints, {cost}")


class Seconds:
    count = 0

    def on_checkpoint(self, context) -> None:
        self.count += 1

    def on_end(self, context) -> None:
        (metrics,) = [x for x in gc.get_objects() if type(x) is Metrics and x.log is context._log]
        state = metrics.state_dict()
        self.totals = state["seconds"]["checkpoint"], state["elapsed"]


def replay() -> None:
    """The time of one save after a number of new steps, in full buffers of HalfCheetah's sizes."""
    spec = EnvSpec(Space("box", (17,)), Space("box", (6,), low=-1, high=1), n_envs=1000)
    obs, flags = (np.random.default_rng(0).normal(size=(1000, 17)),), np.zeros(1000, bool)
    step = Transition(obs, (), obs[0][:, 0], obs, flags, flags)
    for size in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as out:
            buffer, checkpoints = canter.ReplayBuffer(spec, size), Checkpoints(RunFolder(out))

            def save_after(steps: int, buffer=buffer, checkpoints=checkpoints) -> float:
                for _ in range(steps // 1000):
                    buffer.add(step, Decision(obs[0][:, :6]))
                began = time.perf_counter()
                checkpoints.save(buffer.added, buffer.checkpoint_state(), buffer.histories)
                return 1000 * (time.perf_counter() - began)

            costs = {"all": save_after(size)}
            for added in (1000, 10_000, 100_000):
                costs[f"{added:,} new"] = statistics.median(save_after(added) for _ in range(5))
        print(f"replay of {size:,}:", ", ".join(f"{key} {ms:.1f} ms" for key, ms in costs.items()))


class Memory:
    def __init__(self, usual: int) -> None:
        self.usual, self.seen = usual, {}

    def on_round(self, context) -> None:
        if context.step // self.usual not in self.seen:
            self.seen[context.step // self.usual] = resident()


def memory() -> None:
    """Resident memory after the usual run length and after ten times that, with replay full."""
    cheap = {"updates_per_step": 0.02, "buffer_size": 50_000}
    for algorithm in (
        canter.preset("ppo", "CartPole-v1", epochs=2),
        canter.preset("dqn", "CartPole-v1", **cheap),
    ):
        watch = Memory(100_000)
        with tempfile.TemporaryDirectory() as out:
            settings = {"steps": 1_000_000, "n_envs": 8, "eval_every": 50_000, "compile": "traced"}
            canter.train(
                algorithm, "CartPole-v1", out=out, progress=False, callbacks=[watch], **settings
            )
        usual, long = watch.seen[1] / 1e6, watch.seen[10] / 1e6
        print(f"{type(algorithm).__name__}: {usual:.1f} MB at 100k steps, {long:.1f} MB at 1M")


def atari() -> None:
    """The growth of resident memory while 100k real steps fill a replay."""
    with canter.make_envs("ALE/Breakout-v5", 2, workers=2) as envs:
        policy = canter.DQN().build(envs.spec).policy
        before, buffer = resident(), canter.ReplayBuffer(envs.spec, 100_000)
        episodes = len(canter.Collector(policy, envs, buffer).collect(100_000, random=True).returns)
        grown = (resident() - before) / 1e9
    print(f"Breakout: {len(buffer):,} transitions of {episodes} games take {grown:.3f} GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (share, replay, memory, atari)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
