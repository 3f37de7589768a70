"""How a step is computed. None of this changes anything but rounding, so all of it may change on resuming."""

import logging
from typing import Any

import torch
from pydantic import PositiveInt

from vca_gen.models.backbone import empty_model
from vca_gen.models.config import ModelConfig
from vca_gen.models.cost import parameter_count
from vca_gen.runtime.precision import Precision, resolve_precision
from vca_gen.runtime.processes import Processes
from vca_gen.selfcheck.decide import Verdict, log_fallbacks, self_check
from vca_gen.selfcheck.machine import compiler_path
from vca_gen.selfcheck.paths import FastPath, FastPathConfig, Job
from vca_gen.training.distributed import all_reduce_milliseconds

log = logging.getLogger(__name__)


class SpeedConfig(FastPathConfig):
    """The settings of a step's precision, micro-batches, activation checkpointing and fast path."""

    precision: Precision = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU, or accelerate's --mixed_precision. fp16 scales the loss."""
    micro_batch_size: PositiveInt | None = None
    """The most images a process takes at a time. Gradients add up to the global batch."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""

    def on_path(self, path: FastPath) -> "SpeedConfig":
        return SpeedConfig.parse(self.part(SpeedConfig) | path.model_dump(exclude={"tiles"}))

    def on_device(self, device: torch.device, processes: int = 1) -> "SpeedConfig":
        """These settings resolved for the device without the self-check: each fast-path part left to `auto` is off."""
        return self.on_path(self.asked_path(device)).replace(precision=resolve_precision(self.precision, device))

    def job(self, model: ModelConfig, images: int, device: torch.device, processes: int = 1) -> Job:
        """The self-check's `Job` for a process that trains on `images` images a step."""
        batch = min(self.micro_batch_size or images, images)
        return Job(
            model=model, training=True, precision=resolve_precision(self.precision, device), batch=batch,
            accumulates=batch < images, activation_checkpointing=self.activation_checkpointing,
            shares_gradients=processes > 1,
        )  # fmt: skip


def choose_path(
    config: SpeedConfig, model: ModelConfig, global_batch: int, steps: int, processes: Processes, **parts: Any
) -> Verdict:
    """Chooses the fast path for all ranks, by the self-check if the run is long enough to repay it. `parts` are further
    fields of its `Job`."""
    device, share = processes.device, processes.share_of(global_batch)
    job = config.job(model, share.stop - share.start, device, processes.count).replace(**parts)
    is_long = processes.any(job.repays_checking(steps * (share.stop - share.start), device))[0]
    if is_long and config.leaves_a_choice():
        exchange = all_reduce_milliseconds(parameter_count(empty_model(model)), processes) * (device.type == "cuda")
        verdict = self_check(job, config, device, processes.gather, exchange)
        log_fallbacks(verdict)
        return verdict
    if device.type == "cuda" and config.leaves_a_choice():
        log.info(
            "This run is too short to repay the self-check. --compile, --backend triton and --cuda-graph need none."
        )
    speed = config.on_device(device, processes.count)
    return Verdict(FastPath.parse(speed.part(FastPathConfig)))


def path_record(path: FastPath, device: torch.device) -> dict[str, Any]:
    """The device type and fast path, as a checkpoint records them."""
    return {"device": device.type, "path": path.model_dump()}


def kept_path(record: dict[str, Any] | None, config: SpeedConfig, processes: Processes) -> Verdict | None:
    """The saved fast path, for a run that resumes from a CPU on a CPU, where another path would round differently.
    Flags that are not `auto` still apply.

    Returns None if either device is a GPU. There resuming is not bit-exact and the card may differ, so the self-check
    runs again. Its cached findings give the same card the same path.

    Args:
        record: The checkpoint's `path_record`. One from before there were any took the plain path on a CPU.
    """
    record = record or path_record(FastPath(), processes.device)
    if (record["device"], processes.device.type) != ("cpu", "cpu"):
        return None
    before, speed = FastPath.parse(record["path"]), config.on_device(processes.device, processes.count)
    verdict = Verdict(FastPath.parse(speed.part(FastPathConfig)))
    if config.backend == "auto":
        verdict.path = verdict.path.replace(tiles=before.tiles)
    if config.compile == "auto" and before.compile:
        if processes.any(compiler_path() is None)[0]:
            verdict.left_out["compilation"] = "this machine has no C++ compiler, so the run will round differently"
            log_fallbacks(verdict)
        else:
            verdict.path = verdict.path.replace(compile=True)
    return verdict
