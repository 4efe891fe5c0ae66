"""What a run costs beside its steady state: compiling, and growing.

    python benchmarks/overheads.py [auto] [growth]

auto    `compile="auto"` against the better of True and False, at every length of run. The settings
        are constant, so a short run is the beginning of a long one: each back end runs once, in a
        new process, and notes the time at each step. "auto" takes the time of the one it chooses.
growth  The time for a step with ten times the replay, and ten times as far into a run.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from typing import Any

from peers.workloads import BY_NAME, WORKLOADS, Workload

PPO, DQN, SAC = (BY_NAME[x] for x in ("ppo-CartPole-v1", "dqn-CartPole-v1", "sac-Pendulum-v1"))
LENGTHS = {PPO: 20_480, DQN: 3_000, SAC: 2_000}
"""A little past the steps from which "auto" compiles. From there on it is the same as True."""


def note_times(workload: Workload, steps: int, compile: Any) -> dict[int, float]:
    from peers import with_canter

    times = {}

    class Noting:
        def on_round(self, context: Any) -> None:
            times[context.step] = time.time()

    with_canter.train(workload, steps=steps, compile=compile, callbacks=[Noting()])
    return times


def elapsed(workload: Workload, steps: int, compile: Any, cache: str) -> dict[int, float]:
    """Seconds from the start of a new process to the end of each of its rounds."""
    task = json.dumps([WORKLOADS.index(workload), steps, compile])
    env = {**os.environ, "CANTER_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
    began = time.time()
    output = subprocess.check_output([sys.executable, __file__, "--note", task], env=env)
    return {int(step): then - began for step, then in json.loads(output).items()}


def auto() -> None:
    from peers import with_canter

    import canter
    from canter.config.config import make_config
    from canter.run.resources import choose_resources

    for workload, length in LENGTHS.items():
        with tempfile.TemporaryDirectory() as cache:
            times = {name: elapsed(workload, length, name, cache) for name in ("eager", "traced")}
            compiled = {x: elapsed(workload, length, True, cache) for x in ("cold", "warm")}
        with canter.make_envs(workload.env, workload.n_envs, workers=0) as envs:
            config = make_config(with_canter.algorithm(workload), workload.env, {"steps": 1})
            lengths = [*times["eager"]][:: 1 if workload is PPO else 10]
            chosen = {
                n: choose_resources(config.replace(steps=n), envs.spec).backend for n in lengths
            }
        switch = min(n for n in lengths if chosen[n] == "inductor")
        for cache, times["inductor"] in compiled.items():
            ratios = {
                n: times[chosen[n]][n] / min(times["eager"][n], times["inductor"][n])
                for n in lengths
            }
            worst, over = (
                max(ratios, key=ratios.__getitem__),
                [n for n in ratios if ratios[n] > 1.15],
            )
            span = f"from {over[0]:,} to {over[-1]:,}" if over else "nowhere"
            print(
                f"{workload.name}, compiled from {switch:,} steps, {cache} cache: at worst "
                f"{ratios[worst]:.2f}× ({times[chosen[worst]][worst]:.1f} s for {worst:,} steps), "
                f"over 1.15× {span}",
                flush=True,
            )


def growth() -> None:
    import gymnasium
    import torch
    from peers import with_canter

    import canter

    torch.set_num_threads(1)
    pairs = []
    for size in (100_000, 1_000_000):
        algorithm = with_canter.algorithm(replace(DQN, buffer_size=size))
        with canter.make_envs(gymnasium.make_vec(DQN.env, 500)) as envs:
            learner, buffer = (
                algorithm.build(envs.spec, compile=True),
                algorithm.make_buffer(envs.spec),
            )
            canter.Collector(learner.policy, envs, buffer).collect(size, random=True)
        learner.update(buffer)
        pairs.append((learner, buffer, []))
    for learner, buffer, readings in pairs * 15:
        began = time.perf_counter()
        for _ in range(500):
            learner.update(buffer)
        readings.append(1e6 * (time.perf_counter() - began) / 500)
    small, large = (statistics.median(readings) for *_, readings in pairs)
    print(f"An update from a full replay: {small:.0f} µs at 100,000, {large:.0f} µs at 1,000,000")

    # Its episodes stay equally long, so that resets take the same share throughout.
    times = note_times(replace(DQN, env="MountainCar-v0"), 101_000, True)
    early, late = (
        statistics.median(1e4 * (times[n + 100] - times[n]) for n in range(at, at + 10_000, 100))
        for at in (1_000, 91_000)
    )
    print(f"A step: {early:.0f} µs up to 11,000 steps, {late:.0f} µs from 91,000")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (auto, growth)}
    if sys.argv[1:2] == ["--note"]:
        index, *settings = json.loads(sys.argv[2])
        print(json.dumps(note_times(WORKLOADS[index], *settings)))
    elif set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    else:
        for name in sys.argv[1:] or parts:
            parts[name]()
