"""The published baselines: their configs, their sizes, and the parts that JiT adds."""

import pytest
import torch
from helpers import cli, example_inputs, logged, nano, refusal, write_images

import vca_gen
from vca_gen import FlowConfig, FlowObjective, Pipeline
from vca_gen.commands.parsing import layers_of
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.models.building import empty_model
from vca_gen.models.config import ModelConfig, model_changes, shape_of
from vca_gen.models.cost import parameter_count
from vca_gen.training.config import TrainConfig

# Published millions of parameters. At patches of 32, JiT's two outer layers have three times 768 more values a token.
MILLIONS = {"dit-xl-2-512": 675, "sit-xl-2-512": 675, "repa-b-2": 130, "repa-l-2": 458, "repa-xl-2": 675}
MILLIONS |= {"lightningdit-xl-1": 675, "jit-b-16": 131, "jit-l-16": 459, "jit-h-16": 953}
for size, width, bottleneck in (("b", 768, 128), ("l", 1024, 128), ("h", 1280, 256)):
    MILLIONS[f"jit-{size}-32"] = MILLIONS[f"jit-{size}-16"] + 3 * 768 * (width + bottleneck) / 1e6
PROTOCOLS = {"repa": "repa-guided", "lightningdit": "lightningdit-guided"}


@pytest.mark.parametrize("name", MILLIONS)
def test_a_baseline_has_its_published_size(name):
    config = TrainConfig.resolve(layers_of({"config": name, "data_path": "images"}, TrainConfig))
    channels, stride = {"none": (3, 1), "ema": (4, 8), "REPA-E/vavae-hf": (32, 16)}[config.vae]
    shape = {"input_size": config.image_size // stride, "in_channels": channels, "attention": config.attention}
    model = empty_model(ModelConfig.parse(shape_of(config.model) | model_changes(config.model_options) | shape))
    # The papers count the position table at 256 tokens, or not at all.
    assert (parameter_count(model) - model.pos_embed.numel()) / 1e6 == pytest.approx(MILLIONS[name], abs=1)


@pytest.mark.parametrize(
    ("name", "attention"), [(name, ("vca", "softmax")[index % 2]) for index, name in enumerate(MILLIONS)]
)
@pytest.mark.slow
def test_a_baseline_trains_at_a_small_size_and_is_scored_by_its_protocol(name, attention, teacher, tmp_path):
    size = 64 if name.endswith("-32") else 32 if name.startswith("jit") else 8
    data, own = (
        write_images(tmp_path / "images", {"a": 2, "b": 2}),
        ["--align-teacher", teacher] * name.startswith("repa"),
    )
    small = ["--model-options", "depth=3", "width=32", "heads=2", "--vae", "none", "--image-size", size, *own]
    short = ["--global-batch-size", 4, "--max-steps", 2, "--sample-every", 0, "--attention", attention]
    cli("train", "--config", name, "--data-path", data, "--run-dir", "run", *small, *short)
    assert 0 < abs(logged(tmp_path / "run")[0][1]) < 1000
    protocol = f"fid/{PROTOCOLS.get(name.partition('-')[0], name)}"
    assert EvaluateConfig.resolve(layers_of({"config": protocol, "ckpt": "run"}, EvaluateConfig)).cfg_scale[0] > 1
    quick = {"vae": "none", "features": "pixels", "num_fid_samples": 2, "num_sampling_steps": 2}
    assert vca_gen.evaluate(config=protocol, ckpt="run", ref=data, **quick).metrics["fd_pixels"] > 0


@pytest.mark.parametrize("attention", ["vca", "softmax"])
def test_class_tokens_join_late_unrotated_and_leave_before_the_head(attention):
    model, seen = nano("SiT-Nano/2", attention=attention, rope=True, class_tokens=3, bottleneck=5, early_head=2), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _block, inputs: seen.append((inputs[0], inputs[3])))
    x, t, labels = example_inputs(model)
    output, hidden, early = model(x, t, labels, hidden=3, early=True)
    assert [stream.shape[1] for stream, _ in seen] == [16, 19, 19, 19] and not seen[1][1][:, :3].any()
    assert torch.equal(seen[1][0][:, :3], model.y_embedder(labels)[:, None] + model.class_positions)
    assert output.shape == early.shape == x.shape and hidden.shape[1] == 16
    tokens = model.x_embedder(torch.randn(9, 4, 8, 8)) - model.x_embedder.widen.bias
    assert torch.linalg.matrix_rank(tokens.flatten(0, 1), rtol=1e-4) == 5


