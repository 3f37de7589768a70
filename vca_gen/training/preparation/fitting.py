"""Fits a model's new mixers to its source's before step 0, so that no run starts from a wrecked model.

The fit depends only on the seed and the data. So a run that is stopped during it simply fits again.
"""

import logging
from contextlib import closing
from typing import cast

import torch
from torch import nn

from vca_gen.diffusion.families import objective_for
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import derive_seed
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.training.batches import Batches
from vca_gen.training.loss import Loss, RecipeConfig
from vca_gen.training.muon import hidden_matrices
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.planning.plan import Plan
from vca_gen.training.recipes.distillation import MixerFit, changed_blocks, frozen_source
from vca_gen.training.step import TrainStep
from vca_gen.weights.card import LoadedWeights

log = logging.getLogger(__name__)

# Many small steps fit better than a few large ones.
_BATCH = 4
# However few its images, a step of the fit takes this share of a training step's time.
_LEAST_SHARE_OF_A_STEP = 0.3
# Embeddings and gains are near 1 in size, and need a high rate. The inherited matrices would be wrecked by it, so
# Muon takes those, at its rate over the root of the width.
_RATE, _MUON_RATE = 0.04, 0.2


@torch.no_grad()
def _start_near_the_source(mixer: nn.Module, old: nn.Module) -> None:
    """A depthwise term that the old mixer lacks starts at zero, where it would otherwise add noise."""
    if getattr(mixer, "local", None) is not None and getattr(old, "local", None) is None:
        for parameter in mixer.get_submodule("local").parameters():
            parameter.zero_()


def fitting_seconds(plan: Plan, processes: Processes) -> float:
    config = plan.config
    if plan.start is None or not changed_blocks(plan.card.model, plan.start.card.model):
        return 0.0
    batch = min(config.global_batch_size, _BATCH)
    is_cached = config.encode or plan.examples.autoencoder is None
    encoding = 0 if is_cached else batch * plan.costs.encode / processes.count
    return config.fit_steps * (
        plan.costs.step * max(_LEAST_SHARE_OF_A_STEP, batch / config.global_batch_size) + encoding
    )


def fit_mixers(model: Backbone, start: LoadedWeights, plan: Plan, processes: Processes) -> None:
    """Trains only those mixers of `model` that `start` does not have. The model is on its device already."""
    config, card, device = plan.config, plan.card, processes.device
    blocks = changed_blocks(card.model, start.card.model)
    if not (blocks and config.fit_steps and isinstance(model, Backbone)):
        return
    source = frozen_source(start, card, config.global_seed).to(device)
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    model.requires_grad_(False)
    for block in blocks:
        mixer = cast(nn.Module, model.blocks[block].attn)
        _start_near_the_source(mixer, cast(nn.Module, source.blocks[block].attn))
        for parameter in mixer.parameters():
            parameter.requires_grad_(trainable[parameter])
    fitted = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    settings = OptimizationConfig(
        global_batch_size=max(processes.count, min(config.global_batch_size, _BATCH)),
        global_seed=derive_seed(config.global_seed, "fit"),
        optimizer="muon" if hidden_matrices(fitted) else "adamw",
        lr=_RATE,
        muon_lr_ratio=_MUON_RATE / card.model.width**0.5 / _RATE,
        lr_schedule="cosine",
        decay_steps=config.fit_steps,
        betas=(0.9, 0.95),
        max_grad_norm=1,
    )
    objective = MixerFit(objective_for(card.model.family, card.flow, device), source, model, blocks)
    loss = Loss(objective, [], RecipeConfig(), card.model.replace(dropout=0))
    ranks = processes if processes.is_joined else None
    fitter = TrainStep(model, loss, settings, config, Speedups(backend="reference"), ranks)
    reading = config.replace(global_batch_size=settings.global_batch_size, global_seed=settings.global_seed, augment=[])
    log.info("Fitting the new mixers of %d block(s) to the source's, for %d steps.", len(blocks), config.fit_steps)
    with closing(iter(Batches(plan.examples, loss, reading, processes, range(config.fit_steps)))) as batches:
        for step, batch in enumerate(
            progress(batches, total=config.fit_steps, desc="fitting", disable=not processes.is_main)
        ):
            fitter(step, batch)
    for parameter, was_trainable in trainable.items():
        parameter.requires_grad_(was_trainable).grad = None
