"""A step's examples and randomness. Both are drawn for the whole global batch, and each process takes its slice."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from vca_gen.data.dataset import Dataset, encoded_inputs
from vca_gen.data.decoders import Decoders
from vca_gen.diffusion.objective import Batch
from vca_gen.runtime.devices import moved_to
from vca_gen.runtime.launchers import cores_of_this_rank
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import generator_for
from vca_gen.training.config import RunConfig
from vca_gen.training.data_wait import DataWait
from vca_gen.training.loss import Loss
from vca_gen.training.recipes.augmentation import AMOUNTS, draw_amounts, warped

# Fewer images are decoded in less time than it takes to start the processes.
_IMAGES_THAT_REPAY_DECODERS = 2000
# Each decoder holds a batch of pixels in memory, and this many already decode faster than one GPU trains.
_MOST_DEFAULT_DECODERS = 32


def _decoding_processes(config: RunConfig, images: int) -> int:
    """The number of decoding processes for a rank that will read that many images."""
    if config.decode_workers is not None:
        return config.decode_workers
    if not config.num_workers or images < _IMAGES_THAT_REPAY_DECODERS:
        return 0
    cores = min(cores_of_this_rank(), _MOST_DEFAULT_DECODERS)
    return cores if cores > 1 else 0


def _advice_on_waiting(examples: Dataset, with_images: bool) -> str:
    if examples.decodes_files(with_images=False):
        return "Train from a latent cache, which vca-gen encode makes, or give each process more cores."
    if examples.decodes_files(with_images):
        return "It decodes images for alignment. Add them to the cache with vca-gen encode --crops."
    return "Copy the cache to a local disk, or raise --num-workers."


class _Loaded(NamedTuple):
    """A step's tensors on the host, in groups, with the dataset of one shape that they come from."""

    examples: Dataset
    groups: dict[str, dict[str, Tensor]]
    is_routed: bool


