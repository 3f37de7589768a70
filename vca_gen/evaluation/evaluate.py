"""Scores a model's samples, or existing images, and records the protocol with the result."""

import functools
import gc
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vca_gen.data.dataset import CONTENT
from vca_gen.data.sources.base import ImageSource
from vca_gen.evaluation.by_class import ClassPair
from vca_gen.evaluation.config import STANDARD_COUNT, EvaluateConfig
from vca_gen.evaluation.generated_set import (
    GeneratedSet,
    measure_samples,
    sample_labels,
    summarise_samples,
    summarise_sets,
    write_images,
)
from vca_gen.evaluation.image_sets import ImageSet, Shapes
from vca_gen.evaluation.metrics.features import Extractor, load_extractors
from vca_gen.evaluation.output_files import check_image_outputs, claim_outputs, write_result
from vca_gen.evaluation.own_data import open_own_reference
from vca_gen.evaluation.reference import NAMED, locate
from vca_gen.evaluation.results import Result, over_seeds, varies
from vca_gen.evaluation.scoring import Scorer
from vca_gen.evaluation.store import FeatureStore
from vca_gen.models.autoencoders.names import TINY_VAE, vae_source
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.fingerprints import sha256_of
from vca_gen.runtime.storage.outputs import Outputs
from vca_gen.sampling.conditions import conditions_from_cache, open_condition_cache
from vca_gen.sampling.pipeline import Pipeline
from vca_gen.sampling.request import Request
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


