"""The end of a run that distils: the student's figures beside its source's, and both drawn from the same noise."""

import logging
from pathlib import Path

from PIL.Image import Image

from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.tables import Figure, Row, Table
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.grid import draw_grid
from vca_gen.training.monitors import Monitors
from vca_gen.training.planning.plan import Plan
from vca_gen.training.recipes.distillation import Distillation
from vca_gen.training.step import TrainStep

log = logging.getLogger(__name__)

CONVERSION, SIDE_BY_SIDE = "conversion.md", "teacher-and-student.png"
_PAIRS = 8


def report_conversion(plan: Plan, trainer: TrainStep, monitors: Monitors, processes: Processes, folder: Path) -> None:
    """Every rank takes part."""
    config, card, chunk = plan.config, plan.card, plan.config.images_at_a_time(processes.count)
    source = next(term.source for term in plan.loss.terms if isinstance(term, Distillation))
    models = {"teacher": source, "student": trainer.ema.current()}
    loss_title = "loss on the training set" if plan.held_out is None else "held-out loss"
    rows: list[Row] = []
    images: list[Image] = []
    for name, model in models.items():
        denoiser = Denoiser(model, trainer.precision, Speedups(backend=trainer.speedups.backend))
        figures = {
            loss_title: monitors.held_out_loss(denoiser, chunk),
            config.score_key: monitors.judged(monitors.samples(denoiser, chunk)).distance,
        }
        rows.append(
            {"model": name, "attention": model.config.attention} | {key: Figure(figures[key]) for key in figures}
        )
        if processes.is_main:
            drawn, captions = monitors.pictures(denoiser, chunk, config.cfg_scale if card.has_null_class else 1, _PAIRS)
            images += drawn
    ratios = {key: Figure(rows[1][key].value / rows[0][key].value) for key in figures}
    table = Table([*rows, {"model": "student over teacher", "attention": None} | ratios])
    if processes.is_main:
        captions = [f"{name}: {each}" for name in models for each in captions]
        save_picture(draw_grid(images, captions, _PAIRS), folder / SIDE_BY_SIDE)
        table.write(folder / CONVERSION)
        log.info("%s\nSee %s", table.as_text(), folder / SIDE_BY_SIDE)
