"""One request for images, with the settings of sampling resolved against the model's card."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.labels.classes import match_classes
from vca_gen.diffusion.ddpm import TRAINING_STEPS
from vca_gen.diffusion.editing import StepCallback
from vca_gen.diffusion.families import FAMILIES
from vca_gen.diffusion.flow_map import FLOW_MAP
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.config import meanings
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import require_plugins
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.sampling.labels import Label
from vca_gen.sampling.originals import Originals
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)

InputReader = Callable[[Sequence[int]], dict[str, Tensor]]
"""From the numbers of generated images to a batch of each further input, as `Dataset.read_inputs` gives."""


@dataclass(frozen=True)
class Request:
    """All that decides a set of numbered images. Image i has `labels[i]`, and does not depend on its batch."""

    labels: Sequence[Label]
    sampling: SamplerConfig
    """As `resolve_sampling` gives it."""
    cfg_scale: float = 1.0
    seed: int = 0
    batch_size: int = 32
    noise: Tensor | None = None
    """Each image's first noise, (images, channels, height, width), in place of the seed's."""
    generators: Sequence[torch.Generator] = ()
    """Each image's source of noise, in place of the seed's."""
    inputs: InputReader | None = None
    originals: Originals | None = None
    """The pictures to edit."""
    on_step: StepCallback | None = None
    first: int = 0
    """The number of the first image to draw, where those before it are there already."""

    def check(self, family: str) -> None:
        """Raises if the sampler cannot do what the rest of the request asks of a model of that family."""
        if (self.originals or self.on_step) and not self.sampling.traits.stepwise:
            raise UserError(
                f"--sampler {self.sampling.sampler} cannot edit a picture or report its steps. "
                f"Use {FAMILIES[family].samplers[0]}, for example."
            )
        if self.inputs is None and self.sampling.condition_scale != 1:
            self.sampling.refuse_idle(["condition_scale"], "where no condition is given")

    def calls_a_batch(self) -> int | None:
        """The network calls for one batch without mixtures, where they are known beforehand."""
        if self.sampling.condition_scale != 1 or (self.originals and self.originals.strength < 1):
            return None
        return self.sampling.traits.calls(self.sampling)

    def batches(self) -> list[range]:
        numbers = range(len(self.labels))
        return [numbers[start : start + self.batch_size] for start in numbers[self.first :: self.batch_size]]


def quick_sampling(card: ModelCard) -> dict[str, Any]:
    """A sampler and its steps that draw well from this model in about 25 network calls. The small models with a
    stem do no better than in half of those."""
    if card.flow.path_type == "linear" and not card.flow.has_singular_end:
        return {"sampler": "dpmpp", "num_sampling_steps": 12 if card.model.stem else 25}
    return {"sampler": "heun_euler", "num_sampling_steps": 13}


def with_the_model_s_own(asked: SamplerConfig, card: ModelCard, quick: bool) -> SamplerConfig:
    """The settings, over those of the card, and under `quick` over those of `quick_sampling`."""
    empty = [name for name, value in asked.part(SamplerConfig).items() if value is None]
    layers = asked.as_layers().only(SamplerConfig.model_fields).without(empty)
    own = {name: value for name, value in card.sampling.items() if name in SamplerConfig.model_fields}
    if asked.sampler is None:
        require_plugins(card.plugins, "sampler")
    elif asked.sampler != own.get("sampler"):
        of_its_sampler = {"atol", "rtol", "sampler_options"}
        if card.fixed_guidance:
            of_its_sampler.add("num_sampling_steps")
        own = {name: value for name, value in own.items() if name not in of_its_sampler}
    if asked.is_open("guidance"):
        require_plugins(card.plugins, "guidance")
    if asked.guidance_options:  # They may be for another rule than the card's.
        own.pop("guidance_options", None)
    settings = SamplerConfig.resolve(layers.add(Origin.SOURCE, own))
    usual = quick_sampling(card)
    if quick and settings.sampler in (None, usual["sampler"]) and settings.num_sampling_steps < TRAINING_STEPS:
        return settings.with_layer(Origin.AUTOMATIC, usual)
    return settings


def _check_scale(card: ModelCard, scale: float, has_guide: bool) -> None:
    if card.fixed_guidance:
        if scale != card.fixed_guidance or has_guide:
            raise UserError(
                f"This flow map was trained with its guidance of {card.fixed_guidance:g} folded in, and takes no "
                "other. Leave out --cfg-scale and --guide, or train one with --objective-options cfg_scale=SCALE."
            )
    elif scale != 1 and not (has_guide or card.has_null_class):
        raise UserError("This model was trained without label dropout, so it cannot be guided. Pass --cfg-scale 1.")
    if scale < 1:
        log.warning("Guidance %g pushes away from the class. It is 1, not 0, that turns guidance off.", scale)


def resolve_sampling(
    asked: SamplerConfig, card: ModelCard, cfg_scales: Sequence[float], has_guide: bool = False, quick: bool = True
) -> SamplerConfig:
    """The settings with nothing left to decide. Raises now what sampling at those scales would raise later."""
    merged = with_the_model_s_own(asked, card, quick)
    sampling = merged.resolved(card.model.family, card.vae == PIXELS)
    merged.refuse_idle(sampling.idle_options(), f"on --sampler {sampling.sampler}")
    if card.fixed_guidance:
        asked.refuse_idle(["guidance_interval", "guidance", "cfg_channels"], "on a flow map")
    elif sampling.sampler == FLOW_MAP:
        raise UserError(f"--sampler {FLOW_MAP} needs a model that was trained with --objective {FLOW_MAP}.")
    elif set(cfg_scales) == {1} and sampling.condition_scale == 1:
        asked.refuse_idle(["guidance_interval", "guidance"], "at --cfg-scale 1")
        if has_guide:
            raise UserError("--guide has no effect at --cfg-scale 1. Give a larger scale, or leave it out.")
    if sampling.internal_guidance != 1 and not card.model.early_head:
        raise UserError("--internal-guidance needs a model that was trained with --early-head.")
    can_drop = card.model.conditions and card.trained_without_conditions and card.trained_unconditional
    if sampling.condition_scale != 1 and (card.fixed_guidance or not can_drop):
        raise UserError(
            "--condition-scale needs a model with conditions that is no flow map, and was trained with "
            "--condition-dropout and --label-dropout above 0."
        )
    sampling.traits.check(card.sampling_flow, sampling.num_sampling_steps)
    for scale in cfg_scales:
        _check_scale(card, scale, has_guide)
    return sampling


def check_guide(card: ModelCard, guide: ModelCard) -> int | None:
    """Raises unless `guide` can guide that model. For a guide of other classes it returns the guide's label for no
    class, whose output then stands in for the model's own (Zhong et al.'s domain guidance)."""

    def task(each: ModelCard) -> dict[str, object]:
        shape = each.model.model_dump(include={"family", "input_size", "in_channels"})
        return shape | each.flow.meaning() | {"conditions": meanings(each.model.conditions)}

    ours, theirs = task(card), task(guide)
    differing = [name for name in ours if ours[name] != theirs[name]]
    if card.vae_encoder and guide.vae_encoder and card.vae_encoder != guide.vae_encoder:
        differing.append("VAE")
    count = len(card.class_names)
    matched = match_classes(card.class_names, card.named_classes, guide.class_names, guide.named_classes)
    has_other_classes = count != len(guide.class_names) or matched != {index: index for index in range(count)}
    if has_other_classes and not guide.has_null_class:
        differing.append("classes")
    if differing:
        raise UserError(f"--guide must be a weaker model of the same task, and differs in its {', '.join(differing)}.")
    return guide.model.num_classes if has_other_classes else None
