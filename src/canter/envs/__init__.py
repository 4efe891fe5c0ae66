"""One vector-env interface and its back ends. Loads without PyTorch."""
