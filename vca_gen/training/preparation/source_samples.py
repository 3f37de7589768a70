"""A training set of the source's own samples, for a conversion that is given no data."""

import logging
import math
from pathlib import Path

import numpy as np
import torch

from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.scorer.samples import labels_in_exact_shares
from vca_gen.evaluation.store import FeatureStore
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.runtime.devices import Precision
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.progress import progress
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.sampling.request import Request, resolve_sampling
from vca_gen.training.planning.plan import Plan
from vca_gen.training.planning.resuming import describe_start
from vca_gen.weights.card import LoadedWeights

log = logging.getLogger(__name__)

SOURCE_SAMPLES = "source-samples"
_STEPS, _BATCH = 8, 64


class SourceSamples(Dataset):
    """Unguided latents that the `init_from` model draws. It describes itself at once, and has rows after `draw`."""

    can_flip = False

    def __init__(self, start: LoadedWeights, count: int) -> None:
        card = self._card = start.card
        if card.model.conditions or card.model.buckets:
            raise UserError("A source with conditions or buckets cannot draw its own training set. Give --data-path.")
        self._start = start
        self.class_names, self.named_classes = card.class_names, card.named_classes
        self.image_size, self.vae, self.scaling = card.image_size, card.vae, card.scaling
        self.shape = card.model.in_channels, card.model.input_size[0], card.model.input_size[1]
        classes = len(card.trained_classes())
        count = math.ceil(count / classes) * classes  # So that an even source gives an even set.
        self._labels = labels_in_exact_shares(count, card.examples_by_class())
        self.fingerprint = {
            "data_path": f"{count} samples of the source",
            CONTENT: describe_start(start)["weights"],
            "vae": card.vae_encoder or card.vae,
        }

    def __len__(self) -> int:
        return len(self._labels)

    def all_labels(self) -> np.ndarray:
        return self._labels.numpy()

    def store_in(self, folder: Path) -> FeatureStore:
        return FeatureStore(folder / SOURCE_SAMPLES, self.fingerprint, len(self))

    def draw(self, folder: Path, precision: Precision, processes: Processes) -> None:
        """Draws those that the run's folder lacks, shared over the ranks, and then reads them all."""
        card, store = self._card, self.store_in(folder)
        if gaps := processes.on_main(lambda: store.gaps(_BATCH)):
            log.info("Drawing %s samples of the source to train on.", f"{sum(map(len, gaps)):,}")
            steps = {} if card.fixed_guidance else {"num_sampling_steps": _STEPS}
            sampling = resolve_sampling(SamplerConfig.parse(steps), card, [card.fixed_guidance or 1])
            denoiser = Denoiser(self._start.build().to(processes.device), precision)
            request = Request(self._labels.tolist(), sampling, batch_size=_BATCH)
            generator = ImageGenerator(request, card, Autoencoder(), denoiser)  # Latents need no decoder.

            def draw_mine() -> None:
                mine = gaps[processes.rank :: processes.count]
                for span in progress(mine, desc="drawing the source's samples", unit=" batches"):
                    store.put(span, {"latents": generator.latents(span)})

            processes.on_each(draw_mine)
        self._latents = torch.cat([batch["latents"] for batch in store]).numpy()
        del self._start

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        latent = self._latents[index]
        return np.concatenate([latent, np.zeros_like(latent)]), int(self._labels[index])


def drawing_seconds(plan: Plan, folder: Path) -> float:
    """The time that one process would take for the source's samples that the run has not drawn yet."""
    samples = plan.examples
    if not isinstance(samples, SourceSamples):
        return 0.0
    return max(0, len(samples) - samples.store_in(folder).finished()) * _STEPS * plan.costs.forward
