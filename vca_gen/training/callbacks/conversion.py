"""The end of a run that distils: the student's figures beside its source's, and both drawn from the same noise."""

import logging
from contextlib import ExitStack

from PIL.Image import Image

from vca_gen.evaluation.scorer.findings import with_error
from vca_gen.runtime.errors import side_job
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.tables import Figure, Row, Table
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.grid import draw_grid
from vca_gen.training.callbacks.base import ClosingReport
from vca_gen.training.callbacks.drawing import Way
from vca_gen.training.callbacks.held_out_loss import held_out_loss, held_out_seconds
from vca_gen.training.recipes.distillation import Distillation

log = logging.getLogger(__name__)

_SIDE_BY_SIDE, _PAIRS = "teacher-and-student.png", 8


def _ratio(student: Figure, teacher: Figure) -> Figure | None:
    """None where the teacher's figure cannot be told from zero."""
    return Figure(student.value / teacher.value) if teacher.value > (teacher.spread or 0) else None


class ConversionReport(ClosingReport):
    """Writes conversion.md and its picture. Every rank takes part."""

    title, files = "report of the conversion", ("conversion.md", _SIDE_BY_SIDE)

    def preparation_seconds(self) -> float:
        # Under --keep-best the periodic score has counted it.
        is_counted = self.config.keep_best or self.config.score_ref
        return 0.0 if is_counted else self.run.scorer.seconds_to_load_own_pictures(self.run.folder)

    def start(self, stack: ExitStack) -> None:
        super().start(stack)
        if not self.config.score_ref:
            with side_job(self.title):
                self.run.scorer.load_own_pictures(self.run.folder)

    def expected_seconds(self) -> float:
        run = self.run
        pairs = run.drawer.seconds(_PAIRS, run.drawer.preview_guidance)
        return 2 * (held_out_seconds(run) + run.scorer.seconds(Way()) + pairs)

    def _distance(self, denoiser: Denoiser) -> dict[str, Figure]:
        scorer = self.run.scorer
        if self.config.score_ref:
            return {self.config.reference_score_key: Figure(scorer.distance_to_the_reference(denoiser))}
        score = scorer.judged(scorer.samples(denoiser, Way()))
        return {self.config.own_score_key: Figure(score.distance, score.error)}

    def _notes(self) -> list[str]:
        if self.config.score_ref:
            return []
        own = self.run.scorer.own.yardsticks
        kind = "training pictures" if self.config.data_path else "samples of the teacher"
        real = f"other {kind} have {with_error(own.real_distance)} and " if own.real_distance else ""
        return [f"By that distance, {real}noise with their spectrum has {with_error(own.noise_distance)}."]

    def __call__(self) -> None:
        run, plan = self.run, self.run.plan
        source = next(term.source for term in plan.loss.terms if isinstance(term, Distillation))
        models = {"teacher": source, "student": run.trainer.ema.current()}
        loss_title = "loss on the training set" if plan.held_out is None else "held-out loss"
        rows: list[Row] = []
        images: list[Image] = []
        for name, model in models.items():
            denoiser = run.denoiser(model)
            figures = {loss_title: Figure(held_out_loss(run, denoiser))} | self._distance(denoiser)
            rows.append({"model": name, "attention": model.config.attention} | figures)
            if self.processes.is_main:
                drawn, captions = run.drawer.pictures(denoiser, Way(run.drawer.preview_guidance), _PAIRS)
                images += drawn
        if self.processes.is_main:
            ratios = {key: _ratio(rows[1][key], rows[0][key]) for key in figures}
            table = Table([*rows, {"model": "student over teacher", "attention": None} | ratios], self._notes())
            captions = [f"{name}: {each}" for name in models for each in captions]
            save_picture(draw_grid(images, captions, _PAIRS), run.folder / _SIDE_BY_SIDE)
            table.write(run.folder / self.files[0])
            log.info("%s\nSee %s", table.as_text(), run.folder / _SIDE_BY_SIDE)
