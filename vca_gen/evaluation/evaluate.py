"""From a model, or from images, to a result that carries its protocol."""

import functools
import gc
import logging
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vca_gen.data.npz import holds_our_samples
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
from vca_gen.metrics.features import Extractor, load_extractor
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.files import sha256_of, user_path, write_json
from vca_gen.runtime.outputs import Outputs, is_json_with, keep_out_of
from vca_gen.runtime.pictures import is_picture_of
from vca_gen.runtime.processes import current_processes
from vca_gen.weights.loading import load_weights, run_checkpoints

log = logging.getLogger(__name__)


def _checkpoints(config: EvaluateConfig) -> list[str]:
    found = config.ckpt
    if config.all_checkpoints:
        found = [str(path) for folder in config.ckpt for path in run_checkpoints(user_path(folder))]
    if not found:
        raise UserError(f"--all-checkpoints needs a run folder, and {config.ckpt[0]} holds no checkpoints.")
    for later in tqdm(found[1:], desc="checking checkpoints", delay=2, leave=False):
        load_weights(later, config)
    return found


def _claim_outputs(config: EvaluateConfig, outputs: Outputs, sweeps: bool) -> None:
    outputs.file(config.out, "--out", "result", is_json_with("metrics", "protocol"))
    if sweeps:
        outputs.file(config.plot, "The sweep's plot", "plot", is_picture_of("plot"))
        keep_out_of(config.plot, "The sweep's plot", [config.ref])
    if config.save_npz:
        outputs.file(config.save_npz, "--save-npz", "set of samples", holds_our_samples)
    if config.sample_dir:
        SampleFolder(config.sample_dir, "evaluate").claim(outputs)
        keep_out_of(config.sample_dir, "--sample-dir", [config.ref])


class _Evaluation:
    def __init__(self, config: EvaluateConfig) -> None:
        self.config, self.processes = config, current_processes()
        self.stores: list[FeatureStore] = []
        self.references: dict[int, Summary] = {}

    @functools.cached_property
    def extractor(self) -> Extractor:
        return load_extractor(self.config, self.processes.device)

    def prepare_reference(self, image_size: int) -> None:
        """Before any sampling, so that a wrong reference costs seconds and not hours."""
        if image_size not in self.references:
            self.references[image_size] = load_reference(self.config.ref, self.extractor, self.config, image_size)

    def result(self, samples: Summary, protocol: dict[str, Any]) -> Result:
        order, reference = self.config.inception_score_order, self.references[protocol["image_size"]]
        metrics, skipped = score(samples, reference, self.extractor, shuffle=order == "shuffled")
        protocol = protocol | {
            "num_samples": samples.count,
            "extractor": self.extractor.identity,
            "reference": reference.origin,
        }
        protocol |= {"inception_score_order": order} if "inception_score" in metrics else {}
        return {
            "metrics": metrics,
            "skipped": skipped,
            "protocol": {"name": metric_title(distance_key(metrics), protocol)} | protocol,
        }

    def of_images(self, path: Path) -> Result:
        config = self.config
        images = ImageSet(path, config, config.image_size, config.num_fid_samples)
        if images.total < (config.num_fid_samples or 0):
            log.warning("%s holds only %d images, so that many are scored.", path, images.total)
        self.prepare_reference(images.size)
        protocol = {"samples": images.describe(), "image_size": images.size}
        return self.result(summarise(images.features(self.extractor), images.count), protocol)

    def of_job(self, job: SamplingJob) -> Result:
        samples = job.summary()
        return self.result(samples, job.protocol)

    def of_checkpoint(self, checkpoint: str) -> list[Result]:
        """One point for each guidance scale."""
        config, processes = self.config, self.processes
        gc.collect()  # A sweep's last model is in reference cycles, and would hold its GPU memory.
        pipeline = Pipeline(load_weights(checkpoint, config), config).to(processes.device)
        pipeline.check(config, config.cfg_scale)
        processes.on_main(lambda: self.prepare_reference(pipeline.card.image_size))
        digests = set(processes.gather(sha256_of(pipeline.source)))
        if len(digests) > 1:
            raise UserError(f"The processes found different weights in {checkpoint}. Name one checkpoint file.")
        points = []
        for scale in config.cfg_scale:
            runs = []
            for seed in config.seed:
                job = SamplingJob(pipeline, min(digests), self.extractor, config, scale, seed)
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


def evaluate(config: EvaluateConfig) -> Result:
    """Writes `config.out`, and returns its content on every rank."""
    evaluation = _Evaluation(config)
    on_main = evaluation.processes.on_main
    if config.ref not in NAMED:
        locate(config.ref)
    if config.samples:
        drawing = {*SamplerConfig.model_fields, *PipelineConfig.model_fields, "cfg_scale", "seed", "labels"}
        config.warn_of_idle(sorted(drawing - {"image_size"}), "on --samples that already exist")
    with Outputs([config.ref, config.samples, config.inception_weights, *config.ckpt]) as outputs:
        sweeps = config.all_checkpoints or max(len(config.ckpt), len(config.cfg_scale)) > 1
        on_main(lambda: _claim_outputs(config, outputs, sweeps))
        if samples := config.samples:
            points = [on_main(lambda: evaluation.of_images(samples))]
        else:
            checkpoints = on_main(lambda: _checkpoints(config))
            points = [point for checkpoint in checkpoints for point in evaluation.of_checkpoint(checkpoint)]
        return on_main(lambda: evaluation.finish(points))
