"""One set of generated images: shared out over the processes, and turned into features as it is made."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.likeness.pictures import Shapes
from vca_gen.data.likeness.search import thumbnails
from vca_gen.data.sources.npz import writing_images
from vca_gen.diffusion.families import has_flow
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.metrics.features import Extractor
from vca_gen.evaluation.scorer.samples import Samples
from vca_gen.evaluation.scorer.yardsticks import fine_detail
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summariser, Summary
from vca_gen.runtime.devices import device_for_statistics, device_name
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.registry import digests_behind
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.storage.fingerprints import digest_of, sha256_of
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.sampling.pipeline import Pipeline
from vca_gen.sampling.request import Request
from vca_gen.sampling.sample_folder import SampleFolder
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)


def sample_labels(kind: str, count: int, examples: Sequence[int], seed: int) -> Tensor:
    """The labels of `count` samples, as `--labels kind` has them. `examples` counts each class's training images, and
    a class with none is never drawn."""
    counts = torch.tensor(examples, dtype=torch.float64)
    trained, generator = counts.nonzero()[:, 0], generator_for(seed, "labels")
    if kind == "balanced":
        return trained[torch.arange(count) % len(trained)]
    if kind == "random" or is_even(examples):
        return trained[torch.randint(len(trained), (count,), generator=generator)]
    draws = counts.sum() * torch.rand(count, generator=generator, dtype=torch.float64)
    return torch.searchsorted(counts.cumsum(0), draws, right=True)


def is_even(examples: Sequence[int]) -> bool:
    """Whether all classes that have images have equally many."""
    return len(set(examples) - {0}) == 1


def measure_samples(images: Tensor, extractors: Sequence[Extractor], shapes: Shapes) -> dict[str, Tensor]:
    """What the metrics need of uint8 (batch, channels, height, width) samples: each extractor's features, under keys
    such as `fid.main`, their `thumbnails` and their fine `detail`."""
    measures = {f"{each.metric}.{name}": rows for each in extractors for name, rows in each(images).items()}
    return measures | {"thumbnails": thumbnails(images, shapes.common_square), "detail": fine_detail(images).cpu()}


def samples_in(batch: dict[str, Tensor], features: Tensor, size: int = 0, is_extra: bool = False) -> Samples:
    """A batch from `measure_samples`, with its `labels`, as the scorer takes it."""
    labels = batch["labels"]
    marks = torch.full_like(labels, size), torch.full_like(labels, is_extra).bool()
    return Samples(features.cpu(), batch["detail"], batch["thumbnails"], labels, *marks)


def summarise_samples(
    batches: Iterable[tuple[int, dict[str, Tensor]]], count: int, extractors: Sequence[Extractor], by_class: bool
) -> tuple[list[Summary], Samples]:
    """A summary for each extractor, and the samples under the first. Each batch is from `measure_samples`, with its
    `labels`, and comes after the place of its size."""
    summarisers = [Summariser(count, most_of_a_class=count if by_class else 0) for _ in extractors]
    kept = []
    for size, batch in batches:
        for summariser, extractor in zip(summarisers, extractors, strict=True):
            features = {"labels": batch["labels"]}
            for key, rows in batch.items():
                metric, _, name = key.rpartition(".")
                if metric == extractor.metric:
                    features[name] = rows.to(device_for_statistics(extractor.device))
            summariser.add(features)
        kept.append(samples_in(batch, torch.empty(0), size))  # The summary holds their features already.
    summaries = [summariser.summary() for summariser in summarisers]
    return summaries, Samples.joined(kept)._replace(features=cast(Tensor, summaries[0].points))


def _kind_of_labels(asked: str, card: ModelCard) -> str:
    """--labels as a protocol records it. The shares of an even training set are the papers' random labels."""
    if asked == "data" and is_even(card.examples_by_class()) and is_even(card.examples_by_class(card.image_size)):
        return "random"
    return asked


def _deciding_facts(
    pipeline: Pipeline, generator: ImageGenerator, extractor: Extractor, config: EvaluateConfig
) -> dict[str, Any]:
    """The part of the protocol on which the images and their features depend."""
    card, request, guide = pipeline.card, generator.request, None
    parts = [*card.model.parts(), *request.sampling.parts(), f"autoencoder {generator.autoencoder.source}"]
    if weak := pipeline.guide:
        parts += weak.card.model.parts()
        guide = {"model": weak.card.model.name, "step": weak.card.step, "sha256": sha256_of(weak.source)}
        guide["card"] = digest_of(weak.card.described())[:12]
    return {
        "card": card.described(),
        "weights": pipeline.kind,
        "model": card.model.name,
        "num_heads": card.model.num_heads,
        "image_size": card.image_size,
        "plugins": sorted({*config.plugin_digests(), *digests_behind(parts)}),
        "flow": card.sampling_flow.model_dump() if has_flow(card.model.family) else None,
        "objective": card.objective_name,
        "recipe": card.recipe,
        "backbone": card.model.backbone,
        "backbone_options": card.model.backbone_options,
        "model_options": card.model.options(),
        "ema_width": card.ema_width,
        "guide": guide,
        **request.sampling.model_dump(mode="json"),
        "cfg_scale": request.cfg_scale,
        "labels": _kind_of_labels(config.labels, card),
        "seed": request.seed,
        "precision": generator.denoiser.precision,
        "decoder": generator.autoencoder.describe(),
        "extractor": extractor.fingerprint,
        # Under dopri5 an image depends on its batch mates.
        "batch_size": request.batch_size if request.sampling.sampler == "dopri5" else None,
    }


