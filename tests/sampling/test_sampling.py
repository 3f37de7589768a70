import numpy as np
import pytest
import torch
from helpers import (
    cli,
    nano,
    refusal,
    train,
    write_images,
)
from PIL import Image

from vca_gen import Pipeline, Settings, UserError, register_guidance
from vca_gen.diffusion.guidance import GUIDANCE
from vca_gen.models.transformer import Backbone


@pytest.fixture(scope="module")
def pipelines(sit_run, dit_run):
    return {"SiT": Pipeline.from_pretrained(sit_run), "DiT": Pipeline.from_pretrained(dit_run)}


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "euler", "heun", "sde", "sde_heun"])
def test_an_image_depends_on_the_seed_and_its_number_and_not_on_its_batch(pipelines, sampler):
    def draw(labels, **options):
        pipeline = pipelines["DiT" if sampler.startswith("dd") else "SiT"]
        return np.stack(pipeline(labels, sampler=sampler, num_steps=4, **{"seed": 0} | options).images).astype(int)

    whole = draw([0, 1, 2, 1, 1])
    assert np.abs(draw([2, 1, 2, 1], batch_size=3)[1:] - whole[1:4]).max() <= 1
    assert np.abs(whole[3] - whole[4]).max() > 10 < np.abs(draw([0], seed=1)[0] - whole[0]).max()


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"cfg_scale": 1}, [3] * 4),
        ({"cfg_scale": 2}, [6] * 4),
        ({"cfg_scale": 2, "guidance_interval": (0.4, 0.8)}, [3, 6, 6, 3]),
        ({"cfg_scale": 1, "sampler": "sde"}, [3] * 4),
    ],
)
def test_one_network_call_an_evaluation_and_no_idle_unconditional_half(pipelines, options, sizes):
    seen = []
    with pipelines["SiT"].model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]))):
        result = pipelines["SiT"]([0, 1, 2], num_steps=4, **{"seed": 0, "sampler": "euler"} | options)
    assert seen == sizes and result.network_calls == 4


@pytest.mark.slow
def test_samples_take_their_class_s_colour(data, tmp_path):
    run = train(data, tmp_path / "run", "--max-steps", 200, "--lr", 3e-3, "--attention", "softmax")
    names = ["cat", "dog", "red panda"]
    real = np.array([np.mean([Image.open(path) for path in (data / name).iterdir()], (0, 1, 2)) for name in names])
    drawn = np.mean(Pipeline.from_pretrained(run)(names, 2, sampler="dopri5", seed=0).images, (1, 2))
    assert np.linalg.norm(drawn[:, None] - real, axis=2).argmin(1).tolist() == [0, 1, 2]


def test_a_grid_and_single_files_keep_awkward_names_as_text(tmp_path):
    names = ["$x^2$ {0} %s", "no", "猫:*?", "long " * 40 + "name"]
    run = train(write_images(tmp_path / "set", dict.fromkeys(names, 1)), tmp_path / "$r$n_^", "--max-steps", 1)
    cli("sample", "--ckpt", run, "--class-labels", *names, "--num-sampling-steps", 2, "--sample-dir", "singles")
    files = sorted(path.name for path in (tmp_path / "singles").glob("*.png"))
    assert files[:3] == ["000000-$x^2$ {0} %s.png", "000001-no.png", "000002-猫___.png"] and len(files) == 4
    grid, first = np.asarray(Image.open("sample.png")), np.asarray(Image.open(tmp_path / "singles" / files[0]))
    assert np.array_equal(grid[4:92:11, 4:92:11], first)


def test_the_original_samplers_command_lines(sit_run, dit_run, capsys):
    shared = ["--image-size", 8, "--num-classes", 3, "--cfg-scale", 4.0, "--num-sampling-steps", 3, "--seed", 0]
    cli("sample", "--model", "DiT-Nano/2", "--ckpt", dit_run, *shared)
    solver = ["--diffusion-form", "SBDM", "--diffusion-norm", 1.0, "--last-step", "Tweedie", "--last-step-size", 0.04]
    cli("sample", "--ckpt", sit_run, "--path-type", "Linear", "--sampling-method", "Heun", *solver, *shared)
    cli("sample", "--ckpt", sit_run, "--sampling-method", "dopri5", "--atol", 1e-3, "--rtol", 1e-2, *shared)
    assert [line.split(", ")[2] for line in capsys.readouterr().err.splitlines() if "Backend" in line] == [
        "dpmpp", "sde_heun", "dopri5",
    ]  # fmt: skip


def test_guidance_below_one_warns(sit_run, capsys):
    cli("sample", "--ckpt", sit_run, "--cfg-scale", 0, "--num-sampling-steps", 2)
    assert "It is 1, not 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--class-labels", 3], "classes 0 to 2"),
        (["--class-labels", -1], "out of range"),
        (["--class-labels", "red pnada"], "Did you mean 'red panda'"),
        (["--sampler", "ddpm"], "not for a SiT model"),
        (["--out", "grid.txt"], "ends in .png"),
        (["--guidance-interval", 0.9, 0.1], "lower level comes first"),
        (["--num-sampling-steps", 0], "num_sampling_steps"),
        (["ODE"], "--sampler heun"),
        (["--ckpt", "nowhere"], "nowhere does not exist"),
    ],
)
def test_mistakes(sit_run, capsys, flags, reason):
    assert reason in refusal(capsys, "sample", "--ckpt", sit_run, *flags)


