"""The self-check as a report that a user can send in."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, PositiveInt

from vca_gen import __version__
from vca_gen.commands.named_model import NamedModelConfig
from vca_gen.diffusion.families import model_fields_of
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.config import ModelConfig, ModelName
from vca_gen.models.trials import ModelJob
from vca_gen.runtime.devices import default_device, why_no_gpu
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.selfcheck.decide import Selection, self_check
from vca_gen.runtime.selfcheck.findings import describe_machine
from vca_gen.runtime.settings.base import UserPath, as_items
from vca_gen.runtime.settings.limits import BatchSize
from vca_gen.runtime.tables import markdown_table
from vca_gen.sampling.denoiser import SamplingJob
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.planning.planner import plan_run
from vca_gen.training.trials import TrainingJob

_USUAL_BATCH = 32


class DoctorConfig(NamedModelConfig, RunConfig):  # type: ignore[misc]
    """The settings of `vca-gen doctor`. They include all of a run's, so that it can try the same job as train."""

    model: ModelName | None = None  # type: ignore[assignment]
    """The model to try. By default S/2 on a GPU and Nano/2 on a CPU."""
    data_path: UserPath | None = None  # type: ignore[assignment]
    """The run's data, which gives the model's input and classes. Without it they come from the flags."""
    global_batch_size: BatchSize | None = None  # type: ignore[assignment]
    """Images in a step, over all processes. With --data-path, by default the run's own."""
    batch_size: BatchSize | None = None
    """Images in a step, on one process. By default a process's share of the global batch, or 32 where there is none."""
    auto: bool | None = None
    """As for train."""
    processes: PositiveInt = 1
    """The number of processes that the run will have."""
    jobs: Annotated[list[Literal["train", "sample"]], BeforeValidator(as_items)] = ["train", "sample"]
    """Either or both of train and sample."""

    def _planned(self, device: torch.device) -> tuple[RunConfig, ModelConfig]:
        if self.data_path:
            plan = plan_run(self.as_layers().only(TrainConfig.model_fields), None, current_processes())
            return plan.config, plan.card.model
        needs_a_flow = self.off_default(FlowConfig) or self.time_sampling != "uniform" or self.cosine_weight
        usual = f"{'SiT' if needs_a_flow else 'DiT'}-{'S' if device.type == 'cuda' else 'Nano'}/2"
        model = self.named_model(self.model or usual).replace(
            early_head=self.early_head, **model_fields_of(self.objective)
        )
        self.require_a_flow_for_its_settings(model.name)
        self.loss_plan().build(model, 0)  # What train would refuse is refused here too.
        return self, model

    def training_jobs(self, device: torch.device) -> list[TrainingJob]:
        """The training jobs to check: one for each batch size that the run's processes will have."""
        run, model = self._planned(device)
        sizes = [self.batch_size or _USUAL_BATCH]
        if run.global_batch_size and not self.batch_size:
            share = run.global_batch_size / self.processes
            sizes = sorted({max(1, math.floor(share)), math.ceil(share)})
        return [TrainingJob.of_run(run, model, size, device, self.processes) for size in sizes]


def _section(job: ModelJob, selection: Selection) -> str:
    rows = []
    for name, found in selection.findings.items():
        if found.problem:
            rows.append([name, "-", "-", "-", found.problem])
        else:
            rows.append([name, f"{found.base_ms:.3g}", f"{found.ms:.3g}", f"{found.error_share:.0%}", "right"])
    model, details = job.model, [f"batch {job.batch}", job.precision]
    if isinstance(job, TrainingJob):
        recipes = job.loss.recipes
        traits = {
            "routed": recipes.route,
            "aligned": recipes.teacher_of(model),
            "on several processes": job.shares_gradients,
        }
        details += [job.optimizer, *(trait for trait, holds in traits.items() if holds)]
    lines = [
        f"## {'Training' if job.training else 'Sampling'} {model.description}: "
        f"{model.grid[0]} x {model.grid[1]} tokens, {', '.join(details)}\n",
        markdown_table(["trial", "ms without", "ms with", "share of the allowed error", "finding"], rows) + "\n",
        *(f"Going without {part}: {reason}." for part, reason in selection.left_out.items()),
        f"Chosen: {selection.speedups.describe()}.",
    ]
    return "\n".join(lines)


def run_doctor(config: DoctorConfig) -> str:
    device = default_device()
    training = config.training_jobs(device)
    sampling = SamplingJob(
        model=training[0].model, precision=training[0].precision, batch=config.batch_size or _USUAL_BATCH
    )
    jobs: dict[str, Sequence[ModelJob]] = {"train": training, "sample": [sampling]}
    facts = describe_machine(device)
    if device.type != "cuda":
        facts["GPU"] = why_no_gpu() or "none was found"
    sections = [markdown_table(["vca-gen", __version__], list(facts.items()))]
    sections += [
        _section(job, self_check(job, config, device, afresh=True)) for kind in config.jobs for job in jobs[kind]
    ]
    return "\n\n".join(sections)
