"""The Inductor back end and its cache of compiled libraries."""

import hashlib
import json
import os
import platform
import shutil
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from canter.core import toolchain
from canter.core.errors import first_line, notice
from canter.core.stops import STOP_SIGNALS
from canter.core.toolchain import cache_folder
from canter.engine import internals
from canter.engine.native import rewrites, standalone
from canter.engine.trace.program import Program

CACHE_ENTRIES = 512
"""The least recently used libraries beyond this many are dropped. Each is about 1 MB."""
_RECIPE = [Path(str(x.__file__)) for x in (internals, rewrites, standalone)] + standalone.HEADERS


def missing_compiler() -> str | None:
    """The name of the C++ compiler that Inductor would call, if it is not on the path."""
    name = toolchain.compiler_name()
    return None if shutil.which(name) else name


def instruction_set() -> str:
    """What this processor can run. Libraries are built for exactly that."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {capability} {flags or platform.processor()}"


def cache_key(program: Program) -> str:
    parts = [
        program.source,
        [(str(x.dtype), x.shape, x.stride()) for x in program.inputs],
        torch.__version__,
        torch.get_num_threads(),
        sys.implementation.cache_tag,
        platform.libc_ver(),
        instruction_set(),
        toolchain.compiler(),
        toolchain.kernel_variables(),
        [file.read_text(encoding="utf-8") for file in _RECIPE],
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def compile_program(program: Program) -> Callable[[], Any]:
    """Compile, or load what was compiled before. Either gives the same library."""
    if any(x.is_cuda for x in program.inputs):
        compiled = internals.compile_callable(program.as_function(), program.inputs)
        return lambda: compiled(*program.inputs)
    entry = cache_folder() / cache_key(program)
    if (constants := _read(entry)) is None:
        with warnings.catch_warnings(), _signals_held():
            warnings.simplefilter("ignore")  # Inductor's imports trip PyTorch's own deprecations
            with internals.one_at_a_time(entry.name):
                if (constants := _read(entry)) is None:  # or another process has just built it
                    return _build(program, entry)
    return _load(entry / _library_name(entry), program.inputs + constants)


def cause(error: Exception) -> str:
    """Why compiling failed, in one line. Of a compiler's output, that is its first error."""
    if not hasattr(error, "output"):
        return first_line(error)
    lines = [line.strip() for line in str(error.output).splitlines()]
    errors = [line[line.index("error") :] for line in lines if "error:" in line]
    said = next(filter(None, [*errors, *reversed(lines)]), "it gave no reason")
    return f"{toolchain.compiler_name()} failed: {said:.200}"


def _build(program: Program, entry: Path) -> Callable[[], Any]:
    """The graph alone says which kind of library it gets. The other kind has other bits."""
    wrapper = internals.generate_wrapper(program.as_function(), program.inputs, rewrites.REWRITES)
    source = standalone.source(wrapper, program.inputs)

    def attempt() -> Callable[[], Any]:
        with internals.building():
            library = internals.build_source(source) if source else internals.build_wrapper(wrapper)
            run = _load(library, program.inputs + wrapper.constants)
            try:
                _write(entry, library, wrapper.constants)
            except OSError as error:
                notice(
                    f"cannot write the compile cache ({first_line(error)}), so the next run "
                    "compiles again. Set CANTER_CACHE to a writable folder."
                )
        return run

    try:
        return attempt()
    except (RuntimeError, OSError, ImportError) as error:  # memory may be short, for a moment
        notice(f"compiling again, since {cause(error)}")
    return attempt()


def _load(library: Path, inputs: list[Tensor]) -> Callable[[], Any]:
    return standalone.bind(library, inputs) or internals.load_wrapper(library, inputs)


@contextmanager
def _signals_held() -> Iterator[None]:
    """The compiler inherits the mask. Were Ctrl-C to kill it, a run would save a traced update."""
    if os.name != "posix":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _library_name(entry: Path) -> str:
    return f"{entry.name}{'.pyd' if sys.platform == 'win32' else '.so'}"


def _digests(folder: Path, entry: Path) -> list[str]:
    files = (folder / _library_name(entry), folder / "constants.safetensors")
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def _read(entry: Path) -> list[Tensor] | None:
    """The entry's constants, if it is whole. Loading a damaged library would crash the process."""
    try:
        index = json.loads((entry / "index.json").read_text())
        if index["digests"] != _digests(entry, entry):
            return None
        stored = safetensors.torch.load_file(entry / "constants.safetensors")
        values = [stored[str(number)] for number in range(len(stored))]
        constants = [
            torch.empty_strided(value.shape, strides, dtype=value.dtype).copy_(value)
            for value, strides in zip(values, index["strides"], strict=True)
        ]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if os.access(entry, os.W_OK):
        os.utime(entry)
    return constants


def _write(entry: Path, library: Path, constants: list[Tensor]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".new-") as scratch:
        folder = Path(scratch) / "entry"
        folder.mkdir()
        shutil.copyfile(library, folder / _library_name(entry))
        tensors = {str(number): x.contiguous().clone() for number, x in enumerate(constants)}
        (folder / "constants.safetensors").write_bytes(safetensors.torch.save(tensors))
        index = {"digests": _digests(folder, entry), "strides": [x.stride() for x in constants]}
        (folder / "index.json").write_text(json.dumps(index))
        if _read(entry) is None:
            shutil.rmtree(entry, ignore_errors=True)
            try:
                folder.rename(entry)
            except OSError:
                if _read(entry) is None:  # otherwise another process has just written it
                    raise
    ours = [index.parent for index in entry.parent.glob("[0-9a-f]" * 32 + "/index.json")]
    for old in sorted(ours, key=lambda path: path.stat().st_mtime)[:-CACHE_ENTRIES]:
        shutil.rmtree(old, ignore_errors=True)
