"""Flat parameters, optimisers and graph capture."""

from canter.engine.engine import Engine

__all__ = ["Engine"]
