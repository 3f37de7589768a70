"""Lists the visible files under a folder, in an order that is the same on every system, and samples a list."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from vca_gen.data.images import has_picture_ending
from vca_gen.runtime.storage.outputs import ORIGIN_FILE, is_own, is_run_folder

log = logging.getLogger(__name__)


def composed(name: str) -> str:
    """A file name as valid NFC text.

    macOS stores accents apart from their letters, and old archives hold names that are not UTF-8.
    """
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def is_visible(name: str) -> bool:
    return not any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def _holds_only_our_pictures(folder: Path) -> bool:
    """Whether it is a folder of samples or an export, to which no other picture has been added."""
    if not ((folder / ORIGIN_FILE).is_file() or is_own(folder / "samples.png", "card's grid")):
        return False
    return all(is_own(path, "picture") for path in folder.rglob("[!.]*") if has_picture_ending(path.name))


def walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Relative names of the visible files. Links are followed, except back into a folder above. Our own runs,
    exports and samples are passed over, unless the samples are the folder itself."""
    real = os.path.realpath(folder)
    if real in above or is_run_folder(Path(folder)):
        return
    if above and _holds_only_our_pictures(Path(folder)):
        log.info("Passing over %s, whose pictures vca-gen drew.", folder)
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if is_visible(entry.name)]
    for entry in sorted(visible, key=lambda entry: composed(entry.name)):
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield prefix + entry.name


def evenly_spaced(count: int, most: int) -> range:
    """Up to `most` indices that are spread over a list of `count`."""
    return range(0, count, count // most + 1)
