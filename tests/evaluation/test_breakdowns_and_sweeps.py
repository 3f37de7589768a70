"""Held-out ratios, classes, copies, sweeps and the report, as a user runs them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import HERE, cli, refusal, train, write_images
from PIL import Image

import vca_gen
from vca_gen.evaluation.config import EvaluateConfig

QUICK = {"features": "pixels", "num_fid_samples": 12, "num_sampling_steps": 2}


def test_the_ratio_is_the_distance_over_that_of_held_out_images(data, sit_run, capsys):
    held_out = write_images(Path("held-out"), {"cat": 12}, seed=1)
    own = vca_gen.evaluate(samples=held_out, ref=data, features="pixels").metrics["fd_pixels"]
    cli("stats", data, "--features", "pixels")
    direct, stored = (
        vca_gen.evaluate(out="result.json", ckpt=sit_run, ref=ref, ref_val=held_out, **QUICK).metrics
        for ref in (data, "stats.npz")
    )
    assert direct["fd_ratio_pixels"] == pytest.approx(direct["fd_pixels"] / own) and stored == pytest.approx(direct)
    assert {"kid_pixels", "density_pixels", "coverage_pixels"} < direct.keys()
    assert "same images" in refusal(
        capsys, "evaluate", "--samples", held_out, "--ref", data, "--ref-val", data, "--features", "pixels"
    )


def test_classes_are_matched_by_name_and_the_worst_comes_first(data, capsys):
    samples = Path(shutil.copytree(data, "samples"))
    shutil.rmtree(samples / "cat")
    shutil.rmtree(samples / "red panda")
    write_images(samples, {"red panda": 5, "zebra": 3}, seed=5)
    rows = vca_gen.evaluate(samples=samples, ref=data, features="pixels", by_class=True).by_class
    assert [(row["class"], row["samples"], row["reference"]) for row in rows] == [
        ("red panda", 5, 6),
        ("dog", 8, 8),
        ("zebra", 3, 0),
    ]
    alone = vca_gen.evaluate(samples=samples / "red panda", ref=data / "red panda", features="pixels").metrics
    assert [row["fd_pixels"] for row in rows] == [pytest.approx(alone["fd_pixels"]), pytest.approx(0, abs=1e-9), None]
    cli("stats", data, "--features", "pixels")
    assert "not statistics" in refusal(
        capsys, "evaluate", "--samples", samples, "--ref", "stats.npz", "--by-class", "--features", "pixels"
    )


def test_written_samples_keep_their_labels(data, sit_run):
    how = {"ref": data, "by_class": True, "features": "pixels"}
    drawn = vca_gen.evaluate(
        out="result.json", ckpt=sit_run, **how | QUICK, sample_dir="drawn", save_npz="drawn.npz", labels="balanced"
    )
    for samples in ("drawn", "drawn.npz"):
        assert vca_gen.evaluate(samples=samples, **how).by_class == [pytest.approx(row) for row in drawn.by_class]
    cli(
        "sample",
        sit_run,
        "--num-sampling-steps",
        2,
        "--class-labels",
        "dog",
        "cat",
        "--sample-dir",
        "two",
        "--no-captions",
        "--gap",
        0,
    )
    rows = [json.loads(line) for line in Path("two/metadata.jsonl").read_text().splitlines()]
    assert [row["label"] for row in rows] == ["dog", "cat"]
    assert np.array_equal(Image.open("sample.png"), np.hstack([Image.open(f"two/{row['file_name']}") for row in rows]))


@pytest.mark.parametrize("names", [["001", "002", "003"], [str(index) for index in range(12)]])
def test_oblong_samples_of_numbered_classes_score_again_as_they_did(names, capsys):
    real = write_images(Path("real"), dict.fromkeys(names, 2))
    run, how = train(real, "run", "--image-size", "4x8", "--max-steps", 1), {"ref": real, "features": "pixels"}
    drawing = QUICK | {
        "num_fid_samples": 2 * len(names),
        "labels": "balanced",
        "sample_dir": "drawn",
        "save_npz": "drawn.npz",
    }
    drawn = vca_gen.evaluate(out="result.json", ckpt=run, **how | drawing, by_class=True)
    assert vca_gen.evaluate(samples="drawn", **how, by_class=True).by_class == [
        pytest.approx(row) for row in drawn.by_class
    ]
    assert vca_gen.evaluate(samples="drawn.npz", **how).metrics == pytest.approx(drawn.metrics)
    if len(names) > 10:
        assert "by position or by name" in refusal(
            capsys, "evaluate", "--samples", "drawn.npz", "--ref", real, "--features", "pixels", "--by-class"
        )


def test_neither_the_reference_s_split_nor_duplicates_hide_copies(data):
    shutil.copytree(data, "set/train")
    write_images(Path("set/test"), {"cat": 4}, seed=3)
    for path in Path("set/train").glob("*/*.png"):
        Image.fromarray(np.asarray(Image.open(path)) | 1).save(path.with_suffix(".bmp"))
    result = vca_gen.evaluate(
        samples=data, ref="set", split="test", memorisation="set", memorisation_split="train", features="pixels"
    )
    assert (result.metrics["memorised"], result.metrics["memorised_held_out"]) == (1, 0)


def test_a_report_shows_a_time_shift_and_takes_an_earlier_release_s_result(data, sit_run):
    for name, shift in (("plain", 1), ("shifted", 3)):
        vca_gen.evaluate(ckpt=sit_run, ref=data, out=f"{name}.json", time_shift=shift, **QUICK)
    earlier = json.loads(Path("plain.json").read_text())
    del earlier["protocol"]["internal_guidance"], earlier["protocol"]["condition_scale"]
    Path("earlier.json").write_text(json.dumps(earlier))
    for other, differs in (("earlier.json", False), ("shifted.json", True)):
        cli("report", "plain.json", other)
        assert [word in Path("table.md").read_text() for word in ("time shift", "different protocols")] == [differs] * 2


@pytest.mark.slow
def test_a_model_of_six_photographs_is_called_out_and_a_healthy_one_is_not(data, sit_run, capsys):
    from sklearn.datasets import load_sample_images

    photographs = [each[:, left : left + 213] for each in load_sample_images().images for left in (0, 213, 426)]
    for index, pixels in enumerate(photographs):
        Path(f"six/{index}").mkdir(parents=True)
        Image.fromarray(pixels).resize((8, 8), Image.Resampling.BOX).save(f"six/{index}/photo.png")
    quick = ["--config", "fast", "--no-route", "--no-flip", "--model-options", "depth=1", "--prediction", "data"]
    quick += ["--max-steps", 300, "--lr", 1e-2, "--lr-schedule", "cosine"]
    how = QUICK | {"num_fid_samples": 24, "num_sampling_steps": 4, "sampler": "euler"}
    copying = vca_gen.evaluate(
        ckpt=train("six", "run", *quick, model="SiT-Nano/2"), ref="six", memorisation="six", **how
    )
    assert copying.metrics["memorised"] > 0.5 and copying.metrics["memorised_held_out"] == 0
    assert copying.memorisation["copies_training_images"] and list(Path().rglob("result-closest.png"))
    assert copying.memorisation["closest"][0]["training_image"].endswith("/photo.png")
    healthy = vca_gen.evaluate(out="result.json", ckpt=sit_run, ref=data, memorisation=data, **how)
    assert healthy.metrics["memorised"] == 0 and not healthy.memorisation["copies_training_images"]


def test_every_point_of_a_sweep_gets_the_held_out_share_of_copies(data, sit_run):
    shutil.copytree(data, "held-out")
    paths = sorted(Path("held-out").glob("*/*.png"))
    for seed, path in enumerate(paths[3:]):
        shape = np.asarray(Image.open(path)).shape
        Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)).save(path)
    how = QUICK | {"num_fid_samples": 4, "num_sampling_steps": [1, 2], "sampler": "euler"}
    vca_gen.evaluate(out="result.json", ckpt=sit_run, ref=data, ref_val="held-out", memorisation=data, **how)
    points = json.loads(Path("result.json").read_text())["sweep"]
    assert [point["metrics"]["memorised_held_out"] for point in points] == [pytest.approx(3 / len(paths))] * 2


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("num_sampling_steps", ["1,000"], 1000),
        ("num_sampling_steps", ["10,250", "1e3"], [10, 250, 1000]),
        ("sampler", "Euler", "euler"),
        ("sampler", ["euler", "HEUN", "heun"], ["euler", "heun"]),
        ("guidance_interval", ["0", "0.7"], (0, 0.7)),
        ("guidance_interval", [[0, 1], "0.2,0.7"], [(0, 1), (0.2, 0.7)]),
    ],
)
def test_one_value_stays_one_and_several_make_a_sweep(name, typed, expected):
    assert getattr(EvaluateConfig.parse({"ckpt": "run", "ref": "real", name: typed}), name) == expected


@pytest.mark.slow
def test_each_point_of_a_sweep_is_what_it_would_be_alone(data, sit_run, capsys):
    shared = {"ckpt": sit_run, "ref": data, "cfg_scale": 2, "out": "result.json"} | QUICK
    sweep = vca_gen.evaluate(
        **shared | {"sampler": ["euler", "heun"], "num_sampling_steps": [2, 3], "guidance_interval": "0,1 0,0.5"}
    ).sweep
    assert [point.protocol["network_calls"] for point in sweep] == [2, 2, 3, 3, 4, 4, 6, 6]
    alone = vca_gen.evaluate(**shared | {"sampler": "heun", "guidance_interval": (0, 0.5)})
    assert sweep[5].metrics == alone.metrics != sweep[4].metrics and Path("result-earlier-1-sweep.png").exists()
    flags = ["evaluate", *HERE, "--ckpt", sit_run, "--ref", data, "--features", "pixels"]
    assert "not for a SiT" in refusal(capsys, *flags, "--sampler", "euler", "ddim")
    assert "lower level" in refusal(capsys, *flags, "--guidance-interval", "0,1", "0.5,0.2")


@pytest.mark.slow
def test_a_report_keeps_names_as_text_and_tells_protocols_apart(data, sit_run, dit_run, capsys):
    first = vca_gen.evaluate(ckpt=sit_run, ref=data, out="=1+1.json", seed=[0, 1], **QUICK)
    vca_gen.evaluate(
        ckpt=dit_run, ref=data, out="a_b & c.json", **QUICK | {"sampler": "dpmpp", "num_sampling_steps": [2, 3]}
    )
    for ending in ("md", "csv", "tex", "tex"):
        cli("report", "=1+1.json", "a_b & c.json", sit_run, "--out", f"table.{ending}")
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert [(row["name"], row["calls"]) for row in rows] == [("'=1+1", "4.0"), ("a_b & c", "2.0"), ("a_b & c", "3.0")]
    assert (float(rows[0]["FD-pixels-12"]), float(rows[0]["FD-pixels-12 deviation"])) == (
        first.metrics["fd_pixels"],
        first.spread["fd_pixels"],
    )
    lines = [line for line in Path("table.tex").read_text().splitlines() if " & " in line]
    assert lines[2].startswith(r"a\_b \& c & DiT-Nano/2") and len({line.count(" & ") for line in lines}) == 1
    assert r"| a\_b \& c" in Path("table.md").read_text() and "protocol" not in rows[0]
    assert Path("table-curves.pdf").read_bytes().startswith(b"%PDF")

    vca_gen.evaluate(ckpt=sit_run, ref=data, out="more.json", **QUICK | {"num_fid_samples": 14})
    cli(
        "report",
        "=1+1.json",
        "more.json",
        dit_run,
        "--names",
        "few",
        "more",
        "unscored",
        "--metrics",
        "fd_pixels",
        "loss",
    )
    assert (
        "Protocol 2 has the number of samples: 14." in (text := Path("table.md").read_text()) and "| unscored" in text
    )
    Path("mine.md").write_text("My notes")
    assert "left alone" in refusal(capsys, "report", "more.json", "--out", "mine.md")
    assert "Did you mean 'fd_pixels'" in refusal(capsys, "report", "more.json", "--metrics", "fd_pixel")
    assert "neither a result" in refusal(capsys, "report", data)


def test_a_report_opens_a_run_whose_checkpoint_was_replaced_by_an_export(sit_run):
    run = Path(shutil.copytree(sit_run, "run"))
    cli("export", run, "--out", "small.safetensors")
    Path("small.safetensors").replace(max(run.glob("checkpoints/*.safetensors")))
    cli("report", run)
    assert "SiT-Nano" in Path("table.md").read_text()
