"""A run's speed-ups: training as the self-check tries it, and those that a resumed run keeps."""

import functools
import logging
import time
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from vca_gen.diffusion.objective import Batch
from vca_gen.models.building import empty_model
from vca_gen.models.config import TRANSFORMER, ModelConfig
from vca_gen.models.cost import parameter_count
from vca_gen.models.network import build_network
from vca_gen.models.transformer import Backbone
from vca_gen.models.trials import TRIAL_STEPS, ModelJob, Results, TrialBlocks, judge, subsample
from vca_gen.runtime.devices import Precision, resolve_precision
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.selfcheck.decide import Selection, choose_speedups
from vca_gen.runtime.selfcheck.findings import compiler_path
from vca_gen.runtime.selfcheck.speedups import Finding, SpeedupConfig, Speedups
from vca_gen.runtime.timing import Work
from vca_gen.training.config import RunConfig
from vca_gen.training.distributed import all_reduce_milliseconds
from vca_gen.training.loss import Loss, random_route
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.recipes.alignment import Teacher
from vca_gen.training.recipes.augmentation import AMOUNTS, draw_amounts
from vca_gen.training.recipes.loss_plan import LossPlan
from vca_gen.training.step import SpeedConfig, TrainStep

log = logging.getLogger(__name__)

_POISONED_STEP = 5
_MOST_SHARE_FOR_THE_CHECK = 1 / 3


class TrainingJob(ModelJob):
    """The properties of a training job that decide its speed-ups."""

    training = True

    accumulates: bool = False
    activation_checkpointing: bool = False
    shares_gradients: bool = False
    loss: LossPlan = LossPlan()
    optimizer: str = "adamw"
    posthoc_ema: bool = False
    clips_gradients: bool = False
    decays_weights: bool = False
    trainable: list[str] = []

    @classmethod
    def of_run(
        cls, config: RunConfig, model: ModelConfig, images: int, device: torch.device, processes: int = 1
    ) -> Self:
        """The job of a process that trains on `images` images a step."""
        batch, loss = min(config.micro_batch_size or images, images), config.loss_plan()
        return cls(
            model=model,
            precision=resolve_precision(config.precision, device),
            batch=batch,
            accumulates=batch < images,
            activation_checkpointing=config.activation_checkpointing,
            shares_gradients=processes > 1,
            # The steps at which recipes end affect no trial, so they must not cause a miss in the cache of findings.
            loss=loss.replace(recipes=loss.recipes.replace(route_until=None, align_until=None)),
            optimizer=config.optimizer,
            posthoc_ema=config.posthoc_ema,
            clips_gradients=bool(config.max_grad_norm),
            decays_weights=bool(config.weight_decay),
            trainable=config.trainable,
        )

    def images_in(self, most: int, seconds: float, device: torch.device) -> int:
        """The images, of at most `most`, that it gets through in that time before anything is compiled."""
        return int(min(most, seconds * self.batch / self.seconds(device).graphed))

    def trainer(self, model: Backbone, speedups: Speedups, size: int) -> TrainStep:
        settings = OptimizationConfig(
            global_batch_size=size,
            warmup_steps=TRIAL_STEPS,
            optimizer=self.optimizer,
            posthoc_ema=self.posthoc_ema,
            max_grad_norm=1 if self.clips_gradients else None,
            trainable=self.trainable,
            weight_decay=0.01 if self.decays_weights else 0,
        )
        speed = SpeedConfig(
            precision=self.precision,
            micro_batch_size=self.batch,
            activation_checkpointing=self.activation_checkpointing,
        )
        ranks = Processes(model.device) if self.shares_gradients else None
        return TrainStep(model, self.loss.build(self.model, 0), settings, speed, speedups, ranks)

    def synthetic_batch(self, loss: Loss, size: int, device: torch.device) -> Batch:
        data, labels = self.synthetic_examples(size, device)
        extras = {
            name: each.to(device)
            for name, each in loss.draw(size, None, 0, self.model.input_size, loss.recipes.route).items()
        }
        if loss.recipes.augment:
            extras[AMOUNTS] = draw_amounts(loss.recipes.augment, size, None).to(device)
        if loss.wants_images(0):
            images = torch.randint(256, (size, 3, 64, 64), dtype=torch.uint8, device=device)
            extras |= loss.extras_from_images(images, 0)
        return Batch(data, torch.randn_like(data), loss.times(torch.rand(size)).to(device), labels, extras)

    def step_to_time(self, speedups: Speedups, size: int, device: torch.device) -> Work:
        """A step on `size` random examples. The weights keep PyTorch's defaults, since zeros run faster."""
        with device:
            model = build_network(self.model)
        trainer = self.trainer(model.to(device), speedups, size)
        return functools.partial(trainer, TRIAL_STEPS, self.synthetic_batch(trainer.loss, size, device))

    def allowed_drift(self) -> float:
        return 0.15  # Rounding alone gives about 0.01. A learning rate frozen at capture would give 0.4.

    def run_steps(self, model: Backbone, speedups: Speedups) -> tuple[Results, Work]:
        def matrices(of: Backbone) -> Tensor:
            # The gradient of a key's bias is pure rounding error, which Adam turns into steps of full size.
            return subsample(each for each in of.parameters() if each.ndim > 1 or self.trainable)

        size = 2 * self.batch if self.accumulates else self.batch
        trainer, before = self.trainer(model, speedups, size), matrices(model)
        trainer.scaler.loss_scale.clamp_(max=64)  # fp16 would spend these few steps on finding its scale.
        for step in range(TRIAL_STEPS):
            batch = self.synthetic_batch(trainer.loss, size, model.device)
            trainer(step, replace(batch, data=batch.data * torch.nan) if step == _POISONED_STEP else batch)
        results = {
            "the weights": matrices(model) - before,
            "the averaged weights": matrices(trainer.ema.current()) - before,
            "the losses": trainer.loss_totals[0].clone(),
            "the count of skipped steps": trainer.scaler.skipped.clone(),
        }
        # A routed run ends densely, which takes far more memory. That is the step which has to fit, and is timed.
        dense = replace(batch, extras={name: each for name, each in batch.extras.items() if name != "route"})
        return results, functools.partial(trainer, TRIAL_STEPS, dense)

    def _try_teacher(self, name: str, device: torch.device) -> Finding:
        """Checks the alignment teacher's features under compilation, since it is compiled whenever the model is."""
        teacher, images = Teacher(name), torch.randint(256, (self.batch, 3, 64, 64), dtype=torch.uint8, device=device)

        def features(precision: Precision, compiled: bool) -> Results:
            teacher.prepare(device, precision, compiled)
            return {"the teacher's features": teacher(images, self.model.grid)}

        exact, plain = features("fp32", False), features(self.precision, False)
        return judge(features(self.precision, True), plain, exact, self.precision)

    def try_blocks(self, base: Speedups, candidate: Speedups, device: torch.device) -> Finding:
        """Also tries a route's half grid and the teacher. The times are averaged over the dense and routed blocks."""
        model, recipes = self.model, self.loss.recipes
        finding = super().try_blocks(base, candidate, device)
        if not finding.problem and recipes.route and model.backbone == TRANSFORMER:
            blocks = TrialBlocks(self, device)
            half_grid = model.grid[0] // 2, model.grid[1] // 2
            blocks.keep_tokens(random_route(model.grid, self.batch, None).to(device), half_grid)
            routed = blocks.attempt(base, candidate)
            if routed.problem:
                return routed.replace(problem=f"{routed.problem} on a route's half grid")
            share = len(model.routed_blocks) / model.depth
            finding = Finding(
                base_ms=(1 - share) * finding.base_ms + share * routed.base_ms,
                ms=(1 - share) * finding.ms + share * routed.ms,
                error_share=max(finding.error_share, routed.error_share),
            )
        teacher = recipes.teacher_of(model)
        if teacher and not finding.problem and candidate.compile and not base.compile:
            found = self._try_teacher(teacher, device)
            return found if found.problem else finding
        return finding


