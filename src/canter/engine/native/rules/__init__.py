"""How each ATen operator is lowered. A rule takes the lowering, the result, and the arguments.

One that raises ``UnsupportedError`` leaves that call to PyTorch. An operator that works in place
has the rule of its name without the underscore, with its first argument as the result.
"""

from collections.abc import Callable

from canter.engine.native.rules import indexing, losses, pointwise, products, reductions

RULES: dict[str, Callable[..., None]] = (
    pointwise.RULES | reductions.RULES | indexing.RULES | products.RULES | losses.RULES
)
"""By the operator's name, or its name and overload."""