@pytest.mark.parametrize("sampler", ["heun", "dpmpp", "sde"])
def test_a_scaled_noise_leads_to_the_gaussian_that_its_exact_velocity_describes(sampler):
    mean, deviation, scale = 0.7, 0.5, 2.0

    def velocity(x, t):
        variance = ((1 - t) * scale) ** 2 + (t * deviation) ** 2
        return mean + (t * deviation**2 - (1 - t) * scale**2) * (x - t * mean) / variance

    generator, flow = torch.Generator().manual_seed(0), FlowConfig(noise_scale=scale)
    drawn = vca_gen.solve(velocity, torch.randn(1, 1, 100, 200, generator=generator), sampler, 100, flow, generator)
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((mean, deviation), abs=0.025)
    assert FlowObjective(flow).batch(drawn, torch.zeros(1), generator).noise.std().item() == pytest.approx(2, abs=0.05)


def test_training_and_editing_follow_the_noise_scale(data, tmp_path):
    flags = ["--model", "SiT-Nano/4", "--vae", "none", "--image-size", 8, "--max-steps", 1, "--sample-every", 0]
    cli("train", "--data-path", data, "--run-dir", "run", *flags, "--noise-scale", 10, "--val-share", 0.3)
    # A fresh model gives zero, so its loss is the variance of data - noise.
    assert [logged(tmp_path / "run", key)[0][1] for key in ("loss", "val_loss")] == pytest.approx([100, 100], rel=0.1)
    pipeline, picture = Pipeline.from_pretrained("run"), data / "cat" / "000.png"
    how = {"cfg_scale": 1, "num_steps": 2, "output_type": "latent"}
    known = pipeline([0], image=picture, strength=0, **{"seed": 0} | how).images
    assert torch.allclose(pipeline([0], latents=pipeline.invert(picture, [0], 2), **how).images, known, atol=1e-3)
    assert torch.allclose(pipeline([0], image=picture, strength=1e-4, **{"seed": 0} | how).images, known, atol=0.01)


@pytest.mark.parametrize("part", [{"class_tokens": 2}, {"bottleneck": 4}, {"conditions": {"v": {"size": 1}}}])
def test_the_original_layout_refuses_parts_that_it_lacks(part, capsys):
    Pipeline.from_model(nano(attention="softmax", in_channels=3, **part)).save_pretrained("model")
    assert "cannot hold" in refusal(capsys, "export", "model", "--layout", "original", "--out", "model.pt")


def test_contrast_maps_leave_out_class_tokens(tmp_path):
    Pipeline.from_model(nano("SiT-Nano/2", in_channels=3, class_tokens=3)).save_pretrained("model")
    cli("inspect", "model", "--out", "maps.png", "--blocks", 2, "--noise-levels", 0.5, "--num-sampling-steps", 2)
    assert (tmp_path / "maps.png").exists()


def test_a_plugin_objective_s_own_noise_scale_attribute_is_left_alone():
    objective = FlowObjective()
    objective.noise_scale = 0.1
    assert objective.batch(torch.zeros(1, 1, 50, 50), torch.zeros(1)).noise.std().item() == pytest.approx(1, abs=0.1)


def test_blocks_are_left_to_make_the_plain_grid_s_positions():
    """Positions that are handed in are opaque to the compiler, and its code for the block is then slower."""
    model, given = nano(model_options={"rope": True}), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, inputs: given.append(inputs[3]))
    model(*example_inputs(model))
    assert given == [None] * len(model.blocks)
