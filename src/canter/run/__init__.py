"""One run from its config: train, resume and record."""
