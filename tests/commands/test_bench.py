import json

import pytest
import torch
from helpers import cli

from vca_gen.runtime.timing import measure, milliseconds_by_turns


def test_peak_memory_counts_what_is_held_and_what_passes():
    def prepare():
        held = torch.ones(1000)
        return lambda: held.repeat(3)

    assert measure(prepare, torch.device("cpu"), 0.001)[1] == pytest.approx(4 * (1000 + 3000), abs=100)


def test_a_time_is_that_of_one_call(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("timeit.default_timer", lambda: clock[0])
    timing = measure(lambda: lambda: clock.insert(0, clock[0] + 0.004), torch.device("cpu"), 0.02)
    assert timing[0] == pytest.approx(4)


def test_a_ratio_taken_by_turns_survives_a_slow_start_and_a_machine_that_slows_down(monkeypatch):
    now, slowness = [0.0], iter([50] + [1] * 19 + [3] * 12)
    monkeypatch.setattr("timeit.default_timer", lambda: sum(now))
    works = [lambda cost=cost: now.append(cost * next(slowness)) for cost in (0.6, 1)]
    cheap, dear = milliseconds_by_turns(works, 11)
    assert cheap / dear == pytest.approx(0.6)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would compile every contender")
@pytest.mark.slow
def test_bench_times_every_contender(tmp_path, capsys):
    cases = ["--mixer", "2x64x64x2", "1x256x64x2", "--train", "Nano/8:2", "--sample", "Nano/8:2"]
    cli("bench", *cases, "--no-compile", "--seconds", 0.001, "--out", "bench.json")
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    for part in ("training step", "sampling step"):
        assert [row["contender"] for row in rows if row["part"] == part] == [
            "vca-plain",
            "softmax",
            "original",
            "diffusers",
        ]
    # The mixer at 64 tokens of width 64: two products of 64 x 64 x 64 an image, and twice as many again backward.
    assert [row["flops"] for row in rows if (row["case"], row["contender"]) == ("2x64x64x2", "softmax")] == [
        2**21,
        3 * 2**21,
    ]
    assert "Leaving out vca-fused" in capsys.readouterr().err and (tmp_path / "bench.png").exists()
