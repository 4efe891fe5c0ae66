"""Run the C++ compiler, several at once and in the background, and keep what it builds."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from canter.core import toolchain
from canter.core.errors import first_line, notice
from canter.core.pauses import LISTENERS
from canter.engine.native.waiting import wait_for

CACHE_ENTRIES = 2048
"""The least recently used libraries beyond this many are dropped. Each is about 50 kB."""
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLAGS = [
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-trapping-math", "-fwrapv"),
    *(("-march=native", "-mprefer-vector-width=512") if _IS_X86 else ("-mcpu=native",)),
]
if os.name == "nt":
    # Python looks for no DLL on the path, and MinGW's GCC does not align the stack for AVX.
    _FLAGS += ["-static", *["-Wa,-muse-unaligned-vector-move"] * _IS_X86]


class CompilerError(Exception):
    """In one line, why the compiler gave no library."""


def missing_compiler() -> str | None:
    """The C++ compiler's name, if it is not on the path."""
    name = toolchain.compiler_name()
    return None if shutil.which(name) else name


@cache
def instruction_set() -> str:
    """What this processor can run. Libraries are built for exactly that."""
    try:
        lines = Path("/proc/cpuinfo").read_text("utf-8", "replace").splitlines()
    except OSError:
        lines = []
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {capability} {flags or platform.processor()}"


class Library:
    """It comes from the cache, or is being built from the moment that this is made."""

    def __init__(self, source: str, flags: list[str]) -> None:
        self._source, self._flags = source, _FLAGS + flags
        machine = platform.libc_ver(), instruction_set()
        self._key = _digest(repr([source, self._flags, machine, toolchain.compiler()]).encode())
        self._loaded = _from_cache(self._key)
        self._build = None if self._loaded else _Build(source, self._flags)

    def load(self) -> ctypes.CDLL:
        if self._loaded is None:
            for listener in LISTENERS:
                listener.on_compiling()
            try:
                self._loaded = self._finish()
            except CompilerError as error:  # memory may be short, for a moment
                notice(f"compiling again, since {error}")
                self._loaded = self._finish()
        return self._loaded

    def _finish(self) -> ctypes.CDLL:
        build, self._build = self._build, None
        if build is None or build.owner != os.getpid():
            build = _Build(self._source, self._flags)
        try:
            path = build.result()
            try:
                _to_cache(self._key, path)
            except OSError as error:
                notice(
                    f"cannot write the compile cache ({first_line(error)}), so the next run "
                    "compiles again. Set CANTER_CACHE to a writable folder."
                )
            return _from_cache(self._key) or ctypes.CDLL(str(path))
        finally:
            build.end()


class _Build:
    """In a session of its own. Were Ctrl-C to kill it, a run would save a traced update."""

    def __init__(self, source: str, flags: list[str]) -> None:
        self.owner, self._folder = os.getpid(), Path(tempfile.mkdtemp(prefix="canter-"))
        (file := self._folder / "main.cpp").write_text(source, encoding="utf-8")
        command = [toolchain.compiler_name(), str(file), *flags, "-o", str(file.with_suffix(".so"))]
        with (self._folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "TMPDIR": str(self._folder), "TMP": str(self._folder)},
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self.end = weakref.finalize(self, _clean_up, self.owner, self._process, self._folder)

    def result(self) -> Path:
        wait_for(self._process)
        if self._process.returncode or not (self._folder / "main.so").exists():
            output = (self._folder / "output").read_text("utf-8", "replace")
            lines = [line.strip() for line in output.splitlines()]
            errors = [line[line.index("error") :] for line in lines if "error:" in line]
            said = next(filter(None, [*errors, *reversed(lines)]), "it gave no reason")
            raise CompilerError(f"{toolchain.compiler_name()} failed: {said:.200}")
        return self._folder / "main.so"


def _clean_up(owner: int, process: subprocess.Popen[bytes], folder: Path) -> None:
    if owner == os.getpid():
        if process.poll() is None:
            _kill(process)
            process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _kill(compiler: subprocess.Popen[bytes]) -> None:
    """With the programs that it has started."""
    if sys.platform != "win32" and hasattr(os, "killpg"):
        os.killpg(compiler.pid, 9)
        return
    with suppress(psutil.Error):
        driver = psutil.Process(compiler.pid)
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _from_cache(key: str) -> ctypes.CDLL | None:
    """A file's name has its digest, since loading a damaged library would crash the process."""
    for file in toolchain.cache_folder().glob(f"{key}-*.so"):
        with suppress(OSError):
            if file.stem == f"{key}-{_digest(file.read_bytes())}":
                library = ctypes.CDLL(str(file.absolute()))
                with suppress(OSError):
                    os.utime(file)
                return library
    return None


def _to_cache(key: str, library: Path) -> None:
    (folder := toolchain.cache_folder()).mkdir(parents=True, exist_ok=True)
    data = library.read_bytes()
    entry = folder / f"{key}-{_digest(data)}.so"
    with suppress(OSError):
        if entry.read_bytes() == data:  # Windows cannot replace what another process has loaded.
            return
    with tempfile.TemporaryDirectory(dir=folder, prefix=".new-") as scratch:
        (new := Path(scratch) / "library").write_bytes(data)
        new.replace(entry)
    ours = list(folder.glob("-".join(["[0-9a-f]" * 32] * 2) + ".so"))
    if len(ours) > CACHE_ENTRIES:
        with suppress(OSError):  # another process is dropping them
            for old in sorted(ours, key=lambda path: path.stat().st_mtime)[:-CACHE_ENTRIES]:
                old.unlink()
