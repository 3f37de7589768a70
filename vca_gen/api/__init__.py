"""Whole jobs as Python functions, which take the flags of their verbs as keywords."""
