"""Downloads into the cache folder: with progress, atomically, and checked where the hash is known."""

import http.client
import logging
import shutil
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import atomic_write, cache_folder, sha256_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteFile:
    url: str
    local_flag: str
    """The flag that takes a local copy instead."""
    sha256: str | None = None

    def fetch(self) -> Path:
        path = cache_folder() / self.url.rpartition("/")[2]
        damaged = path.exists() and self.sha256 is not None and sha256_of(path) != self.sha256
        if damaged:
            log.warning("%s is damaged, so it is downloaded again.", path)
        if damaged or not path.exists():
            log.info("Downloading %s to %s", self.url, path)
            with atomic_write(path) as scratch:
                if problem := self._download(scratch):
                    raise UserError(
                        f"Could not download {path.name}: {problem}. "
                        f"Fetch {self.url} another way and pass it with {self.local_flag} FILE."
                    )
        return path

    def _download(self, target: Path) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            with urllib.request.urlopen(self.url, timeout=60) as response, target.open("wb") as file:
                size = int(response.headers.get("Content-Length", 0))
                with tqdm.wrapattr(file, "write", total=size or None, desc="download") as counted:
                    shutil.copyfileobj(response, counted, 1 << 20)
        except (OSError, http.client.HTTPException) as error:
            return str(error)
        if size and target.stat().st_size != size:
            return f"the connection closed after {target.stat().st_size} of {size} bytes"
        if self.sha256 and (found := sha256_of(target)) != self.sha256:
            return f"its SHA-256 is {found}, not {self.sha256}"
        return None
