"""A policy as one C99 source and its header."""
