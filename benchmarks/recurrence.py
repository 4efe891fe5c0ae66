"""How quick is recurrent PPO, to compile and to run?

python benchmarks/recurrence.py [compiling] [speed]

Times are CPU time on one thread, with the C++ compiler's.
"""

import os
import sys
import tempfile
from typing import Any

import torch
from peers.equivalents import equivalent
from records import cpu_seconds
from tasks import cartpole_without_velocities as env

import canter

N_ENVS, ROUNDS = 8, 2
SETTINGS = {"n_envs": N_ENVS, "eval_every": 0, "eval_episodes": 0, "workers": 0, "threads": 1}


class Laps:
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_round(self, context: Any) -> None:
        self.times.append(cpu_seconds())


def round_times(ppo: canter.PPO, rounds: int) -> list[float]:
    """From the start, and after each round."""
    laps, began = Laps(), cpu_seconds()
    steps = rounds * ppo.rollout_steps
    canter.train(ppo, env, steps=steps, compile=True, callbacks=[laps], progress=False, **SETTINGS)
    return [began, *laps.times]


def compiling() -> None:
    print("| memory | seconds to the end of the first round, at length 16 | 64 | 256 |")
    print("|---|---:|---:|---:|")
    for memory in ("gru", "lstm", "mingru", "transformer"):
        seconds = []
        for length in (16, 64, 256):
            with tempfile.TemporaryDirectory() as os.environ["CANTER_CACHE"]:
                ppo = canter.PPO(memory=memory, sequence_length=length, batch_size=256)
                began, ended = round_times(ppo, 1)
            seconds.append(f"{ended - began:.1f}")
        print(f"| {memory} | {' | '.join(seconds)} |", flush=True)
    del os.environ["CANTER_CACHE"]


def speed() -> None:
    """The peer's batch is consecutive steps of one env, so ours is one sequence as well."""
    print(
        "| LSTM width | batch | steps a second | sb3-contrib | ratio |\n|---:|---:|---:|---:|---:|"
    )
    for width, batch in ((64, 64), (64, 128), (256, 128)):
        ppo = canter.PPO(memory="lstm", memory_size=width, batch_size=batch, sequence_length=batch)
        times = round_times(ppo, 1 + ROUNDS)
        ours = ROUNDS * ppo.rollout_steps / (times[-1] - times[1])
        # By default it has a second LSTM for its critic, which is twice the work.
        peer = equivalent(ppo, env, N_ENVS, 0, 0, shared_lstm=True, enable_critic_lstm=False)
        peer.learn(ppo.rollout_steps)
        began = cpu_seconds()
        peer.learn(ROUNDS * ppo.rollout_steps, reset_num_timesteps=False)
        theirs = ROUNDS * ppo.rollout_steps / (cpu_seconds() - began)
        print(
            f"| {width} | {batch} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f} |", flush=True
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ["compiling", "speed"]:
        {"compiling": compiling, "speed": speed}[name]()
