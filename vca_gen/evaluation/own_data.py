"""The reference of an evaluation that names none: the data that the run was trained on."""

from pathlib import Path

from vca_gen.data.opening import DataConfig, is_cache, open_examples, own_caches
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.shard_sets import matching
from vca_gen.evaluation.config import EvaluateConfig, only_run
from vca_gen.evaluation.metrics.features import FeatureConfig
from vca_gen.runtime.errors import UserError
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import newest_whole, read_header

_SAMPLES = 2000


def with_own_reference(config: EvaluateConfig) -> EvaluateConfig:
    """The settings with the run's data as --ref, read as the run read it, and scored on the run's features."""
    run = only_run(config.ckpt)
    if run is None or not run_checkpoints(run):
        raise UserError("--ref is required, unless --ckpt is one run, whose own data then serves.")
    trained = newest_whole(run_checkpoints(run), read_header)["training"]["settings"]
    path = Path(trained.get("data_path") or "")
    if is_cache(path):
        manifest = own_caches(open_examples(DataConfig(data_path=path)))[0].manifest
        path, trained = Path(manifest.source or ""), trained | manifest.identity
    if not (path.is_absolute() and (path.exists() or matching(path))):
        raise UserError(f"The images of {run} are no longer where it read them. Say where they are with --ref.")
    own = {name: trained[name] for name in (*ReadConfig.model_fields, *FeatureConfig.model_fields) if name in trained}
    own |= {"ref": [str(path)], "num_fid_samples": _SAMPLES}
    if config.by_class:
        own["ref_labels"] = trained.get("labels")
    given = config.model_fields_set - {"ref"}
    return config.with_presets(**{name: value for name, value in own.items() if name not in given})
