"""Envs that are written in PyTorch. Unlike the rest of ``envs``, these files import it."""
