"""Logged transitions, and their file formats."""
