"""Hindsight replay."""
