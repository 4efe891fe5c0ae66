"""Collecting from a ``TorchEnv`` in one graph, which runs many steps in a row."""
