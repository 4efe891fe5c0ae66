"""The runs that `diagnosis.py` judges, as the arguments of `canter train`.

They were fixed before any rule was tuned. The first has the seed 100, the next 101, and so on.
"""

CARTPOLE, PENDULUM, ACROBOT = (f"canter/{x}-v1" for x in ("CartPole", "Pendulum", "Acrobot"))
OWN = "diagnosis_tasks:"
SMALL = "--hidden 64,64 --batch-size 128"

PLANTED = [  # the topic of the true cause, and the run
    ("high lr", f"ppo {CARTPOLE} --steps 50k --lr 0.05"),
    ("high lr", f"sac {PENDULUM} --steps 8k --batch-size 128 --lr 0.3"),
    ("high lr", f"dqn {CARTPOLE} --lr 0.2"),
    ("low lr", f"ppo {ACROBOT} --steps 60k --lr 1e-6"),
    ("low lr", f"td3 {PENDULUM} --steps 8k --batch-size 128 --lr 2e-6"),
    ("low lr", f"a2c {CARTPOLE} --lr 2e-6"),
    (
        "no reward",
        "dqn canter/MountainCar-v0 --steps 40k --n-envs 8 --updates-per-step 0.125 " + SMALL,
    ),
    ("no reward", f"ppo {OWN}Lane --steps 30k"),
    ("entropy", f"ppo {PENDULUM} --log-std -5"),
    ("entropy", f"sac {PENDULUM} --steps 8k --batch-size 128 --entropy-coef 100"),
    ("critic", f"ppo {PENDULUM} --critic-lr 1e-8"),
    ("critic", f"ddpg {PENDULUM} --gamma 1 --tau 1"),
    ("saturation", f"ddpg {OWN}RawPendulum --steps 8k --lr 1e-3 --no-normalize-obs {SMALL}"),
    ("dead units", f"ppo {OWN}RawCartPole --steps 40k --no-normalize-obs"),
    ("greedy", f"ppo {OWN}Corridor --steps 30k"),
    ("random", f"pqn {OWN}Blind --steps 40k --hidden 64,64"),
    ("improving", f"ppo {PENDULUM} --steps 20k"),
    ("improving", f"sac {PENDULUM} --steps 2400"),
]

HEALTHY = [  # presets at their own budgets, and defaults on envs that have no preset
    *(f"{name} {CARTPOLE}" for name in ("ppo", "a2c", "trpo", "reinforce", "pqn", "dqn")),
    *(f"{name} {CARTPOLE}" for name in ("rainbow", "qrdqn", "discretesac", "ppo", "dqn")),
    *(f"{name} {PENDULUM}" for name in ("ppo", "sac", "td3", "ddpg", "tqc", "crossq", "ppo")),
    *(f"{name} canter/MountainCarContinuous-v0" for name in ("ppo", "sac", "td3")),
    "ppo canter/MountainCar-v0",
    f"ppo {ACROBOT} --steps 100k",
    f"a2c {ACROBOT} --steps 200k",
    f"pqn {ACROBOT} --steps 200k --hidden 64,64",
    f"dqn {ACROBOT} --steps 60k --n-envs 8 --updates-per-step 0.25 --n-step 3 {SMALL}",
    f"ppo {OWN}OwnCartPole --steps 100k",
    f"trpo {OWN}OwnCartPole --steps 100k",
    f"ppo {OWN}Boat --steps 150k",
    f"trpo {OWN}Boat --steps 150k",
    f"sac {OWN}Boat --steps 10k --lr 1e-3 {SMALL}",
    f"td3 {OWN}Boat --steps 10k --lr 1e-3 {SMALL}",
    f"ppo {OWN}Cue --steps 100k",
    f"dqn {OWN}Cue --steps 20k --gamma 0.5 --updates-per-step 0.25 {SMALL}",
    f"a2c {OWN}Cue --steps 200k",
    f"ppo {OWN}RawCartPole --steps 100k",
]
