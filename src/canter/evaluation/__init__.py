"""Scores on fixed seeds, and videos."""
