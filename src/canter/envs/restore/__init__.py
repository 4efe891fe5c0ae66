"""Bringing an env back to where a checkpoint left it."""
