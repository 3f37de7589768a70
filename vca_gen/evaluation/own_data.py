"""The reference of an evaluation that names none: the pictures that the run was trained on."""

import logging

from vca_gen.data.images import Decoding
from vca_gen.data.sources.base import ReadConfig
from vca_gen.evaluation.config import EvaluateConfig, only_run
from vca_gen.evaluation.metrics.features import FeatureConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import unlogged
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.run_pictures import RunPictures

log = logging.getLogger(__name__)
SAMPLES_FOR_OWN_DATA = 2000
# Beside another reference, the run's pictures are read just to look for copies, which for ImageNet would take hours.
_MOST_PICTURES_READ_UNASKED = 100_000


def open_own_reference(config: EvaluateConfig) -> tuple[EvaluateConfig, RunPictures]:
    """The run's pictures, and the settings with those as --ref and with the run's own features."""
    run = only_run(config.ckpt)
    if run is None or not run_checkpoints(run):
        raise UserError("--ref is required, unless --ckpt is one run, whose own data then serves.")
    try:
        pictures = RunPictures.open(run, config.to_store(ReadConfig.model_fields))
    except UserError as error:
        raise UserError(f"{error} To score {run}, restore its data, or name a reference with --ref.") from None
    own = {name: value for name, value in pictures.settings.items() if name in FeatureConfig.model_fields}
    own |= {name: getattr(pictures.source.config, name) for name in Decoding._fields}  # For further sets.
    own["num_fid_samples"] = SAMPLES_FOR_OWN_DATA
    return config.with_layer(Origin.SOURCE, own).replace(ref=[str(pictures.source.root)]), pictures


def trained_pictures(checkpoints: list[str]) -> RunPictures | None:
    """The pictures of the one run that these are of, read just as it read them, in which to look for copies."""
    run = only_run(checkpoints)
    if run is None:
        return None
    try:
        with unlogged():
            return RunPictures.open(run, {}, _MOST_PICTURES_READ_UNASKED)
    except UserError as error:
        log.info("Copies are not looked for, unless you give --memorisation. %s", error)
        return None
