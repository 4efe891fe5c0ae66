"""Child processes. Loads without PyTorch."""
