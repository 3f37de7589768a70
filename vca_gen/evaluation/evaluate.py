"""Scores a model's samples, or existing images, and records the protocol with the result."""

import functools
import gc
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vca_gen.data.dataset import CONTENT
from vca_gen.data.likeness.pictures import Shapes
from vca_gen.evaluation.by_class import ClassPair
from vca_gen.evaluation.config import STANDARD_COUNT, EvaluateConfig, only_run
from vca_gen.evaluation.generated_set import (
    GeneratedSet,
    measure_samples,
    sample_labels,
    summarise_samples,
    summarise_sets,
    write_images,
)
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.features import Extractor, load_extractors
from vca_gen.evaluation.output_files import check_image_outputs, claim_outputs, write_result
from vca_gen.evaluation.own_data import open_own_reference, trained_pictures
from vca_gen.evaluation.reference import NAMED, locate
from vca_gen.evaluation.references import OwnData, References
from vca_gen.evaluation.results import Result, over_seeds
from vca_gen.evaluation.scorer.copies import ROUNDS_OF_EXTRAS
from vca_gen.evaluation.scorer.samples import Samples
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summary
from vca_gen.models.autoencoders.names import TINY_VAE, vae_source
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import derive_seed
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.fingerprints import digest_of, sha256_of
from vca_gen.runtime.storage.outputs import Outputs
from vca_gen.sampling.conditions import conditions_from_cache, labels_and_inputs, open_condition_cache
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
    drawn: dict[tuple[frozenset[ImageSize], bool], str] = {}
    for each in progress(found if len(found) > 1 else [], desc="checking checkpoints"):
        shapes = load_weights(each, config.pipeline_config()).card.shapes(all_buckets=config.image_size is None)
        colour = "grey" if shapes.is_grey else "colour"
        description = f"{each} draws {', '.join(map(str, shapes.drawn))} px in {colour}"
        drawn.setdefault((frozenset(shapes.drawn), shapes.is_grey), description)
    if len(drawn) > 1:
        raise UserError(
            f"These checkpoints' distances would not compare: {' and '.join(drawn.values())}. Score them one at a "
            "time, or all at one --image-size."
        )
    return found


