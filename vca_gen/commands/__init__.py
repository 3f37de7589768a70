"""The command line, and the same jobs as Python functions."""
