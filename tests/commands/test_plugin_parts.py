"""Each example of a plugin's part, through train, sample and evaluate, and held to what our own parts promise."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    HERE,
    ROOT,
    cli,
    final_state,
    in_own_process,
    logged,
    refusal,
    same_bits,
    train,
    train_arguments,
)

import vca_gen
from vca_gen import Pipeline
from vca_gen.runtime import plugins
from vca_gen.runtime.registry import REGISTRIES
from vca_gen.runtime.selfcheck.speedups import Speedups, Trial
from vca_gen.runtime.selfcheck.worker import run_in_this_process
from vca_gen.training.trials import TrainingJob

EXAMPLES = ROOT / "docs" / "examples"
FIVE = ["unet_backbone", "wide_head", "midpoint_sampler", "guidance_schedule", "mean_features"]
UNET, WIDE, MIDPOINT, RAMP, MEANS = (["--plugin", EXAMPLES / f"{name}.py"] for name in FIVE)
QUICK = ["--num-fid-samples", 6, "--num-sampling-steps", 2]


def scored(*flags):
    cli("evaluate", *HERE, *QUICK, *flags)
    return json.loads(Path("result.json").read_text())


def forget(kind, name):
    del REGISTRIES[kind][name]
    plugins._LOADED.clear()


@pytest.mark.parametrize("name", FIVE)
def test_an_example_is_short(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 80


@pytest.mark.parametrize(
    ("plugin", "name", "flags"),
    [
        (UNET, "unet", ["--backbone-options", "width=8"]),
        (UNET, "unet", ["--model", "DiT-Nano/4", "--activation-checkpointing"]),
        (
            WIDE,
            "wide-head",
            ["--backbone-options", "width=32", "--config", "fast", "--model", "SiT-Nano/2", "--route-until", 2],
        ),
    ],
)
@pytest.mark.slow
def test_a_backbone_resumes_exports_fine_tunes_and_is_scored(data, capsys, plugin, name, flags):
    flags = [*plugin, "--backbone", name, *flags, "--max-steps"]
    whole = train(data, Path("whole"), *flags, 4)
    train(data, Path("run"), *flags, 1)
    cli("train", *plugin, "--run-dir", "run", "--max-steps", 4, "--sample-every", 4, "--preview-steps", 2)
    assert same_bits(final_state(Path("run")), final_state(whole)) and list(Path("run/samples").iterdir())
    cli("export", "run", *plugin, "--out", "exported")
    assert f"plugin=['{plugin[1].name}']" in Path("exported/README.md").read_text()
    cli("sample", "exported", *plugin, "--num-sampling-steps", 2)
    cli("inspect", "exported", *plugin)
    results = [scored("--ckpt", each, *plugin, "--ref", data, "--features", "pixels") for each in ("run", "exported")]
    assert results[0]["metrics"] == results[1]["metrics"] and results[0]["protocol"]["backbone"] == name
    cli(
        "train",
        *plugin,
        "--init-from",
        "run",
        "--data-path",
        data,
        "--max-steps",
        1,
        "--global-batch-size",
        2,
        "--sample-every",
        0,
    )
    assert "reset: nothing" in capsys.readouterr().err
    job = TrainingJob(model=vca_gen.load_model("run").config, precision="fp32", batch=32)
    trial = Trial(scope="blocks", job=job, base=Speedups(), candidate=Speedups(tiles={"linear": "oneDNN"}))
    assert run_in_this_process(trial, torch.device("cpu")).problem is None
    forget("backbone", name)
    for command in (["sample", "exported"], ["train", "--run-dir", "run"]):
        assert f"Pass --plugin {plugin[1].name}" in refusal(capsys, *command)


@pytest.mark.slow
def test_a_u_net_learns_alike_on_two_ranks_and_refuses_what_it_does_not_offer(data, capsys):
    flags = [*UNET, "--backbone", "unet", "--backbone-options", "dropout=0", "--max-steps", 30, "--log-every", 10]
    in_own_process(*train_arguments(data, "two", *flags), ranks=2)
    losses = logged(train(data, Path("one"), *flags))
    assert np.allclose(logged(Path("two")), losses, rtol=1e-3) and losses[-1][1] < 0.8 * losses[0][1]
    for recipe, reason in ((["--route"], "takes `route`"), (["--optimizer", "muon"], "finds no matrix")):
        assert reason in refusal(capsys, *train_arguments(data, "other", *flags, *recipe))


def test_the_midpoint_sampler_is_of_second_order_and_is_recorded(data, sit_run):
    cli("sample", sit_run, *MIDPOINT, "--sampler", "midpoint", "--num-sampling-steps", 2)
    errors = [
        abs(vca_gen.solve(lambda x, t: -x, torch.ones(1, 1, 1, 1), "midpoint", steps).item() - np.exp(-1))
        for steps in (10, 20)
    ]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.1)
    protocol = scored("--ckpt", sit_run, *MIDPOINT, "--sampler", "midpoint", "--ref", data, "--features", "pixels")[
        "protocol"
    ]
    assert (protocol["sampler"], protocol["network_calls"], len(protocol["plugins"])) == ("midpoint", 4, 1)


def test_a_method_says_how_it_is_sampled_and_the_card_records_it(data, capsys):
    @vca_gen.register_objective("with-midpoint")
    class Method(vca_gen.FlowObjective):
        def __init__(self, site, _options):
            super().__init__(site.flow)

        def sampling(self):
            return {"sampler": "midpoint", "num_sampling_steps": 3}

    run = train(data, Path("run"), *MIDPOINT, "--objective", "with-midpoint", "--max-steps", 1, "--sample-every", 1)
    assert Pipeline.from_pretrained(run)([0], seed=0).network_calls == 6 and list((run / "samples").iterdir())
    forget("sampler", "midpoint")
    assert "Pass --plugin midpoint_sampler.py" in refusal(capsys, "sample", run)


def test_the_guidance_schedule_is_ordinary_guidance_at_power_zero_and_none_at_pure_noise(data, sit_run):
    pipeline = Pipeline.from_pretrained(sit_run, plugin=RAMP[1])

    def draw(scale, steps, **options):
        return pipeline(
            [0, 1], scale, num_steps=steps, sampler="euler", output_type="latent", **{"seed": 0} | options
        ).images

    assert torch.equal(draw(3, 3, guidance="ramp", guidance_options={"power": 0}), draw(3, 3))
    assert torch.allclose(draw(3, 1, guidance="ramp"), draw(1, 1), atol=1e-5) and not torch.allclose(
        draw(3, 1), draw(1, 1)
    )
    flags = [*RAMP, "--guidance", "ramp", "--guidance-options", "power=2", "--cfg-scale", 2]
    cli("sample", sit_run, *flags, "--num-sampling-steps", 2)
    assert scored("--ckpt", sit_run, *flags, "--ref", data, "--features", "pixels")["protocol"]["guidance_options"] == {
        "power": 2
    }


def test_a_plugin_s_features_give_their_distance_and_are_known_by_their_options(data, capsys):
    means = [*MEANS, "--features", "means"]
    cli("stats", data, *means, "--features-options", "cells=8")
    run = train(
        data, Path("run"), *means, "--score-ref", data, "--score-samples", 4, "--preview-steps", 2, "--max-steps", 1
    )
    assert logged(run, "fd_means_4")
    found = scored("--ckpt", run, *means, "pixels", "--features-options", "cells=8", "--ref", "stats.npz", data)[
        "metrics"
    ]
    assert found["fd_means"] == pytest.approx(found["fd_pixels"], rel=1e-5)
    assert "other means weights" in refusal(capsys, "evaluate", "--ckpt", run, *means, "--ref", "stats.npz")


def test_a_plugin_s_autoencoder_goes_from_encode_to_pictures(data):
    @vca_gen.register_autoencoder("blocks")
    class Blocks(vca_gen.Autoencoder):
        stride, channels = 2, 12

        def __init__(self, _site, _options):
            pass

        def moments(self, images):
            mean = F.pixel_unshuffle(images / 127.5 - 1, 2)
            return torch.cat([mean, torch.zeros_like(mean)], dim=1)

        def decode(self, latents):
            return (F.pixel_shuffle(latents, 2) * 127.5 + 128).clamp(0, 255).byte()

    cli("encode", data, "--vae", "blocks", "--image-size", 8, "--out", "cache")
    cached, online = (
        train(each, Path(name), "--vae", "blocks", "--max-steps", 2) for each, name in (("cache", "a"), (data, "b"))
    )
    assert same_bits(final_state(cached), final_state(online))
    assert Pipeline.from_pretrained(cached)([0], num_steps=2, seed=0).images[0].size == (8, 8)


def test_a_part_that_is_defined_again_in_python_is_not_taken_for_the_old_one(data, capsys):
    @vca_gen.register_features("mine")
    def mine(_options):
        return lambda images: images.float().mean((2, 3))

    cli("stats", data, "--features", "mine")
    command = ["evaluate", "--samples", data, "--ref", "stats.npz", "--features", "mine"]
    cli(*command)

    @vca_gen.register_features("mine")
    def mine(_options):  # noqa: F811
        return lambda images: images.float().amax((2, 3))

    assert "other mine weights" in refusal(capsys, *command)
    both = [*command, "means", *MEANS, "--ref", data, "--features-options", "cels=4"]
    assert "Did you mean 'cells'" in refusal(capsys, *both)


@pytest.mark.parametrize(("sampling", "cause"), [({"sampler": "eulr"}, "eulr"), ({"num_steps": 2}, "num_steps")])
def test_a_mistake_in_a_method_s_sampling_is_found_before_training(data, capsys, sampling, cause):
    @vca_gen.register_objective("mistaken")
    class Method(vca_gen.FlowObjective):
        def __init__(self, site, _options):
            super().__init__(site.flow)

        def sampling(self):
            return sampling

    said = refusal(capsys, *train_arguments(data, "run", "--objective", "mistaken", "--max-steps", 1))
    assert "sampling()" in said and cause in said.replace("-", "_")
