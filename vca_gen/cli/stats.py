"""vca-gen stats"""

from collections.abc import Sequence
from pathlib import Path

from pydantic import PositiveInt

from vca_gen.cli.parsing import read_settings
from vca_gen.data.folder import ReadConfig
from vca_gen.data.npz import image_shape
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.reference import summarise_images, write_statistics
from vca_gen.metrics.features import FeatureConfig, load_extractor
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import check_output
from vca_gen.runtime.precision import default_device
from vca_gen.runtime.settings import UserPath


class StatsConfig(ReadConfig, FeatureConfig):
    data_path: UserPath
    """An image folder, or an .npz of images."""
    image_size: PositiveInt | None = None
    """The side of the centre crop: use your model's. By default the size that the images share, or else 256."""
    out: UserPath = Path("stats.npz")
    """The file to give evaluate as --ref."""


def run(summary: str, arguments: Sequence[str]) -> None:
    config = StatsConfig.parse(read_settings("stats", summary, StatsConfig, arguments, positional="data_path"))
    check_output(config.out, "--out", [config.data_path])
    if config.out.exists() and image_shape(config.out):
        raise UserError(f"--out {config.out} holds images, so it is left alone. Choose another name.")
    images = ImageSet(config.data_path, config, config.image_size)
    statistics = summarise_images(images, load_extractor(config, default_device()))
    write_statistics(config.out, statistics)
    print(f"Wrote {config.out}: {config.features} statistics of {statistics.count} images at {images.size} px")
