"""Optimisers over one flat vector of parameters, with the arithmetic of ``torch.optim``."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.engine.adaptive_rate import AdaptiveRate
from canter.engine.distributed.ranks import AVERAGE

Method = Literal["adam", "adamw", "rmsprop", "sgd"]


# BLAS can round differently at another alignment. With each parameter on a 64-byte boundary, as
# a tensor of its own would be, a policy gives the same bits after it is saved and loaded.
_ALIGNMENT = 16


def as_vector(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors end to end, each padded with zeros to the alignment."""
    parts = []
    for tensor in tensors:
        parts.append(tensor.reshape(-1))
        if padding := -tensor.numel() % _ALIGNMENT:
            parts.append(tensor.new_zeros(padding))
    return torch.cat(parts)


def flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Move the parameters into one new vector, of which each is from now on a view."""
    flat = as_vector([parameter.detach() for parameter in parameters])
    start = 0
    for parameter in parameters:
        parameter.data = flat[start : start + parameter.numel()].view(parameter.shape)
        start += parameter.numel() + -parameter.numel() % _ALIGNMENT
    return flat


class Optimizer(nn.Module):
    """Made by ``Engine.optimizer``. Its moments are buffers, so they save with the learner."""

    first_moment: Tensor
    second_moment: Tensor
    first_correction: Tensor
    second_correction: Tensor

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        lr: Tensor | AdaptiveRate,
        method: Method = "adam",
        *,
        averages: bool = False,
        constraints: Sequence[Callable[[], None]] = (),
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        alpha: float = 0.99,
        momentum: float = 0.0,
    ) -> None:
        super().__init__()
        self.owned = tuple(parameters)
        self._constraints = tuple(constraints)
        self.added_losses: list[Callable[[], Tensor]] = []
        self._gates: tuple[Tensor, ...] = ()
        self._apart: tuple[Tensor, Tensor | None, bool] | None = None
        self._between = (AVERAGE,) if averages else ()
        self.adaptive = lr if isinstance(lr, AdaptiveRate) else None
        # In a tuple, so that these are neither saved twice nor guarded on every call.
        self._tensors = (flatten(parameters), lr.value if isinstance(lr, AdaptiveRate) else lr)
        self._settings = (method, max_grad_norm, weight_decay, betas, eps, alpha, momentum)
        for name in ("first", "second"):
            self.register_buffer(f"{name}_moment", torch.zeros_like(self.flat))
            self.register_buffer(f"{name}_correction", self.flat.new_zeros(()))

    @property
    def flat(self) -> Tensor:
        return self._tensors[0]

    @property
    def lr(self) -> Tensor:
        return self._tensors[1]

    @lr.setter
    def lr(self, _: object) -> None:
        raise UsageError(
            "a learning rate is an option. Give a schedule, such as canter.Linear, or build a "
            "learner with the new rate and load this one's state_dict into it."
        )

    def gate(self, parameters: Collection[Tensor], is_open: Tensor) -> None:
        """Those of its parameters move only while ``is_open`` holds 1, and not 0.

        Their moments go on, so that their first steps are of the usual size.
        """
        flags = self._flags_of(parameters)
        self._gates = (flags, is_open) if flags.any() else ()

    def set_apart(self, parameters: Collection[Tensor], lr: Tensor | None, clipped: bool) -> None:
        """Give those of its parameters any rate of their own, and if ``clipped``, their norm."""
        self._apart = self._flags_of(parameters), lr, clipped

    def _flags_of(self, parameters: Collection[Tensor]) -> Tensor:
        chosen = set(map(id, parameters))
        return as_vector([torch.full_like(x, id(x) in chosen) for x in self.owned]).bool()

    def gated(self, step: Tensor) -> Tensor:
        """A step or a rate, with zeros for the parameters that may not move."""
        if not self._gates:
            return step
        flags, is_open = self._gates
        return step * is_open.where(flags, 1)

    def gradient(self, loss: Tensor, create_graph: bool = False) -> Tensor:
        """The gradient of ``loss``, laid out like ``flat``."""
        if loss.numel() != 1:
            raise UsageError(
                f"the loss has shape {list(loss.shape)}, and must be one number. Take its mean. If "
                "you have, look for a term of [B, 1] that was broadcast against one of [B]."
            )
        return as_vector(
            torch.autograd.grad(loss, self.owned, create_graph=create_graph, materialize_grads=True)
        )

    def minimize(
        self, loss: Tensor, share: Tensor | None = None, kl: Tensor | None = None
    ) -> Tensor:
        """One step down the gradient of ``loss``, at that ``share`` of the learning rate.

        An adaptive rate first follows ``kl``. Returns the gradient's norm before clipping.
        """
        gradient = self.gradient(sum((added() for added in self.added_losses), loss))
        with torch.no_grad():
            if self.adaptive is None or kl is None:
                for exchange in self._between:
                    exchange(gradient)
            else:
                for exchange in self._between:  # so that every rank comes to the same rate
                    exchange(both := torch.cat([gradient, kl.reshape(1)]))
                    gradient, kl = both[:-1], both[-1]
                # While the actor may not move, its KL is rounding.
                self.adaptive.follow(kl * self._gates[1] if self._gates else kl, share)
            return self.apply_gradient(gradient, share)

    def apply_gradient(self, gradient: Tensor, share: Tensor | None = None) -> Tensor:
        flags, own_lr, is_clipped_apart = self._apart or (None, None, False)
        lr = self.lr if flags is None or own_lr is None else own_lr.where(flags, self.lr)
        flat, lr = self.flat, self.gated(lr if share is None else lr * share)
        method, max_grad_norm, weight_decay, betas, eps, alpha, momentum = self._settings
        norm = size = torch.linalg.vector_norm(gradient)
        if flags is not None and is_clipped_apart:
            own, rest = (torch.linalg.vector_norm(gradient.where(x, 0)) for x in (flags, ~flags))
            size = own.where(flags, rest)
        if max_grad_norm is not None:
            gradient = gradient * (max_grad_norm / (size + 1e-6)).clamp(max=1.0)
        if weight_decay and method == "adamw":
            flat.mul_(1 - lr * weight_decay)
        elif weight_decay:
            gradient = gradient.add(flat, alpha=weight_decay)

        if method in ("adam", "adamw"):
            self.first_moment.lerp_(gradient, 1 - betas[0])
            self.second_moment.lerp_(gradient * gradient, 1 - betas[1])
            # 1 - beta ** t as a running value: a compiler would take the power for each element.
            self.first_correction.mul_(betas[0]).add_(1 - betas[0])
            self.second_correction.mul_(betas[1]).add_(1 - betas[1])
            root = self.second_correction.sqrt()
            direction = self.first_moment / (self.second_moment.sqrt() + eps * root)
            lr = lr * root / self.first_correction
        else:
            direction = gradient
            if method == "rmsprop":
                self.second_moment.lerp_(gradient * gradient, 1 - alpha)
                direction = gradient / (self.second_moment.sqrt() + eps)
            if momentum:
                direction = self.first_moment.mul_(momentum).add_(direction)
        flat.addcmul_(direction, lr, value=-1)
        for constrain in self._constraints:
            constrain()
        return norm
