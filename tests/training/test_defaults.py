"""What a run does when nothing is said, and what a fine-tune takes over."""

import gc
import shutil
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, TINY, cli, final_state, refusal, train, train_arguments, write_images
from PIL import Image

import vca_gen
from vca_gen import Pipeline, load_model
from vca_gen.runtime.devices import default_device
from vca_gen.training.step import TrainStep

SYNSETS = {"n01440764": 2, "n01443537": 2}


def settings_of(run):
    return yaml.safe_load((Path(run) / "config.yaml").read_text())


def is_raw(model, run):
    return torch.equal(model.final_layer.linear.weight, final_state(run)["raw.final_layer.linear.weight"])


@pytest.mark.slow
def test_a_short_run_and_a_short_fine_tune_under_a_paper_s_config_draw_what_they_learned():
    source = None
    for name, colour in (("blue", (0, 0, 220)), ("red", (220, 0, 0))):
        Path(name).mkdir()
        Image.new("RGB", (4, 4), colour).save(f"{name}/0.png")
        flags = [
            "--config",
            "sit-s-2",
            "--image-size",
            4,
            "--max-steps",
            80,
            "--lr",
            5e-3,
            "--model-options",
            "depth=1",
        ]
        source = train(name, f"run-{name}", *flags, *(["--init-from", source] if source else []), model="SiT-Nano/2")
        drawn = Pipeline.from_pretrained(source)([0] * 4, 1, num_steps=4, output_type="np", seed=0).images
        assert np.abs(255 * drawn.mean((0, 1, 2)) - colour).max() < 40


def test_an_ema_that_is_still_its_start_gives_way_to_the_raw_weights(data, sit_run):
    run = train(data, Path("run"), "--max-steps", 3, "--no-ema-warmup", "--init-from", sit_run)
    cli("export", run, "--out", "export")
    assert is_raw(load_model(run), run) and is_raw(load_model("export"), run)
    assert not is_raw(load_model(run, weights="ema"), run) and not is_raw(load_model(sit_run), sit_run)
    state = load_model(sit_run).state_dict()
    torch.save({"model": dict(state), "ema": {name: 0 * each for name, each in state.items()}}, "0002000.pt")
    assert load_model("0002000.pt", family="SiT").final_layer.linear.weight.any()


@pytest.mark.parametrize(
    ("classes", "flags", "mirrors"),
    [
        ({"left": 2}, [], False),
        ({"left": 2}, ["--flip"], True),
        ({"left": 2}, ["--config", "paper"], True),
        (SYNSETS, [], True),
    ],
)
def test_pictures_are_mirrored_only_where_that_is_known_to_be_right(classes, flags, mirrors):
    assert settings_of(train(write_images(Path("set"), classes), "run", "--max-steps", 1, *flags))["flip"] is mirrors


