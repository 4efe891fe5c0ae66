"""Training throughput with evaluation off, in line and in the background.

python benchmarks/background.py [--repeats 3]

The number of episodes is set so that evaluating in line costs half as much as training. The clock
runs from the second evaluation to the last round, so it leaves out start-up and the final scores.
"""

import argparse
import statistics
import time

import canter

EVERY, INTERVALS = 8192, 9


class Clock:
    def __init__(self) -> None:
        self.times: dict[int, float] = {}

    def on_round(self, context) -> None:
        self.times[context.step] = time.perf_counter()


def speed(episodes: int, workers: int) -> float:
    clock, first, last = Clock(), 2 * EVERY, INTERVALS * EVERY
    settings = {"eval_every": EVERY, "eval_episodes": episodes, "eval_workers": workers}
    canter.train(
        canter.PPO(),
        "Pendulum-v1",
        steps=last,
        compile=True,
        workers=0,
        progress=False,
        callbacks=[clock],
        **settings,
    )
    return (last - first) / (clock.times[last] - clock.times[first])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    episodes = round(0.5 * 64 / (speed(0, 0) / speed(64, 0) - 1))
    modes = {"off": (0, 0), "in line": (episodes, 0), "background": (episodes, 1)}
    readings = [{name: speed(*mode) for name, mode in modes.items()} for _ in range(repeats)]
    medians = {name: statistics.median(each[name] for each in readings) for name in modes}
    print(f"{episodes} episodes every {EVERY} steps")
    for name, median in medians.items():
        print(f"{name}: {median:,.0f} steps/s, {median / medians['off']:.0%}")


if __name__ == "__main__":
    main()