def test_labels_may_have_commas_between_them_or_inside(tmp_path):
    run = train(write_images(tmp_path / "set", {"a": 1, "b": 1, "tench, Tinca": 1}), "run", "--max-steps", 1)
    cli("sample", run, "--class-labels", "1,0", "tench, Tinca", "--num-sampling-steps", 1, "--sample-dir", "s")
    assert [path.stem[7:] for path in sorted((tmp_path / "s").glob("*.png"))] == ["b", "a", "tench, Tinca"]


def test_diffusers_words_for_the_guidance_and_the_steps_are_taken(pipelines):
    ours = pipelines["SiT"]([0], cfg_scale=2, num_steps=3, output_type="latent", seed=0)
    theirs = pipelines["SiT"]([0], guidance_scale=2, num_inference_steps=3, output_type="latent", seed=0)
    assert torch.equal(ours.images, theirs.images) and theirs.network_calls == 3
    with pytest.raises(ValueError, match="are the same argument"):
        pipelines["SiT"]([0], cfg_scale=2, guidance_scale=3)


@pytest.mark.parametrize("family", ["DiT", "SiT"])
def test_a_file_that_records_no_sampler_draws_in_25_calls(pipelines, family):
    assert pipelines[family]([0]).network_calls == 25


def test_a_call_follows_a_rule_defined_again_and_options_changed_in_place(pipelines):
    seen = []

    def define(default):
        class Options(Settings):
            weight: int = default

        @register_guidance("noting", Options)
        def noting(conditional, _unconditional, _scale, _level, options):
            seen.append(options.weight)
            return conditional

    def draw(**options):
        pipelines["SiT"]([0], num_steps=1, sampler="euler", guidance="noting", **{"seed": 0} | options)

    try:
        for default in (1, 2):
            define(default)
            draw()
        given = {}
        for weight in (3, 4):
            given["weight"] = weight
            draw(guidance_options=given)
    finally:
        del GUIDANCE["noting"]
    assert seen == [1, 2, 3, 4]


def test_an_option_of_another_sampler_is_refused(dit_run, data, capsys):
    flags = ["--ckpt", dit_run, "--num-sampling-steps", 2, "--eta", 0.5]
    assert "--eta has no effect on --sampler dpmpp" in refusal(capsys, "sample", *flags)
    cli("sample", *flags, "--sampler", "ddim")
    scoring = ["--ref", data, "--features", "pixels", "--num-fid-samples", 3, "--out", "result.json"]
    cli("evaluate", *flags, *scoring, "--sampler", "ddpm", "ddim")


def test_a_condition_scale_with_no_condition_is_refused_if_typed_and_idle_if_the_file_s(data, capsys):
    run = train(data, "run", "--condition-images", data, "--max-steps", 1)
    flags = ["--num-sampling-steps", 1, "--class-folders", "--sample-dir", "drawn"]
    assert "no condition is given" in refusal(capsys, "sample", run, *flags, "--condition-scale", 2)
    cli("export", run, "--out", "scaled.safetensors", "--condition-scale", 2)
    plain, scaled = (
        Pipeline.from_pretrained(each)([0], num_steps=1, seed=0).images for each in (run, "scaled.safetensors")
    )
    assert plain == scaled


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.dropout = inner, torch.nn.Dropout(0.5)

    def forward(self, x, t, y):
        return self.dropout(self.inner(x, t, y)) * 0 + 1


class Subclassed(Backbone):
    def forward(self, x, t, y):
        return super().forward(x, t, y) * 0 + 1


def hooked(model):
    model.final_layer.register_forward_hook(lambda _layer, _inputs, output: output * 0 + 1)
    return model


@pytest.mark.parametrize("change", [Wrapped, lambda model: Subclassed(model.config), hooked])
def test_a_model_that_changes_our_output_is_the_one_sampled(change):
    model, noise = change(nano("SiT-Nano/2", in_channels=3)).train(), torch.randn(1, 3, 8, 8)
    pipeline = Pipeline.from_model(torch.compile(model, backend="eager"))
    assert torch.allclose(
        pipeline([0], num_steps=2, sampler="euler", latents=noise, output_type="latent").images, noise + 1, atol=1e-5
    )
    assert all(each.training for each in model.modules())
    with pytest.raises(UserError, match="only the inner model"):
        pipeline.save_pretrained("saved")


def test_labels_may_be_tensors(sit_run):
    pipeline = Pipeline.from_pretrained(sit_run)
    for labels in (list(torch.tensor([2, 0])), torch.tensor([[2], [0]])):
        assert pipeline(labels, num_steps=1, seed=0).labels == [2, 0]
    with pytest.raises(UserError, match="one class label"):
        pipeline(torch.zeros(2, 2, dtype=torch.long), seed=0)
