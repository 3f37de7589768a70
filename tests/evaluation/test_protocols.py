"""A score compares like with like, and a table shows where two figures do not."""

import io
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import cli, refusal, train, write_images
from PIL import Image

import vca_gen
from vca_gen import UserError
from vca_gen.data.sources.base import ImageSource
from vca_gen.evaluation.generated_set import sample_labels
from vca_gen.evaluation.metrics.pretrained import load_pretrained

QUICK = {"features": "pixels", "num_fid_samples": 6, "num_sampling_steps": 1}
FLAGS = ["--features", "pixels", "--num-fid-samples", 6, "--num-sampling-steps", 1]


def test_labels_follow_the_training_set_and_never_name_an_empty_class():
    assert sample_labels("data", 20_000, [9, 0, 1], 0).bincount().tolist() == pytest.approx([18_000, 0, 2000], rel=0.05)
    assert torch.equal(sample_labels("data", 50, [9, 0, 1], 0), sample_labels("data", 90, [9, 0, 1], 0)[:50])
    write_images(Path(), {"set": 10})
    Path("labels.csv").write_text("".join(f"{at:03d}.png,{17 if at else 250}\n" for at in range(10)))
    run = train("set", "run", "--labels", "labels.csv", "--max-steps", 1)
    for kind, rare in (("data", 0.1), ("random", 0.5), ("balanced", 0.5)):
        vca_gen.evaluate(ckpt=run, ref="set", labels=kind, save_npz="s.npz", **QUICK | {"num_fid_samples": 200})
        labels = np.load("s.npz")["arr_1"]
        assert set(labels) == {17, 250} and (labels == 250).mean() == pytest.approx(rare, abs=0.08)


@pytest.mark.parametrize(("samples", "held_out"), [(1000, 50), (50, 1000)])
def test_real_images_have_a_ratio_near_one_whatever_the_counts(samples, held_out):
    random = np.random.default_rng(0)
    for name, count in (("samples", samples), ("ref", 1000), ("val", held_out)):
        np.savez(name, random.integers(0, 256, (count, 8, 8, 3), np.uint8))
    result = vca_gen.evaluate(samples="samples.npz", ref="ref.npz", ref_val="val.npz", features="pixels")
    assert result.metrics["fd_ratio_pixels"] == pytest.approx(1, abs=0.05)


def test_each_shape_is_drawn_and_read_in_its_share():
    Path("set").mkdir()
    for number in range(12):
        Image.new("RGB", (16, 16) if number % 3 else (32, 16), (number, 0, 200 * (number % 3 > 0))).save(
            f"set/{number}.png"
        )
    run = train("set", "run", "--buckets", "--image-size", 16, "--max-steps", 1)
    both = vca_gen.evaluate(ckpt=run, ref="set", sample_dir="drawn", memorisation="set", **QUICK).protocol
    assert both["shapes"] == {"16": 4, "12x20": 2} and both["reference"]["shapes"] == [[16, 8], ["12x20", 4]]
    assert sorted(Image.open(path).size for path in Path("drawn").glob("*.png")) == [(16, 16)] * 4 + [(20, 12)] * 2
    assert vca_gen.evaluate(ckpt=run, ref="set", image_size="12x20", **QUICK).protocol["reference"]["count"] == 4


def test_labels_of_a_shape_with_uneven_classes_are_not_recorded_as_random():
    for name, wide in (("a", 1), ("b", 3)):
        Path("set", name).mkdir(parents=True)
        for number in range(6):
            Image.new("RGB", (32, 16) if number < wide else (16, 16), (number, wide, 0)).save(
                f"set/{name}/{number}.png"
            )
    run = train("set", "run", "--buckets", "--image-size", 16, "--max-steps", 1)
    assert vca_gen.evaluate(ckpt=run, ref="set", image_size="12x20", **QUICK).protocol["labels"] == "data"


