"""The speed workloads, and each of the other libraries set up to run them."""
