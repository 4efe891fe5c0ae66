"""The training loop, its collector, callbacks and checkpoints."""
