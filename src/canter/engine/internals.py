"""Every use of a private PyTorch interface. A failure here makes the engine fall back a level."""

import functools
import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from canter.core.toolchain import compiler_name
from canter.engine.cuda.convolutions import gpu_rewrites

_ENTRY = "inductor_entry_cpp"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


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


@functools.cache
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


def hook_tables(owners: Sequence[torch.nn.Module | Tensor]) -> list[dict[int, Any]]:
    """Those that are not empty, of these modules and parameters and of all modules alike."""
    tables = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
    tables += [getattr(owner, name, None) for owner in owners for name in _HOOKS]
    return [table for table in tables if table]


def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """``a * b + c`` as one instruction, in a graph for Inductor."""
    from torch._inductor import inductor_prims

    return inductor_prims.fma(a, b, c)


def _inductor(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    settings: dict[str, Any],
    rewrites: Mapping[Any, Callable[..., Any]] | None = None,
) -> tuple[Callable[..., Any], Any, int, list[list[Tensor]]]:
    """The compiled function, Inductor's record of it, its input count and its factors."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = []

    def keep(graph: Any, example_inputs: Sequence[Any], **arguments: Any) -> Any:
        products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        nodes = [node for node in graph.graph.nodes if node.target in products]
        factors = [[factor.meta["val"] for factor in node.args[-2:]] for node in nodes]
        record = compile_fx_inner(graph, example_inputs, **arguments)
        seen.append((record, len(example_inputs), factors))
        return seen[-1][0]

    common = {"fallback_random": True, "size_asserts": False, "compile_threads": 1}
    with torch.no_grad(), autograd_config.patch(enable_autograd_cache=False):
        graph = make_fx(function, rewrites, tracing_mode="fake")(*inputs)
        compiled: Any = compile_fx(
            graph,
            list(inputs),
            inner_compile=keep,
            config_patches=common | settings,  # type: ignore[arg-type]
        )
    return compiled, *seen[0]


def compile_callable(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Inductor with its Python wrapper, for a CUDA graph to capture."""
    settings = {
        # Kernels that are chosen by timing them add in another order from one run to the next.
        "deterministic": True,
        "triton.autotune_pointwise": False,
        "shape_padding": False,
        "online_softmax": False,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its advice, such as to use TF32, is for torch.compile
        return _inductor(function, inputs, settings, gpu_rewrites())[0]


class Wrapper(NamedTuple):
    """Inductor's C++ for the CPU, not yet built."""

    recipe: dict[str, Any]
    constants: list[Tensor]
    """To pass after the inputs."""
    factors: list[list[Tensor]]
    """The two of each matrix product, without their values."""

    @property
    def source(self) -> str:
        return self.recipe["main_code"]


def _building_settings() -> dict[str, Any]:
    """Inductor reads the environment once, and a program may change its config for other uses.

    The cache's key has only the environment as it is now, so that is what must count.
    """
    unsafe, contract, march = (
        os.environ.get(f"TORCHINDUCTOR_CPP_{name}")
        for name in ("ENABLE_UNSAFE_MATH_OPT_FLAG", "ENABLE_FLOATING_POINT_CONTRACT_FLAG", "MARCH")
    )
    return {
        "cpp.cxx": (compiler_name(),),
        "cpp.enable_unsafe_math_opt_flag": unsafe == "1",
        "cpp.enable_floating_point_contract_flag": contract or "off",
        "cpp.march": march,
        "cpp.simdlen": None,
        # Probing the instruction set and precompiling headers each take longer than the compile.
        "cpp.vec_isa_ok": True,
        "cpp_cache_precompile_headers": False,
    }


def generate_wrapper(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    rewrites: Mapping[Any, Callable[..., Any]],
) -> Wrapper:
    from unittest import mock

    from torch._inductor.codecache import CppWrapperCodeCache, PyCodeCache

    settings = {
        **_building_settings(),
        "cpp_wrapper": True,
        "fx_graph_cache": False,
        # Its patterns would move sums into products, in forms that a standalone library lacks.
        "pattern_matcher": False,
        "cpp.threads": torch.get_num_threads(),
        "cpp.min_chunk_size": 8192,
    }
    with (
        mock.patch.object(CppWrapperCodeCache, "load_pybinding") as build,
        mock.patch.object(PyCodeCache, "modules_no_attr", {}),
    ):
        _, record, input_count, factors = _inductor(function, inputs, settings, rewrites)
    if input_count != len(inputs):
        raise RuntimeError("Inductor changed the graph's inputs")
    return Wrapper(dict(build.call_args.kwargs), list((record.constants or {}).values()), factors)


@contextmanager
def one_at_a_time(key: str) -> Iterator[None]:
    """So that processes which need the same library do not each run a compiler."""
    from torch._inductor.codecache import get_lock_dir
    from torch.utils._filelock import FileLock

    with FileLock(os.path.join(get_lock_dir(), f"canter-{key}.lock")):
        yield


@contextmanager
def building() -> Iterator[None]:
    """Around a build and all use of its file, which is in a folder of its own until then.

    Inductor's cache would hand back what another compiler of the same name has built, or what a
    killed one has half written.
    """
    from unittest import mock

    from torch._inductor import codecache, config
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    with (
        tempfile.TemporaryDirectory(dir=cache_dir(), ignore_cleanup_errors=True) as folder,
        mock.patch("torch._inductor.codecache.cache_dir", lambda: folder),
        mock.patch.object(codecache.CppCodeCache, "cache", {}),
        mock.patch.object(codecache.CppWrapperCodeCache, "cache", {}),
        config.patch(_building_settings()),
    ):
        yield


def build_wrapper(wrapper: Wrapper) -> Path:
    """The shared library of a wrapper, as Inductor wrote it."""
    from torch._inductor import codecache

    entry = codecache.CppWrapperCodeCache.load_pybinding(**wrapper.recipe)
    return Path(str(sys.modules[entry.__self__.__spec__.name].__file__))


def build_source(source: str) -> Path:
    """A shared library, with the headers and flags that Inductor's kernels need."""
    from torch._inductor import codecache

    return Path(codecache.CppCodeCache.load(source)._name)


def load_wrapper(path: Path, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    """Bind a library from ``build_wrapper`` to its inputs, without importing Inductor."""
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