def _kept_speedups(before: Speedups, config: SpeedupConfig, processes: Processes) -> Selection:
    """The speed-ups that a run had, for each part that the flags leave to `auto`."""
    selection = Selection(config.asked_speedups(processes.device))
    if config.backend == "auto":
        selection.speedups = selection.speedups.replace(tiles=before.tiles)
    if config.compile == "auto" and before.compile:
        if processes.any(compiler_path() is None)[0]:
            selection.left_out["compilation"] = "this machine has no C++ compiler, so the run will round differently"
            selection.log()
        else:
            selection.speedups = selection.speedups.replace(compile=True)
    return selection


def speedups_of_run(
    config: RunConfig,
    model: ModelConfig,
    steps: int,
    seconds: float,
    processes: Processes,
    recorded: dict[str, Any] | None,
) -> Selection:
    """The speed-ups of all ranks, for a run of at most that many steps and seconds.

    `recorded` is a resumed run's device and speed-ups.

    From a CPU to a CPU a run keeps them, since others would round differently. On a GPU resuming is not exact to the
    bit and the GPU may differ, so the self-check runs again. Its cached findings give the same GPU the same choice.
    """
    device, share = processes.device, processes.share_of(config.global_batch_size)
    if recorded and recorded["device"] == device.type == "cpu":
        return _kept_speedups(Speedups.parse(recorded["path"]), config, processes)
    job = TrainingJob.of_run(config, model, share.stop - share.start, device, processes.count)
    selection = choose_speedups(
        job,
        config,
        device,
        job.images_in(steps * (share.stop - share.start), seconds, device),
        processes.gather,
        lambda: all_reduce_milliseconds(parameter_count(empty_model(model)), processes),
        time.monotonic() + _MOST_SHARE_FOR_THE_CHECK * seconds,
    )
    if device.type == "cuda" and config.leaves_a_choice() and not selection.findings:
        log.info(
            "This run is too short to repay the self-check. --compile, --backend triton and --cuda-graph need none."
        )
    return selection
