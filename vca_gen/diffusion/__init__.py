"""Objectives, solvers and guidance. They see a callable, never a model class."""

from vca_gen.diffusion import ddpm, flow_map, flow_solvers, multistep  # noqa: F401 (they register their samplers)
