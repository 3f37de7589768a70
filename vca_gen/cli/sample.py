"""vca-gen sample"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

from vca_gen.cli.original_flags import ALIASES, HINTS, OriginalFlags, with_sampler
from vca_gen.cli.parsing import read_settings
from vca_gen.data.classes import caption, imagenet_classes
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.generation.grid import draw_grid, picture_format, save_picture
from vca_gen.generation.pipeline import Pipeline, PipelineConfig
from vca_gen.runtime.download import RemoteFile
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import check_output
from vca_gen.runtime.settings import UserPath, as_list
from vca_gen.weights.loading import load_weights

log = logging.getLogger(__name__)
_ORIGINAL_LABELS = [207, 360, 387, 974, 88, 979, 417, 279]
_MOST_DEFAULT_CLASSES = 16
_LONGEST_NAME_BYTES = 200


class SampleConfig(OriginalFlags, SamplerConfig, PipelineConfig):
    ckpt: str | None = None
    """A run folder, checkpoint, export, hub id, original .pt file or diffusers folder. Without it, the released DiT."""
    class_labels: Annotated[list[str], BeforeValidator(as_list)] = []
    """Names or indices. By default the first 16 classes, or for ImageNet the original's eight."""
    per_class: PositiveInt = 1
    """Images for each label."""
    cfg_scale: float = 4.0
    """Classifier-free guidance. 1 is none."""
    seed: int = 0
    """Image i depends on this and on i."""
    batch_size: PositiveInt = 32
    """Images at a time."""
    columns: PositiveInt | None = None
    """The grid's width in images."""
    out: UserPath = Path("sample.png")
    """The grid."""
    sample_dir: UserPath | None = None
    """Also write each image here as a file of its own."""


def _released_model(config: SampleConfig) -> Path:
    """The original sample.py downloads it when it is given no file."""
    size = config.image_size or 256
    if config.model not in (None, "DiT-XL/2") or config.family == "SiT" or size not in (256, 512):
        raise UserError("--ckpt is required: only DiT-XL/2 at 256 and 512 px can be downloaded.")
    log.info("No --ckpt was given, so this uses the released DiT-XL/2, whose licence is non-commercial.")
    return RemoteFile(f"https://dl.fbaipublicfiles.com/DiT/models/DiT-XL-2-{size}x{size}.pt", "--ckpt").fetch()


def _file_name(index: int, name: str) -> str:
    safe = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name).encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    return f"{index:06d}-{safe}.png"


def run(summary: str, arguments: Sequence[str]) -> None:
    values = read_settings("sample", summary, SampleConfig, arguments, "ckpt", aliases=ALIASES, hints=HINTS)
    config = SampleConfig.parse(with_sampler(values))
    picture_format(config.out)
    check_output(config.out, "--out")
    check_output(config.sample_dir, "--sample-dir", folder=True)
    pipeline = Pipeline(load_weights(config.ckpt or _released_model(config), config), config)
    names = pipeline.class_names
    usual = _ORIGINAL_LABELS if names == list(imagenet_classes()) else range(min(len(names), _MOST_DEFAULT_CLASSES))
    chosen: Sequence[int | str] = config.class_labels or usual
    # A round of every label at a time: a class is a column, and a larger --per-class only adds rows.
    labels = list(chosen) * config.per_class
    result = pipeline(labels, config.cfg_scale, config.seed, batch_size=config.batch_size, **config.part(SamplerConfig))
    captions = [caption(names[label]) for label in result.labels]
    by_column = config.per_class > 1 and 1 < len(chosen) <= _MOST_DEFAULT_CLASSES
    save_picture(draw_grid(result.images, captions, config.columns or (len(chosen) if by_column else None)), config.out)
    if config.sample_dir:
        for index, (image, name) in enumerate(zip(result.images, captions, strict=True)):
            save_picture(image, config.sample_dir / _file_name(index, name))
    print(f"Wrote {config.out}")
