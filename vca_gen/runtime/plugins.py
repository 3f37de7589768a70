"""Loads plugins: users' own modules, which register parts by name. Each is identified by a digest of its source."""

import importlib
import os
import runpy
import sys
import sysconfig
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings, as_list
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.fingerprints import digest_of, sha256_of

_LIBRARIES = (Path(__file__).parents[1], *(Path(sysconfig.get_path(part)) for part in ("stdlib", "purelib", "platlib")))
_LOADED: dict[str, str] = {}
_SOURCES: dict[str, list[Path]] = {}
_LOADING: list[str] = []


def loaded_plugins() -> dict[str, str]:
    """For each plugin's absolute path or module name, a digest of its source as it was loaded."""
    return dict(_LOADED)


def plugin_being_loaded() -> str | None:
    """The name of the plugin now loading, if any, so that a registry can note where each part came from."""
    return _LOADING[-1] if _LOADING else None


def _run(name: str) -> list[Path]:
    """Runs the plugin, and lists its files with those of the user's other modules that it imports."""
    # Otherwise the old code of an edited helper would run under the new digest.
    for stale, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name in _LOADED and file and Path(file) in _SOURCES[name]:
            del sys.modules[stale]
    before = set(sys.modules)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if name.endswith(".py"):
        runpy.run_path(name, run_name=f"<plugin {name}>")  # The name tells two files' definitions apart.
        own = [Path(name)]
    else:
        module = importlib.import_module(name)
        own = [path for folder in getattr(module, "__path__", []) for path in sorted(Path(folder).rglob("*.py"))]
        own = own or [Path(str(module.__file__))]
    files = (Path(vars(sys.modules[new]).get("__file__") or "") for new in sorted(sys.modules.keys() - before))
    users = [file for file in files if file.is_file() and not any(map(file.is_relative_to, _LIBRARIES))]
    return list(dict.fromkeys([*own, *(file for file in users if "site-packages" not in file.parts)]))


def _digest(name: str) -> str:
    return digest_of([sha256_of(path) for path in _SOURCES[name]])[:12]


def load_plugin(name: str) -> str:
    """Loads a module or a .py file, unless it is loaded and unchanged. Returns a name that holds from any folder."""
    name = str(user_path(name).resolve()) if name.endswith(".py") else name
    _LOADING.append(name)
    # Python would trust cached bytecode after an edit that keeps a file's size, within the same second.
    wrote_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        if name not in _LOADED or _LOADED[name] != _digest(name):
            _SOURCES[name] = _run(name)
            _LOADED[name] = _digest(name)
    except (ImportError, FileNotFoundError, SyntaxError) as error:
        raise UserError(f"--plugin {name} could not be imported: {error}.") from None
    finally:
        _LOADING.pop()
        sys.dont_write_bytecode = wrote_no_bytecode
    return name


def _as_names(value: Any) -> Any:
    return [name for name in as_list(value) if name]


class PluginConfig(Settings):
    """The --plugin setting, with methods that load the plugins and digest their source."""

    plugin: Annotated[list[str], BeforeValidator(_as_names)] = []
    """A module or .py file that registers parts of your own, such as a mixer or a sampler. May repeat."""

    def load_plugins(self) -> list[str]:
        return list(dict.fromkeys(map(load_plugin, self.plugin)))

    def plugin_digests(self) -> list[str]:
        return sorted(_LOADED[name] for name in self.load_plugins())
