"""Uploads an export to the Hugging Face hub."""

import json
import logging
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.storage.outputs import is_own, require_same_model
from vca_gen.weights.exporters.readme import GRID_FILE, HUB_CONFIG, is_unedited
from vca_gen.weights.native import CARD_FILE, EXPORT_FILE, origin_in

log = logging.getLogger(__name__)
README = "README.md"


def _own_files(folder: Path) -> list[str]:
    """Patterns that leave out whatever else the user keeps in the folder."""
    if not (folder / EXPORT_FILE).exists():
        return ["*"]  # Another tool's layout is written only to an empty folder.
    patterns = [EXPORT_FILE, README, "vae/config.json", "vae/diffusion_pytorch_model*"]
    if is_own(folder / GRID_FILE, "card's grid"):
        patterns.append(GRID_FILE)
    with suppress(ValueError, FileNotFoundError):
        if json.loads((folder / "config.json").read_bytes()) == HUB_CONFIG:
            patterns.append("config.json")
    return patterns


def _reason_for(error: Exception) -> str:
    """The hub's own reason where it gave one, with advice to log in only where that would help."""
    from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

    reason, needs_login = first_line(error), isinstance(error, LocalTokenNotFoundError)
    if isinstance(error, HfHubHTTPError):
        reason = error.server_message or reason
        needs_login = error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    reason = " ".join(reason.split()).rstrip(".")
    return f"{reason}. Log in with: hf auth login" if needs_login else f"{reason}."


@contextmanager
def _downloaded(hub: Any, repo_id: str, name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(hub.hf_hub_download(repo_id, name, cache_dir=scratch))


def _text_on_the_hub(hub: Any, repo_id: str, name: str) -> str:
    with _downloaded(hub, repo_id, name) as path:
        return path.read_text("utf-8", errors="replace")


def _require_the_same_model(hub: Any, repo_id: str, files: Collection[str], origin: str) -> None:
    """Raises unless the repository has no model yet, or has one of this origin."""
    if EXPORT_FILE in files:
        recorded = origin_in(hub.parse_safetensors_file_metadata(repo_id, EXPORT_FILE).metadata)
    elif CARD_FILE in files:
        recorded = json.loads(_text_on_the_hub(hub, repo_id, CARD_FILE)).get("origin")
    elif all(name.startswith(".") or name.upper().startswith(("README", "LICEN")) for name in files):
        return
    else:
        recorded = None
    require_same_model(recorded, origin, repo_id, "--push-to-hub")


def _has_users_text(readme: str) -> bool:
    """The hub starts a repository with a README that has only a header."""
    return not is_unedited(readme) and bool(re.sub(r"\A---.*?\n---", "", readme, flags=re.DOTALL).strip())


def upload(folder: Path, repo_id: str, private: bool, origin: str) -> str:
    """Uploads an export's folder to the hub, and returns its address. It replaces only a model of the same origin."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        address = hub.create_repo(repo_id, private=private, exist_ok=True)
        # Making a repository leaves one that exists as it is.
        found = hub.model_info(address.repo_id)
        is_private, files = found.private, {each.rfilename for each in found.siblings or []}
        if private and not is_private:
            raise UserError(f"{repo_id} exists and is public. To upload to it, pass --no-private.")
        if is_private and not private:
            raise UserError(f"{repo_id} exists and is private. Make it public on the hub, or leave out --no-private.")
        _require_the_same_model(hub, address.repo_id, files, origin)
        # Our own layout's config.json never changes, so one that is there already is as good, or is the user's.
        kept = ["config.json"] if {EXPORT_FILE, "config.json"} <= files else []
        outdated: list[str] = []
        if GRID_FILE in files:
            with _downloaded(hub, address.repo_id, GRID_FILE) as grid:
                (outdated if is_own(grid, "card's grid") else kept).append(GRID_FILE)
        if README in files and _has_users_text(theirs := _text_on_the_hub(hub, address.repo_id, README)):
            kept.append(README)
            if not (folder / README).is_file() or theirs != (folder / README).read_text("utf-8", errors="replace"):
                log.warning("The README of %s has your own text, so it stays. See that it still holds.", repo_id)
        hub.upload_folder(
            repo_id=address.repo_id, folder_path=folder, allow_patterns=_own_files(folder), ignore_patterns=kept,
            delete_patterns=None if (folder / GRID_FILE).exists() else outdated or None,
        )  # fmt: skip
    except UserError:
        raise
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        raise UserError(f"Could not upload to {repo_id}: {_reason_for(error)}") from None
    return str(address)
