"""The live agent, on the SimPy model in examples/job_shop.py.

python benchmarks/live.py latency    # the delay of each call, beside SB3's predict; under a minute
python benchmarks/live.py kills      # what 20 SIGKILLs lose, in each mode
python benchmarks/live.py learning   # beside train, on the same model as a Gymnasium env
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import canter

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

SEEDS = (100, 101, 102)
BUDGETS = {"ppo": 60_000, "dqn": 20_000, "auto": 20_000}
HIDDEN = (256, 256)
PLANT = gym.spaces.Box(-np.inf, np.inf, (17,)), gym.spaces.Box(-1, 1, (6,))
CALLS, PERIOD = 3000, 0.002


def learning() -> None:
    import job_shop

    def score(player: Any) -> float:
        return canter.evaluate(player, job_shop.ShopEnv, episodes=100).mean

    def in_env(name: str, **settings: Any) -> Any:
        env = job_shop.ShopEnv
        return canter.train(name, env, eval_episodes=0, progress=False, **settings).policy

    ways: dict[str, Callable[..., Any]] = {
        "train, as a Gymnasium env": in_env,
        "LiveAgent": job_shop.train_live,
        "LiveAgent, four shops, late rewards": lambda x, **k: job_shop.train_live(x, True, **k),
    }
    rng = np.random.default_rng(0)
    rules = {
        "random": lambda obs: rng.integers(3),
        "shortest queue": lambda obs: obs[:3].argmin(),
        "fastest machine": lambda obs: int(obs[3]),
    }
    for label, rule in rules.items():
        print(f"{label}: {score(rule):.0f}", flush=True)
    for name, steps in BUDGETS.items():
        for label, way in ways.items():
            began = time.process_time()
            policies = [way(name, steps=steps, seed=seed, threads=1) for seed in SEEDS]
            seconds = (time.process_time() - began) / len(SEEDS)
            scores = [round(score(policy)) for policy in policies]
            summary = f"{np.mean(scores):.0f} {scores}, {seconds:.0f} s of CPU each"
            print(f"{name}, {label}: {summary}, {threading.active_count()} thread", flush=True)


def _work(out: str, background: bool, opened_at: Any, acknowledged: Any) -> None:
    import job_shop

    settings = {"steps": 10**6, "checkpoint_every": 100, "background": background, "threads": 1}
    spaces = job_shop.OBSERVATIONS, job_shop.ACTIONS
    with canter.LiveAgent("dqn", *spaces, out=out, if_exists="resume", **settings) as agent:
        observe = agent.observe

        def counted(*args: Any, **kwargs: Any) -> None:
            observe(*args, **kwargs)
            acknowledged.value += 1
            time.sleep(0.002 * background)  # at a pace that its learner can keep

        agent.observe = counted  # type: ignore[method-assign]
        opened_at.value = acknowledged.value = agent.step
        rng = np.random.default_rng(agent.step)
        while True:
            job_shop.run_shift(agent, rng)


def kills(count: int = 20) -> None:
    """Each life is a new process. It counts the calls of observe that have returned."""
    context, rng = multiprocessing.get_context("spawn"), random.Random(0)
    for background in (False, True):
        with tempfile.TemporaryDirectory() as out:
            lost, returned = [], 0
            for _ in range(count + 1):
                opened_at, acknowledged = context.RawValue("q", -1), context.RawValue("q", 0)
                life = context.Process(
                    target=_work, args=(out, background, opened_at, acknowledged)
                )
                life.start()
                while opened_at.value < 0:
                    assert life.is_alive()
                    time.sleep(0.01)
                lost.append(max(returned - opened_at.value, 0))
                time.sleep(rng.uniform(0.1, 1.5))
                assert life.is_alive()
                life.kill()
                life.join()
                returned = acknowledged.value
            time.sleep(1)  # for a learning process to follow it
            print(
                f"background={background}: {count} kills in {returned:,} steps lost "
                f"{sum(lost)} acknowledged steps",
                flush=True,
            )


def _timed(act: Callable[[Any], Any], observe: Callable[[Any], Any]) -> dict[str, Any]:
    """A loop at a fixed rate, which sleeps between its turns. Every call counts, from the first."""
    observations = np.random.default_rng(0).standard_normal((CALLS + 1, 17), np.float32)
    delays = np.zeros((2, CALLS))
    for turn in range(CALLS):
        began = time.perf_counter()
        act(observations[turn])
        acted = time.perf_counter()
        observe(observations[turn + 1])
        delays[:, turn] = acted - began, time.perf_counter() - acted
        time.sleep(max(began + PERIOD - time.perf_counter(), 0))
    return {"act": delays[0], "observe": delays[1]}


def _show(label: str, delays: Any) -> None:
    median, p99, most = 1000 * np.percentile(delays, [50, 99, 100])
    print(f"{label:<52} median {median:.3f} ms, p99 {p99:.3f} ms, most {most:.1f} ms", flush=True)


def latency() -> None:
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
    sac = canter.SAC(hidden=HIDDEN, random_steps=0, learning_starts=100)
    ppo = canter.PPO(hidden=HIDDEN, rollout_steps=512)
    cases = {"SAC": (sac, True), "PPO": (ppo, True), "SAC with no compiler": (sac, "traced")}
    for name, (algorithm, backend) in cases.items():
        settings = {"steps": 10**6, "checkpoint_every": 500, "log_every": 100, "background": True}
        with tempfile.TemporaryDirectory() as out:
            agent = canter.LiveAgent(algorithm, *PLANT, out=out, compile=backend, **settings)
            delays = _timed(agent.act, lambda obs, a=agent: a.observe(float(obs[0]), obs))
            updates = agent.metrics.get("train/updates", 0)
            agent.close(wait=False)
        for call, each in delays.items():
            _show(f"{name} {call}, during {updates:,.0f} updates", each)
    env: Any = gym.Env()
    env.observation_space, env.action_space = PLANT
    peer = SAC("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [*HIDDEN]}, device="cpu")
    _show("SB3's SAC predict, with no updates", _timed(peer.predict, lambda obs: None)["act"])


if __name__ == "__main__":
    parts = {"latency": latency, "kills": kills, "learning": learning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
