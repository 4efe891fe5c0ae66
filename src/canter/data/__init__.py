"""Rollout buffer, replay and datasets."""
