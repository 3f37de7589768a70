"""The recipes' settings, and the objective that they make together."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from vca_gen.diffusion.base import Objective
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.objective import PLAIN_NAMES, ObjectiveSite, create_objective, has_flow
from vca_gen.models.backbone import empty_model
from vca_gen.models.config import ModelConfig
from vca_gen.models.network import TRANSFORMER
from vca_gen.recipes.alignment import Alignment
from vca_gen.recipes.cosine import Cosine
from vca_gen.recipes.early_head import EarlyHead
from vca_gen.recipes.routing import GridAt, Routing
from vca_gen.recipes.teacher import Teacher
from vca_gen.recipes.times import Times
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.limits import TrainingSteps
from vca_gen.runtime.seeds import derive_seed
from vca_gen.runtime.settings import Settings

_TEACHERS = {"none": None, "auto": "auto", "dinov2": "facebook/dinov2-base"}
# The width of dinov2-base. A size S step has fewer multiply-adds than the teacher's pass, and REPA was not run on S.
LEAST_ALIGNED_WIDTH = 768


class RecipeConfig(Settings):
    """The settings of the training recipes: time sampling, the cosine loss, alignment and token routing."""

    time_sampling: Literal["uniform", "logit-normal"] = "uniform"
    """SiT: logit-normal trains more on the middle of the path."""
    logit_mean: float = 0.0
    """The mean of the times' logits. Lower is noisier."""
    logit_std: PositiveFloat = 1.0
    """Their standard deviation."""
    cosine_weight: NonNegativeFloat = 0.0
    """SiT: the weight of a loss on the velocity's direction. LightningDiT has 1."""
    align_teacher: Annotated[str | None, BeforeValidator(lambda name: _TEACHERS.get(str(name).lower(), name))] = None
    """Align to this DINOv2, a hub id or a folder. dinov2 is facebook/dinov2-base, the published teacher. auto is that
    one for a model of size B or more, and none for a narrower one."""
    align_weight: PositiveFloat = 0.5
    """The weight of the alignment loss."""
    align_block: PositiveInt | None = None
    """Align the stream after this many blocks. By default a third of them, at most 8, or the last before a route."""
    align_until: TrainingSteps | None = None
    """Stop aligning at this step."""
    align_spatial: bool = False
    """Use iREPA's convolutional projector, and normalise the teacher's features over each image."""
    route: bool = False
    """Let the middle blocks see one token of each 2 x 2 cell in training."""
    route_until: TrainingSteps | None = None
    """Train densely from this step. By default for the last fifth of the length that the run was first given."""

    def teacher_of(self, model: ModelConfig) -> str | None:
        if self.align_teacher == "auto":
            return _TEACHERS["dinov2"] if model.width >= LEAST_ALIGNED_WIDTH else None
        return self.align_teacher


class ObjectivePlan(Settings):
    """All that a run's objective is built from."""

    name: str | None = None
    options: dict[str, Any] = {}
    flow: FlowConfig = FlowConfig()
    recipes: RecipeConfig = RecipeConfig()

    def _aligned_block(self, model: ModelConfig) -> int:
        routed = model.routed_blocks if self.recipes.route else range(0)
        block = self.recipes.align_block or (routed.start if routed else min(8, max(1, model.depth // 3)))
        if block > model.depth:
            raise UserError(f"--align-block is {block}, and the model has {model.depth} blocks.")
        if routed and routed.start < block < routed.stop:
            raise UserError(
                f"--align-block {block} is inside the route. With --route, align at {routed.start} or before."
            )
        return block

    def _check(self, model: ModelConfig) -> None:
        recipes = self.recipes
        needs: dict[str, Any] = {
            "route": recipes.route and "--route",
            "hidden": recipes.teacher_of(model) and "--align-teacher",
        }
        needs |= {"end": model.flow_map and "--objective flow-map", "early": model.early_head and "--early-head"}
        needs["conditions"] = model.conditions and "A condition"
        rivals = {"--route": recipes.route, "--cosine-weight": recipes.cosine_weight, "--early-head": model.early_head}
        if model.flow_map and (rival := next((flag for flag, given in rivals.items() if given), None)):
            raise UserError(f"A flow map cannot be trained with {rival}. Leave it out, or pass --no-route after fast.")
        for argument, flag in needs.items() if model.backbone != TRANSFORMER else ():
            if flag and not empty_model(model).offers(argument):
                raise UserError(
                    f"{flag} needs a backbone whose forward takes `{argument}`, and {model.backbone}'s does not."
                )
        if not has_flow(model.family) and (recipes.time_sampling != "uniform" or recipes.cosine_weight):
            raise UserError(f"--time-sampling and --cosine-weight are for SiT models, and the model is {model.name}.")
        if model.family == "DiT" and not model.learn_sigma and self.name in (None, PLAIN_NAMES["DiT"]):
            raise UserError("DiT's loss trains the variance, so it needs a model with learn_sigma=true.")
        if recipes.cosine_weight and self.flow.prediction not in ("velocity", "data"):
            raise UserError(f"--cosine-weight needs --prediction velocity or data, not {self.flow.prediction}.")
        if recipes.cosine_weight and model.in_channels == 1:
            raise UserError("--cosine-weight compares directions over channels, and this data has one. Set it to 0.")
        for rows, columns in map(model.grid_of, (model.input_size, *model.buckets)):
            if recipes.route and (model.depth < 3 or rows % 2 or columns % 2):
                raise UserError(
                    f"--route needs 3 blocks or more and an even token grid, and this model has {model.depth} and "
                    f"{rows} x {columns}. Change --image-size, or pass --no-route."
                )
        if recipes.route and model.class_tokens:
            raise UserError("--route cannot go with class tokens. Pass --no-route.")
        if recipes.route and "gmm" in model.attention.split(","):
            raise UserError(
                "--route cannot go with gmm attention, which has a weight for each place on the whole grid."
            )

    def build(self, model: ModelConfig, seed: int, grid_at: GridAt | None = None) -> Objective:
        """Builds the objective, wrapped in its recipes. `seed` gives its parameters the same start on every rank."""
        self._check(model)
        recipes, (height, width) = self.recipes, model.input_size
        site = ObjectiveSite(
            self.flow, (model.in_channels, height, width), model.width, model.depth, model.grid, model.num_classes
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "objective"))
            objective = create_objective(self.name or PLAIN_NAMES[model.family], model.family, site, self.options)
            if recipes.time_sampling != "uniform" or self.flow.time_shift != 1:
                mean = None if recipes.time_sampling == "uniform" else recipes.logit_mean
                objective = Times(objective, mean, recipes.logit_std, self.flow.time_shift)
            if recipes.cosine_weight:
                objective = Cosine(objective, self.flow, recipes.cosine_weight)
            if model.early_head:
                objective = EarlyHead(objective)
            if recipes.route:
                objective = Routing(objective, model.grid, recipes.route_until, grid_at)
            if teacher_name := recipes.teacher_of(model):
                block, teacher = self._aligned_block(model), Teacher(teacher_name, model.grid)
                settings = recipes.align_weight, recipes.align_until, recipes.align_spatial
                objective = Alignment(objective, teacher, model.width, block, *settings)
        return objective
