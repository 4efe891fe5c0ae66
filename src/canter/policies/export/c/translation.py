"""One step of a policy as the body of a C function."""

from typing import NamedTuple

import torch

from canter.core.spaces import Leaves
from canter.engine.native.c99.arrays import BYTES, Argument
from canter.engine.native.c99.function import Function, function_of
from canter.engine.native.c99.tracing import STAND_INS
from canter.policies.export.c.interface import Parameter, parameters_of
from canter.policies.export.graph import Graph


class Step(NamedTuple):
    prefix: str
    function: Function
    parameters: list[Parameter]
    """As ``parameters_of`` gives them, whether they are read or not."""

    @property
    def arguments(self) -> list[Parameter]:
        """Those of the C function."""
        used = self.function.used
        kept = [x for x in self.parameters if x.role == "action" or _spelled(x) in used]
        return [each for each in kept if each.role != "state"]

    @property
    def state_size(self) -> int:
        return sum(each.size for each in self.parameters if each.role == "state")

    @property
    def context_bytes(self) -> int:
        scratch = sum(BYTES[kind] * count for kind, count in self.function.scratch.items())
        return 4 * self.state_size + scratch


def step_of(graph: Graph, example: Leaves, prefix: str) -> Step:
    """``example`` has a batch for each input of the graph's signature."""
    signature = graph.signature
    parameters = parameters_of(signature, prefix)
    given = [*example, *signature.spec.action.zeros(1)]
    arguments = [_argument(each, x[:1]) for each, x in zip(parameters, given, strict=True)]
    inputs, outputs = arguments[: len(example)], arguments[len(example) :]
    outputs += [x for x, each in zip(arguments, parameters, strict=True) if each.role == "state"]

    def step() -> None:
        args, kwargs = signature.arguments(tuple(each.tensor for each in inputs))
        results = signature.results(graph(*args, **kwargs))
        for output, result in zip(outputs, results, strict=True):
            output.tensor.copy_(result)

    return Step(prefix, function_of(step, inputs, outputs), parameters)


def _spelled(parameter: Parameter) -> str:
    """As an array. The reward alone is passed by value."""
    return f"(&{parameter.name})" if parameter.role == "reward" else parameter.name


def _argument(parameter: Parameter, example: object) -> Argument:
    tensor = torch.tensor(example)
    dtype = torch.float32 if parameter.type == "float" else tensor.dtype
    return Argument(_spelled(parameter), parameter.type, tensor.to(STAND_INS.get(dtype, dtype)))
