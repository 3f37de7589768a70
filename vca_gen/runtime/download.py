"""Files that are downloaded into the cache folder on first use."""

import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.files import atomic_write, cache_folder
from vca_gen.runtime.fingerprints import sha256_of
from vca_gen.runtime.progress import on_a_terminal

log = logging.getLogger(__name__)


_TRIES, _SECONDS_OF_SILENCE = 3, 30


@dataclass(frozen=True)
class RemoteFile:
    """An .npz or PyTorch file to download on first use, with its SHA-256 where that is known."""

    url: str
    local_flag: str
    """The flag that takes a local copy instead."""
    sha256: str | None = None

    def _problem_with(self, path: Path) -> str | None:
        if self.sha256:
            return None if sha256_of(path) == self.sha256 else "its SHA256 is not the known one"
        # Both kinds of file are zips, whose index comes last. A proxy's page or a cut file is not one.
        return None if zipfile.is_zipfile(path) else "the server sent a file of another kind, such as a web page"

    def _download(self, path: Path) -> str | None:
        """Tries a few times, and returns what went wrong the last time, if it never succeeded."""
        import pooch

        download = pooch.HTTPDownloader(progressbar=on_a_terminal(), timeout=_SECONDS_OF_SILENCE)
        for _ in range(_TRIES):
            try:
                download(self.url, str(path), None)
            except OSError as error:
                problem = first_line(error)
            else:
                return self._problem_with(path)
        return problem

    def fetch(self) -> Path:
        """Returns the cached file, and first downloads it if it is missing or damaged."""
        path = cache_folder() / self.url.rpartition("/")[2]
        if path.is_file() and not self._problem_with(path):
            return path
        log.info("Downloading %s", self.url)
        with atomic_write(path) as scratch:
            if problem := self._download(scratch):
                raise UserError(
                    f"Could not download {path.name}: {problem}. "
                    f"Fetch {self.url} another way and pass it with {self.local_flag} FILE."
                )
        return path
