"""Whole runs from a configuration: train, resume, sweep and tune."""
