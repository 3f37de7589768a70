"""Carrying a model to another image size."""

from pathlib import Path

import pytest
import torch
from helpers import cli, final_state, randomised, refusal, same_bits, train, warnings_of

from vca_gen import Pipeline, create_model, load_model
from vca_gen.models.layers import position_table

BLOCK = ["--model-options", "rope=true"]


def test_a_stretched_table_keeps_each_place_s_position():
    """At three times the size, the middle token of each 3 x 3 cell lies where the cell's one token did."""
    stretched = position_table((12, 6), 16, (4, 2)).view(12, 6, 16)
    assert torch.allclose(stretched[1::3, 1::3], position_table((4, 2), 16).view(4, 2, 16), atol=1e-6)
    assert torch.equal(position_table((4, 2), 16, (4, 2)), position_table((4, 2), 16))


@pytest.mark.parametrize("rope", [False, True])
def test_the_blocks_see_the_stretched_positions_and_the_trained_pool(rope):
    small = randomised(create_model("SiT-Nano/2", input_size=8, rope=rope))
    Pipeline.from_model(small).save_pretrained("small")
    large, seen = Pipeline.from_pretrained("small", image_size=192).model, []
    large.blocks[1].attn.register_forward_pre_hook(lambda _layer, inputs: seen.extend(inputs[2:]))
    large(torch.randn(1, 4, 24, 24), torch.ones(1), torch.zeros(1, dtype=torch.long))
    assert large.blocks[0].attn.pool == (2, 2) and len(seen) == rope
    for positions in seen:
        expected = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
        assert torch.allclose(positions.view(12, 12, 2)[1::3, 1::3].reshape(-1, 2), expected, atol=1e-6)


@pytest.mark.slow
def test_growing_starts_from_what_sampling_at_that_size_uses_and_resumes(data, capsys):
    source = train(data, "small", *BLOCK, "--max-steps", 2, "--time-shift", 1.5)
    grow = ["--init-from", source, "--image-size", 16, "--route", "--route-until", 2]
    still = Pipeline.from_pretrained(train(data, "still", *grow, "--lr", 1e-30, "--max-steps", 1))
    assert "reset: nothing" in capsys.readouterr().err and still.card.flow.time_shift == 3
    drawn = [
        each([0], num_steps=3, output_type="latent", seed=0).images
        for each in (still, Pipeline.from_pretrained(source, image_size=16))
    ]
    assert drawn[0].shape == (1, 3, 16, 16) and torch.allclose(*drawn, atol=1e-5)
    whole, parted = (
        train(data, Path("whole"), *grow, "--max-steps", 3),
        train(data, Path("parted"), *grow, "--max-steps", 1),
    )
    train(data, parted, *grow, "--max-steps", 2)
    cli("train", "--run-dir", parted, "--max-steps", 3)
    assert same_bits(final_state(parted), final_state(whole))
    for size, first, shift in ((32, (2, 2), 6), (16, (2, 2), 3), (8, None, 1.5)):
        card = load_model(train(data, f"{size}", "--init-from", whole, "--image-size", size, "--max-steps", 1)).card
        assert (card.model.stretched_from, card.flow.time_shift) == (first, shift)


@pytest.mark.parametrize(("flags", "first"), [(["--time-shift", 1], (2, 2)), (["--resize", "extend"], None)])
def test_the_user_s_own_choice_is_kept(data, sit_run, flags, first):
    card = load_model(train(data, "run", "--init-from", sit_run, "--image-size", 16, "--max-steps", 1, *flags)).card
    assert (card.model.stretched_from, card.flow.time_shift) == (first, 1)


def test_sampling_at_another_size_warns_or_says_why_it_cannot(data, dit_run, capsys):
    quick = ["--num-sampling-steps", 2, "--image-size"]
    assert "never seen 12 px" in warnings_of(capsys, "sample", dit_run, *quick, 12)
    assert "never seen" not in warnings_of(capsys, "sample", dit_run, *quick, 8)
    assert "multiple of 2" in refusal(capsys, "sample", dit_run, *quick, 11)
    assert "Drop --image-size" in refusal(capsys, "export", dit_run, "--out", "exported", "--image-size", 12)
    run = train(data, "run", "--attention", "gmm", "--max-steps", 1)
    assert "weights for each position" in refusal(capsys, "sample", run, *quick, 16)
