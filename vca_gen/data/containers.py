"""Picks the reader for a container of images."""

import glob
import re
from pathlib import Path

from vca_gen.data.folder import ImageFolder
from vca_gen.data.members import ArchiveMembers, FolderMembers
from vca_gen.data.own_folders import is_run_folder
from vca_gen.data.parquet import ParquetImages
from vca_gen.data.source import ImageSource, ReadConfig
from vca_gen.runtime.errors import UserError

_SHARDS = (".parquet", ".tar", ".zip")
_COMPRESSED_TAR = re.compile(r".*\.(tgz|tar\.(gz|bz2|xz|zst))", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")
_NUMBERED = re.compile(r"(.*[-_.])?\d{3,}|.*-\d+")


def matching(path: Path) -> list[Path]:
    """The files that a pattern such as data/train-* stands for."""
    return [Path(name) for name in sorted(glob.glob(str(path)))] if "*" in str(path) and not path.exists() else []


def holds_images(path: Path) -> bool:
    """Whether `open_images` is the way to read it, rather than as an .npz."""
    return not path.is_file() or path.suffix.lower() in _SHARDS or bool(_COMPRESSED_TAR.fullmatch(path.name))


def _from_shards(root: Path, files: list[Path], config: ReadConfig, by_class: bool, labels: str | None) -> ImageSource:
    shards = [path for path in files if path.suffix.lower() in _SHARDS]
    if packed := [path for path in files if _COMPRESSED_TAR.fullmatch(path.name)]:
        raise UserError(f"{packed[0]} is compressed as a whole. Decompress it to a .tar, which need not be unpacked.")
    if len({path.suffix.lower() for path in shards}) != 1:
        raise UserError(f"{root} must be a folder of images, or parquet, tar or zip files of one kind.")
    # Only what lies below the root can name a split.
    names = [str(path.relative_to(root)) if path.is_relative_to(root) else path.name for path in shards]
    splits = {match[1]: (name, match) for name in reversed(names) if (match := _SPLIT.search(name.lower()))}
    if len(splits) > 1:
        name, match = splits.get("train") or next(iter(splits.values()))
        example = (root if root.is_dir() else root.parent) / name[: match.end()]
        pattern = f"{example}" if example.is_dir() else f"{example}*"
        raise UserError(
            f"{root} holds the splits {', '.join(sorted(splits))}. Give one, in quotes, such as '{pattern}'."
        )
    if shards[0].suffix.lower() == ".parquet":
        if labels:
            raise UserError(f"{root} is parquet, which holds its own labels. Drop --labels.")
        return ParquetImages(root, shards, config, by_class)
    images = ImageFolder(root, config, by_class, labels, ArchiveMembers(root, shards))
    if by_class and images.by_folders and len(shards) > 1 and all(_NUMBERED.fullmatch(path.stem) for path in shards):
        raise UserError(f"The shards in {root} have no .cls files, so their classes are unknown. Pass --labels FILE.")
    return images


def open_images(path: Path, config: ReadConfig, by_class: bool = True, labels: str | None = None) -> ImageSource:
    """`by_class` says that the labels matter, which they do not for a reference. `labels` is a file of them."""
    if files := [path] if path.is_file() else matching(path):
        return _from_shards(path, files, config, by_class, labels)
    if not path.is_dir() or is_run_folder(path):
        return ImageFolder(path, config, by_class)  # It says what is wrong.
    members = FolderMembers(path)
    shards = [name for name in members.names if name.lower().endswith(_SHARDS) or _COMPRESSED_TAR.fullmatch(name)]
    # Beside shards, a dataset's page may have a picture or two. Beside class folders, an archive is only a leftover.
    pictures = [name for name in members.names if members.is_image(name)] if shards else []
    if shards and not any("/" in name for name in pictures) and len(pictures) <= min(2, len(shards)):
        return _from_shards(path, [path / name for name in shards], config, by_class, labels)
    return ImageFolder(path, config, by_class, labels, members)
