"""The words that describe a memory, which commands need before PyTorch is loaded."""

from typing import Literal, get_args

Kind = Literal["gru", "lstm", "mingru", "transformer"]
KINDS = get_args(Kind)
"""Any other ``memory`` is the user's factory, or its import name."""
MEMORY = ("memory", "memory_size", "memory_window", "memory_inputs")
"""The options that shape one, under the same names in an ``Architecture``."""
