"""The wrappers that Canter adds or switches off."""
