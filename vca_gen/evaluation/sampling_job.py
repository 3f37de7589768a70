"""One set of generated images: shared out over the processes, and turned into features as it is made."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.sources.npz import writing_images
from vca_gen.diffusion.objective import has_flow
from vca_gen.evaluation.config import STANDARD_COUNT, EvaluateConfig
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summary, summarise
from vca_gen.generation.pipeline import Pipeline
from vca_gen.generation.sample_folder import SampleFolder
from vca_gen.metrics.features import Extractor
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
    ) -> None:
        extractors = [extractors] if isinstance(extractors, Extractor) else extractors
        card, count = pipeline.card, config.num_fid_samples or STANDARD_COUNT
        self.extractors, self.config = extractors, config
        self.generator = generator = pipeline.generator(
            config, scale, seed, config.batch_size, count, current_processes().gather
        )
        self.labels = sample_labels(config.labels, count, card.model.num_classes, seed)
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
        kept = {"keeps_images": config.keeps_images, "features": [each.identity for each in extractors]}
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
            SampleFolder(config.sample_dir, "evaluate").write(names, images)

    def _features(self, extractor: Extractor) -> Iterator[dict[str, Tensor]]:
        calls, prefix = 0, f"{extractor.metric}."
        for batch in self._stored("collecting"):
            calls += int(batch["calls"].sum())
            yield {
                name.removeprefix(prefix): batch[name].to(extractor.device) for name in batch if name.startswith(prefix)
            }
        self.protocol["network_calls"] = calls / self.store.count

    def summaries(self) -> list[Summary]:
        """A summary for each extractor. Requested images are written first, so that no failure here loses them."""
        self._write_images()
        return [summarise(self._features(extractor), self.store.count) for extractor in self.extractors]

    def summary(self) -> Summary:
        """The summary for the first extractor."""
        return self.summaries()[0]
