"""Tries a path on the whole model: a few real steps, which must come out as they do without the graph."""

import gc
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vca_gen.bench.contenders import synthetic_batch, synthetic_batch_for
from vca_gen.bench.timing import Work, interleaved_times
from vca_gen.generation.generator import Denoiser
from vca_gen.models.backbone import Backbone
from vca_gen.models.network import build_network
from vca_gen.selfcheck.paths import FastPath, Finding, Job, Trial
from vca_gen.training.optimization import OptimizationConfig
from vca_gen.training.speed import SpeedConfig
from vca_gen.training.step import TrainStep
from vca_gen.trials.measures import ROUNDING, relative_error

_STEPS, _POISONED_STEP = 8, 5
# Rounding alone gives about 0.01. A learning rate frozen at capture would give 0.4.
_ALLOWED_DRIFT = 0.15
# The memory to decode 32 previews at 256 px. It must be left free, since nothing can borrow a CUDA graph's memory.
_SPARE_BYTES = 6 * 2**30


class _Outcome(NamedTuple):
    """One path's results after a few steps, its time a step, and the bytes by which spare GPU memory falls short."""

    results: dict[str, Tensor]
    milliseconds: float
    lacking_bytes: int


def _some_of(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten()[:: tensor.numel() // 4096 + 1].float() for tensor in tensors])


def _some_matrices(model: Backbone) -> Tensor:
    """A flat subsample of the model's weight matrices. Vectors are left out: the gradient of a key's bias is pure
    rounding error, which Adam turns into steps of full size."""
    return _some_of(each for each in model.parameters() if each.ndim > 1)


def _train(job: Job, path: FastPath, model: Backbone, device: torch.device) -> tuple[dict[str, Tensor], Work]:
    size = job.batch * (2 if job.accumulates else 1)
    speed = SpeedConfig(
        precision=job.precision, micro_batch_size=job.batch, activation_checkpointing=job.activation_checkpointing
    )
    objective = job.objective.build(job.model, 0)
    recipe = OptimizationConfig(
        global_batch_size=size, warmup_steps=_STEPS, optimizer=job.optimizer, posthoc_ema=job.posthoc_ema
    )
    recipe = recipe.replace(max_grad_norm=1 if job.clips_gradients else None, weight_decay=0.01 * job.decays_weights)
    trainer = TrainStep(model, objective, recipe, speed.on_path(path), None, path.tiles, job.shares_gradients)
    trainer.guard.loss_scale.clamp_(max=64)  # fp16 would spend these few steps on finding its scale.
    before = _some_matrices(model)
    for step in range(_STEPS):
        batch = synthetic_batch_for(objective, job.model, size, device)()
        trainer(step, replace(batch, data=batch.data * torch.nan) if step == _POISONED_STEP else batch)
    results = {
        "the weights": _some_matrices(model) - before,
        "the averaged weights": _some_matrices(trainer.ema.current()) - before,
        "the losses": trainer.loss_totals[0].clone(),
        "the count of skipped steps": trainer.guard.skipped.clone(),
    }
    if job.objective.recipes.route:
        # A routed run ends densely, which takes far more memory. That is the path which has to fit, and is timed.
        batch = replace(batch, extras={name: each for name, each in batch.extras.items() if name != "route"})
    return results, lambda: trainer(_STEPS, batch)


def _sample(job: Job, path: FastPath, model: Backbone, device: torch.device) -> tuple[dict[str, Tensor], Work]:
    denoiser = Denoiser.on_path(model.eval(), job.precision, path)
    batches = [synthetic_batch(job.model, job.batch, device)[1] for _ in range(_STEPS)]
    outputs = [denoiser(x, t.float(), labels) for x, _, t, labels in batches]
    x, _, t, labels = batches[0]
    return {"the outputs": _some_of(outputs)}, lambda: denoiser(x, t.float(), labels)


def _outcome(job: Job, path: FastPath, device: torch.device) -> _Outcome:
    """Runs and times the job on one path, with a fresh model. Paths run one after the other, since two copies of the
    job may not fit on the GPU."""
    gc.collect()
    torch.manual_seed(0)
    with device:
        model = build_network(job.model)
    results, work = (_train if job.training else _sample)(job, path, model.to(device), device)
    (milliseconds,) = interleaved_times([work], device)
    lacking = 0
    if path.cuda_graph and device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        lacking = min(_SPARE_BYTES, total // 4) - free
    return _Outcome(results, milliseconds, lacking)


def try_step(trial: Trial, device: torch.device) -> Finding:
    job = trial.job
    base = _outcome(job, trial.base, device)
    found = base if trial.candidate == trial.base else _outcome(job, trial.candidate, device)
    allowed = _ALLOWED_DRIFT if job.training else ROUNDING[job.precision]
    errors = {name: relative_error(found.results[name], expected) for name, expected in base.results.items()}
    for name, error in errors.items():
        if error > allowed:
            return Finding(problem=f"after {_STEPS} steps it has {name} wrong by {error:.2g}", uncertain=True)
    if found.lacking_bytes > 0:
        problem = f"it leaves {found.lacking_bytes / 2**30:.1f} GiB too little for the VAE and the monitors"
        return Finding(problem=problem, lasting=False)
    return Finding(base_ms=base.milliseconds, ms=found.milliseconds, error_share=max(errors.values()) / allowed)
