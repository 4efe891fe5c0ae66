"""A greedy policy as a file that runs without Canter."""

import copy
import io
import logging
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from canter import storage
from canter.core.errors import CanterError, DivergedError, UsageError, first_line, notice
from canter.engine.randomness import seeded
from canter.engine.trace.recording import UntraceableError
from canter.nets.layers import evaluating
from canter.policies.export.c.text import MARK
from canter.policies.export.checks import check, examples
from canter.policies.export.formats import FORMATS, Export
from canter.policies.export.graph import Exportable, Graph, Signature
from canter.policies.export.precision import too_fine_for_float32
from canter.storage.files import temporary_in, writing


def export_policy(policy: Exportable, path: str | os.PathLike[str]) -> Export:
    """Write ``path``, only once those very bytes have been run and give the policy's actions."""
    assert isinstance(policy, torch.nn.Module)
    path = Path(path)
    if path.suffix.lower() not in FORMATS:
        raise UsageError(
            f"cannot tell which format {path} should have. End its name in .onnx, or in .pt2 for "
            "torch.export, or in .c for C."
        )
    if not all(weight.isfinite().all() for weight in policy.parameters()):
        raise DivergedError("the policy has weights that are not finite. Export an earlier one.")
    make, keeps_float64, remedy = FORMATS[path.suffix.lower()]
    signature = Signature(policy.spec, policy.state_size, policy.sees_reward)
    rng, temporary = np.random.default_rng(0), TemporaryDirectory(prefix="canter-")
    with temporary, _quiet(), seeded(0, policy.device), evaluating(policy), torch.no_grad():
        try:
            graph = Graph(policy, signature, keeps_float64)
            example = examples(policy, signature, 2, rng)[0]
            export = make(graph, example, path, Path(temporary.name))
            # A GPU rounds more coarsely than the check allows, so there a copy stands in.
            live = policy if policy.device.type == "cpu" else copy.deepcopy(policy).cpu()
            difference = check(export.run, live, signature, rng, keeps_float64)
        except CanterError:
            raise
        except Exception as error:
            why = error if isinstance(error, UntraceableError) else first_line(_cause(error))
            raise UsageError(f"cannot export the policy to {path} ({why}). {remedy}") from error
    if difference:
        raise CanterError(f"{path} was not written, since the export {difference}. {remedy}")
    _spare_the_users_own(export.files.keys() - {path})
    _write_together(export.files)
    if not keeps_float64:
        _say_what_float32_loses(policy)
    return export


def _spare_the_users_own(beside: Iterable[Path]) -> None:
    """Of the files that the user has not named, such as a header."""
    for path in filter(Path.is_file, beside):
        with writing(path), open(path, "rb") as file:
            start = file.read(400)
        if start and MARK.encode() not in start:
            raise UsageError(
                f"{path} was not {MARK}, and the export would replace it. Choose another name."
            )


def _write_together(files: Mapping[Path, bytes]) -> None:
    """If one cannot be written, those before it are put back as they were."""
    (path, data), *others = files.items()
    if not others:
        return storage.write_bytes(path, data)
    kept, was_there = temporary_in(path.parent), os.path.lexists(path)
    try:
        with writing(path):
            if was_there:
                shutil.copy2(path, kept, follow_symlinks=False)
        storage.write_bytes(path, data)
        try:
            _write_together(dict(others))
        except BaseException:
            with writing(path):
                os.replace(kept, path) if was_there else path.unlink()
            raise
    finally:
        with suppress(OSError):
            kept.unlink()


def _say_what_float32_loses(policy: Exportable) -> None:
    for path, gap in too_fine_for_float32(policy.prepare):
        name = f"the observation's {path!r}" if path else "the observation"
        notice(
            f"{name} has a number so far from 0 that floats there lie up to {gap:.2g} of its "
            "deviation apart. Given floats, the policy sees it that coarsely, in C as in Python. "
            "Subtract its offset in the env, and train again."
        )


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
