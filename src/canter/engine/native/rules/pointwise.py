"""Operators that work on each element by itself, and those that make a tensor from nothing."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch

from canter.engine.native.expressions import (
    Expr,
    UnsupportedError,
    computed_as,
    constant,
    element,
    maximum,
    minimum,
    position,
    where,
)
from canter.engine.native.lowering import Lowering
from canter.engine.native.memory import View

Formula = Callable[..., Expr]
_ROOT_HALF, _GELU_SLOPE, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def _scaled(x: Expr, factor: Any) -> Expr:
    return x if getattr(factor, "number", factor) == 1 else x * factor


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _power(x: Expr, exponent: Expr) -> Expr:
    if exponent.number in (0, 1, 2, 3, 4):
        return reduce(operator.mul, [x] * int(exponent.number), x.like(1))
    if exponent.number in (0.5, -0.5, -1, -2) and x.dtype.is_floating_point:
        root = x.call("sqrt")
        return {0.5: root, -0.5: 1 / root, -1: 1 / x, -2: 1 / (x * x)}[exponent.number]
    return x.call("pow", exponent)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Of integers, towards zero."""
    return Expr("quotient({}, {}, failed)", a.dtype, (a, b), is_scalar=True)


def _fmod(a: Expr, b: Expr) -> Expr:
    return a.call("fmod", b) if a.dtype.is_floating_point else a - b * _quotient(a, b)


def _goes_below(rest: Expr, b: Expr) -> Expr:
    return rest.differs(0) & (rest < 0).differs(b < 0)


def _remainder(a: Expr, b: Expr) -> Expr:
    return where(_goes_below(rest := _fmod(a, b), b), rest + b, rest)


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return (a / b).call("trunc") if a.dtype.is_floating_point else _quotient(a, b)
    borrow = _goes_below(rest := _fmod(a, b), b)
    if a.dtype.is_floating_point:
        return where(b.equals(0), a / b, ((a - rest) / b - borrow).call("rint"))
    return _quotient(a, b) - borrow


def _shift(symbol: str, x: Expr, by: Expr) -> Expr:
    """By the width or more, all bits are gone."""
    if x.dtype.is_floating_point:
        raise UnsupportedError
    width = 8 * x.dtype.itemsize
    shifted = Expr(f"{{}} {symbol} {{}}", x.dtype, (x, by & (width - 1)))
    gone = -(x < 0).to(x.dtype) if symbol == ">>" else 0
    return where((by < 0) | (by >= width), gone, shifted)


def _rounding(name: str, x: Expr, decimals: Expr | None = None) -> Expr:
    if decimals is not None:
        raise UnsupportedError
    return x.call(name) if x.dtype.is_floating_point else x


def _abs(x: Expr) -> Expr:
    return x.call("fabs") if x.dtype.is_floating_point else where(x < 0, -x, x)


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    return where(_abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + (-x).call("exp"))


def _softplus(x: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    return where(x * beta > threshold, x, (x * beta).call("exp").call("log1p") / beta)


def _softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, grad, grad * _sigmoid(x * beta))


def _elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    return where(x > 0, x, (x * input_scale).call("expm1") * alpha) * scale


def _elu_backward(
    grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: Expr, x: Expr
) -> Expr:
    below = x + alpha * scale if is_result.number else alpha * scale * (x * input_scale).call("exp")
    return grad * where(x <= 0, input_scale * below, scale)


def _normal_below(x: Expr, approximate: str) -> tuple[Expr, Expr]:
    """The normal distribution function, as GELU takes it, and its slope."""
    if approximate == "tanh":
        inner = (_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)).call("tanh")
        slope = 0.5 * (1 - inner * inner) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
        return 0.5 * (1 + inner), slope
    density = (-0.5 * x * x).call("exp") / math.sqrt(2 * math.pi)
    return 0.5 * (1 + (x * _ROOT_HALF).call("erf")), density


def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    below, slope = _normal_below(x, approximate)
    return grad * (below + x * slope)


def _mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = _softplus(x).call("tanh")
    return grad * (gate + x * _sigmoid(x) * (1 - gate * gate))


