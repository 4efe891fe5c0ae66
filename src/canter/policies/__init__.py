"""Observation in, action out: normalisation, exploration and action scaling."""
