"""One set of generated images: shared out over the processes, and turned into features as it is made."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.sources.npz import writing_images
from vca_gen.diffusion.families import has_flow
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.metrics.features import Extractor
from vca_gen.evaluation.metrics.memorisation import thumbnails
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summariser, Summary
from vca_gen.runtime.devices import device_name
from vca_gen.runtime.fingerprints import sha256_of
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import generator_for
from vca_gen.sampling.pipeline import Pipeline
from vca_gen.sampling.request import Request
from vca_gen.sampling.sample_folder import SampleFolder

log = logging.getLogger(__name__)


def sample_labels(kind: str, count: int, classes: int, seed: int) -> Tensor:
    if kind == "balanced":
        return torch.arange(count) % classes
    return torch.randint(classes, (count,), generator=generator_for(seed, "labels"))


def measure_samples(images: Tensor, extractors: Sequence[Extractor], config: EvaluateConfig) -> dict[str, Tensor]:
    """What the metrics need of uint8 (batch, channels, height, width) samples: each extractor's features, under keys
    such as `fid.main`, and for --memorisation their `thumbnails`."""
    measures = {f"{each.metric}.{name}": rows for each in extractors for name, rows in each(images).items()}
    if config.memorisation:
        measures["thumbnails"] = thumbnails(images)
    return measures


def summarise_samples(
    batches: Iterable[dict[str, Tensor]], count: int, extractors: Sequence[Extractor], config: EvaluateConfig
) -> tuple[list[Summary], Tensor | None]:
    """A summary for each extractor, and any thumbnails. Each batch is from `measure_samples`, with its `labels`."""
    summarisers = [Summariser(count, most_of_a_class=count if config.by_class else 0) for _ in extractors]
    small = []
    for batch in batches:
        for summariser, extractor in zip(summarisers, extractors, strict=True):
            features = {"labels": batch["labels"]}
            for key, rows in batch.items():
                metric, _, name = key.rpartition(".")
                if metric == extractor.metric:
                    features[name] = rows.to(extractor.device)
            summariser.add(features)
        if config.memorisation:
            small.append(batch["thumbnails"])
    return [summariser.summary() for summariser in summarisers], torch.cat(small) if small else None


class GeneratedSet:
    """Generates one evaluation's images for a checkpoint, guidance scale and seed, and stores their features."""

    def __init__(
        self,
        pipeline: Pipeline,
        request: Request,
        described: dict[str, Any],
        extractors: Sequence[Extractor],
        config: EvaluateConfig,
    ) -> None:
        """`described` holds what else the images depend on, for the protocol."""
        card = pipeline.card
        self.extractors, self.config, self.class_names = extractors, config, card.class_names
        self.generator = generator = pipeline.generator(request, current_processes().gather)
        self.labels, denoiser = torch.tensor(request.labels), generator.denoiser
        guide = None
        if weak := pipeline.guide:
            guide = {"model": weak.card.model.name, "step": weak.card.step, "sha256": sha256_of(weak.source)}
        decisive = described | {
            "weights": pipeline.kind,
            "model": card.model.name,
            "num_heads": card.model.num_heads,
            "image_size": card.image_size,
            "plugins": sorted({*config.plugin_digests(), *pipeline.plugin_digests(request.sampling)}),
            "flow": card.flow.model_dump() if has_flow(card.model.family) else None,
            "objective": card.objective_name,
            "recipe": card.recipe,
            "backbone": card.model.backbone,
            "backbone_options": card.model.backbone_options,
            "model_options": card.model.options(),
            "ema_width": card.ema_width,
            "guide": guide,
            **request.sampling.model_dump(mode="json"),
            "cfg_scale": request.cfg_scale,
            "labels": config.labels,
            "seed": request.seed,
            "precision": denoiser.precision,
            "decoder": generator.autoencoder.describe(),
            "extractor": extractors[0].fingerprint,
            # Under dopri5 an image depends on its batch mates.
            "batch_size": generator.request.batch_size if request.sampling.sampler == "dopri5" else None,
        }
        kept = {"keeps_images": config.keeps_images, "features": [each.fingerprint for each in extractors]}
        if config.memorisation:
            kept["thumbnails"] = True
        self.store = FeatureStore(config.out.with_name(f"{config.out.name}.work"), decisive | kept, len(self.labels))
        self.protocol = decisive | {
            "checkpoint": str(pipeline.source),
            "step": card.step,
            "attention": card.model.attention,
            "backend": denoiser.backend,
            "compiled": denoiser.path.compile,
            "graphed": denoiser.path.cuda_graph,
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
            written: Future[Any] = writer.submit(int)
            for span in spans:
                before = denoiser.calls
                images = self.generator.images(span)
                batch = measure_samples(images, self.extractors, self.config)
                batch["calls"] = torch.full((len(span),), denoiser.calls - before)
                if self.config.keeps_images:
                    batch["images"] = images
                written.result()
                written = writer.submit(self.store.put, span, {name: rows.cpu() for name, rows in batch.items()})
                bar.update(len(span))
            written.result()

    def _stored(self, purpose: str) -> Iterable[dict[str, Tensor]]:
        return progress(self.store, desc=purpose, unit=" batches")

    def _write_images(self) -> None:
        config = self.config
        if config.save_npz:
            with writing_images(config.save_npz, self.labels, *next(iter(self.store))["images"].shape[2:]) as append:
                for batch in self._stored(f"writing {config.save_npz.name}"):
                    append(batch["images"])
        if config.sample_dir:
            images = (to_pil(image) for batch in self._stored("writing PNG files") for image in batch["images"])
            names = [f"{index:06d}.png" for index in range(self.store.count)]
            SampleFolder(config.sample_dir, "evaluate").write(names, images, self.labels.tolist(), self.class_names)

    def _labelled(self) -> Iterator[dict[str, Tensor]]:
        """The stored batches with their labels. At their end, the protocol gains the mean number of network calls."""
        calls = done = 0
        for batch in self._stored("collecting"):
            size = len(batch["calls"])
            yield batch | {"labels": self.labels[done : done + size]}
            done += size
            calls += int(batch["calls"].sum())
        self.protocol["network_calls"] = calls / done

    def summarise(self) -> tuple[list[Summary], Tensor | None]:
        """As `summarise_samples`. Requested images are written first, so that no failure here loses them."""
        self._write_images()
        return summarise_samples(self._labelled(), self.store.count, self.extractors, self.config)
