"""A run's index.html, which shows all that is known of the run and needs no other file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from PIL import Image

from vca_gen.data.images import BrokenImage, open_image
from vca_gen.data.likeness.store import REFERENCE_FOLDER
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.evaluation.scorer.findings import findings
from vca_gen.runtime.errors import side_job
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.storage.files import write_text
from vca_gen.runtime.storage.outputs import is_own, require_own
from vca_gen.sampling.grid import draw_grid
from vca_gen.training.auto.rules import PREVIEW_PICTURES
from vca_gen.training.auto.summary import plan_in_words
from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.page import sections
from vca_gen.training.page.markup import Markup, document, element, gallery, picture, step_mark
from vca_gen.training.tracking import PLOT
from vca_gen.weights.native import checkpoints_in, step_of

PAGE = "index.html"
_MOST_PREVIEWS, _WIDEST_PREVIEW, _WIDEST_GRID = 11, 540, 1600
_SECONDS = 0.2


def _shrunk(image: Image.Image, width: int) -> Image.Image:
    image = image.copy()
    image.thumbnail((width, 4 * width))
    return image


def _real_sheet(run: Run) -> Path:
    return run.folder / REFERENCE_FOLDER / f"pictures-since-step-{run.plan.data.since_step}.png"


def _previews(run: Run) -> Iterator[Markup]:
    paths = [path for path in checkpoints_in(run.folder / "samples", "png") if step_of(path) <= run.schedule.step]
    if not paths:
        return
    places = dict.fromkeys([*evenly_spaced(len(paths) - 1, _MOST_PREVIEWS - 1), len(paths) - 1])
    sheets = [(paths[place], f"Step {step_of(paths[place]):,}") for place in places]
    if not _real_sheet(run).exists():
        with side_job("real pictures for the page"):
            save_picture(draw_grid(*run.drawer.real_pictures(PREVIEW_PICTURES)), _real_sheet(run))
    figures = []
    for path, title in [*sheets, (_real_sheet(run), "Training pictures")]:
        with suppress(BrokenImage):
            figures.append((_shrunk(open_image(path), _WIDEST_PREVIEW), title))
    yield element("h2", "Previews through time")
    yield gallery(figures, "sheet")


def _body(run: Run, verdict: Sequence[str], grid: Image.Image | None) -> Iterator[Markup]:
    schedule, latest, names = run.schedule, run.scorer.latest, run.plan.card.class_names
    yield element("h1", run.folder.resolve().name)
    state = "It has ended" if schedule.is_over else "It is"
    yield element(
        "p", f"{state} at step {schedule.step:,}. This page holds training pictures, so take care in sharing it."
    )
    if latest:
        yield element("h2", "Verdict" if verdict else "The latest score")
        yield from (element("p", line) for line in verdict or findings(latest[0], names))
        yield sections.figures(latest[0])
    if grid:
        yield picture(_shrunk(grid, _WIDEST_GRID), "Samples of the best model")
    yield element("h2", "Plan")
    is_open_ended = schedule.minutes and schedule.end == schedule.most and not schedule.is_over
    steps = schedule.last_step_within(schedule.seconds_left()) if is_open_ended else schedule.end
    yield from (element("p", line) for line in [*plan_in_words(run.plan, steps), *run.plan.notes])
    with suppress(BrokenImage):
        plot = open_image(run.folder / PLOT)
        yield element("h2", "Curves")
        yield picture(plot, "The losses and distances against the step")
    yield from _previews(run)
    if latest:
        report, (samples, shown) = latest
        yield element("h2", "Each class")
        yield sections.classes(report, names, samples.labels, shown, run.scorer.shown_pictures)
        yield element("h2", "Samples nearest to training pictures")
        yield sections.nearest(report, shown, run.scorer.shown_pictures)


def write_page(run: Run, verdict: Sequence[str] = (), grid: Image.Image | None = None) -> None:
    """On the first rank. A page that cannot be written costs nothing else."""
    with side_job("page"):
        require_own(run.folder / PAGE, "The run's", "page")
        title = f"{run.folder.resolve().name}, a run of vca-gen"
        write_text(run.folder / PAGE, document(title, run.schedule.step, _body(run, verdict, grid)))


class Page(Callback):
    """Writes the page at the start, and again with each plot."""

    title, files = "page", (PAGE,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.every = self.config.steps_between_looks

    def start(self, stack: ExitStack) -> None:
        if not (self.run.folder / PAGE).exists():
            self()

    def was_left_undone(self) -> bool:
        path = self.run.folder / PAGE
        return not path.exists() or (
            is_own(path, "page") and step_mark(self.schedule.step).encode() not in path.read_bytes()
        )

    def expected_seconds(self) -> float:
        return _SECONDS

    def __call__(self) -> None:
        if self.processes.is_main:
            write_page(self.run)
