"""A folder of generated images.

Each is tagged with the command that drew it, so that a later set replaces exactly the earlier one.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from vca_gen.data.images import has_picture_ending
from vca_gen.data.sources.listing import is_visible
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.pictures import exif_of
from vca_gen.runtime.storage.files import write_text
from vca_gen.runtime.storage.outputs import ORIGIN_FILE, Outputs, is_own, require_own, require_same_model

log = logging.getLogger(__name__)
# The name under which our reader, and Hugging Face's, find a folder's labels.
LABEL_FILE = "metadata.jsonl"
_JOB_FILE = ".unfinished"
_LONGEST_NAME_BYTES = 200
# What Windows takes for a device, whatever follows a dot.
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(?= *(\.|$))", re.I)


def portable_name(name: str) -> str:
    """A class's name as a part of a file's, on any system."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name).encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")


def folder_names(names: Sequence[str]) -> list[str]:
    """A visible folder's name for each class. One that a file system would not tell from another name in the folder
    gets a number."""
    safe = [re.sub(r"^\.|^$|[. ]$", "_", portable_name(name)) for name in names]
    safe = [f"_{name}" if _DEVICE.match(name) or not is_visible(name) else name for name in safe]
    counts = Counter(name.casefold() for name in (*safe, LABEL_FILE))
    unique = []
    for index, name in enumerate(safe):
        while counts[name.casefold()] > 1 or name.endswith(".work"):
            name = f"{name}-{index}"
            counts[name.casefold()] += 1
        unique.append(name)
    return unique


def recorded_classes(folder: Path) -> dict[str, tuple[int, str]] | None:
    """Each image's class index and name, if the folder is one that a command wrote its samples to."""
    if not is_own(path := folder / LABEL_FILE, "list of samples"):
        return None
    try:
        rows = map(json.loads, path.read_bytes().splitlines())
        return {row["file_name"]: (row["class_index"], row["label"]) for row in rows}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Delete it, or draw the samples again.") from None


@dataclass(frozen=True)
class SampleFolder:
    """The --sample-dir of one command (`verb`), which replaces one model's earlier images and no other files."""

    path: Path
    verb: str

    def _is_earlier(self, path: Path) -> bool:
        if not (re.fullmatch(r"\d{6,}(-.*)?\.png", path.name, re.DOTALL) and path.is_file()):
            return False
        return not path.stat().st_size or is_own(path, f"{self.verb} image")

    def _earlier(self) -> list[Path]:
        return [path for pattern in ("*.png", "*/*.png") for path in self.path.glob(pattern) if self._is_earlier(path)]

    def _mixes(self, path: Path) -> bool:
        """Whether something in the folder would be read as a sample, or as a class, and is not an earlier one."""
        if path.is_dir():
            is_own_class = (self.path / ORIGIN_FILE).exists() and all(map(self._is_earlier, path.glob("[!.]*")))
            return path.suffix != ".work" and not is_own_class
        return has_picture_ending(path.name) and not self._is_earlier(path) and not is_own(path, "grid")

    def claim(self, outputs: Outputs) -> None:
        outputs.folder(self.path, "--sample-dir")
        require_own(self.path / LABEL_FILE, "--sample-dir's", "list of samples")
        if other := next(filter(self._mixes, self.path.glob("[!.]*")), None):
            raise UserError(
                f"--sample-dir {self.path} holds other files, such as {other.name}, which these samples would "
                "overwrite or mix with. Choose an empty folder."
            )

    def require_origin(self, origin: str) -> None:
        """Raises if the folder holds the samples of a model of another origin."""
        if any(path.stat().st_size for path in self._earlier()):
            mark = self.path / ORIGIN_FILE
            require_same_model(
                mark.read_text(encoding="utf-8") if mark.is_file() else None, origin, self.path, "--sample-dir"
            )

    def left_unfinished_by(self, job: str) -> list[str]:
        """The names of the images, from the first on, that this very job wrote before it was stopped."""
        mark = self.path / _JOB_FILE
        if not mark.is_file() or mark.read_text(encoding="utf-8") != job:
            return []
        by_number = {int(path.stem): path for path in self._earlier() if path.stem.isdecimal()}
        names: list[str] = []
        # A power cut may have left any of them short.
        while (path := by_number.get(len(names))) and path.read_bytes().endswith(b"IEND\xaeB`\x82"):
            names.append(path.relative_to(self.path).as_posix())
        return names

    def write(
        self, origin: str, samples: Iterable[tuple[str, Image.Image, int]], class_names: Sequence[str], job: str = "",
        kept: Sequence[tuple[str, int]] = (),
    ) -> int:  # fmt: skip
        """Replaces the earlier set with the samples, each a file name, an image and a label, and returns their number.
        It records each one's class in the folder's label file. `kept` are the names and labels of the files that the
        same `job` left unfinished, which stay and count."""
        self.path.mkdir(parents=True, exist_ok=True)
        if earlier := set(self._earlier()) - {self.path / name for name, _ in kept}:
            log.info("Replacing the %d earlier samples in %s.", len(earlier), self.path)
        for path in earlier:
            path.unlink()
        for folder in {path.parent for path in earlier} - {self.path}:
            with suppress(OSError):  # A kept or hidden file may be left in it.
                folder.rmdir()
        (self.path / LABEL_FILE).unlink(missing_ok=True)
        write_text(self.path / ORIGIN_FILE, origin)
        write_text(self.path / _JOB_FILE, job)
        written, scratch = list(kept), self.path / ".partial.png"
        for name, image, label in samples:
            (self.path / name).parent.mkdir(exist_ok=True)
            image.save(scratch, compress_level=1, exif=exif_of(f"{self.verb} image"))
            scratch.replace(self.path / name)
            written.append((name, label))
        if written:
            rows = ({"file_name": name, "label": class_names[label], "class_index": label} for name, label in written)
            write_text(self.path / LABEL_FILE, "".join(json.dumps(row) + "\n" for row in rows))
        (self.path / _JOB_FILE).unlink()
        return len(written)
