"""Evaluates a model, or existing images, against a reference."""
