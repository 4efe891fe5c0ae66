"""Flat parameters, optimisers and graph capture."""
