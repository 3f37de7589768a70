"""Picks the reader for a container of images."""

from collections.abc import Collection
from pathlib import Path

from vca_gen.data.labels.decision import NO_LABELS, TOP_FOLDERS, is_label_file
from vca_gen.data.sources.archives import COMPRESSED_TAR, ArchiveMembers
from vca_gen.data.sources.arrays import ArrayImages
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.sources.members import FolderMembers
from vca_gen.data.sources.npz import IMAGES, reading_npz
from vca_gen.data.sources.parquet import ParquetImages, holds_paths
from vca_gen.data.sources.shard_sets import matching, of_one_split, refuse_copies, refuse_gaps
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.outputs import is_run_folder


def kind_of_shard(name: str) -> str | None:
    """parquet, tar or zip."""
    kind = "tar" if COMPRESSED_TAR.fullmatch(name) else name.rpartition(".")[2].lower()
    return kind if kind in ("parquet", "tar", "zip") else None


def holds_images(path: Path) -> bool:
    """Whether the path is for `open_images` to read, rather than an .npz of statistics or in ADM's layout."""
    if not path.is_file() or kind_of_shard(path.name):
        return True
    with reading_npz(path) as archive:
        return not {"mu.npy", "provenance.npy", f"{IMAGES}.npy"}.intersection(archive.namelist())


def _refuse_idle_patterns(config: ReadConfig, used: Collection[str], root: Path, by_class: bool) -> None:
    """A job that reads no classes may have several sets, and a pattern need not suit each."""
    if by_class and (idle := [pattern for pattern in config.exclude if pattern not in used]):
        object_to = config.warn_of_idle if config.has_another_set() else config.refuse_idle
        object_to(["exclude"], f"with '{idle[0]}', which matches nothing in {root}")


def _from_shards(
    root: Path, files: list[Path], config: ReadConfig, by_class: bool, labels: str | None, used: Collection[str] = ()
) -> ImageSource:
    """`used` are the patterns of --exclude that have left out a file beside the shards."""
    # img2dataset writes a parquet index beside each tar.
    indices = {path.with_suffix(".parquet") for path in files if path.suffix == ".tar"}
    shards = [path for path in files if kind_of_shard(path.name) and path not in indices]
    if len({kind_of_shard(path.name) for path in shards}) != 1:
        raise UserError(f"{root} must be a folder of images, or parquet, tar or zip files of one kind.")
    if labels != TOP_FOLDERS or config.split:
        shards, took_split = of_one_split(root, shards, config.split)
        if took_split:
            config = config.replace(split=None)
    refuse_copies(shards)
    is_chosen_by_name = root.is_file() or (not root.is_dir() and ("{" in root.name or "[" in root.name))
    if not is_chosen_by_name and labels != TOP_FOLDERS:
        refuse_gaps(shards)
    if kind_of_shard(shards[0].name) == "parquet":
        _refuse_idle_patterns(config, used, root, by_class)
        return ParquetImages(root, shards, config, by_class, labels)
    members = ArchiveMembers(root, shards)
    _refuse_idle_patterns(config, {*used, *members.leave_out(config)}, root, by_class)
    return ImageFolder(root, config, by_class, labels, members)


def _shards_in_folder(members: FolderMembers) -> list[Path]:
    """The archives or parquet files that hold a folder's set. There are none where its own image files are the set."""
    shards = [members.root / name for name in members.names if kind_of_shard(name)]
    shards = [path for path in shards if path.name != "metadata.parquet"]
    if not shards:
        return []
    # Beside shards, a dataset's page may have a picture or two. Beside class folders, the survey looks into it.
    pictures = [name for name in members.names if members.is_image(name)]
    if not any("/" in name for name in pictures) and len(pictures) <= min(2, len(shards)):
        return shards
    tables = [path for path in shards if kind_of_shard(path.name) == "parquet"]
    return tables if tables and holds_paths(tables[0]) else []


def open_images(path: Path, config: ReadConfig, by_class: bool = True, labels: str | None = None) -> ImageSource:
    """Opens a folder, an archive, parquet, an .npz or a pattern of shards.

    `by_class` is false where the labels do not matter, as for a reference. `labels` is the value of `--labels`.
    """
    if labels and not is_label_file(labels):
        labels = labels.lower()
    if path.is_file() and path.suffix.lower() == ".npz":
        return ArrayImages.of_npz(path, config, labels if by_class else NO_LABELS)
    files = [path] if path.is_file() else matching(path)
    if files:
        return _from_shards(path, files, config, by_class, labels)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder." if path.exists() else f"The folder {path} does not exist.")
    if is_run_folder(path):
        raise UserError(f"{path} is a training run, not a folder of images.")
    members = FolderMembers(path)
    used = members.leave_out(config)
    if shards := _shards_in_folder(members):
        return _from_shards(path, shards, config, by_class, labels, used)
    _refuse_idle_patterns(config, used, path, by_class)
    arrays = [name for name in members.names if name.lower().endswith(".npz")]
    if len(arrays) == 1 and not any(map(members.is_image, members.names)) and holds_images(path / arrays[0]):
        return ArrayImages.of_npz(path / arrays[0], config, labels if by_class else NO_LABELS)
    return ImageFolder(path, config, by_class, labels, members)
