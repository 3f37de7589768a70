"""Derives class labels from a container's paths and fields."""
