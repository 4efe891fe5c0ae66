"""What a run was made with: versions, hardware, the compiler and the commit of the user's code."""

import functools
import os
import platform
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from canter.core import toolchain

_PACKAGES = (
    *("canter", "torch", "triton", "numpy", "gymnasium"),
    *("mujoco", "box2d", "box2d-py", "ale-py", "minatar", "envpool", "pettingzoo", "mpe2"),
    *("gymnasium-robotics", "minigrid", "dm-control"),
    *("mjlab", "mujoco-warp", "isaaclab", "mani-skill", "sapien", "playground"),
)
# Widest first: numerical libraries choose their kernels by the widest that the CPU has.
_INSTRUCTION_SETS = ("avx512f", "avx2", "avx", "sse4_2", "sve2", "sve", "asimd")
_MACHINE_TYPE = {
    "system": "the system",
    "architecture": "the architecture",
    "cpu": "the CPU",
    "instruction_set": "the instruction set",
    "libc": "the C library",
}


def provenance(compiled: bool = True, stored: bool = True) -> dict[str, Any]:
    """As JSON values, with a ``compiler`` if the run is ``compiled``. It imports no package.

    Only a run that is ``stored`` in a folder has any use for a commit.
    """
    return {
        "versions": versions(),
        "hardware": _hardware(),
        "variables": toolchain.kernel_variables(),
        "compiler": toolchain.compiler() if compiled else None,
        "git": _git() if stored else None,
    }


def versions(packages: Sequence[str] = _PACKAGES) -> dict[str, str]:
    found = {package: version for package in packages if (version := _version(package))}
    return {"python": platform.python_version(), **found}


@functools.cache  # what a process has imported stays, whatever is installed meanwhile
def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Why a run begun with ``stored`` might not give the same bits with ``current``."""
    packages = {name: name for name in stored.get("versions", {})}
    reasons = []
    for section, labels in (("versions", packages), ("hardware", _MACHINE_TYPE)):
        for key, label in labels.items():
            then, now = stored.get(section, {}).get(key), current.get(section, {}).get(key)
            # A simulator that only one side has cannot be the one that the run uses.
            if then and now and then != now:
                reasons.append(f"{label} was {then} and is now {now}")
    if "variables" in stored:
        reasons += _changed_variables(stored, current)
    if (then := stored.get("compiler")) and (now := current.get("compiler")):
        if then["version"] != now["version"]:
            reasons.append(f"the compiler was {then['version']} and is now {now['version']}")
        elif then["digest"] != now["digest"]:
            reasons.append(f"the compiler is another build of {now['version']}, or has other flags")
        reasons += _changed_variables(then, now)
    return reasons


def _changed_variables(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    then, now = stored["variables"], current["variables"]
    return [
        f"{name} was {then.get(name, 'unset')} and is now {now.get(name, 'unset')}"
        for name in sorted({*then, *now})
        if then.get(name) != now.get(name)
    ]


def _hardware() -> dict[str, Any]:
    cpu: dict[str, str] = {}
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
        for line in file:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            cpu[key.strip()] = value.strip()
    model = cpu.get("model name")
    if sys.platform == "darwin":
        model = toolchain.output("sysctl", "-n", "machdep.cpu.brand_string")
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    widest = next((name for name in _INSTRUCTION_SETS if name in flags), platform.machine())
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "cpu": model or platform.processor() or platform.machine(),
        "instruction_set": widest,
        "cores": usable,
        "architecture": platform.machine(),
        "system": platform.system(),
        "release": platform.release(),
        "libc": " ".join(platform.libc_ver()).strip(),
    }


def _git() -> dict[str, Any] | None:
    # Untracked files do not count, or every run folder would make the next run dirty.
    status = toolchain.output(
        *("git", "--no-optional-locks", "-C", _code_folder(), "status"),
        *("--porcelain=v2", "--branch", "--untracked-files=no"),
    )
    lines = status.splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), None)
    if commit in (None, "(initial)"):
        return None
    return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}


def _code_folder() -> str:
    """The script's folder. An installed launcher, such as ``canter``, is not the user's code."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script and os.path.isfile(script):
        path = Path(script).resolve()
        installed = [sysconfig.get_path(name) for name in ("scripts", "purelib", "stdlib")]
        installed.append(sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")))
        installed.append(str(Path(__file__).parents[1]))
        if not any(path.is_relative_to(Path(folder).resolve()) for folder in installed):
            return str(path.parent)
    return os.curdir
