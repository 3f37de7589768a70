"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

_OTHER_TOOLS_NAMES = {
    "learning_rate": ["lr"],
    "guidance_scale": ["cfg_scale"],
    "num_inference_steps": ["num_sampling_steps"],
    "num_sampling_steps": ["preview_steps"],
    "seed": ["global_seed"],
    "steps": ["max_steps", "num_sampling_steps"],
}


class UserError(ValueError):
    """Something the user can mend. The command line prints it without a traceback."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing when none is near."""
    by_folded = {name.casefold(): name for name in known}
    dashed, key = word.startswith("--"), word.removeprefix("--").replace("-", "_")
    synonyms = ["--" + name.replace("_", "-") if dashed else name for name in _OTHER_TOOLS_NAMES.get(key, [])]
    nearest = [name for name in synonyms if name in by_folded]
    nearest += difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.55)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def import_extra(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the package {module} ({error}). Run: pip install {module}") from error
