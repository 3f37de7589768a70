"""Nothing of the user's is overwritten, and nothing of ours is taken for their data."""

import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import save_small_vae
from helpers import HERE, cli, everything, logged, refusal, start, train, train_arguments
from PIL import Image

from vca_gen import UserError
from vca_gen.data.small_sets import write_class_folders
from vca_gen.runtime.storage.files import atomic_write

QUICK = ["--features", "pixels", "--num-fid-samples", 4, "--num-sampling-steps", 2]
CHECKPOINT = "run/checkpoints/0000020.safetensors"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["evaluate", "--ckpt", "run", "--ref", "set/cat", "--sample-dir", "set/cat", *QUICK], "would overwrite"),
        (["evaluate", "--ckpt", "run", "--ref", "set", "--sample-dir", "set/cat", *QUICK], "holds other files"),
        (["evaluate", "--ckpt", "run", "--ref", "a.npz", "--save-npz", "a.npz", *QUICK], "would overwrite"),
        (["evaluate", "--samples", "a.npz", "--ref", "set", "--out", "a.npz", *QUICK[:2]], "would overwrite"),
        (["evaluate", "--ckpt", "run", "nowhere", "--ref", "set", *QUICK], "nowhere does not exist"),
        (["evaluate", "--ckpt", "run", "--ref", "set", "--sample-dir", "a.npz", *QUICK], "takes a folder"),
        (["evaluate", "--samples", "run", "--ref", "set", *QUICK[:2]], "is a training run"),
        (["stats", "set", "--features", "pixels", "--out", "a.npz"], "left alone"),
        (["sample", "run", "--out", "a.npz/grid.png"], "cannot be written"),
        (["inspect", "run", "--image", "set/cat/000.png", "--out", "set/cat/000.png"], "would overwrite"),
        (["evaluate", "--ckpt", "run", "--ref", "set", "--save-npz", "a.npz", *QUICK], "left alone"),
        (["evaluate", "--ckpt", "run", "--ref", "set", "--out", "run/metrics.jsonl", *QUICK], "left alone"),
        (["evaluate", "--samples", "set", "--ref", "set", "--out", CHECKPOINT, "--features", "pixels"], "left alone"),
        (["evaluate", "--ckpt", "run", "--ref", "set", "--sample-dir", "set/new", *QUICK], "among the images"),
        (["stats", "set", "--features", "pixels", "--out", CHECKPOINT], "left alone"),
        (["sample", "run", "--out", "set/cat/000.png"], "left alone"),
        (["sample", "run", "--out", "run/loss.png"], "left alone"),
        (["sample", "run", "--out", "run/samples/0000040.png"], "left alone"),
        (["sample", "run", "--sample-dir", "set/cat"], "holds other files"),
        (
            ["sample", "run", "--per-class", 170, "--columns", 3, "--out", "new/g.webp", "--sample-dir", "s"],
            "16,383 a side",
        ),
        (["inspect", "run", "--out", "set/cat/000.png"], "left alone"),
        (["bench", "--out", "project/config.yaml"], "left alone"),
        (["dataset", "digits", "--out", "set"], "holds other files"),
        (["encode", "set", "--vae", "none", "--out", "project"], "holds other files"),
        (["export", "run", "--out", "run/checkpoints/0000050.safetensors"], "among a run's checkpoints"),
        (["export", "run", "--out", "run"], "a folder of its own"),
        (["export", "run", "--out", "model.pt"], "a folder of its own"),
        (train_arguments("set", "project"), "overwrite its config.yaml"),
        (train_arguments("set", "run/checkpoints"), "run's own folder"),
        (train_arguments("set", "a.npz"), "run's own folder"),
        (train_arguments("set", "run", "--init-from", "other"), "did not start from other"),
        (train_arguments("set/.", "set"), "different folders"),
        (train_arguments("run", "new"), "is a training run"),
    ],
)
def test_a_refused_command_changes_nothing(data, sit_run, capsys, command, reason):
    shutil.copytree(data, "set")
    shutil.copytree(sit_run, "run")
    np.savez("a.npz", np.zeros((4, 8, 8, 3), np.uint8))
    Path("project").mkdir()
    Path("project/config.yaml").write_text("# Mine\nlr: 1\n")
    before = everything()
    assert reason in refusal(capsys, *command)
    assert everything() == before and not Path("new").exists()


def test_a_run_inside_its_data_folder_resumes(data, tmp_path):
    inside = shutil.copytree(data, tmp_path / "set")
    for steps in (1, 2):
        run = train(inside, inside / "results" / "run", "--max-steps", steps, "--log-every", 1)
    assert len(logged(run)) == 2


def test_splits_are_not_taken_for_classes(data, capsys):
    for split in ("test", "train"):
        shutil.copytree(data, f"set/{split}")
    assert "such as set/train" in refusal(capsys, *train_arguments("set", "run"))


