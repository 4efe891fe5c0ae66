"""Every use of a private PyTorch interface. A failure here makes the engine fall back a level."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ENTRY = "inductor_entry_cpp"


class OperatorMode(TorchDispatchMode):
    """Hands every ATen call, those of the backward pass too, to ``on_call``."""

    def __init__(self, on_call: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.on_call = on_call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports Dynamo, which takes as long as importing PyTorch itself.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on_call(func, args, kwargs or {})


def writes_an_argument(operator: Any) -> bool:
    # The batch norms update their running statistics without declaring it.
    return bool(operator._schema.is_mutable) or "batch_norm" in str(operator)


def direct_call(operator: Any) -> Callable[..., Any]:
    """The operator without its Python-level wrapper."""
    return operator._op


def inference_guard() -> Any:
    """``torch.inference_mode()``, at a fifth of its cost."""
    return torch._C._InferenceMode(True)


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Argument checks in ``torch.distributions`` branch on values, which a graph cannot do."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


def _inductor(
    function: Callable[..., Any], inputs: Sequence[Tensor], settings: dict[str, Any]
) -> tuple[Callable[..., Any], Any, int]:
    """The compiled function, Inductor's own record of it, and how many inputs that takes."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = []

    def keep(graph: Any, example_inputs: Sequence[Any], **arguments: Any) -> Any:
        seen.append((compile_fx_inner(graph, example_inputs, **arguments), len(example_inputs)))
        return seen[-1][0]

    common = {"fallback_random": True, "size_asserts": False, "compile_threads": 1}
    with torch.no_grad(), autograd_config.patch(enable_autograd_cache=False):
        graph = make_fx(function, tracing_mode="fake")(*inputs)
        compiled: Any = compile_fx(
            graph,
            list(inputs),
            inner_compile=keep,
            config_patches=common | settings,  # type: ignore[arg-type]
        )
    return compiled, *seen[0]


def compile_callable(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Inductor with its Python wrapper, for a CUDA graph to capture."""
    return _inductor(function, inputs, {})[0]


def compile_library(
    function: Callable[..., Any], inputs: Sequence[Tensor]
) -> tuple[Path, list[Tensor]]:
    """Inductor for the CPU. Returns a shared library, and constants to pass after the inputs."""
    import sys

    settings = {
        "cpp_wrapper": True,
        "fx_graph_cache": False,
        # Probing the instruction set and precompiling headers each take longer than the compile.
        "cpp.vec_isa_ok": True,
        "cpp_cache_precompile_headers": False,
        "cpp.threads": torch.get_num_threads(),
        "cpp.min_chunk_size": 8192,
    }
    _, record, input_count = _inductor(function, inputs, settings)
    if input_count != len(inputs):
        raise RuntimeError("Inductor changed the graph's inputs")
    wrapper = record.current_callable.__globals__
    library = sys.modules[wrapper["inductor_entry"].__self__.__spec__.name].__file__
    return Path(str(library)), list((record.constants or {}).values())


def load_library(path: Path, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    """Bind a library from ``compile_library`` to its inputs, without importing Inductor."""
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    spec = importlib.util.spec_from_file_location(f"canter_{path.stem}.{_ENTRY}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not an extension module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    entry, tensors = getattr(module, _ENTRY), list(inputs)
    handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    return lambda: entry(handles(tensors))
