"""Collecting in another process."""
