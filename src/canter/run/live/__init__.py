"""``LiveAgent``: a run whose loop is called from outside."""
