"""``canter status``."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live

from canter.cli.flags import flag, parse
from canter.core.errors import UsageError, notice
from canter.status import RunStatus, Survey, table

_FLAGS = {
    **flag("watch", bool, "Keep the table up to date, until Ctrl-C.", False),
    **flag("every", float, "Seconds between looks, with --watch.", 2.0, low=0.1, high=86_400),
    **flag("json", bool, "Print a JSON list; with --watch, one on each line.", False),
    **flag("diagnose_all", bool, "Diagnose every run, however long its logs are.", False),
}


def status_command(arguments: list[str]) -> int:
    usage, closing = "canter status [FOLDER] [flags]", "FOLDER is runs by default."
    line = parse(arguments, usage, (0, 1), {"the table": _FLAGS}, closing)
    given = {name: item.default for name, item in _FLAGS.items()} | line.read(_FLAGS)[0]
    survey = Survey(line.words[0] if line.words else "runs", given["diagnose_all"], given["watch"])
    if given["watch"] and not survey.root.exists():
        notice(f"{survey.root} does not exist yet. Waiting for it.")
    console, runs = Console(markup=False, emoji=False, highlight=False), survey.look()
    if not (runs or given["watch"] or given["json"]):
        raise UsageError(f"there are no runs under {survey.root}. Give a folder that holds some.")

    def show(runs: Sequence[RunStatus]) -> None:
        if given["json"]:
            listed = [dataclasses.asdict(run) for run in runs]
            indent = None if given["watch"] else 2
            print(json.dumps(listed, default=os.fspath, indent=indent), flush=True)
        elif console.is_terminal:
            console.print(Group(*table(runs, console)))
        else:
            print(*table(runs, console), sep="\n", flush=True)

    if not given["watch"]:
        show(runs)
    elif console.is_interactive and not given["json"]:
        show(_watch_on_screen(survey, runs, given["every"], console))
    else:
        _watch_in_a_pipe(survey, runs, given["every"], show)
    return 0


def _watch_on_screen(
    survey: Survey, runs: list[RunStatus], seconds: float, console: Console
) -> list[RunStatus]:
    """Returns what it last saw. A screen of its own is drawn anew when the window is resized."""
    live = Live(console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), live:
        console.show_cursor(True)  # a process that is killed could not bring it back
        while True:
            live.update(Group(*table(runs, console, console.height)), refresh=True)
            time.sleep(seconds)
            runs = survey.look()
    return runs


def _watch_in_a_pipe(
    survey: Survey, runs: list[RunStatus], seconds: float, show: Callable[[list[RunStatus]], None]
) -> None:
    """Shows the runs whenever one has moved."""
    shown = None
    with suppress(KeyboardInterrupt):
        while True:
            if (now := [(run.path, run.state, run.step, run.findings) for run in runs]) != shown:
                shown = now
                show(runs)
            time.sleep(seconds)
            runs = survey.look()
