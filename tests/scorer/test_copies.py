"""The search for copies, and the test of whether they are more than chance."""

import numpy as np
import pytest
import torch
from scenes import CPU, bursts, crops, discs, grainy, in_memory, scenes
from scipy.spatial.distance import cdist

from vca_gen.data.likeness.search import in_chunks, nearest_pictures
from vca_gen.data.likeness.store import ThumbnailStore
from vca_gen.evaluation.scorer.copies import CopyFinder
from vca_gen.evaluation.scorer.samples import Samples


def judged(training, images, labels=None, training_labels=None):
    pictures, shapes = in_memory(training, training_labels)
    zeros = torch.zeros(len(images), dtype=torch.long)
    samples = Samples(zeros, zeros, images, zeros if labels is None else labels, zeros, zeros.bool())
    return CopyFinder(pictures, ThumbnailStore(None, shapes), CPU).report(samples, has_its_labels=True)


def with_copies(fresh, training, count, levels=6):
    return torch.cat([grainy(training[torch.linspace(0, len(training) - 1, count).long()], levels), fresh[count:]])


@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_the_streamed_search_finds_what_brute_force_does(chunk):
    training = scenes(60, side=8)
    queries = grainy(training.repeat(18, 1, 1, 1), 12).flip(-1)
    found = nearest_pictures(queries, zip(training.split(chunk), torch.arange(60).split(chunk), strict=True), CPU)
    table = np.minimum(*(cdist(queries.flatten(1), view.flatten(1)) for view in (training, training.flip(-1))))
    assert found.places[:, 0].tolist() == table.argmin(1).tolist() == list(range(60)) * 18
    assert found.ratios[:, 0].numpy() == pytest.approx(np.sort(table)[:, 0] / np.sort(table)[:, 12], rel=1e-3)


def test_a_picture_that_only_shares_a_colour_is_no_copy():
    flat = torch.arange(0, 240, 60).repeat_interleave(5)[:, None, None, None].expand(-1, 3, 8, 8)
    assert nearest_pictures(grainy(flat, 9, seed=1), in_chunks(grainy(flat, 9)), CPU).share_of_copies == 0


SETS = {
    "plain": lambda seed: scenes(120, seed),
    "every picture twice": lambda seed: scenes(60, seed).repeat(2, 1, 1, 1),
    "fifty versions of some": lambda seed: torch.cat(
        [scenes(90, seed), grainy(scenes(2, seed + 50).repeat(50, 1, 1, 1), 1)]
    ),
    "pairs of shots": lambda seed: bursts(60, 2, seed),
    "bursts of four": lambda seed: bursts(30, 4, seed),
    "bursts among single shots": lambda seed: torch.cat([bursts(10, 6, seed), scenes(60, seed + 50)]),
    "exposures": lambda seed: torch.cat([(scenes(40, seed) * gain).byte() for gain in (0.9, 0.95, 1)]),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SETS)
def test_a_tenth_of_copies_is_called_out_and_new_scenes_are_not(kind, seed):
    training, fresh = SETS[kind](seed), scenes(200, seed + 100)
    assert not judged(training, fresh).is_copying_anywhere
    found = judged(training, with_copies(fresh, training[:120], 20)).whole
    assert found.is_copying and found.share == pytest.approx(0.1, abs=0.011)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [crops, discs])
def test_near_neighbours_raise_no_false_alarm_and_hide_no_copier(kind, seed):
    training, fresh = kind(300, seed), kind(256, seed + 100)
    found = judged(training, fresh).whole
    assert found.share > 0.05 and not found.is_copying
    assert judged(training, with_copies(fresh, training, 128, levels=1)).whole.is_copying


def test_copies_are_sought_in_the_whole_of_a_large_set():
    training = scenes(12_000, side=8)
    assert judged(training, with_copies(scenes(100, 1, side=8), training, 92)).whole.share == 0.92


def test_a_class_of_one_picture_that_is_copied_is_named():
    training, labels = scenes(401), (torch.arange(401) == 400).long()
    images = torch.cat([scenes(2000, 1), grainy(training[400:].repeat(8, 1, 1, 1), 5)])
    found = judged(training, images, (torch.arange(2008) >= 2000).long(), labels)
    assert not found.whole.is_copying and [each.is_copying for each in found.by_class.values()] == [False, True]
