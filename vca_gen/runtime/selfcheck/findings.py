"""The description of the machine that a trial's finding depends on, and the cache of findings."""

import functools
import importlib.metadata
import json
import logging
import os
import platform
import shutil
import time
from contextlib import suppress
from pathlib import Path

import torch

from vca_gen.runtime.devices import device_name
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plugins import loaded_plugins
from vca_gen.runtime.selfcheck.speedups import Finding, Trial
from vca_gen.runtime.storage.files import cache_folder, write_json
from vca_gen.runtime.storage.fingerprints import digest_of, sha256_of, with_checksum

log = logging.getLogger(__name__)
_DRIVER = Path("/proc/driver/nvidia/version")


@functools.cache
def _source_digest() -> str:
    return digest_of([sha256_of(path) for path in sorted(Path(__file__).parents[2].rglob("*.py"))])[:12]


def compiler_path(variable: str = "CXX") -> str | None:
    """The C++ compiler that torch.compile needs on a CPU, or with `CC` the C compiler that Triton needs."""
    return shutil.which(os.environ.get(variable, {"CC": "gcc", "CXX": "g++"}[variable]))


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {"device": device_name(device)}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["GPU"] = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        driver = _DRIVER.read_text(encoding="utf-8") if _DRIVER.exists() else "unknown"
        facts["driver"] = " ".join(driver.splitlines()[0].split())
    else:
        facts["instructions"] = torch.backends.cpu.get_cpu_capability()
        # Nodes of several kinds may share one cache folder, and their best speed-ups differ.
        facts["processor"] = torch.cpu.get_capabilities()["cpu_name"]
    facts |= {"python": f"{platform.python_version()} on {platform.machine()}", "torch": torch.__version__}
    facts["triton"] = next((found.version for found in importlib.metadata.distributions(name="triton")), "none")
    facts |= {variable: compiler_path(variable) or "none" for variable in ("CC", "CXX")}
    facts["vca-gen's source"] = _source_digest()
    return facts | {f"plugin {Path(name).name}": digest[:12] for name, digest in loaded_plugins().items()}


def findings_folder() -> Path:
    return cache_folder() / "self-check"


class CachedFinding:
    """The cache file for one trial's finding, keyed by the trial and the machine."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        tried = {
            name: each if name == "scope" else each.model_dump(mode="json") for name, each in trial._asdict().items()
        }
        self._subject = {"machine": describe_machine(device), "trial": tried}
        self.key = digest_of(self._subject)[:20]
        self._path = findings_folder() / f"{self.key}.json"

    def read(self) -> Finding | None:
        """The cached finding, or None if the file is missing, damaged or expired, which only costs a new trial."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path.read_bytes())
            for_a_day = stored["finding"]["timed_out"] or stored["finding"]["uncertain"]
            expired = for_a_day and time.time() - self._path.stat().st_mtime > 24 * 3600
            if stored == with_checksum(stored) and not expired:
                return Finding.parse(stored["finding"])
        return None

    def write(self, finding: Finding) -> None:
        try:
            write_json(self._path, with_checksum(self._subject | {"finding": finding.model_dump(mode="json")}))
        except (UserError, OSError):
            log.warning("The self-check cannot keep its findings in %s. Set VCA_GEN_CACHE.", self._path.parent)
