"""Call exported C as a user would, by its header alone: here, or on an emulated Cortex-M4."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from canter.engine.native.c99.arrays import Argument, scratch_name
from canter.engine.native.c99.dialect import TYPES
from canter.engine.native.c99.function import function_of

TARGETS = Path(__file__).with_name("c_targets")
STRICT = "-std=c99 -pedantic -Wall -Wextra -Wdouble-promotion -Wconversion -Wshadow -Werror".split()  # noqa: SIM905
CORTEX_M4 = [
    *("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    *("-O2", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"),
    *("--specs=nano.specs", "-nostartfiles", "-T", TARGETS / "cortex_m4.ld"),
]
QEMU = [
    *("qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-nic", "none"),
    *("-monitor", "none", "-serial", "none", "-semihosting", "-icount", "shift=0", "-kernel"),
]
INSTRUCTIONS_IN_A_TICK = 40
"""The board's clock has 25 MHz, and QEMU is told that an instruction takes a nanosecond."""
SOFT_DOUBLE = re.compile(r"__aeabi_(c?d\w+|\w+2d)|__[a-z]+df[a-z]*\d|__(float|fix)\w*df\w*")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert not done.returncode, done.stderr[-3000:]
    return done.stdout


class Program:
    """``source``, with a main that plays episodes from a file."""

    def __init__(self, source, on_board=False, flags=("-O2",)):
        self.source, self.folder, self.on_board = source, source.parent, on_board
        header = source.with_suffix(".h").read_text()
        self.prefix, declared = re.search(r"^void (\w+)_act\((.*)\);$", header, re.M).groups()
        self.inputs, self.outputs, arrays, passed = [], [], [], []
        for const, kind, star, name in re.findall(r"(const )?(\w+) (\*?)(\w+)", declared):
            size = re.search(f"{self.prefix}_{name}_SIZE ([0-9]+)".upper(), header)
            size = int(size[1]) if star else 1
            field = name, {"float": "float32"}.get(kind, kind.removesuffix("_t")), (size,)
            (self.outputs if star and not const else self.inputs).append(field)
            arrays.append(f"static {kind} {name}[{size}];")
            passed.append(name if star else f"*{name}")
        (self.folder / "main.c").write_text(
            "\n".join(
                [
                    f'{header}\n#include "target.h"\nint main(void) {{',
                    *arrays,
                    "for (char first; take(&first, 1);) {",
                    *(f"take({name}, sizeof {name});" for name, *_ in self.inputs),
                    f"if (first) {self.prefix}_reset();",
                    f"begin_step(); {self.prefix}_act({', '.join(passed)}); end_step();",
                    *(f"give({name}, sizeof {name});" for name, *_ in self.outputs),
                    "}\nreturn 0;\n}\n",
                ]
            )
        )
        compiler = CORTEX_M4 if on_board else ["gcc", *flags]
        files = source, "main.c", TARGETS / ("cortex_m4.c" if on_board else "host.c")
        run(*compiler, *STRICT, "-I", TARGETS, *files, "-lm", "-o", "main", cwd=self.folder)

    def play(self, steps):
        """Each step is a dict of the arguments, with whether it is an episode's ``first``."""
        records = np.zeros(len(steps), [("first", "u1", (1,)), *self.inputs])
        for name in records.dtype.names:
            records[name] = [np.ravel(step[name]) for step in steps]
        records.tofile(self.folder / "in")
        run(*(QEMU if self.on_board else ()), "./main", cwd=self.folder)
        found = np.fromfile(self.folder / "out", self.outputs)
        if self.on_board:
            self.stack_bytes, ticks = np.fromfile(self.folder / "used", np.uint32).tolist()
            self.instructions = ticks * INSTRUCTIONS_IN_A_TICK // len(steps)
        return [found[name] for name, *_ in self.outputs]

    def linked_alone(self):
        """For the board, with all that it needs of libraries: flash, static RAM, and symbols."""
        roots = f"-Wl,-e,{self.prefix}_act,-u,{self.prefix}_reset"
        run(*CORTEX_M4, *STRICT, roots, self.source, "-lm", "-o", "alone", cwd=self.folder)
        text, data, zeros = map(int, run("arm-none-eabi-size", self.folder / "alone").split()[6:9])
        symbols = run("arm-none-eabi-nm", "-j", self.folder / "alone").split()
        return text + data, data + zeros, symbols


def in_c(function, *args):
    """Each tensor that a function of tensors returns, from the C that it is translated to."""
    tensors = [x.contiguous().clone() for x in args]
    wanted = function(*[x.clone() for x in args])
    results = [torch.zeros(x.shape, dtype=x.dtype) for x in wanted]
    given = [Argument(f"a{i}", TYPES[x.dtype], x) for i, x in enumerate(tensors + results)]

    def step():
        for result, value in zip(results, function(*tensors), strict=True):
            result.copy_(value)

    made = function_of(step, given[: len(args)], given[len(args) :])
    given = [x for x in given if x.name in made.used]
    head = ", ".join(f"{'const ' * (int(x.name[1:]) < len(args))}{x.type} *{x.name}" for x in given)
    scratch = [f"static {kind} {scratch_name(kind)}[{n}];" for kind, n in made.scratch.items()]
    lines = ["#include <math.h>", "#include <stdint.h>", *made.definitions, *scratch]
    text = "\n".join([*lines, f"void step({head}) {{", *made.body, "}\n"]).replace("$", "c_")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step.c").write_text(text)
        run("gcc", *STRICT, "-shared", "-fPIC", "step.c", "-lm", "-o", "step.so", cwd=folder)
        addresses = [ctypes.c_void_p(x.tensor.data_ptr()) for x in given]
        ctypes.CDLL(f"{folder}/step.so").step(*addresses)
    return results


def arguments(spec, obs, mask=None, reward=0.0, first=False):
    """One step for ``Program.play``, under the names that the manual gives."""
    pairs = zip(spec.obs.named_leaves, spec.obs.flatten(obs), strict=True)
    named = {"_".join(re.findall("[^\\W_]+", f"obs {path}")): x for (path, _), x in pairs}
    return {**named, "action_mask": mask, "reward": reward, "first": first}


def episodes(policy, env, seeds=(0, 1), most=200):
    """The policy's own steps in an env, and each leaf of its actions, [steps, size]."""
    steps, actions = [], []
    for seed in seeds:
        obs, state, reward = env.reset(seed=seed)[0], None, 0.0
        for number in range(most):
            mask = env.action_masks() if policy.spec.mask == "method" else None
            steps.append(arguments(policy.spec, obs, mask, reward, number == 0))
            action, state = policy.step(obs, state, mask=mask, reward=reward)
            actions.append([np.ravel(x) for x in policy.spec.action.flatten(action)])
            obs, reward, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                break
    return steps, [np.array(leaf) for leaf in zip(*actions, strict=True)]


def largest_gap(found, wanted):
    return max(abs(a.astype(float) - b).max() for a, b in zip(found, wanted, strict=True))
