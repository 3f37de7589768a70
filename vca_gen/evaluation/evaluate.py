"""Scores a model's samples, or existing images, and records the protocol with the result."""

import functools
import gc
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL.Image import Image

from vca_gen.conditions.base import meanings
from vca_gen.data.caches.latent_cache import is_cache
from vca_gen.data.dataset import Dataset
from vca_gen.data.opening import DataConfig, open_examples, rescale
from vca_gen.data.sources.npz import holds_our_samples
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.by_class import ClassPair
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.reference import NAMED, locate
from vca_gen.evaluation.report import Result, over_seeds, over_sweep, plot_sweep, varies
from vca_gen.evaluation.sampling_job import SamplingJob
from vca_gen.evaluation.scoring import Scorer
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summariser
from vca_gen.generation.pipeline import Pipeline, PipelineConfig
from vca_gen.generation.sample_folder import SampleFolder
from vca_gen.metrics.features import Extractor, load_extractors
from vca_gen.metrics.memorisation import thumbnails
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.files import sha256_of, user_path, write_json
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.outputs import Outputs, is_json_with, keep_out_of
from vca_gen.runtime.pictures import is_own_picture, is_picture_of, save_picture
from vca_gen.runtime.precision import usual_torch_state
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import Progress
from vca_gen.weights.card import ModelCard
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
    if config.memorisation:
        outputs.file(config.closest_pairs, "The closest pairs' picture", "one", is_picture_of("closest pairs"))
        keep_out_of(
            config.closest_pairs,
            "The picture",
            [*config.references, *config.ref_val, config.memorisation, config.samples],
        )
    if config.save_npz:
        outputs.file(config.save_npz, "--save-npz", "set of samples", holds_our_samples)
    if config.sample_dir:
        SampleFolder(config.sample_dir, "evaluate").claim(outputs)
        keep_out_of(config.sample_dir, "--sample-dir", [*config.references, *config.ref_val, config.memorisation])


def _lenders(config: EvaluateConfig, card: ModelCard) -> Dataset | None:
    """The examples of --condition-cache, checked against the model."""
    if (path := config.condition_cache) is None:
        if card.model.conditions and not card.trained_without_conditions:
            raise UserError("This model needs its conditions. Give examples that have them with --condition-cache.")
        if card.model.conditions:
            log.warning("This model has conditions, and is scored without them. --condition-cache gives it some.")
        if config.condition_scale != 1:
            raise UserError("--condition-scale needs conditions to guide by. Give --condition-cache.")
        return None
    if not (card.model.conditions and is_cache(path)):
        raise UserError("--condition-cache needs a model with conditions, and a cache that vca-gen encode wrote.")
    examples = open_examples(DataConfig(data_path=path))
    fitting = [each for each in examples.buckets if each.shape == (card.model.in_channels, *card.model.input_size)]
    same_vae = card.vae_encoder in (None, examples.identity["vae"]) or card.vae == examples.vae
    if not (fitting and same_vae and meanings(examples.conditions) == meanings(card.model.conditions)):
        raise UserError(f"{path} must have the model's conditions, its VAE and its size, {card.image_size} px.")
    if card.scaling and card.scaling != examples.scaling:
        rescale(examples, card.scaling)
    config.warn_of_idle(["labels"], "beside --condition-cache")
    return fitting[0]