class GeneratedSet:
    """Generates one evaluation's images of one size, checkpoint, guidance and seed, and stores their features."""

    def __init__(
        self,
        pipeline: Pipeline,
        request: Request,
        described: dict[str, Any],
        extractors: Sequence[Extractor],
        config: EvaluateConfig,
        shapes: Shapes,
    ) -> None:
        """`described` holds what else the images depend on, for the protocol."""
        self.extractors, self.config, self.shapes, self.origin = extractors, config, shapes, pipeline.origin
        self.generator = pipeline.generator(request, current_processes().gather)
        self.labels, denoiser, card = torch.tensor(request.labels), self.generator.denoiser, pipeline.card
        decisive = described | _deciding_facts(pipeline, self.generator, extractors[0], config)
        kept = {"keeps_images": config.keeps_images, "features": [each.fingerprint for each in extractors]}
        kept["thumbnails and detail"] = shapes.common_square or True
        self.store = FeatureStore(config.out.with_name(f"{config.out.name}.work"), decisive | kept, len(self.labels))
        self.protocol = decisive | {
            "checkpoint": str(pipeline.source),
            "step": card.step,
            "attention": card.model.attention,
            "backend": denoiser.backend,
            "compiled": denoiser.speedups.compile,
            "graphed": denoiser.speedups.cuda_graph,
            "device": device_name(pipeline.device),
        }

    def generate(self, processes: Processes) -> None:
        """Generates the images that the store lacks, shared over the ranks.

        Ranks synchronise only before and after, on the CPU, and their shares differ by one batch at most.
        """
        gaps = processes.on_main(lambda: self.store.gaps(self.generator.request.batch_size))
        if done := self.store.count - sum(map(len, gaps)):
            log.info("Continuing: %d of %d images are already done.", done, self.store.count)
        processes.on_each(lambda: self._fill(gaps[processes.rank :: processes.count], processes.is_main))

    def _fill(self, spans: list[range], show: bool) -> None:
        denoiser = self.generator.denoiser
        bar = progress(total=sum(map(len, spans)), desc="sampling", unit=" images", disable=not show, smoothing=0)
        # With few network calls a batch is quick, so it goes to the disk while the next one is drawn.
        with bar, ThreadPoolExecutor(1) as writer:
            written: Future[Any] = writer.submit(int)  # Nothing to wait for yet.
            for span in spans:
                before = denoiser.calls
                images = self.generator.images(span)
                batch = measure_samples(images, self.extractors, self.shapes)
                batch["calls"] = torch.full((len(span),), denoiser.calls - before)
                if self.config.keeps_images:
                    batch["images"] = images
                written.result()
                written = writer.submit(self.store.put, span, {name: rows.cpu() for name, rows in batch.items()})
                bar.update(len(span))
            written.result()

    def stored(self, purpose: str) -> Iterable[dict[str, Tensor]]:
        return progress(self.store, desc=purpose, unit=" batches")

    def labelled(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yields the place of its size among the shapes, and each stored batch with its `labels`."""
        done, size = 0, self.shapes.drawn.index(self.generator.card.image_size)
        for batch in self.stored("collecting"):
            count = len(batch["calls"])
            yield size, batch | {"labels": self.labels[done : done + count]}
            done += count

    def as_extra_samples(self) -> list[Samples]:
        key = f"{self.extractors[0].metric}.main"
        return [samples_in(batch, batch[key], size, is_extra=True) for size, batch in self.labelled()]


def write_images(sets: Sequence[GeneratedSet], config: EvaluateConfig) -> None:
    """Writes --save-npz and --sample-dir, from the sets of all sizes."""
    first, card, labels = sets[0], sets[0].generator.card, torch.cat([each.labels for each in sets])
    if config.save_npz:
        with writing_images(config.save_npz, labels, *sides_of(card.image_size), first.origin) as append:
            for batch in first.stored(f"writing {config.save_npz.name}"):
                append(batch["images"])
    if config.sample_dir:
        batches = (batch for each in sets for batch in each.stored("writing PNG files"))
        images = (to_pil(image) for batch in batches for image in batch["images"])
        names = [f"{index:06d}.png" for index in range(len(labels))]
        samples = zip(names, images, labels.tolist(), strict=True)
        SampleFolder(config.sample_dir, "evaluate").write(first.origin, samples, card.class_names)


def summarise_sets(sets: Sequence[GeneratedSet]) -> tuple[list[Summary], Samples, dict[str, Any]]:
    """As `summarise_samples`, for the sets of all sizes together. It also gives their protocol."""
    first, count, calls = sets[0], sum(len(each.labels) for each in sets), []

    def labelled() -> Iterator[tuple[int, dict[str, Tensor]]]:
        for size, batch in itertools.chain.from_iterable(each.labelled() for each in sets):
            calls.append(int(batch["calls"].sum()))
            yield size, batch

    summaries, samples = summarise_samples(labelled(), count, first.extractors, first.config.by_class)
    protocol = first.protocol | {"network_calls": sum(calls) / count}
    if len(sets) > 1:
        protocol["shapes"] = {str(each.generator.card.image_size): len(each.labels) for each in sets}
    return summaries, samples, protocol
