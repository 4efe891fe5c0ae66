"""Vector envs that the user made."""
