"""--walk, and the shape of a grid of few classes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, refusal
from PIL import Image, ImageSequence

from vca_gen.sampling.walks import along_the_loop

QUICK = ["--num-sampling-steps", 2, "--no-captions", "--gap", 0]


def test_every_frame_s_noise_is_standard_normal_and_the_loop_closes():
    noise = along_the_loop(torch.randn(3, 20_000, generator=torch.Generator().manual_seed(0)), 24)
    assert torch.allclose(noise.std(1), torch.ones(24), atol=0.02)
    steps = (noise.roll(1, 0) - noise).norm(dim=1)
    assert steps.max() < 1.05 * steps.min()


@pytest.mark.parametrize(("out", "sampler"), [("walk.gif", "dpmpp"), ("walk.webp", "sde")])
def test_a_walk_is_a_smooth_loop_that_only_its_model_replaces(sit_run, dit_run, capsys, out, sampler):
    for _ in range(2):
        cli("sample", sit_run, "--walk", 24, "--out", out, "--per-class", 2, "--sampler", sampler, *QUICK)
    with Image.open(out) as film:
        assert (film.info["loop"], film.size) == (0, (16, 8))
        frames = np.stack([np.asarray(frame.convert("RGB"), float) for frame in ImageSequence.Iterator(film)])
    next_ones, far_ones = (np.abs(frames - np.roll(frames, shift, 0)).mean((1, 2, 3)) for shift in (1, 12))
    assert len(frames) == 24 and next_ones.max() < far_ones.mean()
    assert "another model" in refusal(capsys, "sample", dit_run, "--walk", 4, "--out", out)


def test_a_walk_needs_a_film_s_ending(sit_run, capsys):
    assert ".gif or .webp" in refusal(capsys, "sample", sit_run, "--walk", 4, "--out", "a.png")
    cli("sample", sit_run, "--walk", 4, *QUICK)
    assert Path("walk.gif").exists()


@pytest.mark.parametrize(
    ("flags", "cells"), [([], (9, 2)), (["--class-labels", "cat", "dog", "--per-class", 8], (4, 4))]
)
def test_a_grid_of_few_classes_is_wide(sit_run, flags, cells):
    cli("sample", sit_run, *QUICK, *flags)
    assert Image.open("sample.png").size == (8 * cells[0], 8 * cells[1])
