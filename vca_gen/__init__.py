"""Class-conditional image generation with DiT, SiT and Visual-Contrast Attention. docs/api.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from vca_gen import released

__version__ = "0.3.0"
released.install()

# Each is imported when it is first used, so that `vca-gen --help` need not wait for torch.
_MODULES = {
    "api.jobs": ("Evaluation", "evaluate", "open_dataset", "train"),
    "attention.projected": ("ProjectedMixer",),
    "attention.registry": ("Site", "list_attentions", "register_attention"),
    "attention.swap": ("swap_attention",),
    "attention.vca": ("VisualContrastAttention",),
    "autoencoders.registry": ("AutoencoderSite", "register_autoencoder"),
    "autoencoders.base": ("Autoencoder",),
    "diffusion.samplers": ("register_sampler",),
    "metrics.features": ("register_features",),
    "models.network": ("BackboneSite", "register_backbone"),
    "conditions.base": ("Condition", "register_condition"),
    "data.dataset": ("Dataset",),
    "diffusion.base": ("Batch", "Objective"),
    "diffusion.ddpm": ("DiffusionObjective",),
    "diffusion.flow": ("FlowConfig", "FlowObjective"),
    "diffusion.objective": ("ObjectiveSite", "list_objectives", "register_objective"),
    "diffusion.sampling": ("register_guidance", "solve"),
    "generation.pipeline": ("Pipeline",),
    "metrics.frechet": ("Gaussian", "frechet_distance"),
    "metrics.inception_score": ("inception_score",),
    "metrics.manifolds": ("density_and_coverage", "precision_and_recall"),
    "metrics.kernel_distance": ("kernel_distance",),
    "models.backbone": ("Backbone", "create_model"),
    "ops.backend": ("set_backend",),
    "runtime.errors": ("UserError",),
    "runtime.settings": ("Settings",),
    "training.optimizers": ("Optimizer", "register_optimizer"),
    "weights.loading": ("load_model",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vca_gen' has no attribute '{name}'")
    return getattr(importlib.import_module(f"vca_gen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


if TYPE_CHECKING:
    from vca_gen.api.jobs import Evaluation, evaluate, open_dataset, train
    from vca_gen.attention.projected import ProjectedMixer
    from vca_gen.attention.registry import Site, list_attentions, register_attention
    from vca_gen.attention.swap import swap_attention
    from vca_gen.attention.vca import VisualContrastAttention
    from vca_gen.autoencoders.base import Autoencoder
    from vca_gen.autoencoders.registry import AutoencoderSite, register_autoencoder
    from vca_gen.conditions.base import Condition, register_condition
    from vca_gen.data.dataset import Dataset
    from vca_gen.diffusion.base import Batch, Objective
    from vca_gen.diffusion.ddpm import DiffusionObjective
    from vca_gen.diffusion.flow import FlowConfig, FlowObjective
    from vca_gen.diffusion.objective import ObjectiveSite, list_objectives, register_objective
    from vca_gen.diffusion.samplers import register_sampler
    from vca_gen.diffusion.sampling import register_guidance, solve
    from vca_gen.generation.pipeline import Pipeline
    from vca_gen.metrics.features import register_features
    from vca_gen.metrics.frechet import Gaussian, frechet_distance
    from vca_gen.metrics.inception_score import inception_score
    from vca_gen.metrics.kernel_distance import kernel_distance
    from vca_gen.metrics.manifolds import density_and_coverage, precision_and_recall
    from vca_gen.models.backbone import Backbone, create_model
    from vca_gen.models.network import BackboneSite, register_backbone
    from vca_gen.ops.backend import set_backend
    from vca_gen.runtime.errors import UserError
    from vca_gen.runtime.settings import Settings
    from vca_gen.training.optimizers import Optimizer, register_optimizer
    from vca_gen.weights.loading import load_model
