"""PyTorch's losses of the difference between two tensors, and their gradients."""

from collections.abc import Callable
from functools import partial

from canter.engine.native.expressions import (
    Expr,
    UnsupportedError,
    element,
    maximum,
    minimum,
    where,
)
from canter.engine.native.lowering import Lowering
from canter.engine.native.memory import View

_NONE, _MEAN = 0, 1


def _huber(error: Expr, delta: float = 1.0) -> Expr:
    size = error.call("fabs")
    return where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _huber_slope(error: Expr, delta: float) -> Expr:
    return minimum(maximum(error, -delta), delta)


def _loss(
    formula: Callable[..., Expr],
    lowering: Lowering,
    out: View,
    x: View,
    target: View,
    reduction: int = _MEAN,
    *settings: float,
) -> None:
    value = formula(element(x).to(out.dtype) - element(target), *settings)
    if reduction != _NONE:
        if x.shape != target.shape:
            raise UnsupportedError
        value = lowering.reduced("sum", value, x, range(len(x.shape)))
        value, out = value / (x.count if reduction == _MEAN else 1), out.expand([1] * len(x.shape))
    lowering.store(out, value)


def _gradient(
    slope: Callable[..., Expr],
    lowering: Lowering,
    out: View,
    grad: View,
    x: View,
    target: View,
    reduction: int,
    *settings: float,
) -> None:
    value = slope(element(x).to(out.dtype) - element(target), *settings) * element(grad)
    lowering.store(out, value / x.count if reduction == _MEAN else value)


RULES: dict[str, Callable[..., None]] = {
    "mse_loss": partial(_loss, lambda error: error * error),
    "mse_loss_backward": partial(_gradient, lambda error: 2 * error),
    "huber_loss": partial(_loss, _huber),
    "huber_loss_backward": partial(_gradient, _huber_slope),
}
