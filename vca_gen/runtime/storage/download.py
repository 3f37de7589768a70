"""Files that are downloaded into the cache folder on first use."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.progress import on_a_terminal
from vca_gen.runtime.storage.files import cache_folder

_RETRIES, _SECONDS_OF_SILENCE = 2, 30


def _open_to_others(name: str, action: str, _store: object) -> str:
    """pooch leaves a download readable by its owner alone. This gives it the readers of its folder."""
    if action != "fetch":
        Path(name).chmod(Path(name).parent.stat().st_mode & 0o666)
    return name


def _stay_offline(*_arguments: object) -> None:
    raise OSError("HF_HUB_OFFLINE is set")


@dataclass(frozen=True)
class RemoteFile:
    """An .npz or PyTorch file to download on first use, with its SHA-256 where that is known."""

    url: str
    local_flag: str
    """The flag that takes a local copy instead."""
    sha256: str | None = None

    def fetch(self) -> Path:
        """Returns the cached file, and first downloads it if it is missing or fails its hash."""
        import pooch
        from huggingface_hub import constants

        folder, (base_url, _, name) = cache_folder(), self.url.rpartition("/")
        advice = f"Fetch {self.url} another way and pass it with {self.local_flag} FILE."
        store = pooch.create(folder, f"{base_url}/", registry={name: self.sha256}, retry_if_failed=_RETRIES)
        downloader = pooch.HTTPDownloader(progressbar=on_a_terminal(), timeout=_SECONDS_OF_SILENCE)
        if constants.HF_HUB_OFFLINE:
            downloader = _stay_offline
        try:
            path = Path(store.fetch(name, _open_to_others, downloader))
        except (OSError, ValueError) as error:
            raise UserError(f"Could not download {name}: {first_line(error).rstrip('.')}. {advice}") from None
        # Both kinds of file are zips, whose index comes last. A proxy's page or a cut file is not one.
        if not (self.sha256 or zipfile.is_zipfile(path)):
            path.unlink()
            raise UserError(f"Could not download {name}: it is no whole file of its kind, or a web page. {advice}")
        return path
