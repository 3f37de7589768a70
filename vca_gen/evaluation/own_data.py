"""The reference of an evaluation that names none: the pictures that the run was trained on."""

from vca_gen.data.description import DataDescription
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.evaluation.config import EvaluateConfig, only_run
from vca_gen.evaluation.metrics.features import FeatureConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import newest_whole, read_header

SAMPLES_FOR_OWN_DATA = 2000


def open_own_reference(config: EvaluateConfig) -> tuple[EvaluateConfig, ImageSource]:
    """The run's pictures, and the settings with those as --ref and with the run's own features."""
    run = only_run(config.ckpt)
    if run is None or not run_checkpoints(run):
        raise UserError("--ref is required, unless --ckpt is one run, whose own data then serves.")
    training = newest_whole(run_checkpoints(run), read_header)["training"]
    try:
        pictures = DataDescription.parse(training["data"]).pictures(config.to_store(ReadConfig.model_fields))
    except UserError as error:
        raise UserError(f"{error} To score {run}, restore its data, or name a reference with --ref.") from None
    own = {name: value for name, value in training["settings"].items() if name in FeatureConfig.model_fields}
    own |= {name: getattr(pictures.config, name) for name in ("exif_rotate", "white_level")}  # For any further set.
    own["num_fid_samples"] = SAMPLES_FOR_OWN_DATA
    return config.with_layer(Origin.SOURCE, own).replace(ref=[str(pictures.root)]), pictures
