"""What is trained for the tables of docs/memory.md and docs/entities.md."""

from collections.abc import Iterator
from dataclasses import replace

from published_cells import ONCE, THREE, Cell, ours

import canter
from canter import Linear

KINDS = ("gru", "lstm", "mingru", "transformer")


def pendulum() -> Iterator[Cell]:
    env, settings = "tasks:pendulum_without_velocity", {"steps": 50_000, **ONCE}
    for name, plain in ("sac", canter.SAC(lr=1e-3)), ("td3", canter.TD3()):
        plain = replace(plain, hidden=(64, 64))
        recurrent = replace(plain, memory="gru", memory_size=32)
        yield Cell(f"{name}-gru", recurrent, env, THREE, settings, ours)
        yield Cell(name, plain, env, THREE, settings, ours)


def popgym() -> Iterator[Cell]:
    ppo = canter.PPO(batch_size=256, epochs=4, lr=Linear(1e-3, 0))
    for task, gamma in ("RepeatPreviousEasy", 0.9), ("PositionOnlyCartPoleHard", 0.99):
        env, settings = f"popgym:popgym-{task}-v0", {"steps": 400_000, **ONCE}
        for kind in (*KINDS, None):
            window = {"memory_window": 8} if kind == "transformer" else {}
            options = replace(ppo, gamma=gamma, memory=kind, **window)
            yield Cell(kind or "no-memory", options, env, THREE, settings, ours)


def cue() -> Iterator[Cell]:
    pqn = canter.PQN(rollout_steps=4096, batch_size=1024, gamma=0.999)
    for kind in ("gru", "lstm", "mingru", None):
        memory = {"memory": kind, "memory_size": 32, "sequence_length": 512} if kind else {}
        settings = {"steps": 2_000_000, **ONCE}
        yield Cell(
            kind or "no-memory", replace(pqn, **memory), "tasks:LateQuestion", THREE, settings, ours
        )
