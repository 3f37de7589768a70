"""Editing, against Gaussian data's closed forms and through the command line."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, cli, refusal, train
from PIL import Image

from vca_gen import Pipeline, UserError
from vca_gen.diffusion.ddpm import Schedule
from vca_gen.diffusion.editing import Edit, invert
from vca_gen.diffusion.flow import FlowConfig, path_at
from vca_gen.diffusion.sampling import SamplerConfig, integrate

MEAN, SPREAD = 0.7, 0.5
ALPHA_BARS = Schedule().alpha_bar.tolist()
SAMPLERS = [("SiT", name) for name in ("euler", "heun", "sde", "sde_heun", "dpmpp", "unipc")]
SAMPLERS += [("DiT", name) for name in ("ddpm", "ddim", "dpmpp", "unipc")]


def weights_at(family, t, path="linear"):
    if family == "DiT":
        return math.sqrt(ALPHA_BARS[int(t)]), math.sqrt(1 - ALPHA_BARS[int(t)]), 0, 0
    return [float(each) for each in path_at(path, torch.tensor(t, dtype=torch.float64))]


def exact_network(family, path="linear"):
    """The best possible model of N(MEAN, SPREAD²)."""

    def network(x, t):
        a, s, da, ds = weights_at(family, t, path)
        scaled = (x - a * MEAN) / (a * a * SPREAD**2 + s * s)
        return s * scaled if family == "DiT" else da * (MEAN + a * SPREAD**2 * scaled) + ds * s * scaled

    return network


def solved(family, sampler, noise, edit, steps=200):
    config, random = SamplerConfig(sampler=sampler, num_sampling_steps=steps), torch.Generator().manual_seed(1)
    network = exact_network(family, edit.flow.path_type)
    return integrate(
        network, noise, lambda: torch.randn(noise.shape, generator=random), edit.flow, config, family, edit
    )


def normal(seed, count=4):
    return torch.randn(count, 1, 8, 8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("strength", [0.01, 0.3, 0.62])
@pytest.mark.parametrize(("family", "sampler"), SAMPLERS)
def test_a_noised_picture_ends_where_the_closed_form_says(family, sampler, strength):
    known, noise = MEAN + SPREAD * normal(0, 100), normal(2, 100)
    found = solved(family, sampler, noise, Edit(family, FlowConfig(), known, strength))
    assert (found.mean(), found.std()) == pytest.approx((MEAN, SPREAD), abs=0.035)
    a, s, *_ = weights_at(family, round(999 * strength) if family == "DiT" else 1 - strength)
    if "sde" not in sampler and sampler != "ddpm":
        expected = MEAN + SPREAD * (a * (known - MEAN) + s * noise) / math.hypot(a * SPREAD, s)
        assert (found - expected).abs().mean() < 0.015


@pytest.mark.parametrize("flow", [FlowConfig(path_type="gvp"), FlowConfig(path_type="vp"), FlowConfig(time_shift=3)])
def test_the_strength_is_a_noise_level_on_any_path_and_under_a_shift(flow):
    known, noise = normal(0), normal(2)
    a, s, *_ = weights_at("SiT", 0.6, flow.path_type)
    expected = MEAN + SPREAD * (a * (known - MEAN) + s * noise) / math.hypot(a * SPREAD, s)
    assert (solved("SiT", "heun", noise, Edit("SiT", flow, known, 0.4)) - expected).abs().max() < 0.01


@pytest.mark.parametrize(("family", "sampler"), SAMPLERS)
def test_the_kept_part_has_the_noise_of_the_time_that_each_step_reached(family, sampler):
    known, noise, redrawn, levels = normal(0), normal(2), normal(3) > 0, []

    def check(step, level, x):
        assert step == len(levels)
        a, s, *_ = weights_at(family, round(999 * level) if family == "DiT" else 1 - level)
        assert (x - a * known - s * noise)[~redrawn].abs().max() < (0.05 if level == 0 else 1e-5)
        levels.append(level)
        return x

    found = solved(family, sampler, noise, Edit(family, FlowConfig(), known, 1, redrawn, check), steps=10)
    assert torch.equal(found[~redrawn], known[~redrawn])
    assert len(levels) == 10 and levels == sorted(levels, reverse=True) and levels[-1] == 0
    plain = solved(family, sampler, noise, Edit(family, FlowConfig()), steps=10)
    assert torch.allclose(found[redrawn], plain[redrawn])  # This data's pixels are independent.


@pytest.mark.parametrize(("family", "sampler"), [("SiT", "heun"), ("DiT", "ddim")])
def test_inversion_standardises_a_gaussian_and_leads_back(family, sampler):
    data = MEAN + SPREAD * normal(0)
    noise = invert(exact_network(family), data, family, FlowConfig(), 200)
    assert (noise - (data - MEAN) / SPREAD).abs().mean() < 0.02
    assert (solved(family, sampler, noise, Edit(family, FlowConfig())) - data).abs().max() < 0.005


def picture(size=8, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8))


def mask(size=8):
    """White in three columns, which splits a latent of stride 2."""
    return Image.fromarray(np.tile(np.arange(size) < 3 * size // 8, (size, 1)))


@pytest.fixture(params=["sit_run", "dit_run"])
def pipeline(request):
    return Pipeline.from_pretrained(request.getfixturevalue(request.param))


def drawn(pipeline, labels, **options):
    return pipeline(labels, **{"seed": 0, "num_steps": 4, "output_type": "latent"} | options).images


def test_a_strength_of_0_is_the_picture_and_of_1_is_plain_sampling(pipeline):
    (same,) = pipeline("cat", image=picture(), strength=0, seed=0).images
    assert np.array_equal(same, picture())
    assert torch.equal(drawn(pipeline, [0, 1], image=picture(), strength=1), drawn(pipeline, [0, 1]))


def test_each_image_has_its_own_picture_and_mask_in_any_batch(pipeline):
    pictures, masks = [picture(seed=seed) for seed in range(3)], [mask(), mask().rotate(90), mask().rotate(180)]
    whole, split = (drawn(pipeline, [0, 1, 2], image=pictures, mask_image=masks, batch_size=n) for n in (3, 2))
    assert torch.allclose(whole, split, atol=1e-4)
    for latent, original, white in zip(whole, pictures, masks, strict=True):
        unchanged = np.isclose(latent.permute(1, 2, 0), np.asarray(original) / 127.5 - 1, atol=1e-6).all(2)
        assert np.array_equal(unchanged, ~np.asarray(white))


def test_a_padded_batch_gives_the_same_edit_in_as_many_calls(pipeline, monkeypatch):
    shapes, batches, labels = [], set(), [{1: 1, 2: 1}, 0, None]
    options = {"image": [picture(seed=seed) for seed in range(3)], "mask_image": mask(), "batch_size": 2}
    options |= {"num_steps": 4, "cfg_scale": 1, "output_type": "latent"}
    options["callback_on_step_end"] = lambda _pipeline, _step, _level, tensors: shapes.append(len(tensors["latents"]))
    plain = pipeline(labels, **{"seed": 0} | options)
    for denoiser in pipeline._denoisers.values():
        monkeypatch.setattr(denoiser, "speedups", denoiser.speedups.replace(compile=True))
    with pipeline.model.register_forward_pre_hook(lambda _, inputs: batches.add(len(inputs[0]))):
        padded = pipeline(labels, **{"seed": 0} | options)
    assert torch.allclose(padded.images, plain.images, atol=1e-4) and padded.network_calls == plain.network_calls
    assert shapes == ([2] * 4 + [1] * 4) * 2 and batches == {2}


@pytest.mark.slow
def test_a_trained_model_s_inversion_leads_back_to_the_picture(pipeline):
    options = {"sampler": "ddim", "clip_denoised": False} if pipeline.card.model.family == "DiT" else {}
    noise = pipeline.invert([picture(), picture(seed=1)], ["cat", "dog"], num_steps=30, batch_size=1)
    back = pipeline(["cat", "dog"], latents=noise, num_steps=30, cfg_scale=1, **options).images
    assert np.abs(np.asarray(back[1], int) - picture(seed=1)).mean() < 8  # Another picture is 85 away.


def test_no_class_and_mixtures_are_the_model_s_own_predictions(sit_run):
    pipeline, noise = Pipeline.from_pretrained(sit_run), torch.randn(1, 3, 8, 8).expand(3, -1, -1, -1)
    with torch.no_grad():
        cat, dog, no_class = pipeline.model(noise, torch.zeros(3), torch.tensor([0, 1, 3]))
    options = {"latents": noise, "num_steps": 1, "sampler": "euler", "cfg_scale": 1, "output_type": "latent"}
    found = pipeline(["dog", None, {"cat": 3, 1: 1}], **{"seed": 0} | options)
    assert torch.allclose(found.images - noise, torch.stack([dog, no_class, 0.75 * cat + 0.25 * dog]), atol=1e-5)
    assert found.labels == [1, None, {0: 0.75, 1: 0.25}] and not torch.allclose(cat, dog, atol=1e-4)


def test_a_callback_can_replace_the_state(pipeline):
    def blank(_pipeline, _step, level, tensors):
        return {"latents": torch.zeros_like(tensors["latents"])} if level == 0 else None

    assert not drawn(pipeline, 0, callback_on_step_end=blank).any()
    assert torch.equal(drawn(pipeline, 0, callback_on_step_end=lambda *each: each[3]), drawn(pipeline, 0))


def test_a_flow_map_edits_and_inverts(data, sit_run):
    flags = ["--objective", "flow-map", "--init-from", sit_run, "--max-steps", 1]
    pipeline = Pipeline.from_pretrained(train(data, "map", *flags))
    found = pipeline({"cat": 1, "dog": 1}, image=picture(), mask_image=mask(), strength=0.7, seed=0)
    assert np.array_equal(np.asarray(found.images[0])[:, 3:], np.asarray(picture())[:, 3:]) and found.network_calls == 4
    (back,) = pipeline("cat", latents=pipeline.invert(picture(), "cat", 20), num_steps=20, sampler="heun").images
    assert np.abs(np.asarray(back, int) - picture()).mean() < 2


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (0, {"strength": 0.5}, "needs a picture"),
        (0, {"mask_image": mask()}, "needs a picture"),
        (0, {"image": picture(), "strength": math.nan}, "from 0 to 1"),
        (0, {"image": torch.zeros(3, 8, 8)}, "not a Tensor"),
        ([0, 1, 2], {"image": [picture()] * 2}, "each of the 3 labels"),
        (0, {"image": picture(), "mask_image": mask(16)}, "16 x 16, and its picture is 8 x 8"),
        (0, {"image": picture(), "mask_image": Image.new("L", (8, 8))}, "no white"),
        (0, {"image": picture(), "mask_image": Image.new("RGBA", (8, 8))}, "transparent"),
        (0, {"image": picture(), "sampler": "dopri5"}, "cannot edit"),
        (0, {"callback_on_step_end": lambda *each: each[3]["latents"]}, "must return None"),
        ({"cat": -1, "dog": 2}, {}, "weights of 0 or more"),
        ({}, {}, "weights of 0 or more"),
        ({"cow": 1}, {}, "no class 'cow'"),
    ],
)
def test_bad_input_is_refused_by_its_cause(sit_run, labels, options, cause):
    with pytest.raises(UserError, match=cause):
        drawn(Pipeline.from_pretrained(sit_run), labels, **options)


def test_no_class_needs_label_dropout(data):
    with pytest.raises(UserError, match="label dropout"):
        Pipeline.from_pretrained(train(data, "run", "--max-steps", 1, "--label-dropout", 0))(None, cfg_scale=1, seed=0)


def test_the_command_keeps_the_user_s_pixels_and_files(data, vae_folder, capsys):
    command = ["sample", train(data, "run", "--vae", vae_folder, "--max-steps", 2), "--class-labels", "cat"]
    command += ["--num-sampling-steps", 2, "--sample-dir", "each"]
    picture().save("photo.png")
    mask().save("mask.png")
    mask().convert("RGB").save("mask.jpg", quality=60)
    mask().convert("RGBA").save("opaque.png")
    results = []
    for name in ("mask.png", "mask.jpg", "opaque.png"):
        cli(*command, "--image", "photo.png", "--mask", name)
        results.append(np.asarray(Image.open("each/000000-cat.png")))
    assert all(np.array_equal(each, results[0]) for each in results)
    assert np.array_equal((results[0] != np.asarray(picture())).any(2), mask())
    for own in ("each/000000-cat.png", "sample.png"):
        before = Path(own).read_bytes()
        assert Path(own).name in refusal(capsys, *command, "--image", own) and Path(own).read_bytes() == before
    assert "absent.png" in refusal(capsys, *command, "--image", "absent.png")
    plugin = ["--plugin", ROOT / "docs/examples/midpoint_sampler.py", "--sampler", "midpoint"]
    assert "cannot edit" in refusal(capsys, *command, "--image", "photo.png", *plugin)


def edited(run, photo, mask):
    pipeline = Pipeline.from_pretrained(run)
    return pipeline([0], num_steps=2, image=photo, mask_image=mask, output_type="np", seed=0).images[0]


def test_a_thin_stroke_on_a_large_photo_is_redrawn(sit_run):
    stroke = np.zeros((64, 64), np.uint8)
    stroke[:, 26:29] = 255
    changed = (edited(sit_run, Image.new("RGB", (64, 64)), Image.fromarray(stroke)) > 0).any((0, 2))
    assert changed.nonzero()[0].tolist() == [3]


def test_a_grey_edge_blends(sit_run):
    photo, levels = Image.new("RGB", (8, 8)), np.tile(np.uint8([255, 255, 255, 192, 128, 64, 0, 0]), (8, 1))
    hard, soft = (
        edited(sit_run, photo, Image.fromarray(each)) for each in (255 * (levels > 0).astype(np.uint8), levels)
    )
    assert np.abs(soft - hard * levels[..., None] / 255).max() < 0.003 and hard[:, 3:6].mean() > 0.1


def test_a_mask_is_turned_with_its_photo(sit_run):
    photo, stored = Image.new("RGB", (12, 8)), np.zeros((8, 12), np.uint8)
    stored[:2] = 255
    photo.getexif()[0x0112] = 6
    assert (edited(sit_run, photo, Image.fromarray(stored)) > 0).any((0, 2)).nonzero()[0].tolist() == [6, 7]
    photo.getexif()[0x0112] = 3
    with pytest.raises(UserError, match="no EXIF rotation"):
        edited(sit_run, photo, Image.fromarray(stored))


@pytest.mark.parametrize("sampler", ["dpmpp", "unipc"])
@pytest.mark.parametrize("family", ["DiT", "SiT"])
def test_a_strength_between_two_of_a_few_steps_is_followed(family, sampler):
    known, noise = MEAN + SPREAD * normal(0), normal(2)
    found = solved(family, sampler, noise, Edit(family, FlowConfig(), known, 0.002), steps=5)
    assert (found - known).abs().max() < 0.1
