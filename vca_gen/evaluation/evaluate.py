"""From a model, or from images, to a result that carries its protocol."""

import functools
import gc
import logging
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vca_gen.evaluation.config import STANDARD_COUNT, EvaluateConfig
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.reference import NAMED, load_reference, locate
from vca_gen.evaluation.report import Result, distance_key, metric_title, over_seeds, over_sweep, plot_sweep
from vca_gen.evaluation.sampling_job import SAMPLES_MARK, SamplingJob
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summary, score, summarise
from vca_gen.generation.pipeline import Pipeline
from vca_gen.metrics.features import Extractor, load_extractor
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import check_output, sha256_of, write_json
from vca_gen.runtime.processes import current_processes
from vca_gen.weights.loading import load_weights, run_checkpoints

log = logging.getLogger(__name__)


def _checkpoints(config: EvaluateConfig) -> list[str]:
    found = config.ckpt
    if config.all_checkpoints:
        found = [str(path) for folder in config.ckpt for path in run_checkpoints(Path(folder).expanduser())]
    if not found:
        raise UserError(f"--all-checkpoints needs a run folder, and {config.ckpt[0]} holds no checkpoints.")
    for later in tqdm(found[1:], desc="checking checkpoints", delay=2, leave=False):
        load_weights(later, config)
    return found


def _check_outputs(config: EvaluateConfig) -> None:
    inputs = [config.ref, config.samples, config.inception_weights, *config.ckpt]
    check_output(config.out, "--out", inputs)
    check_output(config.save_npz, "--save-npz", [*inputs, config.out])
    check_output(config.sample_dir, "--sample-dir", inputs, folder=True)
    if folder := config.sample_dir:
        if any(folder.glob("[!.]*")) and not (folder / SAMPLES_MARK).exists():
            raise UserError(f"--sample-dir {folder} holds other files, which samples would overwrite or mix with.")
        if (folder / f"{config.num_fid_samples or STANDARD_COUNT:06d}.png").exists():
            raise UserError(f"{folder} holds a larger set of samples, which these would mix with.")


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
    on_main(lambda: _check_outputs(config))
    if samples := config.samples:
        points = [on_main(lambda: evaluation.of_images(samples))]
    else:
        checkpoints = on_main(lambda: _checkpoints(config))
        points = [point for checkpoint in checkpoints for point in evaluation.of_checkpoint(checkpoint)]
    return on_main(lambda: evaluation.finish(points))
