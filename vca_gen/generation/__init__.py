"""Generates images from trained weights."""
