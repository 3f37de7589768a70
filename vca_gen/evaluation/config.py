"""The settings of an evaluation."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.generation.pipeline import PipelineConfig
from vca_gen.metrics.features import FEATURES, ExtractorFiles
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.limits import BatchSize, SampleCount
from vca_gen.runtime.settings import UserPath, as_items, as_list
from vca_gen.weights.loading import EmaWidth

STANDARD_COUNT = 50_000


def _as_names(value: Any) -> Any:
    names = list(dict.fromkeys(str(name).lower() for name in as_items(value)))
    if unknown := [name for name in names if name not in FEATURES]:
        FEATURES[unknown[0]]  # It raises, and lists those that there are.
    return names[0] if isinstance(value, str) and len(names) == 1 else names


def _as_one_or_several(value: Any) -> Any:
    return as_list(value) if isinstance(value, list | tuple) else as_list(value)[0]


class EvaluateConfig(ReadConfig, ExtractorFiles, SamplerConfig, PipelineConfig):
    """The settings of vca-gen evaluate."""

    ckpt: Annotated[list[str], BeforeValidator(as_list)] = []
    """The model to sample from. Several make a sweep."""
    all_checkpoints: bool = False
    """Sweep over every checkpoint of the run folder."""
    samples: UserPath | None = None
    """Images that already exist, in a folder or an .npz."""
    ref: Annotated[str | list[str], BeforeValidator(_as_one_or_several), Field(min_length=1)]
    """imagenet256, imagenet512, an .npz of statistics or images, or an image folder. Or one for each of --features."""
    features: Annotated[str | list[str], BeforeValidator(_as_names)] = "inception"
    """Any of inception (FID and the rest of ADM's suite), dinov2, pixels and a plugin's, all from the same samples."""
    num_fid_samples: SampleCount | None = None
    """By default 50,000 from a model, and all of --samples."""
    cfg_scale: Annotated[list[float], BeforeValidator(as_items), Field(min_length=1)] = [1.0]
    """1 is no guidance. Several make a sweep."""
    ema_width: Annotated[list[EmaWidth], BeforeValidator(as_items)] = []  # type: ignore[assignment]
    """For a run with --posthoc-ema: the width of the average, such as 0.07. Several make a sweep."""
    seed: Annotated[list[int], BeforeValidator(as_items), Field(min_length=1)] = [0]
    """Several give a mean and a spread."""
    labels: Literal["random", "balanced"] = "random"
    """Uniformly random classes, as the papers have them, or each class in turn."""
    batch_size: BatchSize = 128
    """Images at a time, for each process."""
    image_size: ImageSize | None = None
    """The crop for --samples, by default the size that they share or else 256. With --ckpt, the size to draw."""
    inception_score_order: Literal["shuffled", "file"] = "shuffled"
    """How the Inception Score splits the samples. file is ADM's way: runs of 5,000 in order."""
    sample_dir: UserPath | None = None
    """Also write the samples as PNG files, in a folder of their own."""
    save_npz: UserPath | None = None
    """Also write the samples as ADM's .npz."""
    out: UserPath = Path("result.json")
    """The result. Unfinished work is kept beside it."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.ckpt) == bool(self.samples):
            raise ValueError("Give either --ckpt, a model to sample from, or --samples, images that already exist")
        if not self.feature_sets or len(as_list(self.ref)) not in (1, len(self.feature_sets)):
            raise ValueError("Give one --ref for all of --features, or one for each in the same order")
        several = self.sweeps or len(self.seed) > 1
        if self.samples and several:
            raise ValueError("A sweep or several seeds need --ckpt: --samples are images that already exist")
        if self.keeps_images and (several or self.samples):
            raise ValueError("--sample-dir and --save-npz need one checkpoint, one guidance scale and one seed")
        return self

    @property
    def feature_sets(self) -> list[str]:
        """`features` as a list. It and `ref` each stay a string or a list, as they were given."""
        return as_list(self.features)

    @property
    def references(self) -> list[str]:
        """One for each of `feature_sets`."""
        return as_list(self.ref) * (len(self.feature_sets) // len(as_list(self.ref)))

    @property
    def sweeps(self) -> bool:
        return self.all_checkpoints or max(len(self.ckpt), len(self.cfg_scale), len(self.ema_width)) > 1

    def pipeline_config(self, ema_width: float | None = None) -> PipelineConfig:
        given = self.model_dump(include=self.model_fields_set & PipelineConfig.model_fields.keys())
        return PipelineConfig.parse(given | {"ema_width": ema_width})

    @property
    def plot(self) -> Path:
        """The path of a sweep's plot."""
        return self.out.with_name(f"{self.out.stem}-sweep.png")

    @property
    def keeps_images(self) -> bool:
        return bool(self.sample_dir or self.save_npz)
