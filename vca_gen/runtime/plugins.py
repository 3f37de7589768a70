"""Users' own modules, which register mixers. Each is known by the content of its source."""

import importlib
import runpy
import sys
from pathlib import Path

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import digest_of, sha256_of

_LOADED: dict[str, str] = {}


def loaded_plugins() -> dict[str, str]:
    """For each plugin's absolute path or module name, a digest of its source as it was loaded."""
    return dict(_LOADED)


def _sources(name: str) -> list[Path]:
    """Runs the plugin, and lists its files."""
    if name.endswith(".py"):
        runpy.run_path(name)
        return [Path(name)]
    sys.path.append(str(Path.cwd()))
    module = importlib.import_module(name)
    in_package = [path for folder in getattr(module, "__path__", []) for path in sorted(Path(folder).rglob("*.py"))]
    return in_package or [Path(str(module.__file__))]


def load_plugin(name: str) -> str:
    """Loads a module or a .py file, once. Returns the name that finds it from any working directory."""
    name = str(Path(name).expanduser().resolve()) if name.endswith(".py") else name
    if name not in _LOADED:
        try:
            _LOADED[name] = digest_of([sha256_of(path) for path in _sources(name)])
        except (ModuleNotFoundError, FileNotFoundError) as error:
            raise UserError(f"--plugin {name} could not be imported: {error}.") from None
    return name
