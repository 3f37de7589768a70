"""Picks the reader for a container of images."""

from pathlib import Path

from vca_gen.data.folder import ImageFolder
from vca_gen.data.source import ImageSource, ReadConfig


def open_images(path: Path, config: ReadConfig, by_class: bool = True) -> ImageSource:
    """`by_class` says that the labels matter. A reference or a set of samples needs none."""
    return ImageFolder(path, config, by_class)
