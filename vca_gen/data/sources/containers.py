"""Picks the reader for a container of images."""

from pathlib import Path

from vca_gen.data.sources.archives import COMPRESSED_TAR, ArchiveMembers
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.folder import FolderMembers, ImageFolder
from vca_gen.data.sources.parquet import ParquetImages, holds_paths
from vca_gen.data.sources.shard_sets import matching, of_one_split, refuse_copies, refuse_gaps
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.outputs import is_run_folder


def _kind_of(name: str) -> str | None:
    """parquet, tar or zip."""
    kind = "tar" if COMPRESSED_TAR.fullmatch(name) else name.rpartition(".")[2].lower()
    return kind if kind in ("parquet", "tar", "zip") else None


def holds_images(path: Path) -> bool:
    """Whether the path is for `open_images` to read, rather than an .npz file."""
    return not path.is_file() or bool(_kind_of(path.name))


def _from_shards(root: Path, files: list[Path], config: ReadConfig, by_class: bool, labels: str | None) -> ImageSource:
    # img2dataset writes a parquet index beside each tar.
    indices = {path.with_suffix(".parquet") for path in files if path.suffix == ".tar"}
    shards = [path for path in files if _kind_of(path.name) and path not in indices]
    if len({_kind_of(path.name) for path in shards}) != 1:
        raise UserError(f"{root} must be a folder of images, or parquet, tar or zip files of one kind.")
    shards, took_split = of_one_split(root, shards, config.split)
    config = config.model_copy(update={"split": None}) if took_split else config
    refuse_copies(shards)
    if not root.is_file() and (root.is_dir() or not set("{[") & set(root.name)):
        refuse_gaps(shards)
    if _kind_of(shards[0].name) == "parquet":
        return ParquetImages(root, shards, config, by_class, labels)
    return ImageFolder(root, config, by_class, labels, ArchiveMembers(root, shards))


def open_images(path: Path, config: ReadConfig, by_class: bool = True, labels: str | None = None) -> ImageSource:
    """Opens a folder, an archive, parquet or a pattern of shards.

    `by_class` is false where the labels do not matter, as for a reference. `labels` is the value of `--labels`.
    """
    if files := [path] if path.is_file() else matching(path):
        return _from_shards(path, files, config, by_class, labels)
    if not path.is_dir() or is_run_folder(path):
        return ImageFolder(path, config, by_class)  # Its constructor raises the fitting error.
    members = FolderMembers(path)
    shards = [name for name in members.names if _kind_of(name) and name.rpartition("/")[2] != "metadata.parquet"]
    # Beside shards, a dataset's page may have a picture or two. Beside class folders, an archive is only a leftover.
    pictures = [name for name in members.names if members.is_image(name)] if shards else []
    if shards and not any("/" in name for name in pictures) and len(pictures) <= min(2, len(shards)):
        return _from_shards(path, [path / name for name in shards], config, by_class, labels)
    if (
        pictures
        and (tables := [path / name for name in shards if _kind_of(name) == "parquet"])
        and holds_paths(tables[0])
    ):
        return _from_shards(path, tables, config, by_class, labels)
    return ImageFolder(path, config, by_class, labels, members)
