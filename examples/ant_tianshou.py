"""PPO on Ant-v4 with the recipe of Tianshou's MuJoCo benchmark.

python examples/ant_tianshou.py [--steps 1000000] [--seed 0] [--out runs/ant]
"""

import argparse

import canter

RECIPE = canter.PPO(
    hidden=(64, 64),
    activation="tanh",
    log_std=-0.5,
    action_bound="clip",
    # Tianshou trains for 3M steps, and its figures for 1M are read on the way.
    lr=canter.Linear(3e-4, 0, steps=3_000_000),
    rollout_steps=2048,
    epochs=10,
    batch_size=64,
    gamma=0.99,
    gae_lambda=0.95,
    clip=0.2,
    value_coef=0.25,
    entropy_coef=0.0,
    max_grad_norm=0.5,
    normalize_obs=True,
    normalize_reward=True,  # Tianshou scales the value targets alone, by the same deviation
    recompute_advantage=True,
    normalize_advantage=False,
    advantage_floor=0,
)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eval-episodes", type=int, default=10)
    parser.add_argument("--out", help="a folder for the run")
    run = canter.train(RECIPE, "Ant-v4", n_envs=64, **vars(parser.parse_args(argv)))
    if run.score is not None:
        print(f"best checkpoint {run.best_score.mean:.0f}, final {run.score.mean:.0f}")
    return run


if __name__ == "__main__":
    main()
