"""What the processes of one run agree on before any of them has loaded PyTorch."""

import os

WORKER_TIMEOUT = 300.0
"""The default for how many seconds one of them may hang."""


def has_other_ranks() -> bool:
    """Whether torchrun started this process as one of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
