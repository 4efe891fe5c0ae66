"""Graphs compiled to native code."""
