"""How often the 95% interval of a difference from a baseline holds the true value.

python benchmarks/difference_coverage.py
"""

import time

import numpy as np

from canter.analysis.statistics import estimate_difference

EXPERIMENTS = 1000
DESIGNS = [(1, 10), (3, 10), (3, 100), (10, 10), (10, 100)]
"""Training seeds and episodes."""


def differences(shape: str, rng: np.random.Generator, seeds: int, episodes: int) -> np.ndarray:
    """[seeds, episodes], whose true mean is 0. One seed is one policy, which has no luck."""
    by_seed, by_episode = rng.normal(size=(seeds, 1)), rng.normal(size=episodes)
    if shape == "skewed episodes":
        by_episode = (np.exp(by_episode) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))
    if shape == "failing seeds":
        by_seed = (0.3 - (rng.random((seeds, 1)) < 0.3)) / np.sqrt(0.3 * 0.7)
    by_seed *= seeds > 1
    ours = by_seed + by_episode + rng.normal(size=(seeds, episodes))
    if shape == "success or not":
        return (ours > 0).astype(float) - (by_episode + rng.normal(size=episodes) > 0)
    return ours


def main() -> None:
    shapes = ("normal", "skewed episodes", "failing seeds", "success or not")
    rng = np.random.default_rng(100)
    print(f"| seeds | episodes | {' | '.join(shapes)} |\n{'|---' * (2 + len(shapes))}|")
    for seeds, episodes in DESIGNS:
        cells = []
        for shape in shapes:
            tables = (differences(shape, rng, seeds, episodes) for _ in range(EXPERIMENTS))
            ends = [estimate_difference(table)[1:] for table in tables]
            cells.append(f"{np.mean([low <= 0 <= high for low, high in ends]):.0%}")
        print(f"| {seeds} | {episodes} | {' | '.join(cells)} |", flush=True)
    print(f"{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
