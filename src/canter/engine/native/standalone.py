"""Inductor's kernels as a library that runs without PyTorch's dispatcher or allocator.

Inductor's own wrapper makes a tensor for each buffer and view, and dispatches each product. For
small networks that takes longer than the arithmetic. Where a step needs nothing else of PyTorch,
the wrapper's statements are compiled against ``standalone.h`` instead.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter.engine.internals import Wrapper

HEADERS = [Path(__file__).with_name(name) for name in ("products.h", "standalone.h")]
LARGEST_PRODUCT = 2**27
"""Multiply-adds. Beyond this a BLAS is faster, and the wrapper's own time no longer counts."""
_PROVIDED = re.compile(
    r"aoti_torch_(empty_strided|new_tensor_handle|cpu_mm_out|cpu_addmm_out)"
    r"|cached_torch_(device_type_cpu|dtype_(bool|uint8|int(8|16|32|64)|float(32|64)))"
    r"|reinterpret_tensor_wrapper|wrap_with_raii_handle_if_needed|AOTI_TORCH_ERROR_CODE_CHECK"
    r"|cpp_fused\w*|\w*buf\d\w*|RAIIAtenTensorHandle|\w+_cast|data_ptr|reset|move"
)
_NEEDED = re.compile(r"\b(?:cached_torch_\w+|\w+(?=(?:<[\w:, ]*>)?\())")
"""The constants and the calls in a wrapper's statements."""
_WRAPPER = re.compile(
    r"auto inputs = [^\n]*\(input_handles, (?P<count>\d+)\);"
    r"(?P<body>.*)\} // inductor_entry_impl(?P<kernels>.*)",
    re.DOTALL,
)


def source(wrapper: Wrapper, inputs: Sequence[Tensor]) -> str | None:
    """The library's C++, unless the wrapper calls on PyTorch for more, such as a convolution."""
    for a, b in wrapper.factors:
        if a.dtype != torch.float32 or a.numel() * b.shape[1] > LARGEST_PRODUCT:
            return None
    parts, inputs = _WRAPPER.search(wrapper.source), [*inputs, *wrapper.constants]
    if parts is None or int(parts["count"]) != len(inputs):
        return None
    if not all(map(_PROVIDED.fullmatch, _NEEDED.findall(re.sub("//.*", "", parts["body"])))):
        return None
    shapes = [
        f"static constexpr int64_t {name}{number}[] = {{{', '.join(map(str, (*values, 0)))}}};"
        for number, x in enumerate(inputs)
        for name, values in (("sizes", x.shape), ("strides", x.stride()))
    ]
    views = [
        f"{{nullptr, {x.itemsize}, {x.ndim}, sizes{i}, strides{i}}}" for i, x in enumerate(inputs)
    ]
    return "\n".join(
        [
            "#include <torch/csrc/inductor/cpp_prefix.h>",
            parts["kernels"],
            *shapes,
            f"#define THREADS {torch.get_num_threads()}",
            f"#define INPUTS {', '.join(views)}",
            *(header.read_text(encoding="utf-8") for header in HEADERS),
            "void canter::step(const std::vector<View>& inputs) {",
            parts["body"].replace("AOTI_TORCH_ERROR_CODE_CHECK", ""),
            "}",
        ]
    )


def bind(path: Path, inputs: Sequence[Tensor]) -> Callable[[], None] | None:
    """The library's step on those tensors, or ``None`` if it has Inductor's own wrapper."""
    step: Any = getattr(ctypes.CDLL(str(path)), "canter_step", None)
    if step is None:
        return None
    step.restype = ctypes.c_char_p
    addresses: Any = (ctypes.c_void_p * len(inputs))()
    known: list[int] = []

    def run() -> None:
        # A storage can move, as it does when someone puts a network into shared memory.
        if (now := [*map(Tensor.data_ptr, inputs)]) != known:
            addresses[:] = known[:] = now
        if (failure := step(addresses)) is not None:
            raise RuntimeError(failure.decode(errors="replace"))

    return run
