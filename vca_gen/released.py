"""Keeps every import that a release offered working, from one table. tests/releases/ lists what each one offered."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each old module, and where it is now. An old package has no new place, since its modules have gone to several.
MOVED_MODULES = {
    "data.autoencoder": "autoencoders.registry",
    "data.classes": "data.labels.classes",
    "data.codec": "autoencoders.base",
    "data.containers": "data.sources.containers",
    "data.encoding": "data.caches.encoding",
    "data.examples": "data.dataset",
    "data.folder": "data.sources.folder",
    "data.foreign_caches": "data.caches.npy_caches",
    "data.kl_vae": "autoencoders.diffusers_vae",
    "data.label_files": "data.labels.files",
    "data.latent_cache": "data.caches.latent_cache",
    "data.layouts": "data.labels.layouts",
    "data.lightning_cache": "data.caches.lightning_cache",
    "data.listing": "data.sources.listing",
    "data.members": "data.sources.members",
    "data.npz": "data.sources.npz",
    "data.parquet": "data.sources.parquet",
    "data.shards": "data.caches.shards",
    "data.source": "data.sources.base",
    "data.vae_names": "autoencoders.names",
    "generation.denoiser": "generation.generator",
    "recipes.wrapper": "recipes.base",
    "runtime.checked_gpus": "runtime.retired",
    "studies": "",
    "studies.bench": "bench.run",
    "studies.compare": "comparison.run",
    "studies.compare_report": "comparison.report",
    "studies.contenders": "bench.contenders",
    "studies.contrast_maps": "inspection.contrast_maps",
    "studies.demo": "api.demo",
    "studies.timing": "bench.timing",
    "training.planning": "training.plan",
    "training.preparation": "training.plan",
    "training.recipe": "training.optimization",
}
# For each current module: the names that it, or an old module that maps to it, once had, and where each is now.
MOVED_NAMES: dict[str, dict[str, str]] = {
    "attention.registry": {"NoOptions": "runtime.registry"},
    "autoencoders.registry": {
        "PIXELS": "autoencoders.names",
        "SD_CHANNELS": "autoencoders.names",
        "SD_SCALE": "autoencoders.names",
        "SD_STRIDE": "autoencoders.names",
        "SD_VAES": "autoencoders.names",
        "vae_source": "autoencoders.names",
        "Autoencoder": "autoencoders.base",
        "VAE": "autoencoders.diffusers_vae",
    },
    "bench.contenders": {"kernel_obstacle": "bench.contenders:why_no_kernels_here"},
    "cli.parsing": {"Switch": "runtime.config_files:_Switch", "settings_from_file": "runtime.config_files"},
    "data.caches.latent_cache": {"shard_path": "data.caches.shards"},
    "data.dataset": {"Examples": "data.dataset:Dataset", "FolderExamples": "data.dataset:ImageDataset"},
    "data.images": {"to_bytes": "autoencoders.base"},
    "data.labels.files": {
        "LABEL_COLUMNS": "data.labels.columns",
        "NoLabelColumn": "data.labels.columns",
        "Labelling": "data.labels.values",
        "labelling_of": "data.labels.values",
    },
    "data.labels.layouts": {"NO_LABELS": "data.labels.decision", "stated_labels": "data.sources.sidecars"},
    "data.sources.containers": {"matching": "data.sources.shard_sets"},
    "data.sources.folder": {
        "RUN_CONFIG": "data.own_folders",
        "RUN_HEADING": "data.own_folders",
        "ReadConfig": "data.sources.base",
    },
    "diffusion.flow_solvers": {"Drift": "diffusion.flow_solvers:TimedFunction", "DiffusionForm": "diffusion.samplers"},
    "diffusion.objective": {"Objective": "diffusion.base"},
    "diffusion.sampling": {"Sampler": "runtime.retired"},
    "evaluation.sampling_job": {"SAMPLES_MARK": "data.own_folders"},
    "generation.grid": {"picture_format": "runtime.pictures", "save_picture": "runtime.pictures"},
    "metrics.features": {"FeatureSet": "runtime.retired"},
    "models.backbone": {"CONFIG_KEY": "models.network"},
    "ops.adaln": {"FORWARD_TILES": "runtime.retired", "BACKWARD_TILES": "runtime.retired"},
    "ops.backend": {"hardware_obstacle": "ops.backend:why_no_kernels"},
    "ops.vca_reference": {
        "NORM_EPS": "ops.norms",
        "average_pool": "ops.tokens",
        "from_grid": "ops.tokens",
        "join_heads": "ops.tokens",
        "split_heads": "ops.tokens",
        "to_grid": "ops.tokens",
    },
    "recipes.base": {"Wrapper": "recipes.base:Recipe"},
    "runtime.download": {"cache_folder": "runtime.files"},
    "runtime.files": {"sealed": "runtime.files:with_checksum"},
    "training.checkpoints": {"Saved": "training.checkpoints:Checkpoint"},
    "training.config": {"Place": "training.config:StartConfig"},
    "training.loop": {"restore_window": "training.loop:restore_loss_totals"},
    "training.optimization": {"Recipe": "training.optimization:OptimizationConfig"},
    "training.plan": {
        "check_resume": "training.identity",
        "Config": "training.fine_tuning",
        "load_start": "training.fine_tuning",
        "inherit": "training.fine_tuning",
        "warn_of_other_meaning": "training.fine_tuning",
        "inherited_scaling": "training.fine_tuning",
        "encoder_of": "training.datasets",
        "open_data": "training.datasets",
        "open_held_out": "training.datasets",
    },
    "training.run_folder": {"owed_at": "training.run_folder:unfinished_side_jobs"},
    "training.step": {"Batch": "diffusion.base"},
    "trials.measures": {"Work": "bench.timing", "interleaved_times": "bench.timing"},
}


def _today(name: str) -> ModuleType:
    return importlib.import_module(f"vca_gen.{name}")


class _WithOldNames(ModuleType):
    """A module that resolves the names listed for it in `MOVED_NAMES` from where they are now."""

    def __getattr__(self, name: str) -> Any:
        own = self.__name__.removeprefix("vca_gen.")
        if name not in MOVED_NAMES[own]:
            raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
        module, _, new_name = MOVED_NAMES[own][name].partition(":")
        return getattr(_today(module), new_name or name)


class _OldNamesLoader(SourceFileLoader):
    """Loads a module as a `_WithOldNames`, so that the names that moved out of it still import."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _WithOldNames(spec.name)


class _Finder:
    """An import hook that resolves an old module's name to the current module, and a moved name to its new place."""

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
        """Replaces the placeholder with the current module. An old package stays empty, so that its modules' old names
        never shadow current ones."""
        if new := MOVED_MODULES[module.__name__.removeprefix("vca_gen.")]:
            sys.modules[module.__name__] = _today(new)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
