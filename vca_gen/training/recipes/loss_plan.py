"""Builds a run's loss from its objective and its recipes, and refuses those that cannot go together."""

from typing import Any

import torch

from vca_gen.diffusion.families import PLAIN_NAMES, ObjectiveSite, create_objective, has_flow
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.building import empty_model
from vca_gen.models.config import TRANSFORMER, ModelConfig
from vca_gen.models.dry_run import require_runnable
from vca_gen.models.network import build_network
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import derive_seed
from vca_gen.runtime.settings.base import Settings
from vca_gen.training.loss import Cosine, EarlyHead, Loss, RecipeConfig, Term
from vca_gen.training.recipes.alignment import Alignment, Teacher
from vca_gen.training.recipes.distillation import Distillation, source_config_for


def _check_backbone(model: ModelConfig, recipes: RecipeConfig) -> None:
    """Raises if a plugin's backbone lacks an argument that a recipe needs."""
    needs = {
        "route": ("--route", recipes.route),
        "hidden": ("--align-teacher", recipes.teacher_of(model)),
        "end": ("--objective flow-map", model.flow_map),
        "early": ("--early-head", model.early_head),
        "conditions": ("A condition, dropout or --augment", model.conditions or model.dropout or recipes.augment),
    }
    for argument, (name, is_used) in needs.items():
        if is_used and not empty_model(model).offers(argument):
            raise UserError(
                f"{name} needs a backbone whose forward takes `{argument}`, and {model.backbone}'s does not."
            )


def _check_route(model: ModelConfig) -> None:
    for rows, columns in map(model.grid_of, model.input_sizes):
        if model.depth < 3 or rows % 2 or columns % 2:
            raise UserError(
                f"--route needs 3 blocks or more and an even token grid, and this model has {model.depth} and "
                f"{rows} x {columns}. Change --image-size, or pass --no-route."
            )
    if model.class_tokens:
        raise UserError("--route cannot go with class tokens. Pass --no-route.")


def _aligned_block(model: ModelConfig, recipes: RecipeConfig) -> int:
    routed = model.routed_blocks if recipes.route else range(0)
    usual = routed.start if routed else min(8, max(1, model.depth // 3))
    block = recipes.align_block or usual
    if block > model.depth:
        raise UserError(f"--align-block is {block}, and the model has {model.depth} blocks.")
    if block in routed[1:]:
        raise UserError(f"--align-block {block} is inside the route. With --route, align at {routed.start} or before.")
    return block


class LossPlan(Settings):
    """All that a run's loss is built from."""

    objective: str | None = None
    """By default the family's plain one."""
    options: dict[str, Any] = {}
    flow: FlowConfig = FlowConfig()
    recipes: RecipeConfig = RecipeConfig()
    source: ModelConfig | None = None
    """The model that is distilled. The term starts with random weights in its shape, which serve for a trial."""

    def _check(self, model: ModelConfig) -> None:
        recipes = self.recipes
        rivals = {"--route": recipes.route, "--cosine-weight": recipes.cosine_weight, "--early-head": model.early_head}
        rivals["--distil"] = recipes.distil
        if model.flow_map and any(rivals.values()):
            rival = next(name for name, is_used in rivals.items() if is_used)
            raise UserError(f"A flow map cannot be trained with {rival}. Leave it out, or pass --no-route after fast.")
        if model.backbone != TRANSFORMER:
            _check_backbone(model, recipes)
        if not has_flow(model.family) and (recipes.time_sampling != "uniform" or recipes.cosine_weight):
            raise UserError(f"--time-sampling and --cosine-weight are for SiT models, and the model is {model.name}.")
        if model.family == "DiT" and not model.learn_sigma and self.objective in (None, PLAIN_NAMES["DiT"]):
            raise UserError("DiT's loss trains the variance, so it needs a model with learn_sigma=true.")
        if recipes.cosine_weight and self.flow.prediction not in ("velocity", "data"):
            raise UserError(f"--cosine-weight needs --prediction velocity or data, not {self.flow.prediction}.")
        if recipes.cosine_weight and model.in_channels == 1:
            raise UserError("--cosine-weight compares directions over channels, and this data has one. Set it to 0.")
        if recipes.route:
            _check_route(model)
        require_runnable(model, recipes.route)

    def build(self, model: ModelConfig, seed: int) -> Loss:
        """`seed` gives the loss's own parameters the same start on every rank."""
        self._check(model)
        recipes, (height, width) = self.recipes, model.input_size
        site = ObjectiveSite(
            self.flow, (model.in_channels, height, width), model.width, model.depth, model.grid, model.num_classes
        )
        terms: list[Term] = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "objective"))
            objective = create_objective(self.objective or PLAIN_NAMES[model.family], model.family, site, self.options)
            if recipes.cosine_weight:
                terms.append(Cosine(self.flow, recipes.cosine_weight))
            if model.early_head:
                terms.append(EarlyHead(objective))
            if recipes.distil:
                source = build_network(source_config_for(model, self.source or model))
                terms.append(Distillation(source, objective, recipes.distil))
            if teacher := recipes.teacher_of(model):
                block = _aligned_block(model, recipes)
                terms.append(Alignment(Teacher(teacher), model, block, recipes))
            return Loss(objective, terms, recipes, model)
