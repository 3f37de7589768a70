"""The U of convolutions around the transformer, and the plan's recipe for it."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import cli, example_inputs, final_state, logged, nano, refusal, same_bits, train
from scenes import scenes, write_set

import vca_gen
from vca_gen.models.stem import ResidualBlock
from vca_gen.training.muon import Muon, orthogonalised
from vca_gen.training.optimizers import OptimizationConfig

STEM = ["--model-options", "depth=3", "stem=4,8"]


def test_a_residual_block_follows_its_formula():
    block, features, condition = ResidualBlock(4, 6), torch.randn(2, 4, 5, 3), torch.randn(2, 6)
    shift, scale, gate = block.adaLN_modulation[1](F.silu(condition))[..., None, None].chunk(3, 1)
    normed = (features - features.mean(1, keepdim=True)) / (features.var(1, keepdim=True, correction=0) + 1e-6).sqrt()
    expected = features + gate * block.conv2(F.silu(block.conv1(normed * (1 + scale) + shift)))
    assert torch.allclose(block(features, condition), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "channels"), [("SiT-Nano/4", 3), ("DiT-Nano/8", 6)])
def test_it_starts_at_zero_and_every_parameter_then_learns(name, channels):
    shape = {"input_size": (8, 16), "in_channels": 3, "model_options": {"depth": 1, "stem": [4, 8]}}
    fresh, model = vca_gen.create_model(name, **shape), nano(name, **shape)
    assert torch.equal(fresh(*example_inputs(fresh)), torch.zeros(3, channels, 8, 16))
    gradients = []
    for model.activation_checkpointing in (False, True):
        trained = [each for each in model.parameters() if each.requires_grad]
        gradients.append(torch.autograd.grad(model(*example_inputs(model)).square().sum(), trained))
    assert all(torch.equal(*pair) and pair[0].any() for pair in zip(*gradients, strict=True))


def test_muon_takes_a_convolution_as_one_matrix():
    weight = torch.nn.Parameter(torch.zeros(4, 4, 3, 3))
    weight.grad = torch.randn_like(weight)
    with torch.no_grad():
        Muon({"encoder.levels.0.conv1.weight": weight}, OptimizationConfig(), torch.tensor(0.1)).step(
            torch.tensor(True), None
        )
    assert torch.allclose(weight.flatten(1), -orthogonalised(weight.grad.flatten(1)[None])[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--optimizer", "muon", "--augment", "flip", "shift", "--early-head", 1],
        ["--objective", "flow-map"],
        ["--route", "--route-until", 2, "--condition-images", "set"],
    ],
)
def test_it_resumes_exactly_grows_and_draws_other_sizes(flags):
    data = write_set("set", {"a": scenes(6), "b": scenes(6, 1)})
    parted = [train(data, Path("parted"), *STEM, *flags, "--max-steps", steps) for steps in (1, 3)][-1]
    assert same_bits(final_state(train(data, Path("whole"), *STEM, *flags, "--max-steps", 3)), final_state(parted))
    assert vca_gen.Pipeline.from_pretrained(parted)("a", num_steps=2, height=8, width=16, seed=0).images[0].size == (
        16,
        8,
    )
    conditions = flags[-2:] if "set" in flags else []
    grown = train(
        data, "grown", *STEM, "--init-from", parted, "--image-size", 16, "--max-steps", 1, "--lr", 1e-30, *conditions
    )
    ours, theirs = (vca_gen.load_model(run).state_dict() for run in (grown, parted))
    assert all(torch.allclose(ours[name], theirs[name]) for name in ours if name.startswith(("encoder", "decoder")))


@pytest.mark.slow
def test_onnx_runs_it_and_the_original_layout_refuses_it(capsys):
    model = nano("SiT-Nano/4", in_channels=3, attention="softmax", model_options={"depth": 1, "stem": [4, 8]})
    vca_gen.Pipeline.from_model(model).save_pretrained("ours.safetensors")
    cli("export", "ours.safetensors", "--layout", "onnx", "--out", "onnx")
    inputs = example_inputs(model)
    [theirs] = onnxruntime.InferenceSession("onnx/model.onnx").run(
        None, dict(zip("xty", map(np.asarray, inputs), strict=True))
    )
    assert np.allclose(theirs, model(*inputs).detach(), atol=1e-4) and theirs.std() > 0.01
    assert "a stem" in refusal(capsys, "export", "ours.safetensors", "--layout", "original", "--out", "model.pt")


def test_a_stem_that_does_not_fit_is_refused():
    with pytest.raises(vca_gen.UserError, match="4 or more"):
        vca_gen.create_model("SiT-Nano/2", model_options={"stem": [4, 8]})


def test_the_plan_gives_photographs_a_stem_and_says_that_it_shrinks_them(capsys):
    cli("train", "--data-path", write_set("set", {"a": scenes(3, side=100)}), "--dry-run")
    said = capsys.readouterr().out
    assert "vca attention and a stem" in said and "100 px and are shrunk to 32" in said


def test_a_linear_fall_moves_to_the_end_of_an_extended_run(data):
    flags = ["--lr-schedule", "linear", "--min-lr-ratio", 0, "--log-every", 1, "--max-steps"]
    run = [train(data, Path("run"), *flags, steps) for steps in (5, 10)][-1]
    expected = [1, 1, 1, 2 / 3, 1 / 3, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]
    assert [1000 * rate for _, rate in logged(run, "lr")] == pytest.approx(expected)


def test_the_early_head_of_a_stem_leaves_the_rest_to_learn_as_without_it():
    model = nano("SiT-Nano/4", in_channels=3, model_options={"stem": [8, 8], "depth": 1}, early_head=1)
    output, _, early = model(*example_inputs(model), early=True)
    early.square().sum().backward()
    trained = {name.partition(".")[0] for name, each in model.named_parameters() if each.grad is not None}
    assert early.shape == output.shape and trained == {"final_layer_xr"}
