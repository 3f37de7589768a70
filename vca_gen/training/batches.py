"""A step's examples and randomness. Both are drawn for the whole global batch, and each process takes its slice."""

import logging
import math
import mmap
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vca_gen.data.dataset import Dataset, encoded_inputs
from vca_gen.diffusion.objective import Batch
from vca_gen.runtime.errors import UserError, first_line, side_job
from vca_gen.runtime.launchers import cores_of_this_rank
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.training.config import RunConfig
from vca_gen.training.loss import Loss
from vca_gen.training.recipes.augmentation import AMOUNTS, draw_amounts, warped

log = logging.getLogger(__name__)

# Fewer images are decoded in less time than it takes to start the processes.
_IMAGES_THAT_REPAY_FORKING = 2000
# Each decoder holds two batches of pixels in memory, and this many already decode faster than one GPU trains.
_MOST_DEFAULT_DECODERS = 32
_TOLERATED_SHARE, _SECONDS_BEFORE_ADVICE = 0.1, 20


class DataWait:
    """Times how long the device waits for batches, and warns if that is a large share of the run.

    The host runs ahead of a GPU, so its own wait says nothing of the GPU's. On a GPU the wait is therefore the time
    between two CUDA events, which is zero while earlier steps are still queued.

    Args:
        device: Where the step runs.
        advice: What the user should change if the device waits too long.
    """

    def __init__(self, device: torch.device, advice: str = "") -> None:
        self.advice = advice
        self._events: deque[list[Any]] = deque()
        self._on_gpu = self._advised = False
        self._waited = self._window_waited = self._window_seconds = 0.0
        if device.type == "cuda":
            with side_job("timing on the GPU, so data_wait is the host's own wait"):
                self._mark()
                self._on_gpu = True

    @staticmethod
    def _mark() -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = self._mark() if self._on_gpu else time.perf_counter()
        yield
        if self._on_gpu:
            self._events.append([start, self._mark()])
            self._collect()
        else:
            self._waited += time.perf_counter() - start

    def _collect(self) -> None:
        while self._events and self._events[0][1].query():
            start, end = self._events.popleft()
            self._waited += start.elapsed_time(end) / 1000

    def take_seconds(self) -> float:
        """The wait since the last call."""
        self._collect()
        waited, self._waited = self._waited, 0.0
        return waited

    def advise(self, waited: float, elapsed: float) -> None:
        """Records that `waited` of `elapsed` seconds went on waiting. Warns, once, if that share is too high over a
        window of twenty seconds or more."""
        self._window_waited += waited
        self._window_seconds += elapsed
        if self._window_seconds < _SECONDS_BEFORE_ADVICE:
            return
        share = self._window_waited / self._window_seconds
        self._window_waited = self._window_seconds = 0.0
        if share > _TOLERATED_SHARE and not self._advised:
            self._advised = True
            log.warning("Training spends %.0f%% of its time waiting for data. %s", 100 * share, self.advice)


def _decoding_processes(config: RunConfig, images: int) -> int:
    """The number of decoding processes for a rank that will read that many images."""
    if config.decode_workers is not None:
        return config.decode_workers
    if not config.num_workers or images < _IMAGES_THAT_REPAY_FORKING:
        return 0
    cores = min(cores_of_this_rank(), _MOST_DEFAULT_DECODERS)
    return cores if cores > 1 else 0


def _advice_on_waiting(examples: Dataset, with_images: bool) -> str:
    if examples.decodes_files(with_images=False):
        return "Train from a latent cache, which vca-gen encode makes, or give each process more cores."
    if examples.decodes_files(with_images):
        return "It decodes images for alignment. Add them to the cache with vca-gen encode --crops."
    return "Copy the cache to a local disk, or raise --num-workers."


