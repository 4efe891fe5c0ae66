"""Updates a second on a GPU: Canter compiled, beside compile=False and Stable-Baselines3.

    pip install . stable-baselines3
    python benchmarks/gpu.py [--precision float32|tf32|bf16]

Only updates are timed, on data from a synthetic env, after compilation and warm-up. The three take
turns, and the device is waited for before each reading. Trained weights and gradient steps are
counted, and no figure is given unless they are equal. Canter's PPO also computes log-probabilities,
values and advantages on the clock, which Stable-Baselines3 does while it collects. That has no
bf16, and runs in TF32 beside it.

The last workload is whole training, in env steps a second: PPO on 4,096 TorchEnv CartPoles.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from peers import with_canter as whole_runs
from peers.workloads import LR, MAX_GRAD_NORM, Stopwatch, Workload

import canter
from canter.engine.precision import using_precision

N_ENVS = 8
EPOCHS = 4
SAC_UPDATES = 20
"""In a call, so that Stable-Baselines3's logging is spread over them."""


class Noise(gymnasium.Env):
    """HalfCheetah's shapes, or Atari's."""

    def __init__(self, images: bool) -> None:
        pixels = spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.observation_space = pixels if images else spaces.Box(-1, 1, (17,))
        self.action_space = spaces.Discrete(6) if images else spaces.Box(-1, 1, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        reward, chance = self.np_random.random(2)
        return self.observation_space.sample(), reward, bool(chance < 0.01), False, {}


@dataclass
class Contestant:
    call: Callable[[], Any]
    count_updates: Callable[[], int]
    weights: int
    backend: Callable[[], str] = lambda: "eager"


def with_canter(name: str, args: Any, compile: bool | str) -> Contestant:
    shared = {"lr": LR, "batch_size": args.batch_size, "activation": "relu"}
    shared |= {"normalize_obs": False, "normalize_reward": False}
    steps = 4 * args.batch_size
    if name == "sac":
        algorithm = canter.SAC(hidden=(256, 256), buffer_size=steps, **shared)
    else:
        algorithm = canter.PPO(hidden=(), epochs=EPOCHS, max_grad_norm=MAX_GRAD_NORM, **shared)
    with canter.make_envs(partial(Noise, name == "ppo"), n_envs=N_ENVS, seed=0, workers=0) as envs:
        setup = {"device": args.device, "compile": compile, "precision": args.precision}
        learner = algorithm.build(envs.spec, **setup)
        buffer = algorithm.make_buffer(envs.spec, args.device)
        canter.Collector(learner.policy, envs, buffer).collect(steps=steps, random=True)

    def call() -> None:
        for _ in range(SAC_UPDATES if name == "sac" else 1):
            learner.update(buffer)

    trained = torch.nn.ModuleList(
        [learner.policy, learner.critics if name == "sac" else learner.critic]
    )
    weights = sum(weight.numel() for weight in trained.parameters())
    return Contestant(call, lambda: learner.engine.updates, weights, lambda: learner.engine.backend)


def with_sb3(name: str, args: Any) -> Contestant:
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env

    envs, steps = make_vec_env(partial(Noise, name == "ppo"), N_ENVS, seed=0), 4 * args.batch_size
    shared = {"learning_rate": LR, "batch_size": args.batch_size, "device": args.device, "seed": 0}
    if name == "sac":
        model = sb3.SAC("MlpPolicy", envs, buffer_size=steps, learning_starts=steps, **shared)
        train = partial(model.train, SAC_UPDATES, args.batch_size)
        trained = [model.critic, model.actor]
    else:
        rounds = {"n_steps": steps // N_ENVS, "n_epochs": EPOCHS}
        model = sb3.PPO("CnnPolicy", envs, max_grad_norm=MAX_GRAD_NORM, **rounds, **shared)
        train, trained = model.train, [model.policy]
    model.learn(steps)

    def call() -> None:
        with using_precision(args.precision, torch.device(args.device)):
            train()

    def count_updates() -> int:
        return int(next(iter(trained[0].optimizer.state.values()), {"step": 0})["step"])

    weights = sum(weight.numel() for part in trained for weight in part.parameters())
    return Contestant(call, count_updates, weights)


def updates_once_idle(count_updates: Callable[[], int], args: Any) -> int:
    if args.device == "cuda":
        torch.cuda.synchronize()
    return count_updates()


def measure(contestant: Contestant, args: Any) -> tuple[float, float]:
    """Updates a second, and updates in a call."""
    count_updates = partial(updates_once_idle, contestant.count_updates, args)
    stopwatch, calls = Stopwatch(args.warm_up, args.seconds), 0
    while not stopwatch.finished(calls, count_updates):
        contestant.call()
        calls += 1
    reading = stopwatch.reading
    return reading["updates"] / reading["seconds"], reading["updates"] / reading["steps"]


def compare(name: str, title: str, args: Any) -> None:
    contestants = {
        "Canter": with_canter(name, args, args.compile),
        "compile=False": with_canter(name, args, False),
        "Stable-Baselines3": with_sb3(name, args),
    }
    rates: dict[str, list[float]] = {label: [] for label in contestants}
    work = {}
    for _ in range(args.repeats):
        for label, contestant in contestants.items():
            rate, updates = measure(contestant, args)
            rates[label].append(rate)
            work[label] = contestant.weights, updates
    if len(set(work.values())) > 1:
        sys.exit(f"{title}: the weights and the updates in a call are not equal: {work}")
    medians = {label: statistics.median(each) for label, each in rates.items()}
    print(f"\n{title}, batch {args.batch_size}, {work['Canter'][0]:,} weights")
    for label, each in rates.items():
        ratio = medians["Canter"] / medians[label]
        verdict = f"Canter is {ratio:.2f}×"
        last = f"back end: {contestants[label].backend()}" if label == "Canter" else verdict
        spread = f"({min(each):,.1f} to {max(each):,.1f})"
        print(f"  {label:18}{medians[label]:9,.1f} updates/s {spread:22} {last}", flush=True)


def train_on_cart_poles(args: Any) -> None:
    """One run. Each reading begins where the last has ended."""
    steps = 32 * args.envs
    workload = Workload(
        "ppo", "canter/CartPole-v1", steps // 8, (64, 64), steps, EPOCHS, envs=args.envs
    )
    stopwatches = [Stopwatch(args.warm_up * steps, args.seconds) for _ in range(args.repeats)]

    def done(context: Any) -> bool:
        count_updates = partial(updates_once_idle, lambda: context.learner.engine.updates, args)
        return all(each.finished(context.step, count_updates) for each in stopwatches)

    setup = {"device": args.device, "compile": args.compile, "precision": args.precision}
    run = whole_runs.train_until(workload, done, steps, eval_episodes=32, **setup)
    rates = [each.reading["steps"] / each.reading["seconds"] for each in stopwatches]
    print(
        f"\nPPO on {args.envs:,} CartPoles, {steps:,} steps a round, {EPOCHS} epochs of 8 batches\n"
        f"  {statistics.median(rates):,.0f} steps/s ({min(rates):,.0f} to {max(rates):,.0f}), "
        f"back end: {run.learner.engine.backend}. Score {run.score.mean:.0f} at {run.steps:,} steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", choices=("float32", "tf32", "bf16"), default="float32")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--compile", choices=("inductor", "traced"), default="inductor")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=3, help="calls before each measurement")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--envs", type=int, default=4096, help="how many CartPoles")
    names = ("sac", "ppo", "cartpoles")
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    args = parser.parse_args()
    numbers = args.seconds, args.repeats, args.warm_up, args.batch_size, args.envs
    if min(numbers) <= 0 or args.batch_size % 2:
        parser.error("every number must be above 0, and --batch-size even")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            "PyTorch sees no GPU. Run this on a machine with one, or try it with --device cpu."
        )
    where = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{where}, PyTorch {torch.__version__}, {args.precision}, median of {args.repeats}")
    titles = {"sac": "SAC 256×256", "ppo": "PPO, Nature CNN on 4×84×84"}
    for name in args.only:
        if name in titles:
            compare(name, titles[name], args)
        else:
            train_on_cart_poles(args)


if __name__ == "__main__":
    main()