def test_statistics_of_another_size_are_refused(data, sit_run):
    cli("stats", data, "--features", "pixels", "--image-size", 16)
    with pytest.raises(UserError, match="--image-size 8"):
        vca_gen.evaluate(ckpt=sit_run, ref="stats.npz", out="result.json", **QUICK)


def test_repeats_in_a_reference_change_nothing():
    samples, reference = np.random.default_rng(0).normal(size=(2, 60, 5))
    for metric in (vca_gen.density_and_coverage, vca_gen.precision_and_recall):
        assert metric(samples, np.repeat(reference, 7, 0)) == metric(samples, reference)
    assert vca_gen.density_and_coverage(reference, np.repeat(reference, 7, 0)) == (1, 1)


def test_a_public_metric_takes_arrays_and_refuses_too_few_rows():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 20, 5))
    tensors = torch.from_numpy(ours), torch.from_numpy(theirs)
    assert vca_gen.kernel_distance(ours, theirs) == vca_gen.kernel_distance(*tensors)
    assert vca_gen.inception_score(ours) == vca_gen.inception_score(tensors[0])
    by_numpy = vca_gen.Gaussian(ours.mean(0), np.cov(ours.T))
    assert vca_gen.frechet_distance(vca_gen.Gaussian.fit(ours), by_numpy) < 1e-9
    for metric in (vca_gen.density_and_coverage, vca_gen.precision_and_recall, vca_gen.frechet_distance):
        with pytest.raises(UserError):
            metric(ours[:3], theirs[:3])


def as_jpeg(pixels, quality):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def test_copies_are_found_among_versions_and_when_shifted_and_the_set_is_read_once(sit_run, data):
    coarse = np.random.default_rng(0).integers(0, 256, (80, 12, 12, 3), np.uint8)
    pictures = np.stack([Image.fromarray(each).resize((66, 66), Image.Resampling.BICUBIC) for each in coarse])
    own = pictures[:40, :64, :64]
    np.savez("training", [as_jpeg(each, quality) for each in own for quality in (15, 30, 50, 70, 95)])
    for samples, share in ((own, 1), (pictures[:40, 2:, 2:], 1), (pictures[40:, :64, :64], 0)):
        np.savez("samples", samples)
        found = vca_gen.evaluate(
            samples="samples.npz", ref="samples.npz", memorisation="training.npz", features="pixels"
        )
        assert found.metrics["memorised"] == share
    with mock.patch.object(ImageSource, "read", autospec=True, side_effect=ImageSource.read) as read:
        vca_gen.evaluate(ckpt=sit_run, ref="samples.npz", memorisation=data, cfg_scale=[1, 2], out="a.json", **QUICK)
    assert read.call_count == 21


def test_a_huge_label_is_refused(data):
    np.savez("samples", np.zeros((2, 8, 8, 3), np.uint8), np.array([0, 2**31 - 1]))
    with pytest.raises(UserError, match="limit"):
        vca_gen.evaluate(samples="samples.npz", ref=data, features="pixels", by_class=True)


def test_unfinished_work_is_not_reused_under_another_attention(data, capsys):
    torch.save(dict(vca_gen.create_model("SiT-Nano/4", "softmax", 8, 3, 3).state_dict()), "bare.pt")
    command = ["evaluate", "--ckpt", "bare.pt", "--family", "SiT", "--ref", data, *FLAGS]
    with mock.patch("vca_gen.evaluation.evaluate.summarise_sets", side_effect=UserError("killed")):
        for attention in ("softmax", "hydra"):
            refusal(capsys, *command, "--attention", attention)
    assert len(list(Path("result.json.work").iterdir())) == 2


