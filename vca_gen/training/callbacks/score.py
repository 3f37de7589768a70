"""The periodic scores of a run's samples: against --score-ref, and under --keep-best against its own pictures."""

from contextlib import ExitStack

from vca_gen.evaluation.metrics.fidelity import Estimate
from vca_gen.evaluation.scorer.findings import with_error
from vca_gen.evaluation.scorer.scorer import Score
from vca_gen.training.callbacks.base import Run
from vca_gen.training.callbacks.best import BestWeights, logged_scores, reason_to_stop
from vca_gen.training.callbacks.drawing import Way
from vca_gen.training.callbacks.progress import Measurement
from vca_gen.training.tracking import COPIES, ERROR, IS_COPYING, OF_NOISE, OF_REAL


class _PeriodicScore(Measurement):
    """Draws and scores samples every --score-every steps."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.every = self.config.score_every

    def check(self) -> None:
        _ = self.run.drawer.autoencoder, self.run.scorer.extractor  # One that cannot be loaded must stop the run now.

    def start(self, stack: ExitStack) -> None:
        # This takes seconds, which would otherwise be taken for part of every score.
        from diffusers import DPMSolverMultistepScheduler  # noqa: F401


class ReferenceScore(_PeriodicScore):
    """Logs the Fréchet distance to --score-ref."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.title = self.config.reference_score_key

    def check(self) -> None:
        super().check()
        self.run.fingerprint["--score-ref"] = self.processes.on_main(self.run.scorer.load_reference)

    def expected_seconds(self) -> float:
        return self.run.scorer.seconds(Way(as_the_papers=True))

    def __call__(self) -> None:
        distance = self.run.scorer.distance_to_the_reference(self.run.denoiser())
        self.add_to_the_log({self.title: distance}, f"{self.title} {distance:.5g}")


class OwnScore(_PeriodicScore):
    """Logs what the scorer finds, keeps the best weights, and ends the run once they stop improving."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.title, self._best = self.config.own_score_key, BestWeights(run)

    def check(self) -> None:
        super().check()
        if self.schedule.step:
            self._stop_if_converged()

    def preparation_seconds(self) -> float:
        return self.run.scorer.seconds_to_load_own_pictures(self.run.folder)

    def start(self, stack: ExitStack) -> None:
        super().start(stack)
        self.run.scorer.load_own_pictures(self.run.folder)

    def expected_seconds(self) -> float:
        return self.run.scorer.seconds(Way())

    def _stop_if_converged(self) -> None:
        if self.processes.on_main(lambda: reason_to_stop(logged_scores(self.run), self.config.patience)):
            self.schedule.stop()

    def _log(self, score: Score, is_best: bool) -> None:
        own = self.run.scorer.own.yardsticks
        figures = {self.title: score.distance, ERROR: score.error, OF_NOISE: own.noise_distance.value}
        beside = f"noise {own.noise_distance.value:.3g}"
        if own.real_distance:
            figures[OF_REAL] = own.real_distance.value
            beside = f"real pictures {own.real_distance.value:.2g}, {beside}"
        words = f"distance {with_error(Estimate(score.distance, score.error))} ({beside}), {score.copies:.1%} copies"
        if score.is_copying:
            words += ", which is more than chance"
        figures |= {COPIES: score.copies, IS_COPYING: int(score.is_copying)}
        self.add_to_the_log(figures, f"{words}. The best so far." if is_best else f"{words}.")

    def __call__(self) -> None:
        score, is_best = self._best.score_and_keep()
        self.processes.on_main(lambda: self._log(score, is_best))
        self._stop_if_converged()
