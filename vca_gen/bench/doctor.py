"""The self-check as a report that a user can send in."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from vca_gen import __version__
from vca_gen.inspection.named_model import NamedModelConfig
from vca_gen.models.config import ModelName
from vca_gen.runtime.limits import BatchSize
from vca_gen.runtime.precision import default_device, why_no_gpu
from vca_gen.runtime.settings import as_items
from vca_gen.runtime.tables import markdown_table
from vca_gen.selfcheck.decide import Verdict, self_check
from vca_gen.selfcheck.machine import describe_machine
from vca_gen.selfcheck.paths import Job
from vca_gen.training.speed import SpeedConfig


class DoctorConfig(SpeedConfig, NamedModelConfig):
    model: ModelName | None = None
    """The model to try. By default DiT-S/2 on a GPU and DiT-Nano/2 on a CPU."""
    batch_size: BatchSize = 32
    """Images in a step, on one GPU."""
    jobs: Annotated[list[Literal["train", "sample"]], BeforeValidator(as_items)] = ["train", "sample"]
    """Either or both of train and sample."""


def _section(job: Job, verdict: Verdict) -> str:
    rows = [
        [name, "-", "-", "-", found.problem]
        if found.problem
        else [name, f"{found.base_ms:.3g}", f"{found.ms:.3g}", f"{found.error_share:.0%}", "right"]
        for name, found in verdict.findings.items()
    ]
    model = job.model
    lines = [
        f"## {'Training' if job.training else 'Sampling'} {model.name} with {model.attention} attention: "
        f"{model.grid[0]} x {model.grid[1]} tokens, batch {job.batch}, {job.precision}\n",
        markdown_table(["trial", "ms without", "ms with", "share of the allowed error", "finding"], rows) + "\n",
        *(f"Going without {part}: {reason}." for part, reason in verdict.left_out.items()),
        f"Verdict: {verdict.path.describe()}.",
    ]
    return "\n".join(lines)


def run_doctor(config: DoctorConfig) -> str:
    device = default_device()
    model = config.named_model(config.model or ("DiT-S/2" if device.type == "cuda" else "DiT-Nano/2"))
    facts = describe_machine(device) | ({} if device.type == "cuda" else {"GPU": why_no_gpu() or "none was found"})
    sections = [markdown_table(["vca-gen", __version__], list(facts.items()))]
    for kind in config.jobs:
        job = config.job(model, config.batch_size, device)
        if kind == "sample":
            job = Job(model=model, training=False, precision=job.precision, batch=config.batch_size)
        sections.append(_section(job, self_check(job, config, device, afresh=True)))
    if device.type != "cuda":
        sections.append("On a CPU, auto leaves all of this off. Pass --compile where the verdict says compiled.")
    return "\n\n".join(sections)