def test_a_run_that_lost_its_checkpoints_keeps_its_log(data, sit_run, tmp_path, capsys):
    run = shutil.copytree(sit_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    train(data, run, "--max-steps", 1)
    assert "starts again" in capsys.readouterr().err
    second = (run / "metrics.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    train(data, run, "--max-steps", 1)
    assert (run / "metrics.jsonl.earlier").read_bytes() == (sit_run / "metrics.jsonl").read_bytes() + second


@pytest.mark.slow
def test_a_run_s_config_starts_a_longer_run_from_another_directory(data, sit_run, tmp_path, monkeypatch):
    shutil.copytree(sit_run, "source")
    train(data, "first", "--init-from", "source", "--lr-schedule", "cosine", "--max-steps", 2, "--log-every", 1)
    monkeypatch.chdir("first")
    cli("train", "--config", "config.yaml", "--run-dir", "../longer", "--max-steps", 4)
    cli("train", "--config", "config.yaml", "--run-dir", ".", "--max-steps", 4)
    halfway, floor = (dict(logged(tmp_path / run, "lr"))[3] for run in ("longer", "first"))
    assert (halfway, floor) == pytest.approx((0.55e-3, 0.1e-3))


def test_a_vae_folder_is_neither_overwritten_nor_swapped_unnoticed(data, tmp_path, capsys):
    run = train(data, "run", "--vae", save_small_vae(tmp_path / "mine"), "--max-steps", 1)
    save_small_vae(tmp_path / "project" / "vae", seed=1)
    assert "left alone" in refusal(capsys, "export", run, "--out", "project")
    cli("sample", run, "--num-sampling-steps", 1)
    assert "another encoder" in refusal(capsys, "sample", run, "--vae", "project/vae")
    shutil.move("mine", "moved")
    save_small_vae(tmp_path / "mine", seed=1)
    for command in (["sample", run], ["export", run, "--out", "exported"]):
        assert "no longer holds the VAE" in refusal(capsys, *command)
    shutil.rmtree("mine")
    assert "is gone" in refusal(capsys, "export", run, "--out", "exported")
    cli("export", run, "--out", "exported", "--vae", "moved")
    assert (tmp_path / "exported" / "vae" / "config.json").exists()


@pytest.mark.parametrize("ending", ["png", "jpg", "webp"])
def test_a_rerun_replaces_its_own_outputs_and_leaves_no_mix(sit_run, ending):
    for labels in (["cat", "dog", "dog"], ["red panda"]):
        cli("sample", sit_run, "--class-labels", *labels, *QUICK[-2:], "--out", f"g.{ending}", "--sample-dir", "s")
    assert sorted(path.name for path in Path("s").glob("[!.]*")) == ["000000-red panda.png", "metadata.jsonl"]
    assert len(Path("s/metadata.jsonl").read_text().splitlines()) == 1
    assert Image.open(f"g.{ending}").width < 100


def test_evaluate_and_stats_replace_their_own(data, sit_run, capsys):
    flags = [
        "evaluate",
        *HERE,
        "--ckpt",
        sit_run,
        "--ref",
        "stats.npz",
        *QUICK,
        "--sample-dir",
        "s",
        "--save-npz",
        "s.npz",
    ]
    for count in (5, 3):
        cli("stats", data, "--features", "pixels")
        cli(*flags, "--num-fid-samples", count)
    assert len(list(Path("s").glob("*.png"))) == len(np.load("s.npz")["arr_0"]) == 3
    assert "holds other files" in refusal(capsys, "sample", sit_run, "--sample-dir", "s")


@pytest.mark.slow
def test_a_second_job_on_one_output_is_refused_and_a_killed_one_is_tidied(data, sit_run, capsys):
    flags = ["evaluate", *HERE, "--ckpt", sit_run, "--ref", data, *QUICK, "--save-npz", "s.npz"]
    first = start(*flags, "--num-fid-samples", 10**6)
    try:
        while first.poll() is None and not list(Path().glob("result.json.work/*/0*")):
            time.sleep(0.1)
        assert "Another job is writing --out" in refusal(capsys, *flags)
    finally:
        first.kill()
        first.communicate()
    with pytest.raises(KeyboardInterrupt), mock.patch.object(Path, "unlink"), atomic_write(Path("s.npz")):
        raise KeyboardInterrupt
    assert list(Path().glob(".*.partial"))
    cli(*flags)
    assert sorted(path.name for path in Path().iterdir()) == ["result.json", "s.npz"]


def test_a_data_set_is_finished_and_never_overwritten(capsys):
    images, labels = np.arange(3 * 4, dtype=np.uint8).reshape(3, 2, 2), np.array([0, 1, 1])
    write_class_folders(Path("set"), images, labels, "ab")
    whole = everything()
    Path("set/b/00002.png").write_bytes(b"")
    write_class_folders(Path("set"), images, labels, "ab")
    with pytest.raises(UserError, match="holds other files"):
        write_class_folders(Path("set"), images + 1, labels, "ab")
    assert everything() == whole


def test_our_pictures_never_become_data(data, sit_run, capsys):
    for flags in (["--sample-dir", data / "samples"], ["--out", data / "cat" / "grid.png"]):
        assert "among the images" in refusal(capsys, "sample", sit_run, *flags)
    cli("sample", sit_run, *QUICK[-2:], "--sample-dir", "s", "--out", "s/grid.png")
    cli("evaluate", "--samples", "s", "--ref", data, *QUICK[:2])
    assert "FD-pixels-3 " in capsys.readouterr().out
