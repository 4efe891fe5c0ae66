"""Target networks. A plain ``deepcopy`` would lose the flat layout."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from canter.engine.optimizers import as_vector, flatten


class Target(nn.Module):
    """A copy of a network that follows it only when told to.

    It is always in evaluation mode, but for the layers that are marked ``trains_in_targets``.
    """

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        memo: dict[int, Any] = {
            id(parameter): nn.Parameter(parameter.detach().clone(), requires_grad=False)
            for parameter in source.parameters()
        }
        self.network = copy.deepcopy(source, memo).eval()
        learned = [parameter for parameter in source.parameters() if parameter.requires_grad]
        self._weights = (flatten([memo[id(parameter)] for parameter in learned]), learned)
        self._frozen = [(memo[id(x)], x) for x in source.parameters() if not x.requires_grad]
        self._source = (source,)  # in a tuple, so that it is not a submodule

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    def train(self, mode: bool = True) -> "Target":
        self.training = mode
        for module in self.network.modules():
            module.training = mode and getattr(module, "trains_in_targets", False)
        return self

    @torch.no_grad()
    def follow(self, tau: float | Tensor = 1.0) -> None:
        """Move ``tau`` of the way to the source. Statistics and frozen parameters are copied."""
        flat, learned = self._weights
        if isinstance(tau, Tensor) or tau < 1:
            flat.lerp_(as_vector(learned), tau)
        else:
            flat.copy_(as_vector(learned))
        buffers = zip(self.network.buffers(), self._source[0].buffers(), strict=True)
        for ours, theirs in (*buffers, *self._frozen):
            ours.copy_(theirs)
