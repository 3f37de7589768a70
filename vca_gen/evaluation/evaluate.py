"""Scores a model's samples, or existing images, and records the protocol with the result."""

import functools
import gc
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL.Image import Image

from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.labels.classes import match_classes
from vca_gen.data.sources.npz import recorded_origin
from vca_gen.diffusion.sampling import SamplerConfig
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
from vca_gen.evaluation.own_data import with_own_reference
from vca_gen.evaluation.reference import NAMED, locate
from vca_gen.evaluation.results import Result, model_of, over_seeds, over_sweep, sweep_panel, varies
from vca_gen.evaluation.scoring import Scorer
from vca_gen.evaluation.store import FeatureStore
from vca_gen.models.autoencoders.names import TINY_VAE, vae_source
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.files import read_json_object, user_path, write_json
from vca_gen.runtime.fingerprints import digest_of, sha256_of
from vca_gen.runtime.image_size import sides_of
from vca_gen.runtime.outputs import Outputs, is_own, keep_out_of, require_same_model
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.plots import plot_curves
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.selfcheck.paths import FastPathConfig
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


def _refuse_idle_settings(config: EvaluateConfig) -> None:
    if config.samples:
        drawing = {
            *SamplerConfig.model_fields,
            *PipelineConfig.model_fields,
            "cfg_scale",
            "seed",
            "labels",
            "condition_cache",
            "drop_conditions",
        }
        config.refuse_idle(
            sorted(drawing - {"image_size", "plugin", *FastPathConfig.model_fields}), "on --samples that already exist"
        )
    elif config.condition_cache:
        config.refuse_idle(["labels", "drop_conditions"], "beside --condition-cache")
    needs = {
        "ref_labels": "by_class",
        "label_column": "by_class",
        "ref_val_split": "ref_val",
        "memorisation_split": "memorisation",
    }
    for name, needed in needs.items():
        if not getattr(config, needed):
            config.refuse_idle([name], f"without {flag(needed)}")


def _labels_and_inputs(
    config: EvaluateConfig, card: ModelCard, lenders: Dataset | None, count: int, seed: int
) -> tuple[list[int], InputReader | None]:
    if lenders is None:
        return sample_labels(config.labels, count, card.examples_by_class(card.image_size), seed).tolist(), None
    own = match_classes(lenders.class_names, lenders.named_classes, card.class_names, card.named_classes)
    if len(own) < len(lenders.class_names):
        raise UserError("--condition-cache has classes that the model lacks.")
    labels, inputs = lent_by(lenders, count, seed)
    return [own[label] for label in labels], inputs


def _check_image_outputs(config: EvaluateConfig, origin: str, shapes: Shapes) -> None:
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
    protocols = ([point["protocol"] for point in each] for each in (earlier.get("sweep", [earlier]), points))
    if len(set(map(digest_of, protocols))) == 1:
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


class _Evaluation:
    """One evaluation, with the extractors and references that all points of a sweep share."""

    def __init__(self, config: EvaluateConfig) -> None:
        self.config, self.processes = config, current_processes()
        self.stores: list[FeatureStore] = []
        self._scorers: dict[Shapes, Scorer] = {}
        self._pictures: list[tuple[float, Image]] = []

    @functools.cached_property
    def extractors(self) -> list[Extractor]:
        return load_extractors(self.config.features, self.config, self.processes.device)

    def scorer(self, shapes: Shapes) -> Scorer:
        if shapes not in self._scorers:
            self._scorers[shapes] = Scorer(self.config, self.extractors, shapes, self.processes.device)
        return self._scorers[shapes]

    def _kept(self, result: Result, picture: Image | None) -> Result:
        if picture:
            self._pictures.append((result["metrics"]["memorised"], picture))
        return result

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
        return self._kept(*scorer.result(samples, small, protocol, classes))

    def _score(self, sets: list[GeneratedSet], classes: list[ClassPair]) -> Result:
        write_images(sets, self.config)  # First, so that no failure in scoring loses them.
        return self._kept(*self.scorer(sets[0].shapes).result(*summarise_sets(sets), classes))

    def _generate(self, pipeline: Pipeline, request: Request, count: int, shapes: Shapes, sha256: str) -> GeneratedSet:
        """Draws `count` images at the pipeline's size. `request` has all but their labels and conditions."""
        config, card, described = self.config, pipeline.card, {"weights_sha256": sha256}
        lenders = lending_cache(config.condition_cache, card, config, config.drop_conditions)
        if card.model.conditions:
            described["conditions"] = "dropped" if lenders is None else lenders.fingerprint[CONTENT]
        labels, inputs = _labels_and_inputs(config, card, lenders, count, request.seed)
        request = replace(request, labels=labels, inputs=inputs)
        generated = GeneratedSet(pipeline, request, described, self.extractors, config, shapes)
        generated.generate(self.processes)
        self.stores.append(generated.store)
        return generated

    def of_checkpoint(self, checkpoint: str, ema_width: float | None) -> list[Result]:
        """Samples and scores one checkpoint, giving a result for each guidance scale and way to sample."""
        config, processes = self.config, self.processes
        gc.collect()  # A sweep's last model is in reference cycles, and would hold its GPU memory.
        options = config.pipeline_config(ema_width)
        pipeline = Pipeline(load_weights(checkpoint, options), options).to(processes.device)
        if vae_source(config.vae or pipeline.card.vae) == TINY_VAE or pipeline.autoencoder.is_approximate:
            raise UserError("The tiny decoder blurs detail, so it is never scored. Give the model's own --vae.")
        scales = config.cfg_scale
        if (pipeline.card.fixed_guidance or pipeline.card.scores) and "cfg_scale" not in config.model_fields_set:
            scales = [pipeline.card.sampling.get("cfg_scale", 1.0)]
        ways = [pipeline.resolve(asked, scales, quick=False) for asked in config.sampler_configs()]
        card, shapes = pipeline.card, Shapes.of_model(pipeline.card, all_of_them=config.image_size is None)
        lending_cache(config.condition_cache, card, config, config.drop_conditions)  # It raises before the long work.
        processes.on_main(lambda: _check_image_outputs(config, pipeline.origin, shapes))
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
        result = over_sweep(points)
        if varies(points, "image_size"):
            log.warning("These checkpoints draw different sizes, so their distances do not compare.")
        _keep_earlier_result(self.config, points)
        write_json(self.config.out, result)
        if len(points) > 1:
            with side_job("plot of the sweep"):
                panel = sweep_panel(points, list(map(model_of, points)))
                plot_curves(self.config.plot, [panel])
        if self._pictures:  # In a sweep, those of the samples that copy most.
            save_picture(max(self._pictures, key=lambda each: each[0])[1], self.config.closest_pairs, "closest pairs")
        for store in self.stores:
            store.remove()
        return result


@usual_torch_state()
def run_evaluation(config: EvaluateConfig) -> Result:
    """Writes `config.out`, and returns its content on every rank."""
    if not config.ref:
        config = with_own_reference(config)
    evaluation = _Evaluation(config)
    on_main = evaluation.processes.on_main
    config.load_plugins()
    for name in {*config.ref, *config.ref_val} - NAMED.keys():
        locate(name)
    _refuse_idle_settings(config)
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
