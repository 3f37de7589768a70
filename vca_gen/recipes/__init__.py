"""Training recipes. Each is off by default, and wraps whichever objective the run has."""
