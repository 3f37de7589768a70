"""Keeps every import that a release offered working, from one table. tests/releases/ lists what each one offered."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each old module, and where it is now. An old package has no new place, since its modules have gone to several.
MOVED_MODULES = {
    "studies": "",
    "studies.bench": "bench.run",
    "studies.compare": "comparison.run",
    "studies.compare_report": "comparison.report",
    "studies.contenders": "bench.contenders",
    "studies.contrast_maps": "inspection.contrast_maps",
    "studies.demo": "api.demo",
    "studies.timing": "bench.timing",
    "data.examples": "data.dataset",
    "runtime.checked_gpus": "runtime.retired",
}
# For each of today's modules, the names that it or an old module of its place once had, and where each is now.
MOVED_NAMES: dict[str, dict[str, str]] = {
    "bench.contenders": {"kernel_obstacle": "bench.contenders:why_no_kernels_here"},
    "cli.parsing": {"Switch": "runtime.config_files:_Switch"},
    "data.dataset": {"Examples": "data.dataset:Dataset", "FolderExamples": "data.dataset:ImageDataset"},
    "data.label_files": {"LABEL_COLUMNS": "data.columns", "NoLabelColumn": "data.columns"},
    "data.layouts": {"NO_LABELS": "data.labelling", "stated_labels": "data.sidecars"},
    "diffusion.flow_solvers": {"Drift": "diffusion.flow_solvers:TimedFunction"},
    "diffusion.sampling": {"Sampler": "runtime.retired"},
    "metrics.features": {"FeatureSet": "runtime.retired"},
    "models.backbone": {"CONFIG_KEY": "models.network"},
    "ops.adaln": {"FORWARD_TILES": "runtime.retired", "BACKWARD_TILES": "runtime.retired"},
    "ops.backend": {"hardware_obstacle": "ops.backend:why_no_kernels"},
    "training.loop": {"restore_window": "training.loop:restore_loss_totals"},
}


def _today(name: str) -> ModuleType:
    return importlib.import_module(f"vca_gen.{name}")


class _WithOldNames(ModuleType):
    def __getattr__(self, name: str) -> Any:
        own = self.__name__.removeprefix("vca_gen.")
        if name not in MOVED_NAMES[own]:
            raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
        module, _, new_name = MOVED_NAMES[own][name].partition(":")
        return getattr(_today(module), new_name or name)


class _OldNamesLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _WithOldNames(spec.name)


class _Finder:
    """Gives today's module for an old one's name, and lets a module answer to the names that have left it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        own = name.removeprefix("vca_gen.") if name.startswith("vca_gen.") else None
        if own in MOVED_MODULES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if own in MOVED_NAMES and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _OldNamesLoader(name, str(spec.origin))
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """An old package stays an empty one, so that its modules' old names never shadow today's."""
        if new := MOVED_MODULES[module.__name__.removeprefix("vca_gen.")]:
            sys.modules[module.__name__] = _today(new)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