class Batches:
    """This rank's batch for each of `steps`, on its device. `is_routed` says whether a step gets a route.

    Threads read the batches ahead, and hand any image files to processes that decode them.
    """

    def __init__(
        self, examples: Dataset, loss: Loss, config: RunConfig, processes: Processes, steps: range,
        is_routed: Callable[[int], bool] = lambda step: False,
    ) -> None:  # fmt: skip
        self.examples, self.loss, self.config, self.steps, self.is_routed = examples, loss, config, steps, is_routed
        self.device, self.mine = processes.device, processes.share_of(config.global_batch_size)
        self.wait = DataWait(self.device, _advice_on_waiting(examples, loss.wants_images(steps.start)))
        self._decoders: Decoders | None = None

    def _amounts(self, step: int) -> Tensor:
        config = self.config
        return draw_amounts(
            config.augment, config.global_batch_size, generator_for(config.global_seed, "augment", step)
        )

    def _choose(self, step: int) -> tuple[Dataset, list[int], list[bool], Tensor]:
        """The step's dataset of one shape, this rank's indices and flips, and the (3, global batch) uniform draws that
        decide flips, label dropout and times."""
        size, seed = self.config.global_batch_size, self.config.global_seed
        examples, indices = self.examples.step_examples(size, seed, step, self.config.balance_classes)
        draws = torch.rand(3, size, generator=generator_for(seed, "choices", step))
        flips = (draws[0, self.mine] < 0.5) & bool(self.config.flip)
        if "flip" in self.config.augment:
            flips = self._amounts(step)[self.mine, 0] > 0
        return examples, indices[self.mine].tolist(), flips.tolist(), draws

    def _decoded(self, examples: Dataset, indices: list[int], flips: list[bool], step: int) -> dict[str, Tensor]:
        """What the decoding processes give of a step: its rows and labels, or for a cache its images. It is nothing
        where a picture is broken, since reading that one here names it or replaces it."""
        if self._decoders is None or not examples.decodes_files(self.loss.wants_images(step)):
            return {}
        sources, places = zip(*map(examples.file_of, indices), strict=True)
        pixels = sources[0].read_with(self._decoders, places, examples.image_size, examples.picture_channels)
        if pixels is None:
            return {}
        pixels[flips] = pixels[flips][..., ::-1]
        if examples.autoencoder is None:
            return {"images": torch.from_numpy(pixels)}
        return {"rows": torch.from_numpy(pixels), "labels": torch.tensor(sources[0].labels[list(places)].tolist())}

    def _load(self, step: int) -> _Loaded:
        """All that a step needs from the host."""
        config, mine, on_gpu, routed = self.config, self.mine, self.device.type == "cuda", self.is_routed(step)
        examples, indices, flips, (_, label_draw, time_draw) = self._choose(step)
        main = self._decoded(examples, indices, flips, step)
        # A new thread would otherwise open a context on GPU 0.
        with torch.cuda.device(self.device) if on_gpu else nullcontext():
            if "rows" not in main:
                main["rows"], main["labels"] = examples.read_batch(indices, flips, pinned=on_gpu)
            if self.loss.wants_images(step) and "images" not in main and not examples.autoencoder:
                main["images"] = examples.images_of(indices, flips)
            is_dropped = label_draw[mine] < config.label_dropout
            main["labels"] = main["labels"].masked_fill(is_dropped, len(examples.class_names))
            main["t"] = self.loss.times(time_draw[mine])
            generator = generator_for(config.global_seed, "objective", step)
            extras = self.loss.draw(config.global_batch_size, generator, step, examples.shape[1:], routed)
            if config.augment:
                extras[AMOUNTS] = self._amounts(step)
            dropped = {}
            if examples.inputs:
                dropped = config.dropped_inputs(examples.inputs, label_draw, config.global_seed, step)
            groups = {
                "main": main,
                "extras": {name: rows[mine] for name, rows in extras.items()},
                "inputs": examples.read_inputs(indices, flips),
                "dropped": {name: rows[mine] for name, rows in dropped.items()},
            }
            if on_gpu:
                for group in groups.values():
                    group.update({name: each.pin_memory() for name, each in group.items()})
        return _Loaded(examples, groups, routed)

    def _on_device(self, step: int, examples: Dataset, groups: dict[str, dict[str, Tensor]]) -> Batch:
        """Moves what was loaded to the device, draws the noise, and samples the latents from the VAE's posterior."""
        config, device = self.config, self.device
        main, extras, inputs, dropped = (
            {name: moved_to(each, device, non_blocking=device.type == "cuda") for name, each in group.items()}
            for group in groups.values()
        )

        def augmented(pictures: Tensor) -> Tensor:
            if AMOUNTS in extras and pictures.ndim == 4:
                return warped(pictures, extras[AMOUNTS], examples.shape[1:])
            return pictures

        if self.loss.wants_images(step):
            extras |= self.loss.extras_from_images(augmented(main.get("images", main["rows"])), step)
        inputs = {
            name: augmented(each).masked_fill(dropped[name], torch.nan)
            for name, each in encoded_inputs(inputs, examples.autoencoder).items()
        }
        generator = generator_for(config.global_seed, "noise", step, device=device)
        draws = torch.randn(2, config.global_batch_size, *examples.shape, generator=generator, device=device)
        posterior, noise = draws[:, self.mine]
        if (scale := self.loss.objective.batch_noise_deviation()) != 1:
            noise = scale * noise
        return Batch(
            augmented(examples.latents(main["rows"], posterior)), noise, main["t"], main["labels"], extras, inputs
        )

    def __iter__(self) -> Generator[Batch, None, None]:
        config, steps, count = self.config, self.steps, 0
        if steps and self.examples.decodes_files(self.loss.wants_images(steps.start)):
            count = _decoding_processes(config, len(steps) * (self.mine.stop - self.mine.start))
        with ExitStack() as stack:
            if count:
                self._decoders = stack.enter_context(closing(Decoders(count)))
            # Each thread waits for one decoding process at a time.
            ahead = stack.enter_context(closing(prefetch(self._load, steps, max(config.num_workers, count))))
            for step in steps:
                with nullcontext() if step == steps.start else self.wait.waiting():
                    loaded = next(ahead)
                    if loaded.is_routed != self.is_routed(step):  # The schedule has changed since it was loaded.
                        loaded = self._load(step)
                yield self._on_device(step, loaded.examples, loaded.groups)
