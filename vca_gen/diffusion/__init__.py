"""Objectives, solvers and guidance. They see a callable, never a model class."""
