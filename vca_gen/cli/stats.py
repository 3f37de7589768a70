"""vca-gen stats"""

from collections.abc import Sequence
from pathlib import Path

from vca_gen.cli.parsing import read_settings
from vca_gen.data.sources.base import ReadConfig
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.reference import holds_our_statistics, summarise_images, write_statistics
from vca_gen.metrics.features import FeatureConfig, load_extractor
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.outputs import Outputs
from vca_gen.runtime.precision import default_device
from vca_gen.runtime.settings import UserPath


class StatsConfig(ReadConfig, FeatureConfig):
    """The settings of `vca-gen stats`."""

    data_path: UserPath
    """An image folder, or an .npz of images."""
    image_size: ImageSize | None = None
    """The size of the centre crop: use your model's. By default the short side that they share, or else 256."""
    out: UserPath = Path("stats.npz")
    """The file to give evaluate as --ref."""


def run(summary: str, arguments: Sequence[str]) -> None:
    config = StatsConfig.parse(read_settings("stats", summary, StatsConfig, arguments, positional="data_path"))
    with Outputs([config.data_path, config.inception_weights]) as outputs:
        outputs.file(config.out, "--out", "file of statistics", holds_our_statistics)
        images = ImageSet(config.data_path, config, config.image_size)
        statistics = summarise_images(images, load_extractor(config, default_device()))
        write_statistics(config.out, statistics)
    print(f"Wrote {config.out}: {config.features} statistics of {statistics.count} images at {images.size} px")
