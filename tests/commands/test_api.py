"""The Python API, as a researcher would use it."""

import inspect
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    cli,
    example_inputs,
    final_state,
    nano,
    relative_error,
    same_bits,
    train,
)
from PIL import Image
from safetensors.torch import save_file

import vca_gen
from vca_gen import Pipeline, UserError
from vca_gen.runtime.devices import tf32


@pytest.mark.slow
def test_train_and_evaluate_are_their_verbs(data, tmp_path):
    Path("mine.yaml").write_text("lr: 1e-3\nepochs: 9")
    flags = {"vae": "none", "image_size": 8, "global_batch_size": 8, "sample_every": 0, "max_steps": 2}
    run = vca_gen.train(config=Path("mine.yaml"), model="SiT-Nano/4", data_path=data, run_dir="run", **flags)
    assert same_bits(final_state(run), final_state(train(data, tmp_path / "verb", "--max-steps", 2)))
    quick = {"features": "pixels", "num_fid_samples": 4, "num_sampling_steps": 1}
    result = vca_gen.evaluate(out="result.json", ckpt=run, ref=data, cfg_scale=[1, 2], **quick)
    assert result.metrics == json.loads(Path("result.json").read_text())["metrics"]
    assert [point.protocol["cfg_scale"] for point in result.sweep] == [1, 2]
    with pytest.raises(UserError, match="Did you mean 'lr'"):
        vca_gen.train(data_path=data, learning_rate=1)


def test_a_dataset_gives_what_the_model_sees(data, vae_folder):
    pixels = vca_gen.open_dataset(data, image_size=8, vae="none")
    image, label = pixels[-1]
    assert (len(list(pixels)), pixels.class_names[label]) == (21, "red panda")
    assert np.allclose(
        image.permute(1, 2, 0), np.asarray(Image.open(data / "red panda" / "005.png")) / 127.5 - 1, atol=1e-6
    )
    cli("encode", data, "--vae", vae_folder, "--image-size", 8, "--out", "cache")
    draws = []
    for latents in (vca_gen.open_dataset("cache"), vca_gen.open_dataset(data, image_size=8, vae=vae_folder)):
        torch.manual_seed(0)
        draws.append(latents[3][0])
    assert draws[0].shape == (5, 4, 4) and relative_error(*draws) < 1e-5


@pytest.mark.slow
def test_one_s_own_loop_runs_through_to_a_score(data, monkeypatch):
    def distance(steps):
        monkeypatch.setattr(sys, "argv", ["own_loop.py", str(data), str(steps)])
        return runpy.run_path(str(ROOT / "docs" / "examples" / "own_loop.py"))["result"].metrics["fd_pixels"]

    assert distance(40) < distance(1) / 2
    assert Pipeline.from_pretrained("own-model").class_names == ["cat", "dog", "red panda"]


def test_a_pipeline_follows_its_live_model_and_leaves_it_alone():
    model = nano("SiT-Nano/2", in_channels=3).train()
    pipeline = Pipeline.from_model(torch.compile(model, backend="eager"))
    before = pipeline([0], num_steps=2, output_type="latent", seed=0).images
    model.final_layer.linear.bias.data += 1
    after = pipeline([0], num_steps=2, output_type="latent", seed=0).images
    pipeline.save_pretrained("saved")
    assert model.training and (after - before).mean() == pytest.approx(1, abs=0.3)
    assert torch.equal(Pipeline.from_pretrained("saved")([0], num_steps=2, output_type="latent", seed=0).images, after)


