"""A file for each algorithm: options, losses, update."""
