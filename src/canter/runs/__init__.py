"""The run folder: checkpoints, logs and the progress display."""
