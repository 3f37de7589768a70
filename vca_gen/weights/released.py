"""Published weights, by name or by their place on the hub."""

import re
from pathlib import Path
from typing import NamedTuple

from vca_gen.runtime.errors import UserError, first_line, suggestion
from vca_gen.runtime.storage.download import RemoteFile
from vca_gen.runtime.storage.files import user_path

_SIT, _DIT = "nyu-visionx/SiT-collections", "https://dl.fbaipublicfiles.com/DiT/models"
_WEIGHT_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


class Release(NamedTuple):
    """One published model."""

    hub_id: str
    """Its repository on the hub, by which a model card names it as a base."""
    license: str
    url: str | None = None
    """Where its file lies, if not in that repository."""
    revision: str | None = None


RELEASED = {
    "SiT-S-2-256": Release(_SIT, "mit", revision="9a43ddf08f80ac7f3525208ce72943e98fe98343"),
    "SiT-B-2-256": Release(_SIT, "mit"),
    "SiT-XL-2-256": Release(_SIT, "mit"),
    "DiT-XL-2-256x256": Release("facebook/DiT-XL-2-256", "cc-by-nc-4.0", f"{_DIT}/DiT-XL-2-256x256.pt"),
    "DiT-XL-2-512x512": Release("facebook/DiT-XL-2-512", "cc-by-nc-4.0", f"{_DIT}/DiT-XL-2-512x512.pt"),
}


def _hub_place(name: str) -> tuple[str, str] | None:
    """The repository, and the file in it or an empty string, of a name that is not a path on this disk."""
    match = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?", name)
    if not match or Path(name).parent.exists() or bool(match[2]) != name.endswith(_WEIGHT_ENDINGS):
        return None
    return match[1], match[2] or ""


def _from_hub(repository: str, file: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        if file:
            return Path(hf_hub_download(repository, file, revision=revision))
        wanted = ["*.json", "*.safetensors", "*/diffusion_pytorch_model.bin"]
        return Path(snapshot_download(repository, allow_patterns=wanted))
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        raise UserError(
            f"{repository}/{file} is not on this disk, and the hub did not give it ({first_line(error)[:200]}). "
            "Fetch it another way, and pass its path."
        ) from None


def fetch_weights(name: str) -> Path:
    """The file or folder of a released name, a hub id or OWNER/REPOSITORY/FILE.pt. It downloads on first use."""
    if release := RELEASED.get(name):
        if release.url:
            return RemoteFile(release.url, "--ckpt").fetch()
        return _from_hub(release.hub_id, f"{name}.pt", release.revision)
    if place := _hub_place(name):
        return _from_hub(*place)
    hint = suggestion(name, RELEASED) if name.lower().startswith(("dit-", "sit-")) else ""
    raise UserError(f"{name} does not exist.{hint}")


def provenance(name: str, path: Path) -> dict[str, str]:
    """The card's base model and its licence, for weights that were asked for as `name` and found at `path`."""
    if release := RELEASED.get(path.stem):
        return {"base_model": release.hub_id, "base_license": release.license}
    place = _hub_place(name)
    if place is None or user_path(name).exists():
        return {}
    repository, _ = place
    for release in RELEASED.values():
        if release.hub_id == repository:
            return {"base_model": repository, "base_license": release.license}
    return {"base_model": repository}
