import gc
import logging
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from canter.engine.native.executable import Executable

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Hundreds of child processes import the same modules, and none needs NumPy's threads.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell ignores Ctrl-C for what it starts in the background, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # as the command does: PyTorch's imports are a million objects to scan


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def notices():
    """The lines that Canter says, as a list that fills as it says them."""
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("canter").addHandler(handler)
    yield said
    logging.getLogger("canter").removeHandler(handler)


@pytest.fixture
def libraries(monkeypatch):
    """For each step that is compiled for the CPU, the operators that it leaves to PyTorch."""
    found, make = [], Executable.__init__

    def spy(executable, *arguments):
        make(executable, *arguments)
        found.append(executable.foreign)

    monkeypatch.setattr(Executable, "__init__", spy)
    return found
