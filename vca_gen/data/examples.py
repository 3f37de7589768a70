"""The first release's names for what dataset.py holds."""

from vca_gen.data.dataset import Dataset as Examples
from vca_gen.data.dataset import ImageConfig
from vca_gen.data.dataset import ImageDataset as FolderExamples

__all__ = ["Examples", "FolderExamples", "ImageConfig"]
