"""The self-check as a report that a user can send in."""

import math
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, PositiveInt

from vca_gen import __version__
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.objective import PLAIN_NAMES, model_fields_of, objective_options
from vca_gen.inspection.named_model import NamedModelConfig
from vca_gen.models.config import ModelConfig, ModelName
from vca_gen.recipes.config import ObjectivePlan, RecipeConfig
from vca_gen.runtime.limits import BatchSize
from vca_gen.runtime.precision import default_device, why_no_gpu
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.settings import UserPath, as_items
from vca_gen.runtime.tables import markdown_table
from vca_gen.selfcheck.decide import Verdict, self_check
from vca_gen.selfcheck.machine import describe_machine
from vca_gen.selfcheck.paths import Job
from vca_gen.training.config import RunConfig
from vca_gen.training.plan import job_parts, objective_plan, plan_run


class DoctorConfig(NamedModelConfig, RunConfig):  # type: ignore[misc]
    """The settings of `vca-gen doctor`. They include all of a run's, so that it can try the same job as train."""

    model: ModelName | None = None  # type: ignore[assignment]
    """The model to try. By default S/2 on a GPU and Nano/2 on a CPU."""
    data_path: UserPath | None = None  # type: ignore[assignment]
    """The run's data, which gives the model's input and classes. Without it they come from the flags."""
    batch_size: BatchSize = 32
    """Images in a step, on one process. Where --global-batch-size is set and this is not, it is a process's share."""
    processes: PositiveInt = 1
    """The number of processes that the run will have."""
    jobs: Annotated[list[Literal["train", "sample"]], BeforeValidator(as_items)] = ["train", "sample"]
    """Either or both of train and sample."""

    def _planned(self, device: torch.device) -> tuple[RunConfig, ModelConfig, ObjectivePlan]:
        if self.data_path:
            settings = self.model_dump(exclude_unset=True, include=set(RunConfig.model_fields))
            plan = plan_run(settings, None, current_processes())
            return plan.config, plan.card.model, objective_plan(plan.config, plan.card)
        needs_a_flow = self.changed(FlowConfig) or self.time_sampling != "uniform" or self.cosine_weight
        usual = f"{'SiT' if needs_a_flow else 'DiT'}-{'S' if device.type == 'cuda' else 'Nano'}/2"
        model = self.named_model(self.model or usual)
        model = model.replace(early_head=self.early_head, **model_fields_of(self.objective))
        name = self.objective or PLAIN_NAMES[model.family]
        objective = ObjectivePlan(
            name=name, options=objective_options(name, self.objective_options),
            flow=FlowConfig.parse(self.part(FlowConfig)), recipes=RecipeConfig.parse(self.part(RecipeConfig)),
        )  # fmt: skip
        objective.build(model, 0)  # What train would refuse is refused here too.
        return self, model, objective

    def training_jobs(self, device: torch.device) -> list[Job]:
        """The training jobs to check: one for each batch size that the run's processes will have."""
        run, model, objective = self._planned(device)
        sizes = [self.batch_size]
        if "batch_size" not in self.model_fields_set and (
            self.data_path or "global_batch_size" in self.model_fields_set
        ):
            share = run.global_batch_size / self.processes
            sizes = sorted({max(1, math.floor(share)), math.ceil(share)})
        return [run.job(model, size, device, self.processes).replace(**job_parts(run, objective)) for size in sizes]


def _section(job: Job, verdict: Verdict) -> str:
    rows = [
        [name, "-", "-", "-", found.problem]
        if found.problem
        else [name, f"{found.base_ms:.3g}", f"{found.ms:.3g}", f"{found.error_share:.0%}", "right"]
        for name, found in verdict.findings.items()
    ]
    model, recipes = job.model, job.objective.recipes
    parts = [job.optimizer, *["routed"] * recipes.route, *["aligned"] * bool(recipes.teacher_of(model))]
    parts += ["on several processes"] * job.shares_gradients
    details = ", ".join([job.precision, *parts * job.training])
    lines = [
        f"## {'Training' if job.training else 'Sampling'} {model.description}: "
        f"{model.grid[0]} x {model.grid[1]} tokens, batch {job.batch}, {details}\n",
        markdown_table(["trial", "ms without", "ms with", "share of the allowed error", "finding"], rows) + "\n",
        *(f"Going without {part}: {reason}." for part, reason in verdict.left_out.items()),
        f"Verdict: {verdict.path.describe()}.",
    ]
    return "\n".join(lines)


def run_doctor(config: DoctorConfig) -> str:
    device = default_device()
    training = config.training_jobs(device)
    sampling = Job(model=training[0].model, training=False, precision=training[0].precision, batch=config.batch_size)
    facts = describe_machine(device) | ({} if device.type == "cuda" else {"GPU": why_no_gpu() or "none was found"})
    sections = [markdown_table(["vca-gen", __version__], list(facts.items()))]
    for job in (job for kind in config.jobs for job in (training if kind == "train" else [sampling])):
        sections.append(_section(job, self_check(job, config, device, afresh=True)))
    return "\n\n".join(sections)
