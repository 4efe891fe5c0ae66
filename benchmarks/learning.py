"""Do the presets that have no published score learn? Prints scores over 100 episodes.

python benchmarks/learning.py [--only dqn:Taxi-v4 ...] [--seeds 0 1 2]
"""

import argparse
import sys

import canter

TASKS = [
    # algorithm, env, steps, the least that each seed must score
    ("reinforce", "CartPole-v1", 300_000, 475),
    ("dqn", "Taxi-v4", 100_000, 7),
    ("ppo", "MinAtar/Breakout-v1", 300_000, 3),
]


def random_score(env: str, seed: int = 0) -> float:
    with canter.make_envs(env, 8, seed=seed, workers=0) as envs:
        policy = canter.PPO().build(envs.spec).policy
        return canter.Collector(policy, envs).collect(episodes=100, random=True).mean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="ALGORITHM:ENV")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    print("| algorithm | env | steps | random | score of each seed | target |")
    print("|---|---|---|---|---|---|")
    missed = False
    for algorithm, env, steps, target in TASKS:
        if arguments.only and f"{algorithm}:{env}" not in arguments.only:
            continue
        settings = {"steps": steps, "eval_every": 0, "eval_episodes": 100, "progress": False}
        scores = [
            canter.train(algorithm, env, seed=seed, workers=0, **settings).score.mean
            for seed in arguments.seeds
        ]
        missed |= min(scores) < target
        shown = ", ".join(f"{score:.1f}" for score in scores)
        row = [algorithm, env, f"{steps:,}", f"{random_score(env):.1f}", shown, target]
        print("|", " | ".join(map(str, row)), "|", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
