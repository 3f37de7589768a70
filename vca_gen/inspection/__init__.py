"""Looks inside a model: its size, and its contrast maps."""
