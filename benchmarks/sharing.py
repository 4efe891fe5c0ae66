"""How much of its speed does a default run keep beside others on the same cores?

python benchmarks/sharing.py [--only sac dqn-pong] [--runs 2 4] [--seconds 4] [--rounds 3]

Each run is a process that imports PyTorch first and leaves ``threads`` alone. Once all have
compiled, some of them run for a turn while the rest wait, so a drift in the machine's speed falls
on all alike. "Always spinning" is PyTorch's own behaviour. Pong needs the ``atari`` extra.
"""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

import canter
from canter.core.limits import cores
from canter.engine import spinning

BRIEF = {"random_steps": 200, "learning_starts": 200, "buffer_size": 20_000}
WORKLOADS = {"sac": ("sac", "Pendulum-v1", False), "dqn-pong": ("dqn", "ALE/Pong-v5", True)}
WARM_UP = 300
LEAD = 1.5
"""Seconds at the start of a turn that are not timed, while the runs notice each other."""


class Turns:
    """A callback that waits for a turn, trains through it, and answers with its steps a second."""

    def __init__(self, line: Connection) -> None:
        self.line, self.turn = line, None

    def on_round(self, context: Any) -> None:
        if context.step < WARM_UP:
            return
        if self.turn:
            began, step, seconds = self.turn
            spent = time.perf_counter() - began
            if spent < (LEAD if step is None else seconds):
                return
            if step is None:
                self.turn = time.perf_counter(), context.step, seconds
                return
            self.line.send((context.step - step) / spent)
        else:
            self.line.send(f"{torch.get_num_threads()} threads, {context.learner.engine.backend}")
        seconds, window = self.line.recv()
        spinning.WINDOW = window
        spinning.SPINNING.resume()
        self.turn = time.perf_counter(), None, seconds
        if not seconds:
            context.stop()


def train(workload: str, compile: str, line: Connection) -> None:
    name, env, tuned = WORKLOADS[workload]
    algorithm = canter.preset(name, env if tuned else None, **BRIEF)
    quiet = {"eval_every": 0, "eval_episodes": 0, "progress": False, "device": "cpu"}
    canter.train(algorithm, env, steps=10**6, compile=compile, callbacks=[Turns(line)], **quiet)


def measure(workload: str, arguments: argparse.Namespace) -> None:
    context, lines, processes = multiprocessing.get_context("spawn"), [], []
    for _ in range(max(arguments.runs)):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(workload, arguments.compile, theirs)))
        processes[-1].start()
        theirs.close()
        lines.append(ours)
        setup = ours.recv()

    def turn(count: int, window: float) -> float:
        for line in lines[:count]:
            line.send((arguments.seconds, window))
        return min([line.recv() for line in lines[:count]])

    modes = {"default": spinning.WINDOW, "always spinning": float("inf")}
    turns = [(count, mode) for count in (1, *arguments.runs) for mode in modes]
    readings = [{x: turn(x[0], modes[x[1]]) for x in turns} for _ in range(arguments.rounds)]
    for line, process in zip(lines, processes, strict=True):
        line.send((0, spinning.WINDOW))
        process.join()
    print(f"{workload}, {setup}, on {cores()} cores. The slowest run, against one alone:")
    for count, mode in turns:
        speed = statistics.median(each[count, mode] for each in readings)
        alone = (1, "always spinning" if count == 1 else mode)
        share = statistics.median(each[count, mode] / each[alone] for each in readings)
        print(f"  {count} at once, {mode:16}{speed:8.1f} steps/s {share:6.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", choices=["auto", "traced"], default="auto")
    arguments = parser.parse_args()
    for workload in arguments.only:
        measure(workload, arguments)


if __name__ == "__main__":
    main()
