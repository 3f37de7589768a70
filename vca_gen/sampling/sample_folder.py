"""A folder of generated images.

Each is tagged with the command that drew it, so that a later set replaces exactly the earlier one.
"""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from vca_gen.data.images import has_picture_ending
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.pictures import exif_of
from vca_gen.runtime.storage.files import write_text
from vca_gen.runtime.storage.outputs import Outputs, is_own, require_own, require_same_model

log = logging.getLogger(__name__)
# The name under which our reader, and Hugging Face's, find a folder's labels.
LABEL_FILE = "metadata.jsonl"
_ORIGIN_FILE = ".origin"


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
            is_own_class = (self.path / _ORIGIN_FILE).exists() and all(map(self._is_earlier, path.glob("[!.]*")))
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
            mark = self.path / _ORIGIN_FILE
            require_same_model(mark.read_text() if mark.is_file() else None, origin, self.path, "--sample-dir")

    def write(self, origin: str, samples: Iterable[tuple[str, Image.Image, int]], class_names: Sequence[str]) -> int:
        """Replaces the earlier set with the samples, each a file name, an image and a label, and returns their number.
        It records each one's class in the folder's label file."""
        self.path.mkdir(parents=True, exist_ok=True)
        if earlier := self._earlier():
            log.info("Replacing the %d earlier samples in %s.", len(earlier), self.path)
        for path in earlier:
            path.unlink()
        for folder in {path.parent for path in earlier} - {self.path}:
            with suppress(OSError):  # A hidden file may be left in it.
                folder.rmdir()
        (self.path / LABEL_FILE).unlink(missing_ok=True)
        write_text(self.path / _ORIGIN_FILE, origin)
        rows = []
        for name, image, label in samples:
            (self.path / name).parent.mkdir(exist_ok=True)
            image.save(self.path / name, compress_level=1, exif=exif_of(f"{self.verb} image"))
            rows.append(json.dumps({"file_name": name, "label": class_names[label], "class_index": label}) + "\n")
        if rows:
            write_text(self.path / LABEL_FILE, "".join(rows))
        return len(rows)
