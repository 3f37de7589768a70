"""The memory that training takes on a GPU, by counts, and the way to train that fits."""

import math
from typing import Any

import torch

from vca_gen.models.autoencoders.names import PIXELS, vae_source
from vca_gen.models.building import empty_model
from vca_gen.models.config import ModelConfig
from vca_gen.models.cost import parameter_count
from vca_gen.models.estimates import activation_bytes
from vca_gen.runtime.devices import memory_of
from vca_gen.runtime.errors import UserError
from vca_gen.training.config import RunConfig
from vca_gen.training.muon import hidden_matrices
from vca_gen.training.optimizers import freeze_all_but

# The driver's context and the allocator's gaps take the rest of a card.
_USABLE_SHARE, _CONTEXT_BYTES = 0.9, 2**29
# Stable Diffusion's VAE: its weights, and the peak of decoding for each of its latents' places. Its chunks shrink to
# what is free, so the room for one picture is enough.
_VAE_BYTES, _VAE_BYTES_A_LATENT = 335e6, 64 * 3072
# The weights of the network that scores the samples, or of alignment's teacher, with a batch of theirs.
_FEATURE_BYTES, _TEACHER_BYTES = 3e8, 7e8
# Under this many pictures at a time, a GPU idles more than recomputing the blocks would cost.
_FEWEST_AT_A_TIME = 8


class StepMemory:
    """The peak bytes of the tensors of a training step."""

    def __init__(self, config: RunConfig, model: ModelConfig, in_half: bool) -> None:
        network = empty_model(model)
        freeze_all_but(network, config.trainable)
        trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
        total, count = parameter_count(network), sum(each.numel() for each in trained.values())
        hidden = hidden_matrices(trained).values() if config.optimizer == "muon" else []
        of_muon = sum(each.numel() for each in hidden)
        self.model, self.in_half = model, in_half
        # The weights, each average, and AdamW's two moments or Muon's momentum and directions, all in fp32.
        self.lasting = 4 * total + 4 * count * len(config.decays()) + 8 * count
        # A frozen layer does not keep its input, and those are a third of the activations.
        self.share_kept = (2 + count / total) / 3
        self.gradients = 4 * count
        self.half_copies = 2 * total if in_half else 0
        # Muon works on all matrices of one shape at once, which are up to a third of them, and holds several copies.
        self.updating = 16 * of_muon // 3

    def peak(self, at_a_time: int, accumulates: bool, checkpointing: bool) -> int:
        kept = at_a_time * activation_bytes(self.model, self.in_half, checkpointing)
        if not checkpointing:
            kept = int(kept * self.share_kept) + self.half_copies
        # The gradients grow as the activations are freed, unless an earlier part of the batch has left them.
        backward = kept + self.gradients if accumulates or checkpointing else kept
        return self.lasting + max(backward, self.gradients + self.updating)


def _of_the_other_networks(config: RunConfig, model: ModelConfig) -> float:
    needed = _FEATURE_BYTES + _TEACHER_BYTES * bool(config.teacher_of(model))
    if config.distil:
        needed += 4 * parameter_count(empty_model(model))
    if vae_source(config.vae) != PIXELS:
        needed += _VAE_BYTES + _VAE_BYTES_A_LATENT * math.prod(model.input_size)
    return needed


def room_for_a_step(config: RunConfig, model: ModelConfig, device: torch.device) -> float:
    return _USABLE_SHARE * memory_of(device) - _CONTEXT_BYTES - _of_the_other_networks(config, model)


def settings_that_fit(config: RunConfig, model: ModelConfig, images: int, device: torch.device) -> dict[str, Any]:
    """The micro-batch and the checkpointing under which `images` a step fit the GPU. It raises if none do."""
    in_half = config.precision in ("bf16", "fp16") or (config.precision == "auto" and device.type == "cuda")
    memory, room = StepMemory(config, model, in_half), room_for_a_step(config, model, device)
    sizes = [images, *(2**power for power in reversed(range((images - 1).bit_length())))]
    for checkpointing in (False, True):
        for size in sizes:
            is_worthwhile = checkpointing or size >= min(images, _FEWEST_AT_A_TIME)
            if is_worthwhile and memory.peak(size, size < images, checkpointing) <= room:
                return {"micro_batch_size": size if size < images else None, "activation_checkpointing": checkpointing}
    needed = memory_of(device) + (memory.peak(1, True, True) - room) / _USABLE_SHARE
    mend = "Choose a smaller --model"
    if config.init_from:
        mend = "Train a part of it, as with --trainable '*.bias' 'y_embedder.*', or start from a smaller model"
    raise UserError(
        f"Training this {model.title} needs a GPU of about {math.ceil(needed / 2**30)} GiB even at one picture at a "
        f"time, for its weights, gradients, optimiser and average, and this one has {memory_of(device) / 2**30:.0f}. "
        f"{mend}."
    )
