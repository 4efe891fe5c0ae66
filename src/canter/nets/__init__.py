"""Encoders, network bodies and distributions."""
