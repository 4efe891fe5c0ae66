"""Timing whole commands, with compile caches of their own."""

import os
import subprocess
import sys
import time
from pathlib import Path

CACHES = ("CANTER_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


def timed(command: list[str], folder: Path) -> tuple[float, str]:
    """The seconds that a command takes in ``folder``, where its caches are, and what it printed."""
    env = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    for name in CACHES:
        (folder / name).mkdir(parents=True, exist_ok=True)
        env[name] = str(folder / name)
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{done.stderr}\n{' '.join(command)} failed.")
    for line in done.stderr.splitlines():
        if line.startswith("canter:"):
            print(line, file=sys.stderr)
    return seconds, done.stdout
