"""Paired pictures, numeric columns and a plugin's condition, from the data to the drawn picture."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    cli,
    final_state,
    in_own_process,
    logged,
    nano,
    refusal,
    same_bits,
    train,
    train_arguments,
)
from PIL import Image

import vca_gen
from vca_gen import Pipeline, UserError, load_model, open_dataset
from vca_gen.data.conditions import DropoutConfig
from vca_gen.diffusion.guidance import guided
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.config import ConditionInput

PIXELS = {"vae": "none", "image_size": 8}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Each image is its partner's negative, with a red channel that its `red level` gives."""
    root, random, rows = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0), ["file,red level,big,caption"]
    for index in range(48):
        name, red = f"{'ab'[index % 2]}/{index // 2:02d}", int(random.integers(20, 235))
        pixels = random.integers(0, 256, (2, 3, 1), dtype=np.uint8).repeat(4, 0).repeat(4, 1).repeat(3, 2)
        for folder, ending, image in (("given", "bmp", 255 - pixels), ("images", "png", pixels)):
            image[..., 0] = red if folder == "images" else 0
            (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / folder / f"{name}.{ending}")
        rows.append(f"{name}.png,{red},{'TRUE' if index % 3 else 'false'},shade {red}")
    (root / "table.csv").write_text("\r\n".join([rows[0], *reversed(rows[1:])]), encoding="utf-8-sig")
    return root


def flags_of(root):
    columns = ["--labels", root / "table.csv", "--condition-columns", "red level", "big"]
    return ["--condition-images", root / "given", *columns]


@pytest.fixture(scope="module")
def learned(pairs, tmp_path_factory):
    quick = ["--max-steps", 250, "--lr", 5e-3, "--ema-warmup", "--model-options", "depth=1", "--global-batch-size", 16]
    cli(
        "encode",
        pairs / "images",
        "--out",
        cache := pairs / "cache",
        "--vae",
        "none",
        "--image-size",
        8,
        *flags_of(pairs),
    )
    return train(cache, tmp_path_factory.mktemp("learned"), *quick, "--sample-every", 250, model="SiT-Nano/2")


def test_a_model_learns_to_follow_its_picture_and_its_column(pairs, learned):
    pipeline, given = Pipeline.from_pretrained(learned), [pairs / "given" / "a" / f"0{index}.bmp" for index in range(4)]
    how = {"cfg_scale": 1, "num_steps": 8, "output_type": "np", "condition_image": given}
    drawn = 255 * pipeline([0] * 4, condition={"red_level": [50, 100, 150, 200]}, **{"seed": 0} | how).images
    expected = np.stack([255 - np.asarray(Image.open(path))[:, 2:10, 1] for path in given])
    assert np.abs(drawn[..., 1] - expected).mean() < 20
    assert drawn[..., 0].mean((1, 2)) == pytest.approx([50, 100, 150, 200], abs=20)
    assert pipeline.class_names == ["a", "b"] and (learned / "samples" / "0000250.png").exists()


def test_the_command_line_takes_conditions_and_names_a_wrong_one(pairs, learned, sit_run, capsys):
    quick, picture = ["--num-sampling-steps", 4, "--class-labels", "a"], pairs / "given" / "a" / "00.bmp"
    both = ["--condition", "red level=60", "--condition", "big=yes", "--condition-image", picture]
    cli("sample", learned, *quick, *both, "--condition-scale", 1.5, "--sample-dir", "drawn")
    same = {"condition": {"red level": 60, "big": 1}, "condition_image": picture, "condition_scale": 1.5}
    image = Pipeline.from_pretrained(learned)(["a"], num_steps=4, **{"seed": 0} | same).images[0]
    assert np.array_equal(Image.open("drawn/000000-a.png"), image)
    for run, flags, cause in (
        (learned, ["--condition", "bog=1"], "Did you mean 'big'"),
        (learned, ["--condition", "big=very"], "needs a number"),
        (learned, ["--condition", "big"], "NAME=VALUE"),
        (sit_run, ["--condition-image", picture], "trained with --condition-images"),
        (sit_run, ["--condition-scale", 2], "needs a model with conditions"),
    ):
        assert cause in refusal(capsys, "sample", run, "--num-sampling-steps", 2, *flags)


def test_evaluate_borrows_the_conditions_of_a_cache(pairs, learned):
    how = {
        "ckpt": learned,
        "ref": pairs / "images",
        "features": "pixels",
        "num_fid_samples": 48,
        "num_sampling_steps": 4,
    }
    with pytest.raises(vca_gen.UserError, match="--drop-conditions"):
        vca_gen.evaluate(**how)
    bare, paired = (
        vca_gen.evaluate(**how, drop_conditions=True),
        vca_gen.evaluate(**how, condition_cache=pairs / "cache"),
    )
    assert paired.metrics["fd_pixels"] < bare.metrics["fd_pixels"] / 2
    assert bare.protocol["conditions"] == "dropped" != paired.protocol["conditions"]


