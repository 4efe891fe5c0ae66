"""Compile a graph: on the CPU into loops and products of our own, on a GPU by Inductor."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from canter.core import toolchain
from canter.core.limits import cores
from canter.engine import internals
from canter.engine.native.executable import Executable, address_of
from canter.engine.native.fusion import fuse
from canter.engine.native.libraries import Library
from canter.engine.native.scheduling import Task, places_of, stages_of, tasks_of
from canter.engine.native.translation import translate
from canter.engine.native.work import Foreign
from canter.engine.trace.program import Program

LOOP_FLAGS = ["-O1", "-ftree-vectorize", "-fopenmp-simd", "-ffp-contract=off"]
# GCC would take a tile's multiply-adds apart, for fear of their latency.
RUNTIME_FLAGS = ["-O2", "-fno-tree-vectorize", "-ffp-contract=fast", "--param=avoid-fma-max-bits=0"]
KERNELS_IN_A_FILE = 24
"""Files compile side by side, but each takes a moment to start."""
MAX_FILES = 8


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def prepare() -> None:
    """Begin to build what every step needs, while the run is put together and warms up."""
    with suppress(OSError):  # the first step will meet the same, and say so
        runtime()


def runtime() -> Library:
    return _runtime(repr(toolchain.compiler()), toolchain.cache_folder())


@lru_cache(maxsize=1)
def _runtime(compiler: str, cache: Path) -> Library:
    return Library(_text("runtime.cpp"), RUNTIME_FLAGS)


def compile_program(program: Program) -> Callable[[], Any]:
    """Compile, or load what was compiled before. Either gives the same bits."""
    if any(x.is_cuda for x in program.inputs):
        compiled = internals.compile_callable(program.as_function(), program.inputs)
        return lambda: compiled(*program.inputs)
    shared, threads = runtime(), torch.get_num_threads()
    stages = stages_of(fuse(translate(program, threads)), threads)
    segments: list[list[Task] | Foreign] = []
    for is_foreign, same in groupby(stages, lambda stage: isinstance(stage[0], Foreign)):
        if is_foreign:
            segments += [work for stage in same for work in stage if isinstance(work, Foreign)]
        else:
            segments.append(tasks_of(list(same), threads))
    tasks = [task for each in segments if isinstance(each, list) for task in each]
    functions = _kernels([*dict.fromkeys(task.function for task in tasks if task.is_kernel)])
    loaded = shared.load()
    functions |= {x.function: address_of(loaded[x.function]) for x in tasks if not x.is_kernel}
    return Executable(segments or [[]], functions, loaded, *places_of(stages), program.inputs)


def _kernels(bodies: Sequence[str]) -> dict[str, int]:
    """The address of the function with each body."""
    count = min(-(-len(bodies) // KERNELS_IN_A_FILE), cores(), MAX_FILES)
    files = [sorted(bodies, key=len)[number::count] for number in range(count)]
    libraries = [Library(_source(file), LOOP_FLAGS) for file in files]
    return {
        body: address_of(library.load()[f"kernel{number}"])
        for file, library in zip(files, libraries, strict=True)
        for number, body in enumerate(file)
    }


def _source(bodies: Sequence[str]) -> str:
    functions = [
        f'extern "C" int kernel{number}(const word* a) {{\n{body}\n}}\n'
        for number, body in enumerate(bodies)
    ]
    return "\n".join([_text("functions.h"), *functions])
