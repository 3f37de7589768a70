"""Measures what scoring costs: its share of a planned run, and how the search for copies grows with the set.

Run it as `python benchmarks/photographs/scorer_costs.py FOLDER CIFAR`, on an idle machine.
"""

import shutil
import time
from contextlib import ExitStack
from unittest import mock

import torch
from picture_sets import as_pictures, parser_for, real_pictures, written_set

import vca_gen
from vca_gen.data.likeness.search import nearest_pictures
from vca_gen.data.likeness.store import ThumbnailStore, fill
from vca_gen.runtime.timing import measure
from vca_gen.training.callbacks.page import Page
from vca_gen.training.callbacks.plot import LossPlot
from vca_gen.training.callbacks.score import OwnScore
from vca_gen.training.callbacks.verdict import Verdict
from vca_gen.training.planning import datasets

SCORING = [
    (datasets, "by_class_and_group"),
    (OwnScore, "start"),
    (OwnScore, "__call__"),
    (Verdict, "__call__"),
    (LossPlot, "__call__"),
    (Page, "__call__"),
]


def share_of_scoring(flags, kind, count):
    """Counts the choice of held-out pictures, the real pictures' features, the scores, the verdict and the page."""
    seconds, run = [], flags.folder / f"{kind}-{count}" / "planned"

    def timed(work):
        def call(*arguments):
            began = time.monotonic()
            result = work(*arguments)
            seconds.append(time.monotonic() - began)
            return result

        return call

    shutil.rmtree(run, ignore_errors=True)
    data, began = written_set(flags, kind, count), time.monotonic()
    with ExitStack() as stack:
        for owner, name in SCORING:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        vca_gen.train(data_path=data, run_dir=run, **({"max_steps": flags.max_steps} if flags.max_steps else {}))
    whole = time.monotonic() - began
    print(f"{kind}, {count:,}: scoring took {sum(seconds) / whole:.1%} of a run of {whole / 60:.3g} minutes")


def cost_of_the_search(flags, kind, count):
    """The milliseconds and the most bytes of one search of stored thumbnails."""
    images, labels, _ = real_pictures(flags.cifar, kind, max(flags.counts))
    (pictures, shapes), device = as_pictures(images[:count], labels[:count]), torch.device("cpu")
    store = ThumbnailStore(None, shapes)
    fill([(store, pictures)])
    return measure(lambda: lambda: nearest_pictures(images[-256:], store.chunks(pictures), device), device, 1)


def main(flags):
    for kind in flags.kinds:
        largest = max(flags.counts)
        small, large = (cost_of_the_search(flags, kind, count) for count in (largest // 10, largest))
        time_ratio, memory_ratio = (more / fewer for more, fewer in zip(large, small, strict=True))
        print(f"{kind}: tenfold sets take {time_ratio:.3g} times the time and {memory_ratio:.3g} times the memory")
        for count in flags.counts:
            share_of_scoring(flags, kind, count)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--max-steps", type=int, help="Ends each run sooner than its plan does.")
    parser.set_defaults(kinds=["cifar"], counts=[20_000])
    main(parser.parse_args())
