"""Class-conditional image generation with DiT, SiT and Visual-Contrast Attention."""

from vca_gen.attention.projected import ProjectedMixer
from vca_gen.attention.registry import Site, list_attentions, register_attention
from vca_gen.attention.swap import swap_attention
from vca_gen.attention.vca import VisualContrastAttention
from vca_gen.generation.pipeline import Pipeline
from vca_gen.models.backbone import create_model
from vca_gen.ops.backend import set_backend
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings import Settings
from vca_gen.weights.loading import load_model

__all__ = [
    "Pipeline",
    "ProjectedMixer",
    "Settings",
    "Site",
    "UserError",
    "VisualContrastAttention",
    "create_model",
    "list_attentions",
    "load_model",
    "register_attention",
    "set_backend",
    "swap_attention",
]
