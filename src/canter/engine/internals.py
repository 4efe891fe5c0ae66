"""Every use of a private PyTorch interface. A failure here makes the engine fall back a level."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from canter.engine.cuda.convolutions import gpu_rewrites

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


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those whose elements the call may change."""
    if not writes_an_argument(operator) or torch.Tag.inplace_view in operator.tags:
        return []
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    return [
        given[each.name]
        for each in declared
        if each.name in given and (each.is_write or each.name.startswith("running_"))
    ]


def is_composite(operator: Any) -> bool:
    """Whether it only calls others. A mode meets such a one where autograd is out of the way."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def direct_call(operator: Any) -> Callable[..., Any]:
    """The operator without its Python-level wrapper."""
    return operator._op


def unrecorded() -> Any:
    """Inside, calls pass an ``OperatorMode`` by."""
    return torch._C._DisableTorchDispatch()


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


def compile_callable(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Inductor with its Python wrapper, for a CUDA graph to capture."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.proxy_tensor import make_fx

    settings: dict[str, Any] = {
        "fallback_random": True,
        "size_asserts": False,
        "compile_threads": 1,
        # Kernels that are chosen by timing them add in another order from one run to the next.
        "deterministic": True,
        "triton.autotune_pointwise": False,
        "shape_padding": False,
        "online_softmax": False,
    }
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # its advice, such as to use TF32, is for torch.compile
        with autograd_config.patch(enable_autograd_cache=False):
            graph = make_fx(function, gpu_rewrites(), tracing_mode="fake")(*inputs)
            compiled: Any = compile_fx(graph, list(inputs), config_patches=settings)
    return compiled
