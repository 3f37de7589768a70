"""The names that the package offers as `vca_gen.NAME`. Every submodule is private."""

from vca_gen.attention.backend import set_backend
from vca_gen.attention.mixer import ProjectedMixer
from vca_gen.attention.registry import Site, list_attentions, register_attention
from vca_gen.attention.swap import swap_attention
from vca_gen.attention.vca import VisualContrastAttention
from vca_gen.commands.jobs import Evaluation, compare, evaluate, open_dataset, train
from vca_gen.data.conditions import Condition, register_condition
from vca_gen.data.dataset import Dataset
from vca_gen.diffusion.ddpm import DiffusionObjective
from vca_gen.diffusion.families import ObjectiveSite, list_objectives, register_objective
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.diffusion.guidance import register_guidance
from vca_gen.diffusion.objective import Batch, Objective
from vca_gen.diffusion.samplers import register_sampler
from vca_gen.diffusion.sampling import solve
from vca_gen.evaluation.metrics.features import register_features
from vca_gen.evaluation.metrics.fidelity import inception_score, kernel_distance
from vca_gen.evaluation.metrics.frechet import Gaussian, frechet_distance
from vca_gen.evaluation.metrics.manifolds import density_and_coverage, precision_and_recall
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.autoencoders.registry import AutoencoderSite, register_autoencoder
from vca_gen.models.building import create_model
from vca_gen.models.network import BackboneSite, register_backbone
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings
from vca_gen.sampling.pipeline import Pipeline
from vca_gen.training.optimizers import Optimizer, register_optimizer
from vca_gen.weights.loading import load_model

__all__ = [name for name in dir() if not name.startswith("_")]
