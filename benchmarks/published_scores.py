"""Scores that others have published, by algorithm and by the version of the env that we run."""

TIANSHOU_PPO = {"HalfCheetah-v5": 5784, "Hopper-v5": 2609, "Walker2d-v5": 3589, "Ant-v5": 3258}
"""Tianshou's examples/mujoco/README.md: the peak within 1M steps of 10 seeds' mean, v3 tasks."""

CLEANRL_PPO = {"HalfCheetah-v5": 1443, "Hopper-v5": 2383, "Walker2d-v5": 2288}
"""CleanRL's docs/benchmark: the training return at 1M steps, 3 seeds, v4 tasks."""

ZOO = {
    ("ppo", "CartPole-v1"): (500, 100_000),
    ("dqn", "CartPole-v1"): (500, 50_000),
    ("ppo", "Acrobot-v1"): (-73.5, 1_000_000),
    ("dqn", "Acrobot-v1"): (-76.6, 100_000),
    ("ppo", "MountainCar-v0"): (-110, 1_000_000),
    ("dqn", "MountainCar-v0"): (-101, 120_000),
    ("ppo", "LunarLander-v3"): (242, 1_000_000),
    ("dqn", "LunarLander-v3"): (154, 100_000),
    ("ppo", "Pendulum-v1"): (-172, 100_000),
    ("sac", "Pendulum-v1"): (-157, 20_000),
    ("td3", "Pendulum-v1"): (-152, 20_000),
    ("ppo", "MountainCarContinuous-v0"): (88, 20_000),
    ("sac", "MountainCarContinuous-v0"): (95, 50_000),
    ("td3", "MountainCarContinuous-v0"): (93.5, 300_000),
    ("sac", "BipedalWalker-v3"): (298, 500_000),
}
"""RL Baselines3 Zoo's benchmark.md: one run's score and steps. Its LunarLander is v2."""

CONTROL_SUITE = {
    "dm_control/cartpole-swingup-v0": (869, 835),
    "dm_control/cheetah-run-v0": (722, 310),
    "dm_control/walker-walk-v0": (955, 708),
    "dm_control/finger-spin-v0": (637, 762),
    "dm_control/reacher-hard-v0": (936, 161),
    "dm_control/quadruped-walk-v0": (609, 55),
}
"""After 100,000 simulator steps: XQC by its authors, and SAC by TD-MPC2's."""

LOCOMOTION = {"Hopper-v4": (2828, 1104), "Walker2d-v4": (3612, 690), "Ant-v4": (3018, 747)}
"""XQC and SAC after 100,000 steps."""

MINATAR_DQN = {
    "MinAtar/Asterix-v1": 17,
    "MinAtar/Breakout-v1": 10,
    "MinAtar/Freeway-v1": 50,
    "MinAtar/Seaquest-v1": 20,
    "MinAtar/SpaceInvaders-v1": 45,
}
"""After 5,000,000 steps, read from the plot in Young and Tian, 2019."""
