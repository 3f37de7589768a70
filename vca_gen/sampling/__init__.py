"""Draws images from trained weights: the pipeline, editing, grids and folders."""
