"""Tries each speed-up in turn, on top of those already kept, and keeps what is right and faster."""

import gc
import logging
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vca_gen.runtime.selfcheck.findings import CachedFinding, findings_folder
from vca_gen.runtime.selfcheck.speedups import Finding, Job, SpeedupConfig, Speedups, Trial
from vca_gen.runtime.selfcheck.worker import Worker, run_in_this_process

log = logging.getLogger(__name__)
# CUDA's words for a GPU in exclusive-process mode that another process holds.
_GPU_TAKEN = "busy or unavailable"
Gather = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    """The `Gather` of a job with one process."""
    return [value]


@dataclass
class Selection:
    """The self-check's result: the speed-ups to take, why other parts were left out, and each trial's finding."""

    speedups: Speedups
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each part that `auto` did not take."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """Each trial's finding, by the trial's name."""

    def log(self) -> None:
        for part, reason in self.left_out.items():
            if not reason.endswith("GPU"):  # On a CPU, that a part needs a GPU is no news.
                log.warning("Going without %s: %s.", part, reason)
        if any(finding.problem and finding.lasting for finding in self.findings.values()):
            log.info("To check again, delete %s. vca-gen doctor prints a report.", findings_folder())


@dataclass
class _Check:
    """One self-check in progress, which runs trials and builds up `selection`."""

    job: Job
    device: torch.device
    worker: Worker
    gather: Gather
    afresh: bool
    selection: Selection
    gpu_is_exclusive: bool = False

    def find(self, name: str, scope: Any, base: Speedups, candidate: Speedups, job: Job | None = None) -> Finding:
        """Runs a trial or reads it from the cache, and returns the worst finding of all ranks. One rank does so for all
        that have the same GPU and shape."""
        trial = Trial(job or self.job, scope, base, candidate)
        cached = CachedFinding(trial, self.device)
        me = cached.key, uuid.uuid4().hex
        finding = None
        first_alike = next(rank for rank in self.gather(me) if rank[0] == cached.key)
        if me == first_alike:
            finding = None if self.afresh else cached.read()
            if finding is None and time.monotonic() > self.worker.deadline:
                finding = Finding(problem="the time limit left no room to try it", lasting=False)
            elif finding is None:
                log.info("Self-check: trying %s.", name)
                finding = self._run(trial, cached)
                if finding.lasting:
                    cached.write(finding)
        findings = [each for each in self.gather(finding) if each]
        worst = max(findings, key=lambda each: math.inf if each.problem else each.ms / each.base_ms)
        self.selection.findings[name] = worst
        return worst

    def _run(self, trial: Trial, cached: CachedFinding) -> Finding:
        if not self.gpu_is_exclusive:
            finding = self.worker.run(trial)
            if _GPU_TAKEN not in (finding.problem or ""):
                return finding
            log.info("This GPU takes one process at a time, so the trials run in the job's own.")
            self.gpu_is_exclusive = True
        # Cache a failure first: if the trial crashes or hangs this process, the next start goes without the part.
        cached.write(Finding(problem="an earlier start did not survive its trial", uncertain=True))
        finding = run_in_this_process(trial, self.device)
        return finding if finding.lasting else finding.replace(lasting=True, uncertain=True)

    def keep_best(self, part: str, scope: str, candidates: dict[str, Speedups], all_reduce_ms: float = 0) -> bool:
        ratios, reasons = {}, []
        for name, candidate in candidates.items():
            finding = self.find(name, scope, self.selection.speedups, candidate)
            if finding.problem:
                reasons.append(finding.problem)
            else:
                # DDP hides the all-reduce behind the backward pass, two thirds of a step. The graphs wait for it.
                base_ms = max(finding.base_ms, finding.base_ms / 3 + all_reduce_ms)
                ratios[name] = (finding.ms + all_reduce_ms) / base_ms
        best = min(ratios, key=ratios.__getitem__, default=None)
        if best is not None and ratios[best] < 1:
            self.selection.speedups = candidates[best]
            return True
        if best is not None:
            reasons.append(f"it is slower, at {ratios[best]:.2f} times the time")
        self.selection.left_out[part] = "; ".join(dict.fromkeys(reasons))
        return False

    def try_kernels(self) -> None:
        for kernel in self.job.kernels(self.device):
            part, speedups = f"the {kernel.name} kernel", self.selection.speedups
            obstacles = [each for each in self.gather(kernel.obstacle) if each]
            if obstacles:
                self.selection.left_out[part] = obstacles[0]
                continue
            ways = {
                f"{part} ({way})": speedups.replace(tiles=speedups.tiles | {kernel.name: way})
                for way in kernel.tile_choices
            }
            self.keep_best(part, "blocks", ways)

    def try_other_shapes(self, fallback: Speedups) -> None:
        """Checks the chosen speed-ups on each further shape, and gives them up for all if they are wrong on one."""
        selection = self.selection
        for name, job in self.job.at_other_shapes().items():
            if selection.speedups == fallback:
                return
            if problem := self.find(name, "blocks", fallback, selection.speedups, job).problem:
                selection.left_out[f"the step as {selection.speedups.describe()}"] = f"on {name}, {problem}"
                selection.speedups = fallback

    def run(self, config: SpeedupConfig, all_reduce_ms: float, graph_only: bool) -> None:
        selection = self.selection
        whole = (
            selection.speedups
        )  # The fallback: the last speed-ups that the flags asked for, or that passed a whole step.
        if config.compile == "auto" and not graph_only:
            self.keep_best("compilation", "blocks", {"compilation": selection.speedups.replace(compile=True)})
        # Try the graph before the kernels, since it removes the launch overhead that would count against them.
        if config.cuda_graph == "auto" and self.device.type != "cuda":
            selection.left_out["the CUDA graph"] = "it needs a GPU"
        elif config.cuda_graph == "auto" and self.job.at_other_shapes():
            selection.left_out["the CUDA graph"] = "each shape's would hold its own memory. --cuda-graph takes them"
        elif config.cuda_graph == "auto":
            graphed = {"the CUDA graph": selection.speedups.replace(cuda_graph=True)}
            if self.keep_best("the CUDA graph", "step", graphed, all_reduce_ms):
                whole = selection.speedups
        if config.backend == "auto" and not graph_only:
            self.try_kernels()
        if selection.speedups != whole:
            problem = self.find(
                "the whole step", "step", selection.speedups.replace(cuda_graph=False), selection.speedups
            ).problem
            if problem:
                selection.left_out[f"the whole step as {selection.speedups.describe()}"] = problem
                selection.speedups = whole
        self.try_other_shapes(config.asked_speedups(self.device))


def self_check(
    job: Job,
    config: SpeedupConfig,
    device: torch.device,
    gather: Gather = alone,
    all_reduce_ms: float = 0,
    afresh: bool = False,
    graph_only: bool = False,
    deadline: float = math.inf,
) -> Selection:
    """Settles all that `config` leaves to `auto`. Every rank must call it, and every rank gets the same selection.

    Args:
        job: The model and shape to try.
        config: What is already decided, and what is left to `auto`.
        device: This rank's device.
        gather: Gives every rank's value on every rank.
        all_reduce_ms: The time that sharing one step's gradients takes, the same on every rank.
        afresh: Pass over the cached findings, and replace them.
        graph_only: Leave compilation and the kernels untried, since those take most of the time.
        deadline: When the trials must be over, by `time.monotonic`. What is untried by then is left out.
    """
    # The worker needs all the GPU memory that this process has used and no longer does.
    gc.collect()
    torch.cuda.empty_cache()
    selection = Selection(config.asked_speedups(device))
    with Worker(device, deadline) as worker:
        _Check(job.as_tried(device), device, worker, gather, afresh, selection).run(config, all_reduce_ms, graph_only)
    return selection


def choose_speedups(
    job: Job,
    config: SpeedupConfig,
    device: torch.device,
    images: int,
    gather: Gather = alone,
    time_all_reduce: Callable[[], float] = lambda: 0.0,
    deadline: float = math.inf,
) -> Selection:
    """The speed-ups for a job that puts `images` images through the model in each process.

    A long job takes the whole self-check, a shorter one tries only the CUDA graph, and a short one follows its flags.
    """
    tries_all = config.leaves_a_choice() and any(gather(job.repays_checking(images, device)))
    tries_a_graph = config.cuda_graph == "auto" and any(gather(job.repays_a_graph(images, device)))
    if not (tries_all or tries_a_graph):
        return Selection(config.asked_speedups(device))
    selection = self_check(job, config, device, gather, time_all_reduce(), graph_only=not tries_all, deadline=deadline)
    selection.log()
    return selection
