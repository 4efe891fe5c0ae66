"""How often a report's 95% intervals hold the true value, measured by simulation.

python benchmarks/interval_coverage.py [--trials 2000] [--resamples 1000]
"""

import argparse
from collections.abc import Callable

import numpy as np

from canter.analysis.statistics import Floats, estimate_improvement, estimate_iqm, iqm

Sampler = Callable[[np.random.Generator, int], Floats]

SHAPES: dict[str, Sampler] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(size=n),
    # Three runs in ten fail to learn.
    "bimodal": lambda rng, n: 3.0 * (rng.random(n) > 0.3) + rng.normal(scale=0.3, size=n),
}
SEEDS = (2, 3, 5, 10, 20)


def draw(shape: Sampler, rng: np.random.Generator, envs: int, seeds: int) -> list[Floats]:
    """One experiment. Its envs differ in difficulty, and their scores overlap."""
    return [shape(rng, seeds) + 0.5 * env for env in range(envs)]


def coverage(shape: Sampler, envs: int, seeds: int, trials: int, resamples: int) -> float:
    """The share of experiments whose interval holds the population's interquartile mean."""
    rng = np.random.default_rng([0, envs, seeds])
    truth, hits = float(iqm(draw(shape, rng, envs, 500_000))), 0
    for trial in range(trials):
        _, low, high = estimate_iqm(draw(shape, rng, envs, seeds), resamples, trial)
        assert low is not None and high is not None
        hits += low <= truth <= high
    return hits / trials


def false_alarms(envs: int, seeds: int, trials: int, resamples: int) -> float:
    """How often the probability of improvement's interval leaves out 0.5 for two equal groups.

    It depends on ranks alone, so one continuous distribution stands for all of them.
    """
    rng, alarms = np.random.default_rng([1, envs, seeds]), 0
    for trial in range(trials):
        ours, theirs = (draw(SHAPES["normal"], rng, envs, seeds) for _ in range(2))
        _, low, high = estimate_improvement(ours, theirs, resamples, trial)
        assert low is not None and high is not None
        alarms += not low - 1e-9 <= 0.5 <= high + 1e-9
    return alarms / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--resamples", type=int, default=1000)
    options = parser.parse_args()
    print(f"| envs | seeds | {' | '.join(SHAPES)} | false alarms |")
    print("|---" * (len(SHAPES) + 3) + "|")
    for envs in (1, 3):
        for seeds in SEEDS:
            sizes = (envs, seeds, options.trials, options.resamples)
            shares = [*(coverage(shape, *sizes) for shape in SHAPES.values()), false_alarms(*sizes)]
            print(f"| {envs} | {seeds} | {' | '.join(f'{s:.0%}' for s in shares)} |", flush=True)


if __name__ == "__main__":
    main()
