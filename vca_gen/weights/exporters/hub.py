"""Uploads an export to the Hugging Face hub."""

import json
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.storage.outputs import is_own
from vca_gen.weights.exporters.readme import GRID_FILE, HUB_CONFIG
from vca_gen.weights.native import EXPORT_FILE


def _own_files(folder: Path) -> list[str]:
    """Patterns that leave out whatever else the user keeps in the folder."""
    if not (folder / EXPORT_FILE).exists():
        return ["*"]  # Another tool's layout is written only to an empty folder.
    patterns = [EXPORT_FILE, "README.md", "vae/config.json", "vae/diffusion_pytorch_model*"]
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


def upload(folder: Path, repo_id: str, private: bool) -> str:
    """Uploads an export's folder to the hub, and returns its address."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        address = hub.create_repo(repo_id, private=private, exist_ok=True)
        # Making a repository leaves one that exists as it is.
        is_private = hub.model_info(address.repo_id).private
        if private and not is_private:
            raise UserError(f"{repo_id} exists and is public. To upload to it, pass --no-private.")
        if is_private and not private:
            raise UserError(f"{repo_id} exists and is private. Make it public on the hub, or leave out --no-private.")
        hub.upload_folder(repo_id=address.repo_id, folder_path=folder, allow_patterns=_own_files(folder))
    except UserError:
        raise
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        raise UserError(f"Could not upload to {repo_id}: {_reason_for(error)}") from None
    return str(address)
