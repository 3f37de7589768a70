"""Learning from the model that --init-from names: fitting new mixers to its own, and distilling the whole."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.labels.classes import match_classes
from vca_gen.diffusion.objective import Batch, Objective
from vca_gen.models.building import fresh_model
from vca_gen.models.config import ModelConfig
from vca_gen.models.network import Prediction, with_inputs
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import Precision
from vca_gen.runtime.errors import UserError
from vca_gen.training.loss import Term
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.transfer import transfer


def source_config_for(student: ModelConfig, source: ModelConfig) -> ModelConfig:
    """The source's attention, in a model of the student's size, classes and conditions."""
    return student.replace(attention=source.attention, attention_options=source.attention_options, dropout=0)


def changed_blocks(student: ModelConfig, source: ModelConfig) -> list[int]:
    """The blocks whose mixer, or its options, are not the source's."""

    def mixer(config: ModelConfig, block: int) -> tuple[str, dict[str, Any]]:
        return config.mixer_of(block), config.attention_options[config.mixer_of(block)]

    return [block for block in range(student.depth) if mixer(student, block) != mixer(source, block)]


def frozen_source(start: LoadedWeights, card: ModelCard, seed: int) -> Backbone:
    """The source as a frozen model that takes the student's inputs."""
    source = fresh_model(source_config_for(card.model, start.card.model), seed)
    transfer(start, source, card.class_names, card.named_classes)
    return source.eval().requires_grad_(False)


def card_of_student(card: ModelCard, source: ModelCard) -> ModelCard:
    """The card of a student that learns from the source alone, and so is to be sampled as the source is. Raises if
    it has classes or conditions that the source cannot teach."""
    known = match_classes(card.class_names, card.named_classes, source.class_names, source.named_classes)
    new = [card.class_names[index] for index in card.trained_classes() if index not in known]
    if new := new or list(card.model.conditions.keys() - source.model.conditions.keys()):
        raise UserError(
            f"The source does not know '{new[0]}', so distilling it would never teach that. Convert it with no "
            "--data-path, and then train the result on your data with --config fine-tune."
        )
    return card.replace(sampling=source.sampling)


def _source_output(source: Backbone, noised: Tensor, batch: Batch) -> Tensor:
    with torch.no_grad():
        return with_inputs(source, batch.inputs)(noised, batch.t, batch.labels).float()


class Distillation(Term):
    """The squared error to the source's output. The source is no submodule, so it is neither trained nor saved."""

    name = "distil"

    def __init__(self, source: Backbone, objective: Objective, weight: float) -> None:
        super().__init__()
        self.weight, self._noised = weight, objective.noised
        self.set_source(source)

    def set_source(self, source: Backbone) -> None:
        self._held = (source.eval().requires_grad_(False),)

    @property
    def source(self) -> Backbone:
        return self._held[0]

    def prepare(self, device: torch.device, precision: Precision, compiled: bool) -> None:
        self.source.to(device)
        if compiled:
            self.source.compile_blocks()

    def forward(self, prediction: Prediction, batch: Batch) -> Tensor:
        target = _source_output(self.source, self._noised(batch.data, batch.noise, batch.t), batch)
        return (prediction.output.float() - target).square().mean((1, 2, 3))


class MixerFit(Objective):
    """Each new mixer's squared error to the source's mixer at the same block, on the source's own input there, over
    the size of that mixer's output (Chandrasegaran et al.'s grafting). The rest of the student never runs."""

    def __init__(self, plain: Objective, source: Backbone, student: Backbone, blocks: Sequence[int]) -> None:
        super().__init__()
        self.plain = plain
        new_by_old: dict[Any, Any] = {source.blocks[block].attn: student.blocks[block].attn for block in blocks}
        self._held = source, new_by_old

    def times(self, uniform: Tensor) -> Tensor:
        return self.plain.times(self.plain.shift_draws(uniform))

    def batch_noise_deviation(self) -> float:
        return self.plain.batch_noise_deviation()

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        (source, new_mixers), calls = self._held, []
        with ExitStack() as stack:
            for old in new_mixers:
                stack.enter_context(old.register_forward_hook(lambda *call: calls.append(call)))
            _source_output(source, self.plain.noised(batch.data, batch.noise, batch.t), batch)
        errors = []
        for old, inputs, target in calls:
            error = (new_mixers[old](*inputs).float() - target.float()).square().mean((1, 2))
            errors.append(error / (target.float().var((1, 2)) + 1e-8))
        return {"loss": torch.stack(errors).mean(0)}
