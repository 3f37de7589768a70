"""The files that an evaluation writes: claimed before the long work, and never at the cost of an earlier result."""

import itertools
import logging

from vca_gen.data.likeness.pictures import Shapes
from vca_gen.data.sources.npz import recorded_origin
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.results import Result, model_of, over_sweep, sweep_panel
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.plots import plot_curves
from vca_gen.runtime.storage.files import read_json_object, write_json
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.runtime.storage.outputs import Outputs, is_own, keep_out_of, require_same_model
from vca_gen.sampling.sample_folder import SampleFolder

log = logging.getLogger(__name__)


def claim_outputs(config: EvaluateConfig, outputs: Outputs, shows_pairs: bool) -> None:
    real_sets = [*config.ref, *config.ref_val, config.memorisation]
    outputs.file(config.out, "--out", "result")
    if config.sweeps:
        outputs.file(config.plot, "The sweep's plot", "plot")
        keep_out_of(config.plot, "The sweep's plot", config.ref)
    if shows_pairs:
        outputs.file(config.closest_pairs, "The closest pairs' picture", "closest pairs")
        keep_out_of(config.closest_pairs, "The picture", [*real_sets, config.samples])
    if config.save_npz:
        outputs.file(config.save_npz, "--save-npz", "samples")
    if config.sample_dir:
        SampleFolder(config.sample_dir, "evaluate").claim(outputs)
        keep_out_of(config.sample_dir, "--sample-dir", real_sets)


def check_image_outputs(config: EvaluateConfig, origin: str, shapes: Shapes) -> None:
    if config.sample_dir:
        SampleFolder(config.sample_dir, "evaluate").require_origin(origin)
    if config.save_npz and len(shapes.drawn) > 1:
        raise UserError("--save-npz holds one shape, and this model has several. Use --sample-dir or --image-size.")
    if config.save_npz and is_own(config.save_npz, "samples"):
        require_same_model(recorded_origin(config.save_npz), origin, config.save_npz, "--save-npz")


def _keep_earlier_result(config: EvaluateConfig, points: list[Result]) -> None:
    """Renames the result at --out, with its pictures, unless it is of the same samples under the same protocol."""
    out = config.out
    if not is_own(out, "result"):
        return
    earlier = read_json_object(out)
    before = [point["protocol"] for point in earlier.get("sweep", [earlier])]
    if digest_of(before) == digest_of([point["protocol"] for point in points]):
        return
    names = (out.with_stem(f"{out.stem}-earlier-{number}") for number in itertools.count(1))
    kept = config.replace(out=next(name for name in names if not name.exists()))
    log.info("Keeping the earlier result as %s", out.rename(kept.out))
    for old, new, kind in (
        (config.plot, kept.plot, "plot"),
        (config.closest_pairs, kept.closest_pairs, "closest pairs"),
    ):
        if is_own(old, kind) and not new.exists():
            old.rename(new)


def write_result(config: EvaluateConfig, points: list[Result]) -> Result:
    """Writes --out and a sweep's plot, and returns what --out holds."""
    result = over_sweep(points)
    _keep_earlier_result(config, points)
    write_json(config.out, result)
    if len(points) > 1:
        with side_job("plot of the sweep"):
            plot_curves(config.plot, [sweep_panel(points, list(map(model_of, points)))])
    return result
