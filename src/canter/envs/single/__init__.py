"""Single envs, stepped together."""
