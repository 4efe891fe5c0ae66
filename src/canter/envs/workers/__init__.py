"""Single envs in worker processes."""
