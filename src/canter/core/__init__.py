"""Specs, batch types, protocols, seed streams, schedules and errors. Loads without PyTorch."""
