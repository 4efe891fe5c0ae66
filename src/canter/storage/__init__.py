"""Atomic, versioned files of arrays and JSON."""
