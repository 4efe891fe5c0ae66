"""The ``canter`` command. Exit status: 0 done, 1 failed, 2 wrong usage, 128 + a signal."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from canter import __version__
from canter.cli.output import spell_out_the_unprintable
from canter.core.errors import CanterError, UsageError, unknown

# Each command's module is imported when it is asked for, so that --help loads no PyTorch.
COMMANDS = {
    "train": ("training", "train an agent: canter train auto Pendulum-v1"),
    "resume": ("training", "go on with a run: canter resume runs/a"),
    "status": ("status", "show all the runs under a folder: canter status runs --watch"),
    "diagnose": ("diagnosing", "say why a run does not learn: canter diagnose runs/a"),
    "eval": ("policies", "score a policy: canter eval runs/a"),
    "play": ("policies", "watch a policy, or write a video: canter play runs/a --video a.gif"),
    "arena": ("policies", "play policies against each other: canter arena runs/a runs/b random"),
    "export": (
        "exporting",
        "write a policy as ONNX, torch.export or C: canter export runs/a a.onnx",
    ),
    "record": ("policies", "play a policy into a dataset: canter record runs/a data/"),
    "envs": ("envs", "list the envs that Canter ships, which compile with the policy"),
    "check": ("envs", "look an env over before training: canter check my_pkg:make_env"),
    "sweep": ("studies", "train many seeds: canter sweep ppo,dqn CartPole-v1 --out runs/s"),
    "tune": ("studies", "search for good options: canter tune ppo CartPole-v1 --out runs/t"),
    "report": ("studies", "compare runs, with confidence intervals: canter report runs/s"),
}


def run() -> int:
    """``main`` for a process of its own, where the garbage collector is ours to tune."""
    # Importing PyTorch makes a million objects that never die. Scanning them takes a second.
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    spell_out_the_unprintable()
    try:
        return _dispatch(arguments)
    except CanterError as error:
        if os.environ.get("CANTER_TRACEBACK"):
            raise
        print(f"canter: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("canter: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # whoever read our output has gone
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0] if arguments else "--help"
    if command == "--version":
        print(f"canter {__version__}")
        return 0
    if command in ("-h", "--help", "help"):
        print("usage: canter COMMAND ...\n\nDeep reinforcement learning in plain PyTorch.\n")
        for name, (_, summary) in COMMANDS.items():
            print(f"  {name:10}{summary}")
        print("\ncanter COMMAND --help lists a command's flags.")
        return 0 if arguments else 2
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)

    from canter.cli.flags import HelpShown

    module = importlib.import_module(f"canter.cli.{COMMANDS[command][0]}")
    try:
        return getattr(module, f"{command}_command")(arguments[1:])
    except HelpShown:
        return 0
