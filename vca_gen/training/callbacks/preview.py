"""The preview grids in a run's `samples` folder."""

from pathlib import Path

from vca_gen.runtime.pictures import save_picture
from vca_gen.sampling.grid import draw_grid
from vca_gen.training.auto.rules import PREVIEW_PICTURES
from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.callbacks.drawing import Way


class Preview(Callback):
    """Draws a grid every --sample-every steps, on the first rank."""

    title = "preview"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.every = self.config.sample_every

    @property
    def _path(self) -> Path:
        return self.run.folder / "samples" / f"{self.schedule.step:07d}.png"

    def was_left_undone(self) -> bool:
        return not self._path.exists()

    def expected_seconds(self) -> float:
        return self.run.drawer.seconds(PREVIEW_PICTURES, self.run.drawer.preview_guidance)

    def __call__(self) -> None:
        run = self.run
        if self.processes.is_main:
            grid = draw_grid(
                *run.drawer.pictures(run.denoiser(), Way(run.drawer.preview_guidance), PREVIEW_PICTURES), None
            )
            save_picture(grid, self._path, "preview")
            run.log.show(self.schedule.step, grid)
