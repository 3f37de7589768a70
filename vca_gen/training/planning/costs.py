"""Times one piece of each kind of work that a run will do, on this machine as it is now."""

import math
from contextlib import suppress
from functools import partial

import psutil
import torch

from vca_gen.data.dataset import Dataset
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.evaluation.metrics.features import Extractor
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.estimates import activation_bytes, estimated_seconds
from vca_gen.models.network import build_network
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.timing import least_seconds
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.training.planning.plan import Plan, UnitCosts
from vca_gen.training.trials import TrainingJob

# Longer work is timed on fewer images or on a smaller crop, and scaled up.
_MOST_SECONDS_A_STEP, _LATENT_SIDE_ON_A_CPU, _PICTURES = 1.0, 8, 4
# The usual time of a piece of work over its quickest.
_USUAL_OVER_QUICKEST = 1.1
# A Fréchet distance's decompositions, for the cube of the number of features.
_SECONDS_A_CUBED_FEATURE = 1e-9
# The libraries that sampling and plots load later.
_LATER_BYTES = 150 * 2**20


def _of_the_network(plan: Plan, processes: Processes) -> tuple[float, float, int]:
    """The seconds of a step and of one image's forward pass, and the bytes that a process needs."""
    config, model, device = plan.config, plan.card.model, processes.device
    images = math.ceil(config.global_batch_size / processes.count)
    timed = math.ceil(images * min(1, _MOST_SECONDS_A_STEP / estimated_seconds(model, images, True, device).plain))
    job = TrainingJob.of_run(config, model, timed, device)
    work = job.step_to_time(Speedups(), timed, device)
    step = least_seconds(work) * images / timed
    if device.type == "cuda":
        memory = torch.cuda.max_memory_reserved(device)
    else:
        activations = activation_bytes(model) * min(images, config.micro_batch_size or images)
        memory = psutil.Process().memory_info().rss + activations + _LATER_BYTES
    del work
    with device:
        denoiser = Denoiser(build_network(model).to(device).eval(), job.precision)
    data, labels = job.synthetic_examples(job.batch, device)
    forward = least_seconds(partial(denoiser, data, torch.zeros(job.batch, device=device), labels)) / job.batch
    return step, forward, memory


def _of_the_vae(autoencoder: Autoencoder, plan: Plan, device: torch.device) -> tuple[float, float]:
    """The seconds to encode one picture, and to decode one."""
    sides = own = sides_of(plan.card.image_size)
    if device.type == "cpu":
        sides = min(own, (_LATENT_SIDE_ON_A_CPU * autoencoder.stride,) * 2, key=math.prod)
    count = 1 if device.type == "cpu" else _PICTURES
    images = torch.zeros(count, autoencoder.image_channels, *sides, dtype=torch.uint8, device=device)
    latents, scale = autoencoder.means(images), math.prod(own) / math.prod(sides) / count
    encode, decode = partial(autoencoder.moments, images), partial(autoencoder.decode, latents)
    return scale * least_seconds(encode), scale * least_seconds(decode)


def _of_reading(examples: Dataset) -> float:
    """The seconds to read and crop one picture's file."""
    examples = examples.by_shape[0]
    indices = list(evenly_spaced(len(examples), _PICTURES))
    with suppress(UserError):  # A broken picture is reported when its own turn comes.
        if examples.decodes_files(with_images=False):
            return least_seconds(partial(examples.read_batch, indices, [False] * len(indices))) / len(indices)
    return 0.0


def measure_costs(
    plan: Plan, processes: Processes, autoencoder: Autoencoder | None, extractor: Extractor | None
) -> UnitCosts:
    """`autoencoder` and `extractor` are None where the run has no use for them."""
    device = processes.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        step, forward, memory = _of_the_network(plan, processes)
    seconds = {"step": step, "forward": forward, "read": _of_reading(plan.examples)}
    if autoencoder:
        seconds["encode"], seconds["decode"] = _of_the_vae(autoencoder, plan, device)
    if extractor:
        images = torch.zeros(_PICTURES, 3, *sides_of(plan.card.image_size), dtype=torch.uint8)
        seconds["features"] = least_seconds(partial(extractor, images)) / _PICTURES
        seconds["distance"] = _SECONDS_A_CUBED_FEATURE * extractor(images[:1])["main"].shape[1] ** 3
    return UnitCosts(**{name: _USUAL_OVER_QUICKEST * each for name, each in seconds.items()}, memory=memory)
