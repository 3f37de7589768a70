import random

import numpy as np
import pytest

from vca_gen.commands.comparison.race import seconds_at_each, share_of_time, time_to_reach


def falling(speed):
    return [(seconds, 100 - speed * seconds) for seconds in (2, 4, 6, 8, 10)]


@pytest.mark.parametrize("seed", range(20))
def test_the_time_to_a_distance_inverts_the_curve(seed):
    draw = random.Random(seed)
    seconds, distances = (sorted(draw.uniform(1, 99) for _ in range(6)) for _ in range(2))
    target = draw.uniform(distances[0], distances[-1])
    found = time_to_reach(list(zip(seconds, distances[::-1], strict=True)), target)
    assert found == pytest.approx(np.interp(target, distances, seconds[::-1]))


@pytest.mark.parametrize(
    ("speeds", "said"),
    [
        ([2], "0.50"),
        ([2, 4], "0.38 ± 0.18"),
        ([8], "at most 0.20"),
        ([0.5], "not reached"),
        ([0.5, 2, 2], "not reached in 1 of 3 seeds"),
    ],
)
def test_a_recipe_that_falls_twice_as_fast_needs_half_the_time(speeds, said):
    assert share_of_time([(falling(speed), falling(1)) for speed in speeds]) == said


def test_a_baseline_is_not_charged_for_standing_still():
    stalled = [*falling(1), (20, 90), (40, 90)]
    assert share_of_time([(falling(2), stalled)]) == "0.50"


@pytest.mark.parametrize("baseline", [[(10, 90)], [(5, 80), (10, 90)]])
def test_no_share_is_given_of_a_time_that_is_itself_only_a_bound(baseline):
    assert share_of_time([(falling(2), baseline)]).startswith("unknown")


@pytest.mark.parametrize("every", [1, 2, 5, 10])
def test_compiling_is_left_out_of_a_run_s_time(every):
    steady = np.array([0.5] * 40 + [1.0] * 20)
    taken = steady.copy()
    taken[[0, 2, 20, 40]] += 300  # A start and its graph capture, a resume, and the end of routing.
    ends = range(every, 61, every)
    lines = [{"step": end, "images_per_second": 8 * every / taken[end - every : end].sum()} for end in ends]
    assert seconds_at_each(lines, 8, {0, 20, 40}) == pytest.approx(steady.cumsum()[every - 1 :: every])
