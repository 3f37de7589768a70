"""Scores a model's samples, or existing images, and records the protocol with the result."""

import functools
import gc
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vca_gen.data.sources.npz import holds_our_samples
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.reference import NAMED, load_reference, locate
from vca_gen.evaluation.report import Result, distance_key, metric_title, over_seeds, over_sweep, plot_sweep
from vca_gen.evaluation.sampling_job import SamplingJob
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summary, score, summarise
from vca_gen.generation.pipeline import Pipeline, PipelineConfig
from vca_gen.generation.sample_folder import SampleFolder
from vca_gen.metrics.features import Extractor, load_extractors
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.files import sha256_of, user_path, write_json
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.outputs import Outputs, is_json_with, keep_out_of
from vca_gen.runtime.pictures import is_own_picture
from vca_gen.runtime.precision import usual_torch_state
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import Progress
from vca_gen.weights.loading import load_weights, run_checkpoints

log = logging.getLogger(__name__)


def _checkpoints(config: EvaluateConfig) -> list[str]:
    found = config.ckpt
    if config.all_checkpoints:
        found = [str(path) for folder in config.ckpt for path in run_checkpoints(user_path(folder))]
    if not found:
        raise UserError(f"--all-checkpoints needs a run folder, and {config.ckpt[0]} holds no checkpoints.")
    for later in Progress(found[1:], desc="checking checkpoints", delay=2, leave=False):
        load_weights(later, config.pipeline_config())
    return found


def _claim_outputs(config: EvaluateConfig, outputs: Outputs) -> None:
    outputs.file(config.out, "--out", "result", is_json_with("metrics", "protocol"))
    if config.sweeps:
        outputs.file(config.plot, "The sweep's plot", "plot", is_own_picture("plot"))
        keep_out_of(config.plot, "The sweep's plot", config.references)
    if config.save_npz:
        outputs.file(config.save_npz, "--save-npz", "set of samples", holds_our_samples)
    if config.sample_dir:
        SampleFolder(config.sample_dir, "evaluate").claim(outputs)
        keep_out_of(config.sample_dir, "--sample-dir", config.references)


class _Evaluation:
    """One call of `evaluate`, with the extractors and references that all points of a sweep share."""

    def __init__(self, config: EvaluateConfig) -> None:
        self.config, self.processes = config, current_processes()
        self.stores: list[FeatureStore] = []
        self.references: dict[ImageSize, list[Summary]] = {}

    @functools.cached_property
    def extractors(self) -> list[Extractor]:
        return load_extractors(self.config.feature_sets, self.config, self.processes.device)

    def prepare_reference(self, image_size: ImageSize) -> None:
        """Loads the references for this size, before sampling, so that a wrong one costs seconds and not hours."""
        if image_size not in self.references:
            pairs = zip(self.config.references, self.extractors, strict=True)
            self.references[image_size] = [load_reference(*pair, self.config, image_size) for pair in pairs]

    def result(self, samples: list[Summary], protocol: dict[str, Any]) -> Result:
        """The metrics with their protocol, whose `extractor` and `reference` are those of the first feature set."""
        order, references = self.config.inception_score_order, self.references[protocol["image_size"]]
        metrics: dict[str, float] = {}
        skipped: dict[str, str] = {}
        sets: dict[str, dict[str, Any]] = {}
        for ours, reference, extractor in zip(samples, references, self.extractors, strict=True):
            found, lacking = score(ours, reference, extractor, shuffle=order == "shuffled")
            metrics |= found
            skipped |= lacking
            sets[extractor.metric] = {"extractor": extractor.identity, "reference": reference.origin}
        protocol = protocol | {"num_samples": samples[0].count} | next(iter(sets.values()))
        protocol |= {"feature_sets": sets} if len(sets) > 1 else {}
        protocol |= {"inception_score_order": order} if "inception_score" in metrics else {}
        named = {"name": metric_title(distance_key(metrics), protocol)} | protocol
        return {"metrics": metrics, "skipped": skipped, "protocol": named}

    def of_images(self, path: Path) -> Result:
        config = self.config
        images = ImageSet(path, config, config.image_size, config.num_fid_samples)
        if images.total < (config.num_fid_samples or 0):
            log.warning("%s holds only %d images, so that many are scored.", path, images.total)
        self.prepare_reference(images.size)
        protocol = {"samples": images.describe(), "image_size": images.size}
        return self.result([summarise(images.features(each), images.count) for each in self.extractors], protocol)

    def of_job(self, job: SamplingJob) -> Result:
        samples = job.summaries()
        return self.result(samples, job.protocol)

    def of_checkpoint(self, checkpoint: str, ema_width: float | None) -> list[Result]:
        """Samples and scores one checkpoint, giving a result for each guidance scale."""
        config, processes = self.config, self.processes
        gc.collect()  # A sweep's last model is in reference cycles, and would hold its GPU memory.
        options = config.pipeline_config(ema_width)
        pipeline = Pipeline(load_weights(checkpoint, options), options).to(processes.device)
        scales = config.cfg_scale
        if pipeline.card.model.flow_map and "cfg_scale" not in config.model_fields_set:
            scales = [pipeline.card.sampling.get("cfg_scale", 1)]
        pipeline.check(config, scales)
        processes.on_main(lambda: self.prepare_reference(pipeline.card.image_size))
        digests = set(processes.gather(sha256_of(pipeline.source)))
        if len(digests) > 1:
            raise UserError(f"The processes found different weights in {checkpoint}. Name one checkpoint file.")
        points = []
        for scale in scales:
            runs = []
            for seed in config.seed:
                job = SamplingJob(pipeline, min(digests), self.extractors, config, scale, seed)
                job.generate(processes)
                self.stores.append(job.store)
                runs.append(processes.on_main(functools.partial(self.of_job, job)))
            points.append(over_seeds(runs))
        return points

    def finish(self, points: list[Result]) -> Result:
        result = over_sweep(points)
        write_json(self.config.out, result)
        if len(points) > 1:
            with side_job("plot of the sweep"):
                plot_sweep(points, self.config.plot)
        for store in self.stores:
            store.remove()
        return result


@usual_torch_state()
def evaluate(config: EvaluateConfig) -> Result:
    """Writes `config.out`, and returns its content on every rank."""
    evaluation = _Evaluation(config)
    on_main = evaluation.processes.on_main
    config.load_plugins()
    for name in set(config.references) - NAMED.keys():
        locate(name)
    if config.samples:
        drawing = {*SamplerConfig.model_fields, *PipelineConfig.model_fields, "cfg_scale", "seed", "labels"}
        config.warn_of_idle(sorted(drawing - {"image_size", "plugin"}), "on --samples that already exist")
    with Outputs([*config.references, config.samples, config.inception_weights, *config.ckpt]) as outputs:
        on_main(lambda: _claim_outputs(config, outputs))
        if samples := config.samples:
            points = [on_main(lambda: evaluation.of_images(samples))]
        else:
            checkpoints = on_main(lambda: _checkpoints(config))
            widths: Sequence[float | None] = config.ema_width or (None,)
            models = itertools.product(checkpoints, widths)
            points = [point for model in models for point in evaluation.of_checkpoint(*model)]
        return on_main(lambda: evaluation.finish(points))
