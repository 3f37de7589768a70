"""The loss of training: the objective's own, plus a flat list of terms that the recipes add."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.diffusion.objective import Batch, Objective
from vca_gen.models.config import ModelConfig
from vca_gen.models.dropout import draw_dropout_keys
from vca_gen.models.network import Prediction, with_inputs
from vca_gen.models.transformer import AUGMENTATION, DROPOUT_KEYS
from vca_gen.runtime.devices import Precision
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings, as_items
from vca_gen.runtime.settings.limits import TrainingSteps
from vca_gen.training.recipes.augmentation import AMOUNTS, Augmentation, AugmentationEmbedding

MOST_LOSSES = 16
# The key in `batch.extras` of the pixels that terms get. An objective's own extras lie beside it.
TERM_IMAGES = "the terms' images"
_TEACHERS = {"none": None, "auto": "auto", "dinov2": "facebook/dinov2-base"}
# The width of dinov2-base. A size S step has fewer multiply-adds than the teacher's pass, and REPA was not run on S.
LEAST_ALIGNED_WIDTH = 768


def _as_augmentations(value: Any) -> Any:
    return sorted({str(item).lower() for item in as_items(value)} - {"none"})


class RecipeConfig(Settings):
    """The settings of the training recipes: time sampling, the cosine loss, alignment, augmentation and routing."""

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
    augment: Annotated[list[Augmentation], BeforeValidator(_as_augmentations)] = []
    """Any of flip, shift and zoom, or none. The model is told of each, so they hardly show in its samples."""
    distil: float = Field(default=0.0, ge=0, le=1)
    """With --init-from: this share of the loss is the error to the source's own output."""
    route: bool = False
    """Let the middle blocks see one token of each 2 x 2 cell in training."""
    route_until: TrainingSteps | None = None
    """Train densely from this step. By default for the last fifth of the length that the run was first given."""

    def teacher_of(self, model: ModelConfig) -> str | None:
        if self.align_teacher == "auto":
            return _TEACHERS["dinov2"] if model.width >= LEAST_ALIGNED_WIDTH else None
        return self.align_teacher


class Term(nn.Module):
    """A loss on the model call that the objective trains. It is added at `weight`, and logged as `loss_NAME`."""

    name: ClassVar[str]
    weight: float

    def wants_images(self, step: int) -> bool:
        """Whether it needs the examples' uint8 pixels in this step. They are then `batch.extras[TERM_IMAGES]`."""
        return False

    def prepare(self, device: torch.device, precision: Precision, compiled: bool) -> None:
        """Called once before training, so that a frozen network can follow the step's device and number format."""

    def model_arguments(self, batch: Batch) -> dict[str, Any]:
        """What it needs of each call of the model, such as `hidden`."""
        return {}

    def forward(self, prediction: Prediction, batch: Batch) -> Tensor:
        """One value for each example."""
        raise NotImplementedError


class Cosine(Term):
    """LightningDiT's loss (Yao et al., arXiv 2501.01423): 1 minus the cosine, over channels, between the predicted and
    the true velocity."""

    name = "cosine"

    def __init__(self, flow: FlowConfig, weight: float) -> None:
        super().__init__()
        self.velocities, self.weight = FlowObjective(flow).velocities, weight

    def forward(self, prediction: Prediction, batch: Batch) -> Tensor:
        predicted, true = self.velocities(prediction.output.float(), batch.data, batch.noise, batch.t)
        # A fresh model predicts zero, where the gradient is 1 / eps. A large eps keeps that spike out of Adam's state.
        return 1 - F.cosine_similarity(predicted, true, dim=1, eps=1e-2).mean((1, 2))


class EarlyHead(Term):
    """Trains the model's early head on the same target as its last layer (CVL-UESTC/Internal-Guidance)."""

    name, weight = "early", 0.5

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.plain_loss = objective.loss

    def model_arguments(self, batch: Batch) -> dict[str, Any]:
        return {"early": True}

    def forward(self, prediction: Prediction, batch: Batch) -> Tensor:
        return self.plain_loss(cast(Tensor, prediction.early).float(), batch.data, batch.noise, batch.t)


