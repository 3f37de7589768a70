"""The registry of objectives, and the plain objective of each family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vca_gen.diffusion.ddpm import DiffusionObjective
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.diffusion.objective import Objective
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings.base import Settings

FAMILIES: dict[str, type[Objective]] = {"DiT": DiffusionObjective, "SiT": FlowObjective}
PLAIN_NAMES = {"DiT": "diffusion", "SiT": "flow"}
OBJECTIVES = Registry("objective")


@dataclass(frozen=True)
class ObjectiveSite:
    """The model that an objective will train."""

    flow: FlowConfig
    """The run's path and prediction, which a `FlowObjective` takes."""
    shape: tuple[int, int, int]
    """One example's (channels, height, width)."""
    width: int
    depth: int
    grid: tuple[int, int]
    """The height and width of the token grid."""
    num_classes: int = 0
    """The number of classes. As a label, this value means no class."""


def register_objective(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a class or function that takes (site, options) and gives an `Objective`.

    Args:
        name: What `--objective` calls it.
        options: The class of its `--objective-options`.
    """
    return OBJECTIVES.register(name, options)


def list_objectives() -> list[str]:
    """The names that `--objective` takes."""
    return sorted(OBJECTIVES)


def model_fields_of(name: str | None) -> dict[str, Any]:
    """The fields of `ModelConfig` that the objective of that name needs set."""
    return getattr(OBJECTIVES[name].build, "model_fields", {}) if name else {}


def create_objective(name: str, family: str, site: ObjectiveSite, options: Mapping[str, Any]) -> Objective:
    objective = OBJECTIVES[name].create(site, options=options)
    if not isinstance(objective, FAMILIES[family]):
        raise UserError(f"--objective {name} cannot train a {family} model: it is no {FAMILIES[family].__name__}.")
    if getattr(objective, "config", site.flow) != site.flow:
        raise UserError(f"--objective {name} must keep the run's flow settings, which its samplers will use.")
    return objective


def has_flow(family: str) -> bool:
    """Whether the settings of `FlowConfig` mean anything for the family, or for a model's name."""
    return FAMILIES.get(family.partition("-")[0]) is FlowObjective


def objective_for(family: str, flow: FlowConfig, device: torch.device) -> Objective:
    """The family's plain objective. It gives the held-out loss, whatever the model was trained under."""
    return FlowObjective(flow) if has_flow(family) else DiffusionObjective(device)


register_objective("diffusion")(lambda site, options: DiffusionObjective())
register_objective("flow")(lambda site, options: FlowObjective(site.flow))
