"""The engine's C++ fragments in C99, with ``float`` for every real number.

``$`` stands for the prefix that keeps one file's names apart from another's.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from canter.engine.native.expressions import C_TYPES

TYPES = {
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float32: "float",
    torch.float64: "float",  # which a rule may ask for, to sum in
}
FUNCTIONS = {
    "$dot": """/* Four sums side by side are quicker than one, and round less. */
static float $dot(const float *a, int32_t a_step, const float *b, int32_t b_step, int32_t n) {
  float s0 = 0.0f, s1 = 0.0f, s2 = 0.0f, s3 = 0.0f;
  const int32_t fours = n - n % 4;
  for (int32_t i = 0; i < fours; i += 4) {
    s0 += a[i * a_step] * b[i * b_step];
    s1 += a[(i + 1) * a_step] * b[(i + 1) * b_step];
    s2 += a[(i + 2) * a_step] * b[(i + 2) * b_step];
    s3 += a[(i + 3) * a_step] * b[(i + 3) * b_step];
  }
  for (int32_t i = fours; i < n; ++i) s0 += a[i * a_step] * b[i * b_step];
  return (s0 + s1) + (s2 + s3);
}""",
    "$to_integer": """/* A plain cast is undefined for NaN, and on 32 bits it is slow. */
static int64_t $to_integer(float x) {
  if (fabsf(x) < 0x1p31f) return (int32_t)x;
  if (!(fabsf(x) < 0x1p63f)) return 0;
  const int32_t high = (int32_t)(x * 0x1p-32f);
  const int32_t half_of_rest = (int32_t)((x - (float)high * 0x1p32f) * 0.5f);
  return high * INT64_C(4294967296) + half_of_rest * INT64_C(2);
}""",
    "$to_float": """static float $to_float(int64_t x) {
  if (x >= INT32_MIN && x <= INT32_MAX) return (float)(int32_t)x;
  return (float)(int32_t)(x >> 32) * 0x1p32f + (float)(uint32_t)x;
}""",
    "$checked": """/* No input can lead outside an array. */
static int32_t $checked(int64_t index, int32_t size) {
  return index >= 0 && index < size ? (int32_t)index : 0;
}""",
    "$quotient": """static int64_t $quotient(int64_t a, int64_t b) {
  return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}""",
}
"""Each is written only into a file that calls it."""

_CAST = re.compile(rf"\(({'|'.join(C_TYPES.values())})\)")
_BY_NAME = {name: TYPES[dtype] for dtype, name in C_TYPES.items()}
_NAMED = {"true": 1, "false": 0, "INF": np.inf, "-INF": -np.inf, "NOT_A_NUMBER": np.nan}
_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def literals(numbers: Any) -> list[str]:
    """Of an array. A float has the fewest digits that give its bits."""
    if numbers.dtype.kind != "f":
        least = str(-(2**63))  # whose size no constant can have
        return ["INT64_MIN" if x == least else x for x in map(str, map(int, numbers.tolist()))]
    with np.errstate(over="ignore"), np.printoptions(legacy=False):
        return [_NOT_FINITE.get(x, f"{x}f") for x in map(str, numbers.astype(np.float32))]


def constant(text: str, dtype: torch.dtype) -> str:
    text = _CAST.sub("", text)
    if dtype.is_floating_point:
        return literals(np.array([_NAMED[text] if text in _NAMED else float.fromhex(text)]))[0]
    bits = np.array([_NAMED[text] if text in _NAMED else int(text.removesuffix("ULL"))], np.uint64)
    return literals(bits.astype(str(dtype).removeprefix("torch.")))[0]


def formula(text: str, dtype: torch.dtype, given: Sequence[torch.dtype], is_twice: bool) -> str:
    """Of arguments with the ``given`` types. ``is_twice`` says that they are one and the same."""
    if not given:
        return constant(text, dtype)
    kind, from_real = TYPES[dtype], given[0].is_floating_point
    if text.startswith("pick("):
        return "{} ? {} : {}" if given[1:] else f"({kind}){{}}"
    if _CAST.match(text):
        if from_real and not dtype.is_floating_point:
            return f"({kind})$to_integer({{}})"
        if given[0] == torch.int64 and dtype.is_floating_point:
            return "$to_float({})"
        return f"({kind}){{}}"
    if call := re.fullmatch(r"(\w+)(\(.*?)(, failed)?\)", text):
        name, arguments, can_fail = call.groups()
        if can_fail:
            return f"({kind})${name}{arguments})"
        has_suffix = name.startswith("__builtin_") and dtype == torch.float32
        return f"{name.removeprefix('__builtin_').rstrip('_')}{'f' * (not has_suffix)}{arguments})"
    if is_twice and not from_real and text.split()[1] in ("==", "!=", "<", "<=", ">", ">="):
        # Compilers warn of an integer that is compared with itself.
        return f"((void){{}}, {int(text.split()[1] in ('==', '<=', '>='))})"
    if dtype == torch.bool:
        return f"({text}) != 0" if text.split()[1:2] in (["+"], ["-"]) else text
    if not dtype.is_floating_point and (text == "-{}" or text.split()[1:2] in _WRAPPING):
        return f"({kind})({text.replace('{}', '(uint64_t){}')})"
    return text


_WRAPPING = (["+"], ["-"], ["*"], ["<<"])
"""Where these overflow, PyTorch's integers wrap around, as only unsigned ones do in C."""
