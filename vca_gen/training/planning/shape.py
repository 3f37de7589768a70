"""The shape of a run's model, as far as the settings decide it."""

from typing import Any

from vca_gen.attention.registry import options_by_mixer
from vca_gen.diffusion.families import model_fields_of
from vca_gen.models.config import model_changes, shape_of
from vca_gen.runtime.settings.base import as_items
from vca_gen.training.config import TrainConfig
from vca_gen.weights.card import ModelCard


def plan_shape(config: TrainConfig, parent: ModelCard | None) -> dict[str, Any]:
    """The `ModelConfig` fields that do not depend on the data. `parent` is the model being resumed or fine-tuned."""
    shape = parent.model.model_dump(exclude={"null_class", "flow_map"}) if parent else {}
    if not parent or config.model != parent.model.name:
        shape |= shape_of(config.model)
    shape |= model_changes(config.model_options) | model_fields_of(config.objective)
    inherited_options = shape["backbone_options"] if shape.get("backbone") == config.backbone else {}
    shape |= {"backbone": config.backbone, "backbone_options": inherited_options | config.backbone_options}
    if config.early_head or shape.get("flow_map"):
        shape["early_head"] = config.early_head
    options = options_by_mixer(as_items(config.attention), config.attention_options)
    return shape | {"attention": config.attention, "attention_options": options}
