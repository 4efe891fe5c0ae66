"""A greedy policy as one file that runs without Canter."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import cast

import numpy as np
import torch

from canter import storage
from canter.core.errors import CanterError, DivergedError, UsageError, first_line
from canter.engine.randomness import seeded
from canter.nets.layers import evaluating
from canter.policies.export.checks import check, examples
from canter.policies.export.formats import FORMATS
from canter.policies.export.graph import Exportable, Graph, Signature

REMEDY = (
    "In eval mode, your own networks must be tensor operations for any batch size, with no "
    "randomness, state, NumPy or Python branch on a tensor's value, and with x.shape[0] for len(x)."
)


def export_policy(policy: Exportable, path: str | os.PathLike[str]) -> Signature:
    """Write ``path``, only once those very bytes have been run and give the policy's actions."""
    assert isinstance(policy, torch.nn.Module)
    path = Path(path)
    if path.suffix.lower() not in FORMATS:
        raise UsageError(
            f"cannot tell which format {path} should have. End its name in .onnx, or in .pt2 for "
            "torch.export."
        )
    if not all(weight.isfinite().all() for weight in policy.parameters()):
        raise DivergedError("the policy has weights that are not finite. Export an earlier one.")
    signature = Signature(policy.spec, policy.state_size, policy.sees_reward)
    rng = np.random.default_rng(0)
    with _quiet(), seeded(0, policy.device), evaluating(policy), torch.no_grad():
        try:
            graph = Graph(policy, signature)
            data, run = FORMATS[path.suffix.lower()](graph, examples(policy, signature, 2, rng)[0])
            # A GPU rounds more coarsely than the check allows, so there a copy stands in.
            live = policy if policy.device.type == "cpu" else cast(Exportable, graph.policy)
            difference = check(run, live, signature, rng)
        except CanterError:
            raise
        except Exception as error:
            raise UsageError(
                f"cannot export the policy to {path} ({first_line(_cause(error))}). {REMEDY}"
            ) from error
    if difference:
        raise CanterError(f"{path} was not written, since the export {difference}. {REMEDY}")
    storage.write_bytes(path, data)
    return signature


def _cause(error: BaseException) -> BaseException:
    """The ONNX exporter wraps what went wrong in several pages of general advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn, log and print whole graphs, none of which a user can act on."""
    disabled, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(sink), redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
