"""Deep reinforcement learning in plain PyTorch, at compiled speed."""

__version__ = "0.1.0"
