"""Flash, RAM and instructions of exported C on a Cortex-M4, and how far it is from ``act``.

    python benchmarks/microcontroller.py [--policies "SAC, Pendulum" ...] [--seed 100]

Each policy is trained briefly with its defaults, exported, and given the observations of two of
its own episodes, on this machine and on QEMU's mps2-an386. Flash and static RAM are those of the
export linked alone at -O2, with all that it needs of newlib-nano and libgcc. The stack is the
deepest that a step wrote. QEMU counts instructions, not cycles. It needs Debian's
gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, and the mujoco extra.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gymnasium as gym

import canter

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from c_programs import SOFT_DOUBLE, Program, episodes, largest_gap

POLICIES = {
    "PPO, CartPole": (canter.PPO(), "CartPole-v1", 30_000),
    "PPO, Pendulum": (canter.PPO(), "Pendulum-v1", 100_000),
    "SAC, Pendulum": (canter.SAC(), "Pendulum-v1", 8000),
    "PPO, Ant": (canter.PPO(hidden=(128, 128, 128), activation="elu"), "Ant-v5", 30_000),
    "PPO with a GRU, Pendulum": (canter.PPO(memory="gru"), "Pendulum-v1", 30_000),
    "PPO with a transformer, Pendulum": (canter.PPO(memory="transformer"), "Pendulum-v1", 30_000),
}
COLUMNS = (
    *("policy", "weights", "flash", "static RAM", "stack", "instructions a step"),
    *("from `act`, here", "on the Cortex-M4"),
)


def measure(name: str, seed: int) -> list[str]:
    options, env, count = POLICIES[name]
    settings = {"steps": count, "seed": seed, "eval_episodes": 0, "threads": 1, "progress": False}
    policy = canter.train(options, env, **settings).policy
    steps, wanted = episodes(policy, gym.make(env), most=1000)
    with tempfile.TemporaryDirectory() as folder:
        policy.export(source := Path(folder, "arm.c"))
        gaps = [largest_gap(Program(source).play(steps), wanted)]
        gaps.append(largest_gap((board := Program(source, on_board=True)).play(steps), wanted))
        flash, ram, symbols = board.linked_alone()
    if doubles := [*filter(SOFT_DOUBLE.fullmatch, symbols)]:
        raise SystemExit(f"{name} links routines for double: {', '.join(doubles)}")
    weights = sum(weight.numel() for weight in policy.parameters())
    counts = weights, flash, ram, board.stack_bytes, round(board.instructions, -2)
    return [name, *(f"{x:,}" for x in counts), *(f"{x:.1e}" if x else "0" for x in gaps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for name in arguments.policies:
        print(f"| {' | '.join(measure(name, arguments.seed))} |", flush=True)


if __name__ == "__main__":
    main()
