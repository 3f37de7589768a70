"""The end of a run that distils: the student's figures beside its source's, and both drawn from the same noise."""

import logging
from contextlib import ExitStack

from PIL.Image import Image

from vca_gen.runtime.errors import side_job
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.tables import Figure, Row, Table
from vca_gen.sampling.grid import draw_grid
from vca_gen.training.callbacks.base import ClosingReport
from vca_gen.training.callbacks.held_out_loss import held_out_loss, held_out_seconds
from vca_gen.training.recipes.distillation import Distillation

log = logging.getLogger(__name__)

_SIDE_BY_SIDE, _PAIRS = "teacher-and-student.png", 8


class ConversionReport(ClosingReport):
    """Writes conversion.md and its picture. Every rank takes part."""

    title, files = "report of the conversion", ("conversion.md", _SIDE_BY_SIDE)

    def preparation_seconds(self) -> float:
        # Under --keep-best the periodic score has counted it.
        return 0.0 if self.config.keep_best else self.run.scorer.seconds_to_load_own_pictures()

    def start(self, stack: ExitStack) -> None:
        super().start(stack)
        with side_job(self.title):
            self.run.scorer.load_own_pictures()

    def expected_seconds(self) -> float:
        run = self.run
        return 2 * (
            held_out_seconds(run) + run.scorer.seconds() + run.drawer.seconds(_PAIRS, run.drawer.preview_guidance)
        )

    def __call__(self) -> None:
        run, plan = self.run, self.run.plan
        source = next(term.source for term in plan.loss.terms if isinstance(term, Distillation))
        models = {"teacher": source, "student": run.trainer.ema.current()}
        loss_title = "loss on the training set" if plan.held_out is None else "held-out loss"
        rows: list[Row] = []
        images: list[Image] = []
        for name, model in models.items():
            denoiser = run.denoiser(model)
            figures = {
                loss_title: Figure(held_out_loss(run, denoiser)),
                self.config.score_key: Figure(run.scorer.judged(run.scorer.samples(denoiser)).distance),
            }
            rows.append({"model": name, "attention": model.config.attention} | figures)
            if self.processes.is_main:
                drawn, captions = run.drawer.pictures(denoiser, run.drawer.preview_guidance, _PAIRS)
                images += drawn
        ratios = {key: Figure(rows[1][key].value / rows[0][key].value) for key in figures}
        table = Table([*rows, {"model": "student over teacher", "attention": None} | ratios])
        if self.processes.is_main:
            captions = [f"{name}: {each}" for name in models for each in captions]
            save_picture(draw_grid(images, captions, _PAIRS), run.folder / _SIDE_BY_SIDE)
            table.write(run.folder / self.files[0])
            log.info("%s\nSee %s", table.as_text(), run.folder / _SIDE_BY_SIDE)
