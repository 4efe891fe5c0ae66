"""Tables of named columns, and the ways of keeping and drawing their rows."""
