"""The periodic score of a run's samples, and under --keep-best all that follows from it."""

from contextlib import ExitStack

from vca_gen.training.callbacks.base import Run
from vca_gen.training.callbacks.best import COPIES, IS_COPYING, keep_if_best, logged_scores, reason_to_stop
from vca_gen.training.callbacks.progress import Measurement


class PeriodicScore(Measurement):
    """Logs the samples' distance every --score-every steps. Under --keep-best it also keeps the best weights, and ends
    the run once they stop improving."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.title, self.every = self.config.score_key, self.config.score_every

    def check(self) -> None:
        run = self.run
        _ = run.drawer.autoencoder, run.scorer.extractor  # One that cannot be loaded must stop the run now.
        if self.config.score_ref:
            run.fingerprint["--score-ref"] = self.processes.on_main(run.scorer.load_reference)
        if self.schedule.step:
            self._stop_if_converged()

    def preparation_seconds(self) -> float:
        return self.run.scorer.seconds_to_load_own_pictures()

    def start(self, stack: ExitStack) -> None:
        # This takes seconds, which would otherwise be taken for part of every score.
        from diffusers import DPMSolverMultistepScheduler  # noqa: F401

        self.run.scorer.load_own_pictures()

    def expected_seconds(self) -> float:
        return self.run.scorer.seconds()

    def _stop_if_converged(self) -> None:
        run, config = self.run, self.config
        if config.keep_best and self.processes.on_main(lambda: reason_to_stop(logged_scores(run), config.patience)):
            self.schedule.stop()

    def __call__(self) -> None:
        run = self.run
        score = run.scorer.judged(run.scorer.samples(run.denoiser()))
        figures = {self.title: score.distance}
        if self.config.keep_best:
            figures |= {COPIES: score.copies, IS_COPYING: int(score.is_copying)}
            self.processes.on_main(lambda: keep_if_best(run, score))
        self.processes.on_main(lambda: self.add_to_the_log(figures))
        self._stop_if_converged()
