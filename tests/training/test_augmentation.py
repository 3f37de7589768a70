"""Augmentation that the model is told of, and dropout."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, example_inputs, final_state, nano, relative_error, train
from PIL import Image
from safetensors.torch import load_file

from vca_gen import Pipeline
from vca_gen.models.dropout import KeyedDropout, draw_dropout_keys
from vca_gen.training.recipes.augmentation import draw_amounts, warped


def test_a_shift_moves_whole_pixels_and_no_amount_changes_nothing():
    pictures = torch.randn(3, 2, 16, 8)
    moved = warped(pictures, torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1.0, 0]]), (16, 8))
    assert torch.equal(moved[0], pictures[0])
    assert torch.allclose(moved[1, ..., :-1], pictures[1, ..., 1:], atol=1e-5)
    assert torch.allclose(moved[2, :, 2:], pictures[2, :, :-2], atol=1e-5)
    assert draw_amounts(["shift"], 2000, torch.Generator().manual_seed(0)).ne(0).float().mean(
        0
    ).tolist() == pytest.approx([0, 0.3, 0.3, 0], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "leaks"), [(["--augment", "flip", "shift", "zoom"], False), (["--flip"], True)])
def test_a_mirror_shows_in_the_samples_only_if_the_model_is_not_told(flags, leaks):
    Path("set").mkdir()
    Image.fromarray(np.tile(np.uint8([255, 255, 0, 0]), (4, 1))).save("set/left.png")
    shape = ["--image-size", 4, "--channels", 1, "--model-options", "depth=1", "--global-batch-size", 16]
    run = train("set", "run", *shape, *flags, "--lr", 5e-3, "--max-steps", 250, model="SiT-Nano/2")
    drawn = Pipeline.from_pretrained(run)([0] * 40, 1, num_steps=8, output_type="np", seed=0).images
    mirrored = (drawn[:, :, 2:].mean((1, 2, 3)) > drawn[:, :, :2].mean((1, 2, 3))).mean()
    assert mirrored > 0.2 if leaks else mirrored == 0
    cli("export", run, "--out", "export.safetensors")
    assert not any("augment" in name for name in load_file("export.safetensors"))


def test_dropout_has_its_share_and_masks_that_differ_by_key_token_and_layer():
    keys, ones = draw_dropout_keys(32, torch.Generator().manual_seed(0)), torch.ones(32, 50, 64)
    first, second = (KeyedDropout(0.25, 64, place)(ones, keys) for place in (0, 1))
    assert first.mean() == pytest.approx(1, abs=0.01) and first.eq(0).float().mean() == pytest.approx(0.25, abs=0.01)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert (one.eq(0) & other.eq(0)).float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_dropout_acts_only_in_training():
    plain, dropping = nano("SiT-Nano/2"), nano("SiT-Nano/2", model_options={"dropout": 0.5})
    inputs = example_inputs(plain)
    assert [block.has_dropout for block in dropping.blocks] == [False, True, True, False]
    assert not torch.allclose(dropping(*inputs), plain(*inputs)) and torch.equal(
        dropping.eval()(*inputs), plain(*inputs)
    )


@pytest.mark.parametrize("extra", [["--route"], ["--objective", "flow-map"]])
def test_neither_depends_on_how_the_batch_is_split(data, extra):
    flags = ["--augment", "flip", "shift", "zoom", "--model-options", "dropout=0.3", "--max-steps", 3, *extra]
    whole, split = (
        final_state(train(data, Path(name), *flags, *more, model="SiT-Nano/2"))["raw.blocks.1.mlp.fc1.weight"]
        for name, more in (("whole", []), ("split", ["--micro-batch-size", 4, "--activation-checkpointing"]))
    )
    assert relative_error(split, whole) < 1e-4