class _Evaluation:
    """One call of `evaluate`, with the extractors and references that all points of a sweep share."""

    def __init__(self, config: EvaluateConfig) -> None:
        self.config, self.processes = config, current_processes()
        self.stores: list[FeatureStore] = []
        self._scorers: dict[ImageSize, Scorer] = {}
        self._pictures: list[tuple[float, Image]] = []

    @functools.cached_property
    def extractors(self) -> list[Extractor]:
        return load_extractors(self.config.feature_sets, self.config, self.processes.device)

    def scorer(self, size: ImageSize) -> Scorer:
        if size not in self._scorers:
            self._scorers[size] = Scorer(self.config, self.extractors, size, self.processes.device)
        return self._scorers[size]

    def _kept(self, result: Result, picture: Image | None) -> Result:
        self._pictures += [(result["metrics"]["memorised"], picture)] if picture else []
        return result

    def of_images(self, path: Path) -> Result:
        config = self.config
        images = ImageSet(path, config, config.image_size, config.num_fid_samples, config.by_class)
        if images.total < (config.num_fid_samples or 0):
            log.warning("%s holds only %d images, so that many are scored.", path, images.total)
        scorer, small = self.scorer(images.size), []
        classes = scorer.class_pairs(images.class_names, images.named_classes, images.knows_every_class)
        summarisers = [Summariser(images.count, None, images.count * config.by_class) for _ in self.extractors]
        for batch, indices in images.batches():
            small += [thumbnails(batch)] if config.memorisation else []
            for summariser, extractor in zip(summarisers, self.extractors, strict=True):
                summariser.add(extractor(batch) | {"labels": images.labels[indices]})
        samples, protocol = (
            [each.summary() for each in summarisers],
            {"samples": images.describe(), "image_size": images.size},
        )
        return self._kept(*scorer.result(samples, protocol, classes, torch.cat(small) if small else None))

    def of_job(self, job: SamplingJob, classes: list[ClassPair]) -> Result:
        samples, small = job.summaries(), job.thumbnails() if self.config.memorisation else None
        return self._kept(*self.scorer(job.generator.card.image_size).result(samples, job.protocol, classes, small))

    def of_checkpoint(self, checkpoint: str, ema_width: float | None) -> list[Result]:
        """Samples and scores one checkpoint, giving a result for each guidance scale and way to sample."""
        config, processes = self.config, self.processes
        gc.collect()  # A sweep's last model is in reference cycles, and would hold its GPU memory.
        options = config.pipeline_config(ema_width)
        pipeline = Pipeline(load_weights(checkpoint, options), options).to(processes.device)
        scales, ways = config.cfg_scale, [config.model_copy(update=way) for way in config.ways]
        if pipeline.card.model.flow_map and "cfg_scale" not in config.model_fields_set:
            scales = [pipeline.card.sampling.get("cfg_scale", 1)]
        for way in ways:
            pipeline.check(way, scales)
        card, lenders = pipeline.card, _lenders(config, pipeline.card)
        if len(card.model.buckets) > 1:
            log.warning(
                "This model has several shapes, and is scored at %s px against every reference image, cropped to that. "
                "For a fair score, give as --ref only images of about that shape.", card.image_size,
            )  # fmt: skip
        classes = processes.on_main(
            lambda: self.scorer(card.image_size).class_pairs(card.class_names, card.named_classes)
        )
        digests = set(processes.gather(sha256_of(pipeline.source)))
        if len(digests) > 1:
            raise UserError(f"The processes found different weights in {checkpoint}. Name one checkpoint file.")
        points = []
        for way, scale in itertools.product(ways, scales):
            runs = []
            for seed in config.seed:
                job = SamplingJob(pipeline, min(digests), self.extractors, way, scale, seed, lenders)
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
                plot_sweep(points, self.config.plot)
        if self._pictures:  # In a sweep, those of the samples that copy most.
            save_picture(max(self._pictures, key=lambda each: each[0])[1], self.config.closest_pairs, "closest pairs")
        for store in self.stores:
            store.remove()
        return result


@usual_torch_state()
def evaluate(config: EvaluateConfig) -> Result:
    """Writes `config.out`, and returns its content on every rank."""
    evaluation = _Evaluation(config)
    on_main = evaluation.processes.on_main
    config.load_plugins()
    for name in {*config.references, *config.ref_val} - NAMED.keys():
        locate(name)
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
    config.warn_of_idle([] if config.by_class else ["ref_labels"], "without --by-class")
    config.warn_of_idle([] if config.ref_val else ["ref_val_split"], "without --ref-val")
    config.warn_of_idle([] if config.memorisation else ["memorisation_split"], "without --memorisation")
    sets = [*config.references, *config.ref_val, config.samples, config.memorisation]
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
