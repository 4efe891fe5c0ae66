"""What the processes of one run agree on before any of them has loaded PyTorch."""

import os

WORKER_TIMEOUT = 300.0
"""The default for how many seconds one of them may hang."""
_program_began: float | None = None


def program_began() -> float:
    """When the user's program was started, which for a sweep's run is the sweep's process."""
    import psutil

    return _program_began or psutil.Process().create_time()


def belong_to(began: float) -> None:
    """Take on another process's ``program_began``."""
    global _program_began
    _program_began = began


def has_other_ranks() -> bool:
    """Whether torchrun started this process as one of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