def test_repeated_flags_add_up_and_jit_s_protocol_makes_99_calls(data, sit_run, capsys):
    command = ["evaluate", "--ckpt", sit_run, "--ref", data, "--out", "result.json", *FLAGS[:4]]
    cli(
        *command,
        *FLAGS[4:],
        "--cfg-scale",
        1,
        "--cfg-scale",
        2,
        "--seed",
        0,
        "--seed",
        1,
        "--sampler",
        "sde",
        "--sampling-method",
        "Heun",
        "--last-step",
        "none",
    )
    points = [each["protocol"] for each in json.loads(Path("result.json").read_text())["sweep"]]
    assert [(each["cfg_scale"], each["seed"], each["sampler"]) for each in points] == [
        (scale, [0, 1], "sde_heun") for scale in (1, 2)
    ]
    assert "one number or two" in refusal(capsys, *command, "--num-sampling-steps", "2,100")
    cli(*command, "--config", "fid/jit-b-16")
    assert json.loads(Path("result.json").read_text())["protocol"]["network_calls"] == 99


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["CLIP", "Siglip", "ViTMAE", "Dinov2"])
def test_a_folder_of_transformers_gives_features_at_its_preprocessor_s_size(kind):
    import transformers

    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = small | {"image_size": 32 if kind == "Dinov2" else 16, "patch_size": 4}
    shape = {"vision_config": vision, "text_config": small} if kind in ("CLIP", "Siglip") else vision
    getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**shape)).save_pretrained("model")
    sizes = (
        {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
        if kind in ("CLIP", "Dinov2")
        else {"size": 16}
    )
    Path("model/preprocessor_config.json").write_text(
        json.dumps(sizes | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    model, images = load_pretrained("timm:model"), torch.randn(2, 3, 16, 16)
    assert model.side == 16 and model.pooled(images).shape == (2, 16)
    assert torch.equal(model.pooled(images), model.pooled(images))


def reported(capsys, *arguments):
    capsys.readouterr()
    with mock.patch("vca_gen.commands.reporting.report.plot_curves") as plotted:
        cli("report", *arguments)
    return capsys.readouterr().out, plotted.call_args.args[1] if plotted.called else []


@pytest.mark.slow
def test_each_model_has_its_own_curve(data, sit_run, capsys):
    other = shutil.copytree(sit_run, "other")
    for name, run in (("a", sit_run), ("b", other)):
        vca_gen.evaluate(ckpt=run, all_checkpoints=True, ref=data, out=f"{name}.json", **QUICK)
    vca_gen.evaluate(ckpt=[sit_run, other], cfg_scale=[1, 2], ref=data, out="both.json", **QUICK)
    for files, places in ((["a.json", "b.json"], [20, 40]), (["both.json"], [1, 2])):
        (panel,) = reported(capsys, *files)[1]
        assert [[point[0] for point in curve.points] for curve in panel.curves] == [places] * 2


@pytest.mark.parametrize(
    ("flags", "compares"),
    [
        (["--model", "DiT-Nano/4"], False),
        (["--prediction", "data"], False),
        (["--image-size", 16], False),
        (["--time-sampling", "logit-normal"], False),
        (["--attention", "softmax", "--model-options", "depth=1"], True),
    ],
)
def test_losses_that_do_not_compare_are_noted(data, sit_run, capsys, flags, compares):
    table, _ = reported(capsys, sit_run, train(data, "other", "--max-steps", 1, *flags))
    assert ("do not compare" not in table) == compares and ("model.depth" in table) == compares


def test_a_figure_stands_in_the_row_of_its_own_step_and_a_damaged_result_is_refused(data, sit_run, capsys):
    run = shutil.copytree(sit_run, Path("run"))
    (run / "metrics.jsonl").write_text('{"step": 12, "loss": 0.5, "val_loss": 0.75}\n{"step": 19, "loss": 0.25}\n')
    rows = reported(capsys, run)[0].splitlines()
    assert [" 12 " in row for row in rows if "0.75" in row] == [True]
    vca_gen.evaluate(ckpt=run, ref=data, **QUICK)
    whole = (run / "result.json").read_text()
    (run / "result.json").write_text(whole, encoding="utf-8-sig")
    assert "FD-pixels" in reported(capsys, run)[0]
    for damaged in (whole[:200], "null", json.dumps(json.loads(whole) | {"metrics": {"fd_pixels": None}})):
        (run / "result.json").write_text(damaged)
        assert "result.json" in refusal(capsys, "report", run)
