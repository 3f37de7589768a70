"""Fingerprints: digests by which an input is known, wherever it lies, and the check that inputs are unchanged.

Each input of resumable work, such as a data set or a feature extractor, has a `fingerprint`. The work records those,
and `check_unchanged` compares them when it goes on.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vca_gen.runtime.errors import UserError


def digest_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def digest_array(values: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()[:16]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    """A copy of `content` with a `checksum` key that covers all its other keys and values."""
    rest = json.loads(json.dumps({key: value for key, value in content.items() if key != "checksum"}))
    return rest | {"checksum": digest_of(rest)[:16]}


def digest_tensors(tensors: Iterable[torch.Tensor]) -> str:
    """A SHA-256 of the tensors' values as fp32, whatever file or device they came from."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """One phrase for each key whose value has changed."""
    return [f"{key} was {before.get(key)!r} and is now {now[key]!r}" for key in now if before.get(key) != now[key]]


def check_unchanged(before: Mapping[str, Any], now: Mapping[str, Any], refusal: str, advice: str) -> None:
    """Raises if a value of `now` differs from that of `before`, and names each one between the two sentences."""
    if changed := differences(before, now):
        raise UserError(f"{refusal}: {'; '.join(changed)}. {advice}")
