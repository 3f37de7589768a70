"""sample never replaces another model's work, goes on after a kill, and redraws only what was erased."""

from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import cli, everything, refusal, train_arguments
from PIL import Image

from vca_gen import Pipeline
from vca_gen.commands.main import main
from vca_gen.sampling import topping_up
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.sampling.sample_folder import folder_names

QUICK = ["--num-sampling-steps", 2]


def test_a_second_model_s_grid_gets_another_name_or_is_refused(sit_run, dit_run, capsys):
    cli("sample", sit_run, *QUICK)
    first = Path("sample.png").read_bytes()
    for _ in range(2):
        cli("sample", dit_run, *QUICK)
    assert "Wrote sample-2.png" in capsys.readouterr().out
    assert "another model" in refusal(capsys, "sample", dit_run, *QUICK, "--out", "sample.png")
    assert Path("sample.png").read_bytes() == first and len(list(Path().glob("*.png"))) == 2
    for out in ("a.jpg", "a.webp") * 2:
        cli("sample", sit_run, *QUICK, "--out", out)


@pytest.mark.parametrize(("more", "batches"), [([], 3), (["--seed", 1], 6)])
def test_killed_class_folders_go_on_under_the_same_command_only(sit_run, more, batches):
    command = ["sample", sit_run, *QUICK, "--class-folders", "--per-class", 4, "--batch-size", 2, "--sample-dir"]
    images = ImageGenerator.images

    def stopping(generator, numbers):
        if numbers[0] == 6:
            raise KeyboardInterrupt
        return images(generator, numbers)

    with mock.patch.object(ImageGenerator, "images", stopping):
        assert main(list(map(str, [*command, "killed"]))) == 130
    with mock.patch.object(ImageGenerator, "images", autospec=True, side_effect=images) as drawn:
        cli(*command, "killed", *more)
    cli(*command, "whole", *more)
    assert drawn.call_count == batches
    assert sorted(everything("killed").values()) == sorted(everything("whole").values())


def test_each_class_gets_a_folder_that_every_system_can_make():
    names = ["metadata.jsonl", "CON", "nul.txt", "etc.", "Cat", "cat", "a:b", "x.work", "__MACOSX", "concert"]
    expected = [
        "metadata.jsonl-0",
        "_CON",
        "_nul.txt",
        "etc_",
        "Cat-4",
        "cat-5",
        "a_b",
        "x.work-7",
        "___MACOSX",
        "concert",
    ]
    assert folder_names(names) == expected


@pytest.mark.parametrize("erased", [np.s_[:, 4:], np.s_[2:5, 2:5], np.s_[:1], np.s_[:, ::7]])
def test_an_erased_part_is_redrawn_and_the_rest_is_kept(sit_run, erased):
    pixels = np.random.default_rng(0).integers(0, 200, (8, 8, 4), np.uint8)
    pixels[..., 3] = 255
    pixels[erased][..., 3] = 0
    drawn = np.asarray(
        Pipeline.from_pretrained(sit_run)("cat", num_steps=2, image=Image.fromarray(pixels), seed=0).images[0]
    )
    assert np.array_equal((drawn == pixels[..., :3]).all(2), pixels[..., 3] == 255)


def test_an_export_takes_no_guidance_of_zero(sit_run, capsys):
    assert "cfg_scale" in refusal(capsys, "export", sit_run, "--out", "shared", "--cfg-scale", 0)


@pytest.mark.parametrize(
    "command",
    [
        ["export", "--out", "shared", "--cfg-scale", 1e30],
        ["export", "--out", "shared", "--sampler", "sde", "--diffusion-norm", 1e20],
        ["sample", "--cfg-scale", 1e308],
        ["sample", "--class-labels", "9" * 5000],
    ],
)
def test_a_number_beyond_reach_is_refused_before_anything_is_written(sit_run, command, capsys):
    said = refusal(capsys, *command, "--ckpt", sit_run)
    assert ("limit" in said or "out of range" in said) and not list(Path().glob("s*"))


def test_a_run_without_one_finite_step_is_not_done(data, capsys):
    command = train_arguments(data, "run", "--max-steps", 2, "--cosine-weight", 1e30)
    assert "learned nothing" in refusal(capsys, *command)


def test_slow_samples_are_handed_on_before_their_whole_round_is_drawn(monkeypatch):
    monkeypatch.setattr(topping_up, "_SECONDS_AT_RISK", -1)
    drawn = []

    def draw(labels, _number):
        for label in labels:
            drawn.append(label)
            yield torch.full((1, 3, 2, 2), label)

    samples = topping_up.new_samples(
        Counter({0: 2, 1: 1}), draw, mock.Mock(are_new=lambda images: [True] * len(images))
    )
    assert next(samples)[0] == 0 and drawn == [0]
    assert [(label, int(image.max())) for label, image in samples] == [(0, 0), (1, 1)]
