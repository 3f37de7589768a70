"""One set of generated images: shared out over the processes, and turned into features as it is made."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import match_classes
from vca_gen.data.sources.npz import writing_images
from vca_gen.diffusion.objective import has_flow
from vca_gen.evaluation.config import STANDARD_COUNT, EvaluateConfig
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summariser, Summary
from vca_gen.generation.conditions import ExampleConditions
from vca_gen.generation.pipeline import Pipeline
from vca_gen.generation.sample_folder import SampleFolder
from vca_gen.metrics.features import Extractor
from vca_gen.metrics.memorisation import thumbnails
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import sha256_of
from vca_gen.runtime.precision import device_name
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.runtime.progress import Progress
from vca_gen.runtime.renamed import renamed_argument
from vca_gen.runtime.seeds import generator_for

log = logging.getLogger(__name__)


def sample_labels(kind: str, count: int, classes: int, seed: int) -> Tensor:
    if kind == "balanced":
        return torch.arange(count) % classes
    return torch.randint(classes, (count,), generator=generator_for(seed, "labels"))


class SamplingJob:
    """Generates one evaluation's images for a checkpoint, guidance scale and seed, and stores their features."""

    @renamed_argument(extractor="extractors")
    def __init__(
        self,
        pipeline: Pipeline,
        weights_sha256: str,
        extractors: Sequence[Extractor] | Extractor,
        config: EvaluateConfig,
        scale: float,
        seed: int,
        lenders: Dataset | None = None,
    ) -> None:
        """`lenders` are the examples whose labels and conditions a model with conditions is sampled under."""
        extractors = [extractors] if isinstance(extractors, Extractor) else extractors
        card, count = pipeline.card, config.num_fid_samples or STANDARD_COUNT
        self.extractors, self.config, self.class_names = extractors, config, card.class_names
        self.generator = generator = pipeline.generator(
            config, scale, seed, config.batch_size, count, current_processes().gather
        )
        self.labels = sample_labels(config.labels, count, card.model.num_classes, seed)
        if lenders is not None:
            borrowed = ExampleConditions(lenders, count, seed)
            own = match_classes(lenders.class_names, lenders.named_classes, card.class_names, card.named_classes)
            if len(own) < len(lenders.class_names):
                raise UserError("--condition-cache has classes that the model lacks.")
            self.labels, generator.conditions = torch.tensor([own[each] for each in borrowed.labels()]), borrowed.rows
        decisive: dict[str, Any] = {
            "weights_sha256": weights_sha256,
            "weights": pipeline.kind,
            "model": card.model.name,
            "num_heads": card.model.num_heads,
            "image_size": card.image_size,
            "plugins": sorted({*config.plugin_digests(), *pipeline.plugin_digests(generator.sampling)}),
            "flow": card.flow.model_dump() if has_flow(card.model.family) else None,
            "objective": card.objective_name,
            "recipe": card.recipe,
            "backbone": card.model.backbone,
            "backbone_options": card.model.backbone_options,
            "model_options": card.model.options(),
            "ema_width": card.ema_width,
            "guide": pipeline.guide
            and {
                "model": pipeline.guide.card.model.name,
                "step": pipeline.guide.card.step,
                "sha256": sha256_of(pipeline.guide.source),
            },
            **generator.sampling.model_dump(mode="json"),
            "cfg_scale": scale,
            "labels": config.labels,
            "seed": seed,
            "precision": generator.denoiser.precision,
            "decoder": generator.autoencoder.describe(),
            "extractor": extractors[0].identity,
            # Under dopri5 an image depends on its batch mates.
            "batch_size": generator.batch_size if generator.sampling.sampler == "dopri5" else None,
        }
        if card.model.conditions:
            decisive["conditions"] = "dropped" if lenders is None else lenders.identity[CONTENT]
        kept: dict[str, Any] = {"keeps_images": config.keeps_images, "features": [each.identity for each in extractors]}
        kept |= {"thumbnails": True} if config.memorisation else {}
        work = config.out.with_name(f"{config.out.name}.work")
        self.store = FeatureStore(work, decisive | kept, count)
        self.protocol = decisive | {
            "checkpoint": str(pipeline.source),
            "step": card.step,
            "attention": card.model.attention,
            "backend": generator.denoiser.backend,
            "compiled": generator.denoiser.compiled,
            "graphed": generator.denoiser.graphed,
            "device": device_name(pipeline.device),
        }

    def generate(self, processes: Processes) -> None:
        """Generates the images that the store lacks, shared over the ranks.

        Ranks synchronise only before and after, on the CPU, and their shares differ by one batch at most.
        """
        gaps = processes.on_main(lambda: self.store.gaps(self.generator.batch_size))
        if done := self.store.count - sum(map(len, gaps)):
            log.info("Continuing: %d of %d images are already done.", done, self.store.count)
        processes.on_each(lambda: self._fill(gaps[processes.rank :: processes.count], processes.is_main))

    def _fill(self, spans: list[range], show: bool) -> None:
        denoiser = self.generator.denoiser
        bar = Progress(total=sum(map(len, spans)), desc="sampling", unit=" images", disable=not show, smoothing=0)
        # With few network calls a batch is quick, so it goes to the disk while the next one is drawn.
        with bar, ThreadPoolExecutor(1) as writer:
            written: Future[Any] = writer.submit(int)
            for span in spans:
                before = denoiser.calls
                images = self.generator.images(span, self.labels[span.start : span.stop].tolist())
                extras = {"calls": torch.full((len(span),), denoiser.calls - before)}
                extras |= {"images": images} if self.config.keeps_images else {}
                extras |= {"thumbnails": thumbnails(images)} if self.config.memorisation else {}
                for extractor in self.extractors:
                    extras |= {f"{extractor.metric}.{name}": rows for name, rows in extractor(images).items()}
                written.result()
                written = writer.submit(self.store.put, span, {name: rows.cpu() for name, rows in extras.items()})
                bar.update(len(span))
            written.result()

    def _stored(self, purpose: str) -> Iterable[dict[str, Tensor]]:
        return Progress(self.store, desc=purpose, unit=" batches", delay=2, leave=False)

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

    def summaries(self) -> list[Summary]:
        """A summary for each extractor. Requested images are written first, so that no failure here loses them."""
        self._write_images()
        count, calls, done = self.store.count, 0, 0
        summarisers = [Summariser(count, most_of_a_class=count * self.config.by_class) for _ in self.extractors]
        for batch in self._stored("collecting"):
            labels = self.labels[done : (done := done + len(batch["calls"]))]
            calls += int(batch["calls"].sum())
            for summariser, extractor in zip(summarisers, self.extractors, strict=True):
                own = {
                    name.rpartition(".")[2]: rows
                    for name, rows in batch.items()
                    if name.rpartition(".")[0] == extractor.metric
                }
                summariser.add({name: rows.to(extractor.device) for name, rows in own.items()} | {"labels": labels})
        self.protocol["network_calls"] = calls / count
        return [summariser.summary() for summariser in summarisers]

    def thumbnails(self) -> Tensor:
        """Under --memorisation, every sample's thumbnail."""
        return torch.cat([batch["thumbnails"] for batch in self._stored("collecting")])

    def summary(self) -> Summary:
        """The summary for the first extractor."""
        return self.summaries()[0]
