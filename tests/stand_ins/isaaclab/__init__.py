"""A stand-in with the interface and the habits of Isaac Lab 2.3, as read in its source."""