@pytest.mark.parametrize("shape", [{"image_size": "4x8"}, {"image_size": 8, "buckets": True}])
def test_a_pair_is_cropped_and_flipped_alike_also_in_a_cache(pairs, shape):
    settings = {"vae": "none", "condition_images": pairs / "given"} | shape
    examples = open_dataset(pairs / "images", **settings).by_shape[0]
    indices, flips = [3, 30, 3], [True, False, False]
    targets, given = examples.read_batch(indices, flips)[0], examples.read_inputs(indices, flips)["image"]
    assert (targets[:, 1].int() + given[:, 1] - 255).abs().max() <= 1
    cli("encode", pairs / "images", "--out", "cache", *(f"--{name}={value}" for name, value in settings.items()))
    assert torch.equal(open_dataset("cache").by_shape[0].read_inputs(indices, flips)["image"], given / 127.5 - 1)


@pytest.mark.parametrize("method", [["--model", "DiT-Nano/2"], ["--objective", "flow-map", "--micro-batch-size", 3]])
@pytest.mark.slow
def test_a_run_is_the_same_from_a_cache_and_after_resuming(pairs, vae_folder, method):
    common = ["--vae", vae_folder, "--val-share", 0.2, *method]
    whole = train(pairs / "images", Path("whole"), *flags_of(pairs), *common, "--max-steps", 4)
    cli("encode", pairs / "images", "--out", "cache", "--vae", vae_folder, "--image-size", 8, *flags_of(pairs))
    cached = train("cache", Path("cached"), *common, "--max-steps", 4)
    for steps in (2, 4):
        parted = train("cache", Path("parted"), *common, "--max-steps", steps)
    assert same_bits(final_state(parted), final_state(cached))
    assert logged(cached, "val_loss")[0][1] == pytest.approx(logged(whole, "val_loss")[0][1], rel=1e-4)
    assert Pipeline.from_pretrained(cached)([0], num_steps=2, condition={"big": 1}, seed=0).images[0].size == (8, 8)


@pytest.mark.slow
def test_two_ranks_drop_and_train_as_one_does(pairs):
    flags = [*flags_of(pairs), "--max-steps", 4, "--log-every", 1, "--condition-dropout", 0.4, "--lr", 0.01]
    in_own_process(*train_arguments(pairs / "images", "two", *flags), ranks=2)
    one = train(pairs / "images", Path("one"), *flags)
    assert dict(logged(Path("two"))) == pytest.approx(dict(logged(one)), rel=1e-4)


def test_fine_tuning_starts_from_the_class_model_unchanged(pairs):
    source = train(pairs / "images", Path("source"), "--max-steps", 3)
    flags = [*flags_of(pairs), "--init-from", source, "--lr", 1e-30, "--max-steps", 1]
    tuned = load_model(train(pairs / "images", "tuned", *flags))
    inputs = torch.randn(2, 3, 8, 8), torch.rand(2), torch.arange(2)
    conditions = {"image": torch.randn(2, 3, 8, 8), "columns": torch.rand(2, 2)}
    assert torch.allclose(tuned(*inputs, conditions=conditions), load_model(source)(*inputs), atol=1e-12)


def test_a_value_of_zero_differs_from_an_absent_one():
    forms = {"image": {"is_picture": True, "size": 4}, "v": {"size": 1, "names": ["v"], "mean": [0], "deviation": [1]}}
    model, inputs = nano(conditions=forms), (torch.randn(1, 4, 8, 8), torch.ones(1), torch.zeros(1, dtype=torch.long))
    for name, zero in (("image", torch.zeros(1, 4, 8, 8)), ("v", torch.zeros(1, 1))):
        assert not torch.allclose(model(*inputs, conditions={name: zero}), model(*inputs))
        assert torch.equal(model(*inputs, conditions={name: zero * torch.nan}), model(*inputs))


def test_the_label_the_condition_and_both_are_each_dropped_in_a_twentieth():
    draw = (torch.arange(1000) + 0.5) / 1000
    condition = DropoutConfig().dropped_inputs({"v": ConditionInput(size=3)}, draw, 0, 0)["v"][:, 0]
    label = draw < 0.1
    assert [int(each.sum()) for each in (label & ~condition, condition & ~label, label & condition)] == [50] * 3


