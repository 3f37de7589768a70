"""Objectives, solvers and guidance. They see a callable, never a model class."""

from vca_gen.diffusion import flow_map  # noqa: F401 (it registers its objective and its sampler)