def random_route(grid: tuple[int, int], size: int, generator: torch.Generator | None) -> Tensor:
    """(size, tokens / 4): for each example, the index of one random token in each 2 x 2 cell of the grid.

    The other tokens skip the middle blocks, as in TREAD (Krause et al., arXiv 2501.04765). The choice by cell is from
    SPRINT, and keeps a grid for VCA.
    """
    height, width = grid
    down, across = torch.randint(2, (2, size, height // 2, width // 2), generator=generator)
    rows, columns = torch.arange(0, height, 2)[:, None] + down, torch.arange(0, width, 2) + across
    return (rows * width + columns).flatten(1)


def _trained_call(calls: Sequence[Prediction], loss: Tensor) -> Prediction:
    """The first call whose output the loss is trained through. An objective may also call the model for a target."""
    trained = [
        call for call in calls if len(call.output) == len(loss) and call.output.requires_grad == loss.requires_grad
    ]
    if len(trained) > 1 and loss.requires_grad:
        outputs = [call.output for call in trained]
        gradients = torch.autograd.grad(loss.sum(), outputs, retain_graph=True, allow_unused=True)
        trained = [call for call, gradient in zip(trained, gradients, strict=True) if gradient is not None]
    if not trained:
        raise UserError(
            "These recipes need an objective that trains a call of the model with one row for each example."
        )
    return trained[0]


class Loss(nn.Module):
    """All that a step minimises. It also draws what the step needs besides its noise: times, routes and extras."""

    def __init__(self, objective: Objective, terms: Sequence[Term], recipes: RecipeConfig, model: ModelConfig) -> None:
        super().__init__()
        self.objective, self.terms = objective, cast(Sequence[Term], nn.ModuleList(terms))
        self.recipes, self.model_config = recipes, model
        self.embedder = AugmentationEmbedding(model.width) if recipes.augment else nn.Identity()

    def by_stored_name(self, tensors_of: Callable[[nn.Module], Iterable[tuple[str, Any]]]) -> dict[str, Any]:
        """The tensors of the objective, of the augmentation and of the terms, under their names in a checkpoint."""
        tensors = dict(tensors_of(self.objective)) | dict(tensors_of(self.embedder))
        return tensors | {f"terms.{term.name}.{name}": each for term in self.terms for name, each in tensors_of(term)}

    def times(self, uniform: Tensor) -> Tensor:
        """Training times, from uniform draws. Logit-normal times are from Esser et al., arXiv 2403.03206."""
        if self.recipes.time_sampling == "logit-normal":
            uniform = torch.sigmoid(self.recipes.logit_mean + self.recipes.logit_std * torch.special.ndtri(uniform))
        return self.objective.times(self.objective.shift_draws(uniform))

    def draw(
        self, size: int, generator: torch.Generator | None, step: int, sides: Sequence[int], routed: bool
    ) -> dict[str, Tensor]:
        """The random extras of a global batch whose examples have that height and width. `routed` asks for a route."""
        drawn = dict(self.objective.draw(size, generator, step))
        for name, rows in drawn.items():
            if (name == "route" and self.recipes.route) or rows.shape[:1] != (size,):
                raise UserError(f"The objective's draw of '{name}' needs another name, or {size} rows.")
        if routed:
            drawn["route"] = random_route(self.model_config.grid_of(sides), size, generator)
        if self.model_config.dropout:
            drawn[DROPOUT_KEYS] = draw_dropout_keys(size, generator)
        return drawn

    def wants_images(self, step: int) -> bool:
        return self.objective.wants_images(step) or any(term.wants_images(step) for term in self.terms)

    def extras_from_images(self, images: Tensor, step: int) -> dict[str, Tensor]:
        """Terms get the pixels themselves, so that their work on them lies inside the step's CUDA graph."""
        extras = self.objective.extras_from_images(images, step) if self.objective.wants_images(step) else {}
        if any(term.wants_images(step) for term in self.terms):
            return {**extras, TERM_IMAGES: images}
        return extras

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        """Losses by name, each (batch,). `loss` is the total. The objective runs once, whatever the terms."""
        needs = {}
        if self.recipes.route and "route" in batch.extras:
            needs["route"] = batch.extras["route"]
        for term in self.terms:
            needs |= term.model_arguments(batch)
        if AMOUNTS in batch.extras:
            batch = replace(batch, inputs={**batch.inputs, AUGMENTATION: self.embedder(batch.extras[AMOUNTS])})
        if DROPOUT_KEYS in batch.extras:
            batch = replace(batch, inputs={**batch.inputs, DROPOUT_KEYS: batch.extras[DROPOUT_KEYS]})
        if batch.inputs:
            model = with_inputs(model, batch.inputs)
        calls = []

        def call(*arguments: Tensor, **own: Any) -> Any:
            result = Prediction.of(model(*arguments, **own | needs))
            calls.append(result)
            if own.get("hidden") is None:
                return result.output
            if needs.get("hidden", own["hidden"]) != own["hidden"]:  # The objective's own stream takes a second pass.
                result = Prediction.of(model(*arguments, **needs | own))
            return result.output, result.hidden

        losses = self._checked(self.objective(call if needs or self.terms else model, batch), len(batch.data))
        total = losses["loss"]
        if self.terms:
            prediction = _trained_call(calls, total)
            if self.recipes.distil:
                total = (1 - self.recipes.distil) * total
            for term in self.terms:
                losses[term.name] = term(prediction, batch)
                total = total + term.weight * losses[term.name]
        # DDP waits for a gradient of every parameter, so one that this step leaves idle gets one of zero.
        for parameter in self.parameters():
            if parameter.requires_grad:
                total = total + 0 * parameter.flatten()[0]
        return losses | {"loss": total}

    def _checked(self, losses: Any, size: int) -> dict[str, Tensor]:
        is_whole = isinstance(losses, dict) and "loss" in losses and len(losses) + len(self.terms) <= MOST_LOSSES
        if not is_whole or any(getattr(each, "shape", None) != (size,) for each in losses.values()):
            raise UserError(
                f"{type(self.objective).__name__} must return a dict of up to {MOST_LOSSES} losses, one of them named "
                "'loss', each with one value an example."
            )
        return dict(losses)
