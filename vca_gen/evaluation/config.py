"""The settings of an evaluation."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.samplers import SAMPLERS
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.metrics.features import ExtractorFiles, FeatureNames
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.selfcheck.speedups import SpeedupConfig
from vca_gen.runtime.settings.base import UserPath, as_items, as_list
from vca_gen.runtime.settings.image_size import ImageSize
from vca_gen.runtime.settings.limits import BatchSize, SampleCount
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.outputs import run_of
from vca_gen.sampling.pipeline import PipelineConfig
from vca_gen.weights.loading import EmaWidth

STANDARD_COUNT = 50_000
_ONLY_FOR_DRAWING = {
    *SamplerConfig.model_fields,
    *PipelineConfig.model_fields.keys() - {"image_size", "plugin", *SpeedupConfig.model_fields},
    *("cfg_scale", "seed", "labels", "condition_cache", "drop_conditions"),
}


def _as_step_counts(value: Any) -> list[Any]:
    """As `as_items`, but 1,000 stays one number."""
    counts: list[Any] = []
    for item in as_list(value):
        if re.fullmatch(r"\d,[1-9]\d\d", str(item)):
            raise UserError(f"--num-sampling-steps {item} could be one number or two. Use no comma, or a space.")
        counts += [item] if re.fullmatch(r"\d,\d{3}", str(item)) else as_items(item)
    return counts


def _once_each(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(as_items), AfterValidator(_once_each), Field(min_length=1)]


def _as_intervals(value: Any) -> list[Any]:
    levels = [level for item in as_list(value) for level in as_items(item)]
    return [levels[start : start + 2] for start in range(0, len(levels), 2)]


# For each of the sampler's settings that can be swept, what splits it into its values.
_SWEPT = {
    "sampler": as_items,
    "num_sampling_steps": _as_step_counts,
    "guidance_interval": _as_intervals,
    "internal_guidance": as_items,
}


def only_run(checkpoints: list[Any]) -> Path | None:
    """The run folder that all of these belong to, if there is one."""
    runs = {run_of(user_path(str(each))) for each in checkpoints}
    return runs.pop() if len(runs) == 1 else None


class EvaluateConfig(ReadConfig, ExtractorFiles, SamplerConfig, PipelineConfig):
    """The settings of vca-gen evaluate."""

    ckpt: Annotated[list[str], BeforeValidator(as_list), AfterValidator(_once_each)] = []
    """The model to sample from. Several make a sweep."""
    all_checkpoints: bool = False
    """Sweep over every checkpoint of the run folder."""
    samples: UserPath | None = None
    """Images that already exist, in a folder or an .npz."""
    ref: Annotated[list[str], BeforeValidator(as_list)] = []
    """imagenet256, imagenet512, an .npz of statistics or images, or an image folder. Or one for each of --features. By
    default the run's own data, with 2,000 samples and the run's own features."""
    ref_val: Annotated[list[str], BeforeValidator(as_list)] = []
    """Real held-out images or their statistics, as --ref. Each distance is then also given as a ratio to theirs."""
    ref_val_split: str | None = None
    """As --split, for --ref-val."""
    ref_labels: str | None = None
    """With --by-class: the label file of --ref, where its classes are not its folders."""
    by_class: bool = False
    """Also give each class's distance and counts, the worst first. --ref must be images with their classes."""
    memorisation: UserPath | None = None
    """The training images, by default the run's own. Gives the share of samples that copy one, and a picture of the
    closest pairs."""
    memorisation_split: str | None = None
    """As --split, for --memorisation."""
    condition_cache: UserPath | None = None
    """For a model with conditions: a cache from encode, whose examples lend the samples their labels and conditions."""
    drop_conditions: bool = False
    """For a model with conditions: score it without them."""
    features: FeatureNames = ["inception"]
    """Any of inception (FID and the rest of ADM's suite), dinov2, resnet18, filters, pixels, timm:NAME and a plugin's,
    all from the same samples."""
    num_fid_samples: SampleCount | None = None
    """By default 50,000 from a model, and all of --samples."""
    cfg_scale: OneOrMore[float] | None = None
    """By default 1, which is no guidance, or the scale that the model's run picked. Several make a sweep."""
    sampler: str | list[str] | None = None  # type: ignore[assignment]
    """DiT: ddpm (default) or ddim. SiT: heun (default), euler, heun_euler, dopri5, sde or sde_heun. Both: dpmpp or
    unipc, in some 20 steps. A flow map takes flow-map. A plugin may add others. Several make a sweep."""
    num_sampling_steps: int | list[int] = 250  # type: ignore[assignment]
    """The number of solver steps. A flow map has a default of its own. Several make a sweep."""
    guidance_interval: tuple[float, float] | list[tuple[float, float]] = (0.0, 1.0)  # type: ignore[assignment]
    """Guide only between these noise levels: 0 is clean and 1 is pure noise. Several, as in 0,1 0,0.7, make a sweep."""
    internal_guidance: float | list[float] = 1.0  # type: ignore[assignment]
    """For a model with an early head: push away from its output by this factor. 1 is none. Several make a sweep."""
    ema_width: Annotated[list[EmaWidth], BeforeValidator(as_items)] = []  # type: ignore[assignment]
    """For a run with --posthoc-ema: the width of the average, such as 0.07. Several make a sweep."""
    seed: OneOrMore[int] = [0]
    """Several give a mean and a spread."""
    labels: Literal["data", "random", "balanced"] = "data"
    """Classes in the shares of the training set, uniformly random ones as the papers have, or each class in turn."""
    batch_size: BatchSize = 128
    """Images at a time, for each process."""
    image_size: ImageSize | None = None
    """The crop for --samples, by default the short side that they share, or else 256 if that does not enlarge them.
    With --ckpt, the size to draw."""
    inception_score_order: Literal["shuffled", "file"] = "shuffled"
    """How the Inception Score splits the samples. file is ADM's way: runs of 5,000 in order."""
    sample_dir: UserPath | None = None
    """Also write the samples as PNG files, in a folder of their own."""
    save_npz: UserPath | None = None
    """Also write the samples as ADM's .npz."""
    out: UserPath = Path("result.json")
    """The result, by default in the run's folder. An earlier one is renamed, and unfinished work is kept beside it."""

    @model_validator(mode="before")
    @classmethod
    def _each_as_for_one_sampler(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Reads each setting that can be swept. A single value stays single, as `SamplerConfig` has it."""
        read = {}
        for name in given.keys() & _SWEPT.keys():
            items = _SWEPT[name](given[name]) or [[]]  # With no value, the empty list is what gets refused.
            values = _once_each([getattr(SamplerConfig.parse({name: item}), name) for item in items])
            read[name] = values[0] if len(values) == 1 else values
        return given | read

    @model_validator(mode="before")
    @classmethod
    def _result_in_the_run(cls, given: dict[str, Any]) -> dict[str, Any]:
        if run := only_run(as_list(given.get("ckpt") or [])):
            return {"out": run / "result.json"} | given
        return given

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.ckpt) == bool(self.samples):
            raise ValueError("Give either --ckpt, a model to sample from, or --samples, images that already exist")
        if not self.features or len(self.ref) not in (0, 1, len(self.features)):
            raise ValueError("Give one --ref for all of --features, or one for each in the same order")
        if len(self.ref_val) not in (0, 1, len(self.features)):
            raise ValueError("Give one --ref-val for all of --features, or one for each in the same order")
        several = self.sweeps or len(self.seed) > 1
        if self.samples and several:
            raise ValueError("A sweep or several seeds need --ckpt: --samples are images that already exist")
        if self.keeps_images and (several or self.samples):
            raise ValueError("--sample-dir and --save-npz need one checkpoint, one way to sample and one seed")
        return self

    def refuse_idle_settings(self) -> None:
        """Raises for a typed setting that the others leave without effect."""
        if self.samples:
            self.refuse_idle(sorted(_ONLY_FOR_DRAWING), "on --samples that already exist")
        elif self.condition_cache:
            self.refuse_idle(["labels", "drop_conditions"], "beside --condition-cache")
        if not self.by_class:
            self.refuse_idle(["ref_labels", "label_column"], "without --by-class")
        if not self.ref_val:
            self.refuse_idle(["ref_val_split"], "without --ref-val")
        if not self.memorisation:
            self.refuse_idle(["memorisation_split"], "without --memorisation")

    @property
    def sweeps(self) -> bool:
        counts = len(self.ckpt), len(self.cfg_scale or []), len(self.ema_width), len(self.ways)
        return self.all_checkpoints or max(counts) > 1

    @property
    def ways(self) -> list[dict[str, Any]]:
        """Each combination of the sampler's settings that were given several values."""
        swept = {name: values for name in _SWEPT if isinstance(values := getattr(self, name), list)}
        return [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]

    def sampler_configs(self) -> list[SamplerConfig]:
        """The settings of each of `ways`. An option counts as followed if any of the swept samplers reads it."""
        read = [name for sampler in as_list(self.sampler) if sampler for name in SAMPLERS[sampler].traits.reads]
        layers = self.as_layers().only(SamplerConfig.model_fields).excusing(read)
        single = {name: getattr(self, name) for name in _SWEPT}
        return [SamplerConfig.resolve(layers.rewritten(single | way)) for way in self.ways]

    def reading(self, split: str | None) -> ReadConfig:
        """The settings for reading one of the sets. --split is for two sets, of which one may have no splits."""
        layers = self.as_layers().only(ReadConfig.model_fields).excusing(["label_column", "exclude"])
        if split != self.split:
            layers = layers.add(Origin.TYPED, {"split": split})
        elif self.samples:
            layers = layers.excusing(["split"])
        return ReadConfig.resolve(layers)

    def pipeline_config(self, ema_width: float | None = None) -> PipelineConfig:
        layers = self.as_layers().only(PipelineConfig.model_fields)
        return PipelineConfig.resolve(layers.add(Origin.DERIVED, {"ema_width": ema_width}))

    @property
    def closest_pairs(self) -> Path:
        """The path of the picture of the samples that are nearest to training images."""
        return self.out.with_name(f"{self.out.stem}-closest.png")

    @property
    def plot(self) -> Path:
        """The path of a sweep's plot."""
        return self.out.with_name(f"{self.out.stem}-sweep.png")

    @property
    def keeps_images(self) -> bool:
        return bool(self.sample_dir or self.save_npz)
