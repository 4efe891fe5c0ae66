"""The C++ compiler, and the environment variables that change what it or PyTorch computes."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_KERNELS = (
    *("ATEN_CPU_CAPABILITY", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "NVIDIA_TF32_OVERRIDE"),
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"),
    *("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
)
_COMPILING = ("TORCHINDUCTOR_", "GCC_EXEC_PREFIX", "COMPILER_PATH", "CCC_OVERRIDE_OPTIONS")
_HARMLESS = ("CACHE", "COMPILE_THREADS")


def compiler_name() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def compiler() -> dict[str, Any] | None:
    """What tells this compiler from another, wherever it is installed. ``None`` if it is missing.

    A script that adds flags to a compiler has that compiler's version, but its own digest.
    """
    if (path := shutil.which(compiler_name())) is None:
        return None
    status = os.stat(path)
    stamp = os.environ.get("PATH"), status.st_ino, status.st_size, status.st_ctime_ns
    return {
        **_described(path, *stamp),
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(_COMPILING) and not any(part in name for part in _HARMLESS)
        },
    }


@functools.lru_cache(8)
def _described(path: str, *stamp: Any) -> dict[str, str]:
    digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return {
        "version": _version(path, digest),
        "digest": digest,
    }


@functools.cache
def _version(path: str, digest: str) -> str:
    return output(path, "--version").partition("\n")[0]


def kernel_variables() -> dict[str, str]:
    """Those that are set, of the variables by which PyTorch's libraries choose their kernels."""
    return {name: os.environ[name] for name in _KERNELS if name in os.environ}


def output(*command: str) -> str:
    """What a command prints, or nothing if it is missing, fails or is slow."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def cache_folder() -> Path:
    if chosen := os.environ.get("CANTER_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "canter"