@pytest.mark.parametrize(("name", "is_turned"), [("phone", True), ("n01440764", False)])
def test_all_photos_but_imagenet_s_are_turned_upright(name, is_turned):
    pixels, exif = np.tri(8, dtype=np.uint8) * 255, Image.Exif()
    exif[0x0112] = 3
    Path("set", name).mkdir(parents=True)
    Image.fromarray(pixels).save(f"set/{name}/0.png", exif=exif)
    Image.fromarray(pixels // 2).save(f"set/{name}/1.png", exif=exif)
    expected = np.stack([pixels, pixels // 2])[:, ::-1, ::-1] if is_turned else np.stack([pixels, pixels // 2])
    example, _ = vca_gen.open_dataset("set", vae="none", channels=1, image_size=8)[0]
    assert np.array_equal(example[0] > 0, expected[0] > 0)
    np.savez("expected.npz", expected)
    assert vca_gen.evaluate(samples="expected.npz", ref="set", features="pixels").metrics["fd_pixels"] < 1e-6


def test_a_run_of_an_earlier_release_keeps_mirroring(tmp_path):
    shutil.copytree(ROOT / "tests/formats/v3", tmp_path, dirs_exist_ok=True)
    cli("train", "--run-dir", "run", "--data-path", "cache", "--max-steps", 4)
    assert settings_of("run")["flip"] is True


@pytest.mark.slow
def test_a_fine_tune_inherits_what_is_left_unsaid(data, teacher):
    flags = ["--config", "fast", "--align-teacher", teacher, "--flip", "--label-dropout", 0.2, "--max-steps", 2]
    cli("export", train(data, "source", *flags, model="SiT-Nano/2"), "--out", "export")
    assert str(teacher).encode() not in Path("export/model.safetensors").read_bytes()
    tuning = ["train", "--data-path", data, "--max-steps", 1, "--sample-every", 0]
    cli(*tuning, "--config", "grow", "--init-from", "source", "--image-size", 16, "--run-dir", "grown")
    expected = {"optimizer": "muon", "time_sampling": "logit-normal", "align_teacher": str(teacher), "flip": True}
    expected |= {"label_dropout": 0.2, "global_batch_size": 8, "route": True, "lr_by_width": 0.1, "lr": None}
    assert settings_of("grown").items() >= expected.items()
    other = ["--data-path", write_images(Path("digits"), {"2": 2, "5": 2}), "--align-teacher", "none"]
    cli(*tuning, "--config", "one-step", "--init-from", "export", *other, "--run-dir", "map")
    assert settings_of("map").items() >= {"optimizer": "muon", "route": False, "flip": False}.items()


def test_the_time_shift_grows_only_where_nothing_else_has_answered_the_size(data, sit_run):
    flags = ["--init-from", sit_run, "--image-size", 16, "--max-steps", 1, "--prediction", "data"]
    assert settings_of(train(data, "run", *flags, "--noise-scale", 2, model="SiT-Nano/8"))["time_shift"] == 1
    assert Pipeline.from_pretrained(sit_run, time_shift=3).at_size(16, 16).card.sampling_flow.time_shift == 3
    assert Pipeline.from_pretrained(sit_run).at_size(16, 16).card.sampling_flow.time_shift == 2


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--model", "SiT-Nano/8"], "--prediction data"),
        (["--model-options", "bottleneck=8"], "--prediction data"),
        *((["--route", "--attention", name], "--no-route") for name in ("agent", "focused_linear", "ei")),
        *((["--model-options", "class_tokens=2", "--attention", name], "class_tokens") for name in ("agent", "cola")),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_a_folder_is_made(data, capsys, flags, reason):
    assert reason in refusal(capsys, *train_arguments(data, "run", "--max-steps", 1, *flags, model="SiT-Nano/2"))
    assert not Path("run").exists()


def test_a_trainer_is_freed_when_train_returns(data):
    made, call = [], TrainStep.__call__
    gc.disable()
    try:
        with mock.patch.object(
            TrainStep, "__call__", lambda step, *rest: made.append(weakref.ref(step.model)) or call(step, *rest)
        ):
            train(data, "run", "--max-steps", 1)
        assert made[0]() is None
    finally:
        gc.enable()


def test_a_config_never_runs_code(data, capsys):
    Path("theirs.py").write_text("open('ran', 'w')")
    Path("base.yaml").write_text("plugin: theirs.py")
    Path("shared.yaml").write_text("extends: base.yaml")
    planning = train_arguments(data, "run", "--config", "shared.yaml", "--dry-run")
    comparing = ["compare", "--data-path", data, "--val-path", data, *TINY, "--variants", "vca", "shared.yaml"]
    for command in (planning, comparing, ["download", "--config", "shared.yaml"]):
        assert "--plugin" in refusal(capsys, *command) and not Path("ran").exists()
    cli(*planning, "--plugin", "theirs.py")
    assert Path("ran").exists()


def test_several_ranks_do_not_fall_back_to_the_cpus(monkeypatch):
    from vca_gen.runtime import processes

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(processes, "why_no_gpu", lambda: "The NVIDIA driver on your system is too old.")
    with pytest.raises(vca_gen.UserError, match=r"too old.*CUDA_VISIBLE_DEVICES"):
        processes.Processes(default_device()).join()
