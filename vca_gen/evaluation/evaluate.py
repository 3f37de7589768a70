"""Scores a model's samples, or existing images, and records the protocol with the result."""

import functools
import gc
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from PIL.Image import Image

from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.labels.classes import match_classes
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.by_class import ClassPair
from vca_gen.evaluation.config import STANDARD_COUNT, EvaluateConfig
from vca_gen.evaluation.generated_set import GeneratedSet, measure_samples, sample_labels, summarise_samples
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.features import Extractor, load_extractors
from vca_gen.evaluation.reference import NAMED, locate
from vca_gen.evaluation.results import Result, over_seeds, over_sweep, sweep_panel, varies
from vca_gen.evaluation.scoring import Scorer
from vca_gen.evaluation.store import FeatureStore
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.files import user_path, write_json
from vca_gen.runtime.fingerprints import sha256_of
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.outputs import Outputs, keep_out_of
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.plots import plot_curves
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings import flag
from vca_gen.sampling.conditions import lending_cache
from vca_gen.sampling.pipeline import Pipeline, PipelineConfig
from vca_gen.sampling.request import InputReader, Request, lent_by
from vca_gen.sampling.sample_folder import SampleFolder
from vca_gen.weights.card import ModelCard
from vca_gen.weights.loading import load_weights, run_checkpoints

log = logging.getLogger(__name__)


def _checkpoints(config: EvaluateConfig) -> list[str]:
    found = config.ckpt
    if config.all_checkpoints:
        found = [str(path) for folder in config.ckpt for path in run_checkpoints(user_path(folder))]
    if not found:
        raise UserError(f"--all-checkpoints needs a run folder, and {config.ckpt[0]} holds no checkpoints.")
    for later in progress(found[1:], desc="checking checkpoints"):
        load_weights(later, config.pipeline_config())
    return found


def _claim_outputs(config: EvaluateConfig, outputs: Outputs) -> None:
    real_sets = [*config.ref, *config.ref_val, config.memorisation]
    outputs.file(config.out, "--out", "result")
    if config.sweeps:
        outputs.file(config.plot, "The sweep's plot", "plot")
        keep_out_of(config.plot, "The sweep's plot", config.ref)
    if config.memorisation:
        outputs.file(config.closest_pairs, "The closest pairs' picture", "closest pairs")
        keep_out_of(config.closest_pairs, "The picture", [*real_sets, config.samples])
    if config.save_npz:
        outputs.file(config.save_npz, "--save-npz", "samples")
    if config.sample_dir:
        SampleFolder(config.sample_dir, "evaluate").claim(outputs)
        keep_out_of(config.sample_dir, "--sample-dir", real_sets)


def _warn_of_idle_settings(config: EvaluateConfig) -> None:
    if config.samples:
        drawing = {
            *SamplerConfig.model_fields,
            *PipelineConfig.model_fields,
            "cfg_scale",
            "seed",
            "labels",
            "condition_cache",
        }
        config.warn_of_idle(sorted(drawing - {"image_size", "plugin"}), "on --samples that already exist")
    elif config.condition_cache:
        config.warn_of_idle(["labels"], "beside --condition-cache")
    needs = {"ref_labels": "by_class", "ref_val_split": "ref_val", "memorisation_split": "memorisation"}
    for name, needed in needs.items():
        if not getattr(config, needed):
            config.warn_of_idle([name], f"without {flag(needed)}")


def _labels_and_inputs(
    config: EvaluateConfig, card: ModelCard, lenders: Dataset | None, seed: int
) -> tuple[list[int], InputReader | None]:
    count = config.num_fid_samples or STANDARD_COUNT
    if lenders is None:
        return sample_labels(config.labels, count, card.model.num_classes, seed).tolist(), None
    own = match_classes(lenders.class_names, lenders.named_classes, card.class_names, card.named_classes)
    if len(own) < len(lenders.class_names):
        raise UserError("--condition-cache has classes that the model lacks.")
    labels, inputs = lent_by(lenders, count, seed)
    return [own[label] for label in labels], inputs


