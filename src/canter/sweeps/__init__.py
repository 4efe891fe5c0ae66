"""Many runs: sweeps, searches and their executors."""