def _nan_to_num(x: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    if x.dtype not in (torch.float32, torch.float64):
        return x
    most = torch.finfo(x.dtype).max
    y = where(x.equals(math.inf), most if posinf is None else posinf, x)
    y = where(x.equals(-math.inf), -most if neginf is None else neginf, y)
    return where(x.differs(x), 0 if nan is None else nan, y)


def _function(name: str, x: Expr, *others: Expr) -> Expr:
    return x.call(name, *others)


_FUNCTIONS = """exp expm1 exp2 log log1p log2 log10 sqrt tanh sin cos tan asin acos atan atan2 sinh
    cosh asinh acosh atanh erf hypot copysign"""
_ARITHMETIC: dict[str, Formula] = {
    **{name: partial(_function, name) for name in _FUNCTIONS.split()},
    **{name: partial(_rounding, name) for name in ("floor", "ceil", "trunc")},
    "round": partial(_rounding, "rint"),
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a, value) / b,
    "lerp": _lerp,
    "neg": operator.neg,
    "abs": _abs,
    **dict.fromkeys(("sign", "sgn"), lambda x: x.like(x > 0) - (x < 0)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "maximum": maximum,
    "minimum": minimum,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": _nan_to_num,
    **dict.fromkeys(("bitwise_and", "__and__", "__iand__"), operator.and_),
    **dict.fromkeys(("bitwise_or", "__or__", "__ior__"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "__xor__", "__ixor__"), operator.xor),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__", "__ilshift__"), partial(_shift, "<<")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__", "__irshift__"), partial(_shift, ">>")),
    "bitwise_not": operator.invert,
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, x.like(low), x.like(high)),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "gelu": lambda x, approximate="none": x * _normal_below(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": lambda grad, x: grad * (s := _sigmoid(x)) * (1 + x * (1 - s)),
    "mish": lambda x: x * _softplus(x).call("tanh"),
    "mish_backward": _mish_backward,
}
_TESTS: dict[str, Formula] = {
    "eq": Expr.equals,
    "ne": Expr.differs,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "isnan": lambda x: x.differs(x),
    "isinf": lambda x: _abs(x).equals(math.inf) if x.dtype.is_floating_point else x.differs(x),
    "logical_not": lambda x: ~x.to(torch.bool),
    "logical_and": lambda a, b: a.to(torch.bool) & b,
    "logical_or": lambda a, b: a.to(torch.bool) | b,
    "logical_xor": lambda a, b: a.to(torch.bool) ^ b,
}


def _promoted(args: tuple[Any, ...]) -> torch.dtype:
    """PyTorch's own answer, in which a tensor with axes counts for more than one without."""
    stand_ins = [
        torch.empty([0] * bool(x.shape), dtype=x.dtype) if isinstance(x, View) else x for x in args
    ]
    return torch.result_type(stand_ins[0], stand_ins[-1])


def _apply(
    formula: Formula, is_test: bool, lowering: Lowering, out: View, *args: Any, **kwargs: Any
) -> None:
    dtype = _promoted(args) if is_test else out.dtype
    if out is args[0] and not is_test:  # in place, a wider argument still widens the arithmetic
        wider = [_promoted((out, x)) for x in args if isinstance(x, View)]
        dtype = reduce(torch.promote_types, wider)

    def operand(x: Any) -> Any:
        if isinstance(x, View):
            return element(x).to(computed_as(dtype))
        if isinstance(x, int | float | complex):
            return constant(x, dtype if is_test else computed_as(dtype))
        return x

    lowering.store(out, formula(*map(operand, args), **{k: operand(x) for k, x in kwargs.items()}))


def _copy(lowering: Lowering, out: View, source: Any, *_: Any, **__: Any) -> None:
    if not isinstance(source, View):
        return lowering.fill(out, source)
    extra = len(source.shape) - len(out.shape)  # leading axes of size 1
    lowering.store(out, element(source.with_axes(source.axes[max(extra, 0) :])))


def _filled(number: Any, lowering: Lowering, out: View, *_: Any, **__: Any) -> None:
    lowering.fill(out, number)


def _filled_by(place: int, lowering: Lowering, out: View, *args: Any, **_: Any) -> None:
    _copy(lowering, out, args[place])


def _arange(lowering: Lowering, out: View, *args: Any, **_: Any) -> None:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    exact = isinstance(start, int) and isinstance(step, int)
    if not (exact or out.dtype.is_floating_point):
        raise UnsupportedError
    index = position(out.count).to(torch.int64 if exact else torch.float64)
    lowering.store(out, start + step * index)


def _in_a_product(lowering: Lowering, out: View, x: View, gate: View | None) -> bool:
    """Let the product that makes ``x`` apply a ReLU, or its gradient, as it writes."""
    work, place = lowering.products.get(x.buffer, (None, 0))
    if not (work and x.buffer and x.buffer.readers == 1 and not x.buffer.is_mutated and x.is_whole):
        return False
    for other in filter(None, (out, gate)):
        if replace(other, buffer=x.buffer).access() != x.access() or other.shape != x.shape:
            return False
    if gate:
        is_ready = lowering.made_by.get(gate.buffer, place + 1) <= place
        if not (is_ready and gate.buffer and not gate.buffer.is_mutated):
            return False
        work.gate = replace(work.c, buffer=gate.buffer)
    work.c, work.relu = replace(work.c, buffer=out.buffer), gate is None
    return True


def _relu(lowering: Lowering, out: View, x: View) -> None:
    if not _in_a_product(lowering, out, x, None):
        _apply(_ARITHMETIC["relu"], False, lowering, out, x)


def _relu_backward(lowering: Lowering, out: View, grad: View, x: View, threshold: float) -> None:
    if threshold or not _in_a_product(lowering, out, grad, x):
        _apply(_ARITHMETIC["threshold_backward"], False, lowering, out, grad, x, threshold)


RULES: dict[str, Callable[..., None]] = {
    **{name: partial(_apply, formula, False) for name, formula in _ARITHMETIC.items()},
    **{name: partial(_apply, formula, True) for name, formula in _TESTS.items()},
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), partial(_filled, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, 1)),
    **dict.fromkeys(
        ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
        lambda *_, **__: None,
    ),
    "scalar_tensor": partial(_filled_by, 0),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), partial(_filled_by, 1)),
    "new_full": partial(_filled_by, 2),
    "arange": _arange,
    "relu": _relu,
    "threshold_backward": _relu_backward,
}