class _Evaluation:
    """One evaluation, with the extractors and references that all points of a sweep share."""

    def __init__(self, config: EvaluateConfig, own: OwnData) -> None:
        self.config, self.processes, self.own = config, current_processes(), own
        self.stores: list[FeatureStore] = []
        self._references: dict[Shapes, References] = {}

    @functools.cached_property
    def extractors(self) -> list[Extractor]:
        return load_extractors(self.config.features, self.config, self.processes.device)

    def references(self, shapes: Shapes) -> References:
        if shapes not in self._references:
            self._references[shapes] = References(self.config, self.extractors, shapes, self.processes.device, self.own)
        return self._references[shapes]

    def of_images(self, path: Path) -> Result:
        config = self.config
        reading = config.reading(config.split)
        images = ImageSet(path, reading, config.image_size, config.num_fid_samples, config.by_class)
        if images.total < (config.num_fid_samples or 0):
            log.warning("%s holds only %d images, so that many are scored.", path, images.total)
        references = self.references(images.shapes)
        classes = references.class_pairs(images.class_names, images.named_classes, images.knows_every_class)
        batches = (
            (0, measure_samples(batch, self.extractors, images.shapes) | {"labels": images.labels[indices]})
            for batch, indices in images.batches()
        )
        summaries, samples = summarise_samples(batches, images.count, self.extractors, config.by_class)
        protocol = {"samples": images.describe(), "image_size": images.size}
        return references.result(summaries, samples, protocol, images.class_names, classes)

    def _generate(
        self, pipeline: Pipeline, request: Request, shapes: Shapes, described: dict[str, Any]
    ) -> GeneratedSet:
        generated = GeneratedSet(pipeline, request, described, self.extractors, self.config, shapes)
        generated.generate(self.processes)
        self.stores.append(generated.store)
        return generated

    def _usual_set(self, pipeline: Pipeline, request: Request, count: int, shapes: Shapes, sha256: str) -> GeneratedSet:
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
        return self._generate(pipeline, replace(request, labels=labels, inputs=inputs), shapes, described)

    def _extra_set(self, pipeline: Pipeline, request: Request, usual: GeneratedSet) -> GeneratedSet:
        """Draws the request's own labels. Any conditions are borrowed from examples of other classes too."""
        config, described = self.config, {key: usual.protocol.get(key) for key in ("weights_sha256", "conditions")}
        if lender := open_condition_cache(config.condition_cache, pipeline.card, config, config.drop_conditions):
            request = replace(request, inputs=labels_and_inputs(lender, len(request.labels), request.seed)[1])
        return self._generate(pipeline, request, usual.shapes, described | {"extra": digest_of(request.labels)})

    def _score(
        self, pipeline: Pipeline, request: Request, sets: list[GeneratedSet], classes: list[ClassPair]
    ) -> Result:
        """Scores the sets. Classes and buckets that have too few samples to be searched for copies first get more."""
        on_main, card, shapes = self.processes.on_main, pipeline.card, sets[0].shapes
        examples = {size: card.examples_by_class(size) for size in shapes.drawn}
        summaries: list[Summary] = []
        parts: list[Samples] = []
        protocol: dict[str, Any] = {}

        def collect() -> None:
            write_images(sets, self.config)  # First, so that no failure in scoring loses them.
            summaries[:], usual, found = summarise_sets(sets)
            parts.append(usual)
            protocol.update(found)

        def extra_labels() -> dict[ImageSize, list[int]]:
            finder = self.references(shapes).copy_finder
            can_draw_them = finder and card.class_counts
            return finder.extra_labels(Samples.joined(parts), examples) if finder and can_draw_them else {}

        on_main(collect)
        for number in range(ROUNDS_OF_EXTRAS):
            for size, labels in on_main(extra_labels).items():
                more = replace(request, labels=labels, seed=derive_seed(request.seed, "extra", number))
                extra = self._extra_set(pipeline.at_size(*sides_of(size)), more, sets[0])
                on_main(lambda: parts.extend(extra.as_extra_samples()))  # noqa: B023 (it is called at once)
        return on_main(
            lambda: self.references(shapes).result(
                summaries, Samples.joined(parts), protocol, card.class_names, classes
            )
        )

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
        card, shapes = pipeline.card, pipeline.card.shapes(all_buckets=config.image_size is None)
        # The papers score without guidance, so only a scale that the model's own run settled counts as its default.
        scales = config.cfg_scale or [card.default_guidance(1.0) if card.fixed_guidance or card.scores else 1.0]
        ways = [pipeline.resolve(asked, scales, quick=False) for asked in config.sampler_configs()]

        open_condition_cache(
            config.condition_cache, card, config, config.drop_conditions
        )  # It raises before the long work.
        processes.on_main(lambda: check_image_outputs(config, pipeline.origin, shapes))
        if len(config.ckpt) > 1 and not (config.memorisation or only_run(config.ckpt)):
            processes.on_main(lambda: self.references(shapes).search_in(trained_pictures([checkpoint])))
        classes = processes.on_main(lambda: self.references(shapes).class_pairs(card.class_names, card.named_classes))
        counts = processes.on_main(lambda: self.references(shapes).shares(config.num_fid_samples or STANDARD_COUNT))
        sha256 = sha256_of(pipeline.source)
        if len(set(processes.gather(sha256))) > 1:
            raise UserError(f"The processes found different weights in {checkpoint}. Name one checkpoint file.")

        points = []
        for sampling, scale in itertools.product(ways, scales):
            runs = []
            for seed in config.seed:
                request = Request([], sampling, scale, seed, config.batch_size)
                sets = [
                    self._usual_set(pipeline.at_size(*sides_of(size)), request, count, shapes, sha256)
                    for size, count in counts.items()
                ]
                runs.append(self._score(pipeline, request, sets, classes))
            points.append(over_seeds(runs))
        return points

    def finish(self, points: list[Result]) -> Result:
        result = write_result(self.config, points)
        if pictures := [each for references in self._references.values() for each in references.pictures]:
            _, of_the_most_copies = max(pictures, key=lambda each: each[0])
            save_picture(of_the_most_copies, self.config.closest_pairs, "closest pairs")
        for store in self.stores:
            store.remove()
        return result


@usual_torch_state()
def run_evaluation(config: EvaluateConfig, ref_is_held_out: bool = False) -> Result:
    """Writes `config.out`, and returns its content on every rank. `ref_is_held_out` says that the run did not train on
    --ref, so that its training pictures show what real ones would score."""
    config.load_plugins()
    reference = None
    if not config.ref:
        config, reference = open_own_reference(config)
    trained = reference if reference and reference.are_as_trained else None
    if not (trained or config.memorisation):
        trained = trained_pictures(config.ckpt)
    evaluation = _Evaluation(config, OwnData(reference, trained, ref_is_held_out))
    on_main = evaluation.processes.on_main
    for name in {*config.ref, *config.ref_val} - NAMED.keys():
        locate(name)
    config.refuse_idle_settings()
    sets = [*config.ref, *config.ref_val, config.samples, config.memorisation]
    with Outputs([*sets, config.inception_weights, *config.ckpt]) as outputs:
        on_main(
            lambda: claim_outputs(
                config, outputs, shows_pairs=bool(config.memorisation or (trained and trained is reference))
            )
        )
        if samples := config.samples:
            points = [on_main(lambda: evaluation.of_images(samples))]
        else:
            checkpoints = on_main(lambda: _checkpoints(config))
            widths: Sequence[float | None] = config.ema_width or (None,)
            models = itertools.product(checkpoints, widths)
            points = [point for model in models for point in evaluation.of_checkpoint(*model)]
        return on_main(lambda: evaluation.finish(points))
