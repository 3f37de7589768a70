"""Files that are downloaded into the cache folder on first use."""

from dataclasses import dataclass
from pathlib import Path

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.files import cache_folder
from vca_gen.runtime.progress import on_a_terminal


@dataclass(frozen=True)
class RemoteFile:
    """A file to download on first use, with its SHA-256 where that is known."""

    url: str
    local_flag: str
    """The flag that takes a local copy instead."""
    sha256: str | None = None

    def fetch(self) -> Path:
        """Returns the cached file, downloading it if it is missing or fails its hash. pooch writes it atomically."""
        import pooch

        name = self.url.rpartition("/")[2]
        try:
            return Path(pooch.retrieve(self.url, self.sha256, name, cache_folder(), progressbar=on_a_terminal()))
        except (OSError, ValueError) as error:
            raise UserError(
                f"Could not download {name}: {first_line(error)}. "
                f"Fetch {self.url} another way and pass it with {self.local_flag} FILE."
            ) from None
