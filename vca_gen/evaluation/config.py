"""The settings of an evaluation."""

import itertools
import logging
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.metrics.features import ExtractorFiles, features_name
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.limits import BatchSize, SampleCount
from vca_gen.runtime.settings import UserPath, as_items, as_list
from vca_gen.sampling.pipeline import PipelineConfig
from vca_gen.weights.loading import EmaWidth

log = logging.getLogger(__name__)
STANDARD_COUNT = 50_000


def _as_names(value: Any) -> Any:
    return list(dict.fromkeys(features_name(str(name)) for name in as_items(value)))


def _as_step_counts(value: Any) -> list[Any]:
    """As `as_items`, but 1,000 stays one number."""
    counts: list[Any] = []
    for item in as_list(value):
        if re.fullmatch(r"\d,[1-9]\d\d", str(item)):
            log.warning("--num-sampling-steps %s is read as one number. For two, put a space between them.", item)
        counts += [item] if re.fullmatch(r"\d,\d{3}", str(item)) else as_items(item)
    return counts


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


class EvaluateConfig(ReadConfig, ExtractorFiles, SamplerConfig, PipelineConfig):
    """The settings of vca-gen evaluate."""

    ckpt: Annotated[list[str], BeforeValidator(as_list)] = []
    """The model to sample from. Several make a sweep."""
    all_checkpoints: bool = False
    """Sweep over every checkpoint of the run folder."""
    samples: UserPath | None = None
    """Images that already exist, in a folder or an .npz."""
    ref: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
    """imagenet256, imagenet512, an .npz of statistics or images, or an image folder. Or one for each of --features."""
    ref_val: Annotated[list[str], BeforeValidator(as_list)] = []
    """Real held-out images or their statistics, as --ref. Each distance is then also given as a ratio to theirs."""
    ref_val_split: str | None = None
    """As --split, for --ref-val."""
    ref_labels: str | None = None
    """With --by-class: the label file of --ref, where its classes are not its folders."""
    by_class: bool = False
    """Also give each class's distance and counts, the worst first. --ref must be images with their classes."""
    memorisation: UserPath | None = None
    """The training images. Gives the share of samples that copy one, and a picture of the closest pairs."""
    memorisation_split: str | None = None
    """As --split, for --memorisation."""
    condition_cache: UserPath | None = None
    """For a model with conditions: a cache from encode, whose examples lend the samples their labels and conditions."""
    features: Annotated[list[str], BeforeValidator(_as_names)] = ["inception"]
    """Any of inception (FID and the rest of ADM's suite), dinov2, pixels, timm:NAME and a plugin's, all from the same
    samples."""
    num_fid_samples: SampleCount | None = None
    """By default 50,000 from a model, and all of --samples."""
    cfg_scale: Annotated[list[float], BeforeValidator(as_items), Field(min_length=1)] = [1.0]
    """1 is no guidance. Several make a sweep."""
    sampler: str | list[str] | None = None  # type: ignore[assignment]
    """DiT: ddpm (default) or ddim. SiT: heun (default), euler, dopri5, sde or sde_heun. Both: dpmpp or unipc, in some
    20 steps. A flow map takes flow-map. A plugin may add others. Several make a sweep."""
    num_sampling_steps: int | list[int] = 250  # type: ignore[assignment]
    """The number of solver steps. A flow map has a default of its own. Several make a sweep."""
    guidance_interval: tuple[float, float] | list[tuple[float, float]] = (0.0, 1.0)  # type: ignore[assignment]
    """Guide only between these noise levels: 0 is clean and 1 is pure noise. Several, as in 0,1 0,0.7, make a sweep."""
    internal_guidance: float | list[float] = 1.0  # type: ignore[assignment]
    """For a model with an early head: push away from its output by this factor. 1 is none. Several make a sweep."""
    ema_width: Annotated[list[EmaWidth], BeforeValidator(as_items)] = []  # type: ignore[assignment]
    """For a run with --posthoc-ema: the width of the average, such as 0.07. Several make a sweep."""
    seed: Annotated[list[int], BeforeValidator(as_items), Field(min_length=1)] = [0]
    """Several give a mean and a spread."""
    labels: Literal["random", "balanced"] = "random"
    """Uniformly random classes, as the papers have them, or each class in turn."""
    batch_size: BatchSize = 128
    """Images at a time, for each process."""
    image_size: ImageSize | None = None
    """The crop for --samples, by default the short side that they share or else 256. With --ckpt, the size to draw."""
    inception_score_order: Literal["shuffled", "file"] = "shuffled"
    """How the Inception Score splits the samples. file is ADM's way: runs of 5,000 in order."""
    sample_dir: UserPath | None = None
    """Also write the samples as PNG files, in a folder of their own."""
    save_npz: UserPath | None = None
    """Also write the samples as ADM's .npz."""
    out: UserPath = Path("result.json")
    """The result. Unfinished work is kept beside it."""

    @model_validator(mode="before")
    @classmethod
    def _each_as_for_one_sampler(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Reads each setting that can be swept. A single value stays single, as `SamplerConfig` has it."""
        read = {}
        for name in given.keys() & _SWEPT.keys():
            values = [getattr(SamplerConfig.parse({name: each}), name) for each in _SWEPT[name](given[name]) or [[]]]
            read[name] = values[0] if len(set(values)) == 1 else list(dict.fromkeys(values))
        return given | read

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.ckpt) == bool(self.samples):
            raise ValueError("Give either --ckpt, a model to sample from, or --samples, images that already exist")
        if not self.features or len(self.ref) not in (1, len(self.features)):
            raise ValueError("Give one --ref for all of --features, or one for each in the same order")
        if len(self.ref_val) not in (0, 1, len(self.features)):
            raise ValueError("Give one --ref-val for all of --features, or one for each in the same order")
        several = self.sweeps or len(self.seed) > 1
        if self.samples and several:
            raise ValueError("A sweep or several seeds need --ckpt: --samples are images that already exist")
        if self.keeps_images and (several or self.samples):
            raise ValueError("--sample-dir and --save-npz need one checkpoint, one way to sample and one seed")
        return self

    @property
    def sweeps(self) -> bool:
        return self.all_checkpoints or max(len(self.ckpt), len(self.cfg_scale), len(self.ema_width), len(self.ways)) > 1

    @property
    def ways(self) -> list[dict[str, Any]]:
        """Each combination of the sampler's settings that were given several values."""
        swept = {name: values for name in _SWEPT if isinstance(values := getattr(self, name), list)}
        return [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]

    @property
    def closest_pairs(self) -> Path:
        """The path of --memorisation's picture."""
        return self.out.with_name(f"{self.out.stem}-closest.png")

    def pipeline_config(self, ema_width: float | None = None) -> PipelineConfig:
        return PipelineConfig.parse(self.given(PipelineConfig) | {"ema_width": ema_width})

    @property
    def plot(self) -> Path:
        """The path of a sweep's plot."""
        return self.out.with_name(f"{self.out.stem}-sweep.png")

    @property
    def keeps_images(self) -> bool:
        return bool(self.sample_dir or self.save_npz)