def test_latents_and_generators_are_as_in_diffusers():
    from diffusers.utils.torch_utils import randn_tensor

    model = nano("SiT-Nano/2", in_channels=3)
    pipeline, shape = Pipeline.from_model(model), (3, 3, 8, 8)

    def draw(sampler="euler", **options):
        return pipeline(
            [0, 1, 2], 1, num_steps=2, sampler=sampler, **{"seed": 0, "output_type": "latent"} | options
        ).images

    for seeded in (
        lambda: torch.Generator().manual_seed(5),
        lambda: [torch.Generator().manual_seed(i) for i in range(3)],
    ):
        noise = randn_tensor(shape, generator=seeded())
        by_hand = vca_gen.solve(lambda x, t: model(x, torch.full((3,), t), torch.arange(3)), noise, "euler", 2)
        assert relative_error(draw(latents=noise), by_hand) < 1e-5
        assert relative_error(draw(generator=seeded(), batch_size=2), by_hand) < 1e-5
        assert relative_error(draw("sde", generator=seeded(), batch_size=2), draw("sde", generator=seeded())) < 1e-5
    pictures = np.stack(draw(output_type="pil")) / 255
    assert np.allclose(draw(output_type="np"), pictures) and np.allclose(
        draw(output_type="pt").permute(0, 2, 3, 1), pictures
    )
    for wrong, reason in (({"latents": noise[:2]}, "must have the shape"), ({"output_type": "numpy"}, "cannot be")):
        with pytest.raises(UserError, match=reason):
            draw(**wrong)


def test_a_plain_state_dict_loads():
    model = nano("SiT-Nano/2", attention="vca,hydra", attention_options={"joint": False}, model_options={"heads": 4})
    torch.save(model.state_dict(), "plain.pt")
    torch.save({"model": model.state_dict(), "epoch": 3}, "nested.pt")
    for name in ("plain.pt", "nested.pt"):
        assert vca_gen.load_model(name).config == model.config
    for options, told in (({"attention_options": {"pool": 3}}, {}), ({"attention": "hydra"}, {"attention": "hydra"})):
        model = nano("SiT-Nano/2", **options)
        save_file(model.state_dict(), "bare.safetensors")
        inputs = example_inputs(model)
        assert torch.equal(vca_gen.load_model("bare.safetensors", family="SiT", **told)(*inputs), model(*inputs))


def test_the_backbone_hands_out_the_stream_after_a_block():
    model, seen = nano(), []
    model.blocks[1].register_forward_hook(lambda _block, _inputs, stream: seen.append(stream))
    output, hidden = model(*example_inputs(model), hidden=2)
    assert hidden is seen[0] and torch.equal(output, model(*example_inputs(model)))


def test_metrics_take_plain_features():
    features = torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
    assert vca_gen.frechet_distance(*map(vca_gen.Gaussian.fit, (features, features + 2))) == pytest.approx(16)


@pytest.mark.parametrize("name", vca_gen.__all__)
def test_a_public_name_is_in_the_manual_and_describes_its_arguments(name):
    public = getattr(vca_gen, name)
    assert public.__doc__ and name in (ROOT / "docs" / "api.md").read_text()
    methods = ("__call__", "from_model", "from_pretrained", "save_pretrained", "to") if public is Pipeline else ()
    for function in [getattr(public, method) for method in methods] + [public] * inspect.isfunction(public):
        assert [each for each in inspect.signature(function).parameters if f"{each}:" not in function.__doc__] in (
            [],
            ["self"],
        )


def test_a_loaded_model_brings_its_flow_and_its_classes(data):
    run = vca_gen.train(
        model="SiT-Nano/4",
        data_path=data,
        vae="none",
        image_size=8,
        max_steps=1,
        global_batch_size=2,
        sample_every=0,
        path_type="GVP",
        prediction="noise",
        no_flip=True,
    )
    pipelines = Pipeline.from_pretrained(run), Pipeline.from_model(vca_gen.load_model(run))
    assert torch.equal(*(pipeline("dog", num_steps=2, output_type="latent", seed=0).images for pipeline in pipelines))


@pytest.mark.slow
def test_the_caller_s_torch_state_changes_no_bit_and_is_left_as_it_was(data):
    def work(name):
        run = train(data, Path(name), "--max-steps", 2)
        return final_state(run) | {
            "drawn": Pipeline.from_pretrained(run)([0], num_steps=2, output_type="latent", seed=0).images
        }

    usual = work("usual")
    with tf32(False):  # It restores the state for the other tests.
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.float64)
        try:
            with torch.no_grad():
                unusual = work("unusual")
                state = torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.is_grad_enabled()
        finally:
            torch.set_default_dtype(torch.float32)
    assert same_bits(unusual, usual) and state == ("medium", torch.float64, False)
