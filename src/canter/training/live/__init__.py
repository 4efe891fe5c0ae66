"""The collector of a live agent, whose steps come from its caller."""