@pytest.mark.parametrize(("scale", "condition_scale"), [(1, 1), (3, 1), (1, 1.5), (3, 1.5)])
def test_guidance_follows_the_formula_of_instruct_pix2pix(scale, condition_scale):
    def network(x, _t, labels):
        return torch.where(labels == 9, 5.0, 11.0).view(-1, 1, 1, 1) + 0 * x

    config = SamplerConfig(condition_scale=condition_scale)
    field = guided(network, "SiT", torch.tensor([0]), 9, scale, config, None, lambda x, *_: 2 + 0 * x)
    assert field(torch.zeros(1, 1, 1, 1), 0.5).item() == 2 + condition_scale * (5 - 2) + scale * (11 - 5)


def test_a_missing_or_doubtful_value_names_its_file_before_any_run_is_made(pairs, capsys):
    root = Path(shutil.copytree(pairs, "copy"))
    arguments, table = train_arguments(root / "images", "run", *flags_of(root)), (root / "table.csv").read_text()
    for cell, cause in (("", "is blank"), ("nan", "is 'nan'"), ("tall", "is 'tall'")):
        lines = [f"b/03.png,{cell},1,x" if line.startswith("b/03") else line for line in table.splitlines()]
        (root / "table.csv").write_text("\n".join(lines))
        assert f"b/03.png {cause}" in refusal(capsys, *arguments)
    Image.new("RGB", (8, 8)).save(root / "given" / "b" / "05.bmp")
    assert "05.bmp is 8x8" in refusal(capsys, *arguments)
    (root / "given" / "b" / "05.bmp").unlink()
    assert "b/05.png has no picture" in refusal(capsys, *arguments)
    with pytest.raises(UserError, match=r"could belong to a/00\.png or to b/00\.png"):
        open_dataset(root / "images", condition_images=root / "given" / "a", **PIXELS)
    assert not Path("run").exists()


def test_a_changed_value_stops_a_resume_and_is_encoded_again(pairs, capsys):
    root = Path(shutil.copytree(pairs, "copy"))
    encode = ["encode", root / "images", "--out", "cache", "--vae", "none", "--image-size", 8, "--shard-size", 20]
    cli(*encode, *flags_of(root))
    train(root / "images", "run", *flags_of(root), "--max-steps", 1)
    Image.new("RGB", (3, 2), "white").save(root / "given" / "a" / "00.bmp")
    assert "--allow-changed data" in refusal(capsys, "train", "--run-dir", "run", "--max-steps", 2)
    Path("cache/condition-columns-00002.safetensors").unlink()
    cli(*encode, *flags_of(root))
    assert "1 of 3 shards are already there" in capsys.readouterr().err
    found = open_dataset("cache").read_inputs([0, 47], [False, False])
    assert found["image"][0].min() == 1 and found["columns"].isfinite().all()
    assert "other settings" in refusal(capsys, *encode)
    assert "'big'], not" in refusal(capsys, *train_arguments("cache", "other", "--condition-columns", "big")).replace(
        "}", ""
    )


def test_text_is_one_plugin_file(pairs, capsys):
    from transformers import BertConfig, BertModel, BertTokenizerFast

    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "shade"])}
    BertTokenizerFast(vocab=words).save_pretrained("encoder")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained("encoder")
    plugin = ["--plugin", ROOT / "docs" / "examples" / "text_condition.py"]
    flags = ["--conditions", "text", "--condition-options", "encoder=encoder", "--labels", pairs / "table.csv"]
    run = train(pairs / "images", "run", *plugin, *flags, "--max-steps", 4, "--lr", 0.01, "--ema-warmup")
    pipeline, how = Pipeline.from_pretrained(run), {"num_steps": 2, "output_type": "latent"}
    drawn = [
        pipeline([0], condition={"text": text}, **{"seed": 0} | how).images
        for text in ("shade", "shade", "other words")
    ]
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])


def test_encode_can_skip_a_pair_whose_partner_is_broken(pairs, capsys):
    root = Path(shutil.copytree(pairs, "copy"))
    for name, length in (("00", 0), ("01", 100)):
        (path := root / "given" / "a" / f"{name}.bmp").write_bytes(path.read_bytes()[:length])
    encode = ["encode", root / "images", "--out", "cache", "--vae", "none", "--image-size", 8, *flags_of(root)]
    assert "00.bmp cannot be read" in refusal(capsys, *encode)
    cli(*encode, "--skip-broken")
    assert len(open_dataset("cache")) == 46


def test_inversion_takes_the_condition(pairs, learned):
    pipeline, photo = Pipeline.from_pretrained(learned), min((pairs / "images").rglob("*.png"))
    given = {"condition_image": photo}
    noise = pipeline.invert(photo, [0], num_steps=12, **given)
    again = pipeline([0], 1, latents=noise, num_steps=12, **given).images[0]
    assert (
        np.abs(np.asarray(again.convert("RGB"), float) - np.asarray(Image.open(photo).convert("RGB"))[:, 2:10]).mean()
        < 3
    )
    assert not torch.allclose(noise, pipeline.invert(photo, [0], num_steps=12), atol=0.05)