class Batches(torch.utils.data.Dataset):
    """This rank's batch for each of `steps`, on its device.

    Threads read the batches ahead. Image files are decoded by a `DataLoader`'s processes, since that work is held to
    one interpreter's lock. A cache is not read by those, because its rows would then have to be copied between them.
    """

    def __init__(self, examples: Dataset, loss: Loss, config: RunConfig, processes: Processes, steps: range) -> None:
        self.examples, self.loss, self.config, self.steps = examples, loss, config, steps
        self.device, self.mine = processes.device, processes.share_of(config.global_batch_size)
        self.wait = DataWait(self.device, _advice_on_waiting(examples, loss.wants_images(steps.start)))
        self._decoders = 0
        if examples.decodes_files(loss.wants_images(steps.start)):
            self._decoders = _decoding_processes(config, len(steps) * (self.mine.stop - self.mine.start))

    def _amounts(self, step: int) -> Tensor:
        config = self.config
        return draw_amounts(
            config.augment, config.global_batch_size, generator_for(config.global_seed, "augment", step)
        )

    def _choose(self, step: int) -> tuple[Dataset, list[int], list[bool], Tensor]:
        """The step's dataset of one shape, this rank's indices and flips, and the (3, global batch) uniform draws that
        decide flips, label dropout and times."""
        size, seed = self.config.global_batch_size, self.config.global_seed
        examples, indices = self.examples.step_examples(size, seed, step)
        draws = torch.rand(3, size, generator=generator_for(seed, "choices", step))
        flips = (draws[0, self.mine] < 0.5) & bool(self.config.flip)
        if "flip" in self.config.augment:
            flips = self._amounts(step)[self.mine, 0] > 0
        return examples, indices[self.mine].tolist(), flips.tolist(), draws

    def __getitem__(self, step: int) -> tuple[tuple[int, ...], list[int]] | UserError | OSError | None:
        """In a decoding process: puts the step's pixels in its slot, and returns their shape and any labels."""
        examples, indices, flips, _ = self._choose(step)
        try:
            if examples.decodes_files(with_images=False):
                pixels, labels = examples.read_batch(indices, flips)
            elif self.loss.wants_images(step):
                pixels, labels = examples.images_of(indices, flips), torch.empty(0)
            else:
                return None
        except (UserError, OSError) as error:
            return error  # The loader would bury its message in a traceback.
        self._slot(step, pixels.shape)[:] = pixels.numpy()
        return tuple(pixels.shape), labels.tolist()

    def _load(self, step: int, decoded: Mapping[str, Tensor]) -> tuple[Dataset, dict[str, dict[str, Tensor]]]:
        """All that a step needs from the host, in groups, but for what is `decoded` already."""
        config, mine, on_gpu = self.config, self.mine, self.device.type == "cuda"
        examples, indices, flips, (_, label_draw, time_draw) = self._choose(step)
        main = dict(decoded)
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
            extras = self.loss.draw(config.global_batch_size, generator, step, examples.shape[1:])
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
        return examples, groups

    def _on_device(self, step: int, examples: Dataset, groups: dict[str, dict[str, Tensor]]) -> Batch:
        """Moves what was loaded to the device, draws the noise, and samples the latents from the VAE's posterior."""
        config, device = self.config, self.device
        main, extras, inputs, dropped = (
            {name: each.to(device, non_blocking=True) for name, each in group.items()} for group in groups.values()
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

    def _slot(self, step: int, shape: Sequence[int]) -> np.ndarray:
        return self._slots[step % len(self._slots), : math.prod(shape)].reshape(shape)

    def _receive(self, step: int, stream: Iterator[Any]) -> dict[str, Tensor]:
        try:
            decoded = next(stream)
        except RuntimeError as error:
            raise UserError(
                f"A process that decodes images failed, perhaps for lack of memory ({first_line(error)}). "
                "Lower --decode-workers."
            ) from None
        if isinstance(decoded, UserError | OSError):
            raise decoded
        if decoded is None:
            return {}
        shape, labels = decoded
        pixels = torch.from_numpy(self._slot(step, shape).copy())
        if labels:
            return {"rows": pixels, "labels": torch.tensor(labels)}
        return {"images": pixels}

    def _loaded_with_decoders(self) -> Generator[Any, None, None]:
        # Pixels come back through anonymous shared memory, since containers keep torch's /dev/shm too small. There is
        # a slot for the step that each process works on, and one for the step that is being received.
        most_pixels = max(math.prod(sides_of(each.image_size)) for each in self.examples.by_shape)
        shape = self._decoders + 1, 3 * most_pixels * (self.mine.stop - self.mine.start)
        self._slots = np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8).reshape(shape)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=self.steps,
            num_workers=self._decoders,
            prefetch_factor=1,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        callers_handler = signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL
        stream: Any = iter(loader)
        if threading.current_thread() is threading.main_thread():
            # torch would raise for a killed worker at once, in the middle of a step. `next` lets the run save first.
            signal.signal(signal.SIGCHLD, callers_handler)
        receiver = ThreadPoolExecutor(1)  # One thread keeps the batches in order.
        tasks = ((step, receiver.submit(self._receive, step, stream)) for step in self.steps)
        # These threads decode any pictures among the model's inputs, and must keep up with the processes.
        threads = max(self.config.num_workers, self._decoders)
        try:
            yield from prefetch(lambda task: self._load(task[0], task[1].result()), tasks, threads)
        finally:
            receiver.shutdown(cancel_futures=True)
            # After an error the loader lies in a reference cycle, whose collection waits five seconds for each process.
            stream._shutdown_workers()

    def __iter__(self) -> Generator[Batch, None, None]:
        if self._decoders:
            ahead = self._loaded_with_decoders()
        elif self.config.num_workers:
            ahead = prefetch(lambda step: self._load(step, {}), self.steps, self.config.num_workers)
        else:
            ahead = (self._load(step, {}) for step in self.steps)
        with closing(ahead):
            for step in self.steps:
                with nullcontext() if step == self.steps.start else self.wait.waiting():
                    loaded = next(ahead)
                yield self._on_device(step, *loaded)
