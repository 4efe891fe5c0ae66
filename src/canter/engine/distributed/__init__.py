"""Data-parallel ranks."""
