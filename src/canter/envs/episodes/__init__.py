"""Whole episodes from given seeds, for evaluation and recording."""
