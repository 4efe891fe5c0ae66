"""Build an export with this machine's compiler, and run it in a process of its own."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from canter.core import toolchain
from canter.core.errors import CanterError, UsageError
from canter.core.spaces import Leaves
from canter.policies.export.c.interface import Parameter
from canter.policies.export.c.translation import Step

_MAIN = """
#include <stdio.h>

int main(void) {{
  static {prefix}_context context;
  {arrays}
  FILE *in = fopen("in", "rb"), *out = fopen("out", "wb");
  while (in && out && {reads}) {{
    {prefix}_act_r(&context, {arguments});
    {writes}
  }}
  return !out || fclose(out);
}}
"""


def find_compiler() -> str:
    """A C++ compiler takes C as well. ``CC`` is not asked, since it often names a board's."""
    name = toolchain.compiler_name()
    if found := shutil.which(name) or shutil.which("cc"):
        return found
    raise UsageError(
        f"C is run and compared with the policy before it is written, which needs {name} or cc, "
        "and neither is on the path. Install GCC or Clang, or export on a machine that has one."
    )


class Executable:
    """It reads a record of inputs for each step, and writes one of outputs."""

    def __init__(
        self, compiler: str, step: Step, header: str, files: dict[str, bytes], folder: Path
    ) -> None:
        """``files`` are by name, and the source comes last."""
        self._step, self._folder = step, folder
        state = [each for each in step.parameters if each.role == "state"]
        self._inputs = [each for each in step.arguments if each.role != "action"] + state
        self._outputs = [each for each in step.arguments if each.role == "action"] + state
        (folder / "export").mkdir()
        for name, data in files.items():
            (source := folder / "export" / name).write_bytes(data)
        (folder / "main.c").write_text(header + self._main(), encoding="ascii")
        flags = "-x", "c", "-std=c99", "-O1", "-w"
        self._run("compile", compiler, *flags, source, "main.c", "-lm", "-o", "main.exe")

    def _main(self) -> str:
        def place(each: Parameter) -> str:
            return "context.state" if each.role == "state" else each.name

        def copied(function: str, each: Parameter, file: str) -> str:
            return f"{function}({place(each)}, sizeof {place(each)}, 1, {file})"

        given = self._step.arguments
        return _MAIN.format(
            prefix=self._step.prefix,
            arrays=" ".join(f"static {x.type} {x.name}[{x.size}];" for x in given),
            reads=" && ".join(
                ["fgetc(in) != EOF", *(copied("fread", x, "in") for x in self._inputs)]
            ),
            arguments=", ".join("*" * (x.role == "reward") + x.name for x in given),
            writes=" ".join(copied("fwrite", x, "out") + ";" for x in self._outputs),
        )

    def __call__(self, arrays: Leaves) -> Leaves:
        """From a batch for each input of the signature to one for each of its outputs."""
        given = {each.name: x for each, x in zip(self._step.parameters, arrays, strict=False)}
        records = np.zeros(len(arrays[0]), [("another", "u1"), *_fields(self._inputs)])
        for each in self._inputs:
            records[each.name] = given[each.name]
        records.tofile(self._folder / "in")
        self._run("run", self._folder / "main.exe")
        found = np.fromfile(self._folder / "out", _fields(self._outputs))
        return tuple(found[each.name].astype(each.space.dtype) for each in self._outputs)

    def _run(self, what: str, *command: str | Path) -> None:
        try:
            done = subprocess.run(
                command, cwd=self._folder, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            said = f"{command[0]}: {error.strerror}"
        else:
            if not done.returncode:
                return
            lines = done.stderr.decode(errors="replace").splitlines()
            last = f"{Path(command[0]).name} ended with status {done.returncode}"
            said = next((line for line in lines if "error" in line), last)
        raise CanterError(
            f"cannot {what} the C in order to check it ({said:.300}), so nothing was written. It "
            "needs a working GCC or Clang as CXX, and a TMPDIR in which programs may run."
        )


def _fields(parameters: list[Parameter]) -> list[Any]:
    return [(each.name, each.dtype, each.space.shape) for each in parameters]
