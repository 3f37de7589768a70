"""The automatic plan: every rule by which a run is planned from its data and its machine.

The rules use counts and no timing, so that the same command on the same machine always gives the same plan. Each
choice is an ordinary setting, and one that the user has made is left alone.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from vca_gen.data.survey.sizes import SMALLEST_LATENT_SIDE, USUAL_SIDE, Survey, in_whole_patches
from vca_gen.diffusion.families import has_flow
from vca_gen.evaluation.metrics.features import features_for_own_pictures
from vca_gen.evaluation.metrics.resnet import sides_for_resnet
from vca_gen.models.autoencoders.names import PIXELS, SD_STRIDE, vae_source
from vca_gen.models.autoencoders.registry import latent_shape
from vca_gen.models.config import TRANSFORMER, ModelConfig
from vca_gen.models.estimates import (
    DECODER_WORK,
    affordable_steps,
    block_work,
    decoding_seconds,
    stem_work,
)
from vca_gen.runtime.devices import memory_of
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.settings.image_size import sides_of, size_of
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.files import free_bytes
from vca_gen.training.config import TrainConfig
from vca_gen.training.planning.memory import settings_that_fit
from vca_gen.training.planning.shape import plan_shape
from vca_gen.training.preparation.own_cache import cache_bytes_each
from vca_gen.weights.card import ModelCard


class _Device(NamedTuple):
    """What suits one kind of device."""

    minutes: float
    """The length of a run that is given none."""
    side: int
    """The side of the largest picture to train on."""
    tokens: int
    batch: int


class _Size(NamedTuple):
    name: str
    options: dict[str, Any]
    fewest_pictures: int
    """A smaller set would only be copied sooner."""


_DEVICES = {"cpu": _Device(15, 32, 64, 32), "cuda": _Device(60, 256, 256, 64), "mps": _Device(60, 128, 256, 32)}
_SIZES = (
    _Size("Nano", {"depth": 2, "width": 96, "heads": 3}, 0),
    _Size("Nano", {"depth": 4, "width": 96, "heads": 3}, 0),
    _Size("Nano", {"depth": 6, "width": 128, "heads": 4}, 0),
    _Size("Nano", {"depth": 8, "width": 256, "heads": 4}, 1000),
    _Size("S", {}, 5000),
    _Size("B", {}, 100_000),
)
# For pixels on a CPU, where the patches are of 4 px or more and would leave seams.
_SIZES_WITH_A_STEM = (
    _Size("Nano", {"depth": 1, "width": 64, "heads": 2, "stem": [16, 32]}, 0),
    _Size("Nano", {"depth": 1, "width": 96, "heads": 3, "stem": [16, 48]}, 0),
    _Size("Nano", {"depth": 2, "width": 96, "heads": 3, "stem": [32, 64]}, 0),
    _Size("Nano", {"depth": 4, "width": 128, "heads": 4, "stem": [32, 64]}, 1000),
    _Size("Nano", {"depth": 8, "width": 256, "heads": 4, "stem": [64, 128]}, 5000),
)
# A CPU takes larger pictures as soon as it has as much time for each pixel as two threads' 15 minutes give 32 px.
_LARGER_SIDES_ON_A_CPU, _THREAD_MINUTES_A_PIXEL = (48, 64, 96), 30 / 32**2
_MOST_THREADS_THAT_HELP = 4
# A model is chosen only if the time allows it this many steps, and a batch is doubled only if it leaves these.
_FEWEST_STEPS, _STEPS_FOR_A_LARGER_BATCH = 4000, 30_000
_LARGEST_BATCH, _SMALL_GPU_BYTES = 256, 12 * 2**30
_MOST_PASSES, _PASSES_THAT_REPAY_A_CACHE = 3000, 3
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 0.1, 1000, 20
# Classes are balanced where their sizes differ so much, unless the smallest could then only be copied.
_UNEQUAL_RATIO, _FEWEST_TO_BALANCE = 5, 10
FEWEST_TO_LEARN_FROM = 100
_SAMPLING_STEPS, _SHARE_FOR_SCORES, _SCORES_A_RUN = 8, 0.04, 12
# A score has at least the first number of samples, unless they would take more than this share of all the time.
_USUAL_SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_SHARE_A_SCORE = 128, 16, 1024, 0.02
# About this many pictures are decoded for a preview, and for the least scores and verdict.
PREVIEW_PICTURES, _SCORED_PICTURES = 16, 100

# ResNet-18's multiply-adds for each pixel, at a third, since its convolutions run that much faster than our layers.
_FEATURE_WORK = 1.2e4

WITHOUT_TRAINED_FEATURES = (
    "ResNet-18 could not be downloaded, so the run scores itself by random filters. They do not see objects, and the "
    "verdict will not say whether the samples look real."
)

_RECIPE: dict[str, Any] = {
    "optimizer": "muon",
    "betas": [0.9, 0.95],
    "max_grad_norm": 1,
    "warmup_steps": 10,
}


class AutomaticPlan(NamedTuple):
    """What the rules have chosen."""

    settings: dict[str, Any]
    """A layer of settings, which any flag, config or source beats."""
    minutes: float
    """The time that the run is planned for."""
    notes: list[str]
    """What there is to say of the data."""


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(max(1, value)))))


class _Planner:
    """Holds the settings so far. Each rule proposes values, and the later rules read those that then hold."""

    def __init__(self, config: TrainConfig, found: Survey, processes: Processes, parent: ModelCard | None) -> None:
        self.config, self.processes, self.parent = config, processes, parent
        self.set, self.device = found, _DEVICES[processes.device.type]
        self.model_was_named = not config.is_open("model")
        self.minutes = config.max_minutes or self.device.minutes
        self.choices: dict[str, Any] = {}

    def choose(self, **choices: Any) -> None:
        self.choices |= choices
        self.config = self.config.with_layer(Origin.AUTOMATIC, choices)

    def _side_that_the_time_allows(self) -> int:
        if self.processes.device.type != "cpu":
            return self.device.side
        threads = min(_MOST_THREADS_THAT_HELP, torch.get_num_threads()) * self.processes.count
        pixels = self.minutes * threads / _THREAD_MINUTES_A_PIXEL
        return max([self.device.side, *(side for side in _LARGER_SIDES_ON_A_CPU if side**2 <= pixels)])

    def pictures(self) -> None:
        """The size, pixels or latents, and the patch: the smallest that keeps to the device's number of tokens."""
        config, cache = self.config, self.set.cache
        sides: Sequence[float] = self.set.sides
        side_in_time = self._side_that_the_time_allows()
        is_fixed = cache is not None or not config.is_open("image_size")
        if cache is None and is_fixed:
            sides = sides_of(config.image_size)
        elif cache is None:
            largest = side_in_time
            if not config.is_open("vae"):
                largest = min(USUAL_SIDE, largest * latent_shape(config.vae)[1])
            self.set.require_one_size(largest)
            sides = [side * min(1, largest / math.sqrt(math.prod(sides))) + 1e-6 for side in sides]
        if cache is None:
            self.choose(vae="ema" if min(sides) >= SMALLEST_LATENT_SIDE else PIXELS)
            if vae_source(self.config.vae) == PIXELS:
                self.choose(channels=1 if self.set.is_grey else 3)
            self.channels, self.stride = latent_shape(self.config.vae, self.config.channels)
        else:
            self.channels, self.stride = cache.shape[0], self.set.sides[0] // cache.shape[1]
        cells = [max(1, int(side) // self.stride) for side in sides]
        self.tokens = self.device.tokens
        if self.stride == 1 and side_in_time > self.device.side:  # Larger pictures keep the patch of 4 px.
            self.tokens = max(self.tokens, min(side_in_time**2, math.prod(cells)) // 4**2)
        self.patch = (
            plan_shape(config, self.parent)["patch_size"] if self.model_was_named else self._patch(cells, is_fixed)
        )
        self.input_size = cells
        if not is_fixed:
            unit = self.patch * self.stride * config.patches_a_cell
            # A thin picture's short side may have been shrunk to under one patch, which it does have.
            sides = [max(side, min(unit, own)) for side, own in zip(sides, self.set.sides, strict=True)]
            pixels = [in_whole_patches(side, unit, config.data_path) for side in sides]
            self.input_size = [side // self.stride for side in pixels]
            self.choose(image_size=size_of(*pixels))

    def _patch(self, cells: Sequence[int], must_divide: bool) -> int:
        patches = [patch for patch in (1, 2, 4, 8, 16) if not must_divide or not any(side % patch for side in cells)]
        if len(patches) > 1 and min(cells) >= 8 and self.channels <= 4:
            del patches[0]  # A token for each pixel would take four times as long, and gain little.
        fitting = [patch for patch in patches if math.prod(side // patch for side in cells) <= self.tokens]
        return fitting[0] if fitting else patches[-1]

    def _model(self, config: TrainConfig) -> ModelConfig:
        shape = {"input_size": self.input_size, "in_channels": self.channels, "buckets": [], "conditions": {}}
        return ModelConfig.parse(plan_shape(config, self.parent) | shape)

    def _affordable_steps(self, config: TrainConfig, batch: int) -> int:
        processes = self.processes
        return affordable_steps(self._model(config), batch // processes.count, 60 * self.minutes, processes.device)

    def _suits_the_options(self, candidate: dict[str, Any]) -> bool:
        """Whether that model can have what the user asks of it, such as a width or an early head."""
        with suppress(UserError):
            return bool(self._model(self.config.with_layer(Origin.AUTOMATIC, candidate)))
        return False

    def _early_head_in_place_of_classes(self) -> None:
        """A set of one class gives classifier-free guidance nothing to push towards."""
        config = self.config
        if len(self.set.class_names) == 1 and config.backbone == TRANSFORMER and not (config.objective or config.route):
            choice = {"early_head": max(1, self._model(config).depth // 3)}
            if self._suits_the_options(choice):
                self.choose(**choice)

    def model(self) -> None:
        """The largest model that the set, the GPU and the time allow, and the batch."""
        device = self.processes.device
        is_small_gpu = device.type != "cpu" and memory_of(device) < _SMALL_GPU_BYTES
        self.choose(global_batch_size=self.device.batch)
        config, batch = self.config, self.config.global_batch_size
        if not self.model_was_named:
            takes_a_stem = (
                device.type == "cpu" and self.stride == 1 and self.patch >= 4 and config.backbone == TRANSFORMER
            )
            candidates = [
                {"model": f"SiT-{size.name}/{self.patch}", "model_options": size.options}
                for size in (_SIZES_WITH_A_STEM if takes_a_stem else _SIZES)
                if self.set.size >= size.fewest_pictures and not (is_small_gpu and size.name == "B")
                if size.options.get("depth", 3) >= 3 or not config.route  # A route needs a block between two others.
            ]
            candidates = [each for each in candidates if self._suits_the_options(each)]
            if not candidates:
                candidates = [{"model": f"SiT-Nano/{self.patch}"}]
            allowed = [
                each
                for each in candidates
                if self._affordable_steps(config.with_layer(Origin.AUTOMATIC, each), batch) >= _FEWEST_STEPS
            ]
            if (config.max_steps or _FEWEST_STEPS) < _FEWEST_STEPS:
                allowed = allowed[:2]  # A large model learns no more than a small one in so few steps.
            self.choose(**(allowed[-1] if allowed else candidates[0]))
            self._early_head_in_place_of_classes()
        while (
            2 * batch <= min(_LARGEST_BATCH, self.set.size // 4)
            and self._affordable_steps(self.config, 2 * batch) >= _STEPS_FOR_A_LARGER_BATCH
        ):
            batch *= 2
        self.choose(global_batch_size=max(batch, self.processes.count))

    def memory(self) -> None:
        """How many pictures a GPU takes at a time. It comes after the optimiser is known."""
        config, processes = self.config, self.processes
        if processes.device.type != "cpu":
            images = math.ceil(config.global_batch_size / processes.count)
            fitting = settings_that_fit(config, self._model(config), images, processes.device)
            self.choose(**{name: value for name, value in fitting.items() if value})

    def recipe(self) -> None:
        """The optimiser, its rate and the rate's fall, and for a flow its times and its prediction."""
        model = self._model(self.config)
        self.choose(**_RECIPE, lr_by_width=0.3 if self.steps < _FEWEST_STEPS else 0.15)
        if model.stem:
            self.choose(lr_by_width=0.2)
        if self.steps > 2 * _RECIPE["warmup_steps"]:  # A shorter run has hardly reached its rate.
            self.choose(lr_schedule="linear")
        if self.config.lr_schedule == "linear":
            self.choose(min_lr_ratio=0.02)
        if has_flow(model.family) and not self.parent:
            self.choose(time_sampling="logit-normal")
            if model.stem and self.config.time_sampling == "logit-normal":
                self.choose(logit_mean=0.4)
            values, room = model.noise_and_room
            if values > room:
                self.choose(prediction="data")

    def length(self) -> None:
        """How long it may train, and what follows from the passes that it will make over the set."""
        config, count = self.config, self.set.size
        batch = config.global_batch_size
        affordable = self.affordable = self._affordable_steps(config, batch)
        most = max(_FEWEST_STEPS, _MOST_PASSES * count // batch)
        self.choose(max_steps=most if config.max_minutes else min(most, affordable))
        self.steps = self.config.total_steps(count)
        if config.max_minutes:
            self.steps = min(self.steps, affordable)
        sizes = self.set.class_sizes
        if sizes and not config.buckets and max(sizes) >= _UNEQUAL_RATIO * min(sizes):
            passes_over_the_smallest = self.steps * batch / len(sizes) / min(sizes)
            if min(sizes) >= _FEWEST_TO_BALANCE and passes_over_the_smallest <= _MOST_PASSES:
                self.choose(balance_classes=True)
        if count >= _FEWEST_TO_HOLD_OUT:
            self.choose(val_share=min(_HELD_OUT_SHARE, _MOST_HELD_OUT / count))
        can_encode = self.set.cache is None and not (config.buckets or config.skip_broken)
        if can_encode and self.steps * batch / count >= _PASSES_THAT_REPAY_A_CACHE:
            needed = count * cache_bytes_each((self.channels, *self.input_size), self.config.vae)
            self.choose(encode=2 * needed < free_bytes(config.run_dir or config.results_dir))

    def notes(self) -> Iterator[str]:
        if self.set.size < FEWEST_TO_LEARN_FROM:
            yield "This set is too small to learn from without copying. Collect a few hundred pictures or more."
        if not (self.choices["keep_best"] or self.config.keep_best):
            yield "--max-minutes has no room for scores, which go through the VAE, so the run will give no verdict."
        if self.config.keep_best and self.choices.get("features") == "filters":
            yield WITHOUT_TRAINED_FEATURES
        trained_at = sides_of(self.config.image_size)
        if (
            self.processes.device.type == "cpu"
            and "image_size" in self.choices
            and 3 * min(trained_at) <= 2 * min(self.set.sides)
        ):
            yield (
                f"The pictures have {size_of(*self.set.sides)} px and are shrunk to {self.config.image_size}. Expect "
                "samples that small, with the pictures' colours and rough shapes. A larger --max-minutes lets the "
                "plan choose more, and --image-size asks for it."
            )
        suits_a_released_model = not self.set.is_grey and min(self.set.sides) >= 256 and self.set.cache is None
        if suits_a_released_model and not self.parent:
            yield (
                "If these are photographs, a released model should learn them far sooner: add --config fine-tune "
                "--init-from SiT-S-2-256."
            )

    def watching(self) -> None:
        """How many samples each score takes and how often, so that scores take a fixed share of the work. However
        costly they are, the time has room for two."""
        config, model = self.config, self._model(self.config)
        if config.is_open("features"):
            self.choose(features=features_for_own_pictures())
        sides = [side * self.stride for side in self.input_size]
        other_work = _FEATURE_WORK * math.prod(sides_for_resnet(*sides))
        if self.stride == SD_STRIDE:
            other_work += DECODER_WORK * math.prod(sides)
        # In forward passes, of which a training step takes three.
        sample_work = _SAMPLING_STEPS + other_work / (block_work(model) + stem_work(model))
        samples_a_step = _SHARE_FOR_SCORES * 3 * config.global_batch_size / sample_work
        in_its_share = self.affordable * samples_a_step * _MOST_SHARE_A_SCORE / _SHARE_FOR_SCORES
        fewest = _power_of_two(in_its_share, _FEWEST_SAMPLES, _USUAL_SAMPLES)
        self.choose(score_samples=_power_of_two(self.steps * samples_a_step / _SCORES_A_RUN, fewest, _MOST_SAMPLES))
        every = min(self.config.score_samples / samples_a_step, self.affordable / 2)
        self.choose(score_every=math.ceil(every / 50) * 50)
        every = self.config.score_every
        self.choose(keep_best=True, preview_steps=_SAMPLING_STEPS, sample_every=every, cfg_scale=1.5)
        self.choose(val_every=every, val_samples=self.config.score_samples, log_every=50)
        has_only_latents = self.set.cache is not None and not self.set.cache.has_images(config.align_images)
        if not self._has_time_to_decode(_SCORED_PICTURES + (self.set.size if has_only_latents else 0)):
            self.choose(keep_best=False)
        if not self._has_time_to_decode(2 * PREVIEW_PICTURES):
            self.choose(sample_every=0)

    def _has_time_to_decode(self, pictures: int) -> bool:
        """Whether --max-minutes has room to decode that many. The plan asks for no work that would get it refused."""
        if self.stride != SD_STRIDE or not self.config.max_minutes:
            return True
        pixels = pictures * math.prod(self.input_size) * self.stride**2
        return decoding_seconds(pixels, self.processes.device) < 60 * self.minutes


def plan_automatically(
    config: TrainConfig, found: Survey | None, processes: Processes, parent: ModelCard | None
) -> AutomaticPlan:
    """Chooses a value for each setting that the rules cover. `parent` is the model to be fine-tuned."""
    if found is None:
        raise UserError("The automatic plan is made from the data. Give --data-path.")
    planner = _Planner(config, found, processes, parent)
    if planner.set.size < 2:
        raise UserError(f"{config.data_path} has one picture, which is too small a set to learn from without copying.")
    planner.pictures()
    planner.model()
    planner.length()
    planner.recipe()
    planner.memory()
    planner.watching()
    return AutomaticPlan(planner.choices, planner.minutes, list(planner.notes()))