class _Evaluation:
    """One evaluation, with the extractors and references that all points of a sweep share."""

    def __init__(self, config: EvaluateConfig) -> None:
        self.config, self.processes = config, current_processes()
        self.stores: list[FeatureStore] = []
        self._scorers: dict[ImageSize, Scorer] = {}
        self._pictures: list[tuple[float, Image]] = []

    @functools.cached_property
    def extractors(self) -> list[Extractor]:
        return load_extractors(self.config.features, self.config, self.processes.device)

    def scorer(self, size: ImageSize) -> Scorer:
        if size not in self._scorers:
            self._scorers[size] = Scorer(self.config, self.extractors, size, self.processes.device)
        return self._scorers[size]

    def _kept(self, result: Result, picture: Image | None) -> Result:
        if picture:
            self._pictures.append((result["metrics"]["memorised"], picture))
        return result

    def of_images(self, path: Path) -> Result:
        config = self.config
        images = ImageSet(path, config, config.image_size, config.num_fid_samples, config.by_class)
        if images.total < (config.num_fid_samples or 0):
            log.warning("%s holds only %d images, so that many are scored.", path, images.total)
        scorer = self.scorer(images.size)
        classes = scorer.class_pairs(images.class_names, images.named_classes, images.knows_every_class)
        batches = (
            measure_samples(batch, self.extractors, config) | {"labels": images.labels[indices]}
            for batch, indices in images.batches()
        )
        samples, small = summarise_samples(batches, images.count, self.extractors, config)
        protocol = {"samples": images.describe(), "image_size": images.size}
        return self._kept(*scorer.result(samples, small, protocol, classes))

    def of_job(self, job: GeneratedSet, classes: list[ClassPair]) -> Result:
        samples, small = job.summarise()
        return self._kept(*self.scorer(job.generator.card.image_size).result(samples, small, job.protocol, classes))

    def of_checkpoint(self, checkpoint: str, ema_width: float | None) -> list[Result]:
        """Samples and scores one checkpoint, giving a result for each guidance scale and way to sample."""
        config, processes = self.config, self.processes
        gc.collect()  # A sweep's last model is in reference cycles, and would hold its GPU memory.
        options = config.pipeline_config(ema_width)
        pipeline = Pipeline(load_weights(checkpoint, options), options).to(processes.device)
        scales = config.cfg_scale
        if pipeline.card.fixed_guidance and "cfg_scale" not in config.model_fields_set:
            scales = [pipeline.card.fixed_guidance]
        ways = [pipeline.resolve(config.model_copy(update=way), scales) for way in config.ways]
        card, lenders = pipeline.card, lending_cache(config.condition_cache, pipeline.card, config)
        if len(card.model.input_sizes) > 1:
            log.warning(
                "This model has several shapes, and is scored at %s px against every reference image, cropped to that. "
                "For a fair score, give as --ref only images of about that shape.", card.image_size,
            )  # fmt: skip
        classes = processes.on_main(
            lambda: self.scorer(card.image_size).class_pairs(card.class_names, card.named_classes)
        )
        described = {"weights_sha256": sha256_of(pipeline.source)}
        if len(set(processes.gather(described["weights_sha256"]))) > 1:
            raise UserError(f"The processes found different weights in {checkpoint}. Name one checkpoint file.")
        if card.model.conditions:
            described["conditions"] = "dropped" if lenders is None else lenders.fingerprint[CONTENT]
        points = []
        for sampling, scale in itertools.product(ways, scales):
            runs = []
            for seed in config.seed:
                labels, inputs = _labels_and_inputs(config, card, lenders, seed)
                request = Request(labels, sampling, scale, seed, config.batch_size, inputs=inputs)
                job = GeneratedSet(pipeline, request, described, self.extractors, config)
                job.generate(processes)
                self.stores.append(job.store)
                runs.append(processes.on_main(functools.partial(self.of_job, job, classes)))
            points.append(over_seeds(runs))
        return points

    def finish(self, points: list[Result]) -> Result:
        result = over_sweep(points)
        if varies(points, "image_size"):
            log.warning("These checkpoints draw different sizes, so their distances do not compare.")
        write_json(self.config.out, result)
        if len(points) > 1:
            with side_job("plot of the sweep"):
                panel = sweep_panel(points, [each["protocol"]["checkpoint"] for each in points])
                plot_curves(self.config.plot, [panel])
        if self._pictures:  # In a sweep, those of the samples that copy most.
            save_picture(max(self._pictures, key=lambda each: each[0])[1], self.config.closest_pairs, "closest pairs")
        for store in self.stores:
            store.remove()
        return result


@usual_torch_state()
def run_evaluation(config: EvaluateConfig) -> Result:
    """Writes `config.out`, and returns its content on every rank."""
    evaluation = _Evaluation(config)
    on_main = evaluation.processes.on_main
    config.load_plugins()
    for name in {*config.ref, *config.ref_val} - NAMED.keys():
        locate(name)
    _warn_of_idle_settings(config)
    sets = [*config.ref, *config.ref_val, config.samples, config.memorisation]
    with Outputs([*sets, config.inception_weights, *config.ckpt]) as outputs:
        on_main(lambda: _claim_outputs(config, outputs))
        if samples := config.samples:
            points = [on_main(lambda: evaluation.of_images(samples))]
        else:
            checkpoints = on_main(lambda: _checkpoints(config))
            widths: Sequence[float | None] = config.ema_width or (None,)
            models = itertools.product(checkpoints, widths)
            points = [point for model in models for point in evaluation.of_checkpoint(*model)]
        return on_main(lambda: evaluation.finish(points))