class _Evaluation:
    """One evaluation, with the extractors and references that all points of a sweep share."""

    def __init__(self, config: EvaluateConfig, own_pictures: ImageSource | None) -> None:
        self.config, self.processes, self.own_pictures = config, current_processes(), own_pictures
        self.stores: list[FeatureStore] = []
        self._scorers: dict[Shapes, Scorer] = {}

    @functools.cached_property
    def extractors(self) -> list[Extractor]:
        return load_extractors(self.config.features, self.config, self.processes.device)

    def scorer(self, shapes: Shapes) -> Scorer:
        if shapes not in self._scorers:
            self._scorers[shapes] = Scorer(
                self.config, self.extractors, shapes, self.processes.device, self.own_pictures
            )
        return self._scorers[shapes]

    def of_images(self, path: Path) -> Result:
        config = self.config
        reading = config.reading(config.split)
        images = ImageSet(path, reading, config.image_size, config.num_fid_samples, config.by_class)
        if images.total < (config.num_fid_samples or 0):
            log.warning("%s holds only %d images, so that many are scored.", path, images.total)
        scorer = self.scorer(Shapes((images.size,)))
        classes = scorer.class_pairs(images.class_names, images.named_classes, images.knows_every_class)
        batches = (
            measure_samples(batch, self.extractors, config, scorer.shapes) | {"labels": images.labels[indices]}
            for batch, indices in images.batches()
        )
        samples, small = summarise_samples(batches, images.count, self.extractors, config)
        protocol = {"samples": images.describe(), "image_size": images.size}
        return scorer.result(samples, small, protocol, classes)

    def _score(self, sets: list[GeneratedSet], classes: list[ClassPair]) -> Result:
        write_images(sets, self.config)  # First, so that no failure in scoring loses them.
        return self.scorer(sets[0].shapes).result(*summarise_sets(sets), classes)

    def _generate(self, pipeline: Pipeline, request: Request, count: int, shapes: Shapes, sha256: str) -> GeneratedSet:
        """Draws `count` images at the pipeline's size. `request` has all but their labels and conditions."""
        config, card, described = self.config, pipeline.card, {"weights_sha256": sha256}
        examples_with_inputs = open_condition_cache(config.condition_cache, card, config, config.drop_conditions)
        if card.model.conditions:
            described["conditions"] = (
                "dropped" if examples_with_inputs is None else examples_with_inputs.fingerprint[CONTENT]
            )
        if examples_with_inputs is None:
            labels = sample_labels(config.labels, count, card.examples_by_class(card.image_size), request.seed).tolist()
            inputs = None
        else:
            labels, inputs = conditions_from_cache(examples_with_inputs, card, count, request.seed)
        request = replace(request, labels=labels, inputs=inputs)
        generated = GeneratedSet(pipeline, request, described, self.extractors, config, shapes)
        generated.generate(self.processes)
        self.stores.append(generated.store)
        return generated

    def _open(self, checkpoint: str, ema_width: float | None) -> Pipeline:
        gc.collect()  # A sweep's last model is in reference cycles, and would hold its GPU memory.
        options = self.config.pipeline_config(ema_width)
        pipeline = Pipeline(load_weights(checkpoint, options), options).to(self.processes.device)
        if vae_source(options.vae or pipeline.card.vae) == TINY_VAE or pipeline.autoencoder.is_approximate:
            raise UserError("The tiny decoder blurs detail, so it is never scored. Give the model's own --vae.")
        return pipeline

    def of_checkpoint(self, checkpoint: str, ema_width: float | None) -> list[Result]:
        """Samples and scores one checkpoint, giving a result for each guidance scale and way to sample."""
        config, processes = self.config, self.processes
        pipeline = self._open(checkpoint, ema_width)
        card, shapes = pipeline.card, Shapes.of_model(pipeline.card, all_of_them=config.image_size is None)
        # The papers score without guidance, so only a scale that the model's own run settled counts as its default.
        scales = config.cfg_scale or [card.default_guidance(1.0) if card.fixed_guidance or card.scores else 1.0]
        ways = [pipeline.resolve(asked, scales, quick=False) for asked in config.sampler_configs()]

        open_condition_cache(
            config.condition_cache, card, config, config.drop_conditions
        )  # It raises before the long work.
        processes.on_main(lambda: check_image_outputs(config, pipeline.origin, shapes))
        classes = processes.on_main(lambda: self.scorer(shapes).class_pairs(card.class_names, card.named_classes))
        counts = processes.on_main(lambda: self.scorer(shapes).shares(config.num_fid_samples or STANDARD_COUNT))
        sha256 = sha256_of(pipeline.source)
        if len(set(processes.gather(sha256))) > 1:
            raise UserError(f"The processes found different weights in {checkpoint}. Name one checkpoint file.")

        points = []
        for sampling, scale in itertools.product(ways, scales):
            runs = []
            for seed in config.seed:
                request = Request([], sampling, scale, seed, config.batch_size)
                sets = [
                    self._generate(pipeline.at_size(*sides_of(size)), request, count, shapes, sha256)
                    for size, count in counts.items()
                ]
                runs.append(processes.on_main(functools.partial(self._score, sets, classes)))
            points.append(over_seeds(runs))
        return points

    def finish(self, points: list[Result]) -> Result:
        if varies(points, "image_size"):
            log.warning("These checkpoints draw different sizes, so their distances do not compare.")
        result = write_result(self.config, points)
        if pictures := [each for scorer in self._scorers.values() for each in scorer.pictures]:
            _, of_the_most_copies = max(pictures, key=lambda each: each[0])
            save_picture(of_the_most_copies, self.config.closest_pairs, "closest pairs")
        for store in self.stores:
            store.remove()
        return result


@usual_torch_state()
def run_evaluation(config: EvaluateConfig) -> Result:
    """Writes `config.out`, and returns its content on every rank."""
    config.load_plugins()
    own_pictures = None
    if not config.ref:
        config, own_pictures = open_own_reference(config)
    evaluation = _Evaluation(config, own_pictures)
    on_main = evaluation.processes.on_main
    for name in {*config.ref, *config.ref_val} - NAMED.keys():
        locate(name)
    config.refuse_idle_settings()
    sets = [*config.ref, *config.ref_val, config.samples, config.memorisation]
    with Outputs([*sets, config.inception_weights, *config.ckpt]) as outputs:
        on_main(lambda: claim_outputs(config, outputs))
        if samples := config.samples:
            points = [on_main(lambda: evaluation.of_images(samples))]
        else:
            checkpoints = on_main(lambda: _checkpoints(config))
            widths: Sequence[float | None] = config.ema_width or (None,)
            models = itertools.product(checkpoints, widths)
            points = [point for model in models for point in evaluation.of_checkpoint(*model)]
        return on_main(lambda: evaluation.finish(points))
