"""Nothing of the user's is overwritten, and nothing of ours is taken for their data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import save_small_vae
from helpers import cli, logged, refusal, train, train_arguments

QUICK = ["--features", "pixels", "--num-fid-samples", 4, "--num-sampling-steps", 2]


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["evaluate", "--ckpt", "run", "--ref", "set/cat", "--sample-dir", "set/cat", *QUICK], "would overwrite"),
        (["evaluate", "--ckpt", "run", "--ref", "set", "--sample-dir", "set/cat", *QUICK], "holds other files"),
        (["evaluate", "--ckpt", "run", "--ref", "a.npz", "--save-npz", "a.npz", *QUICK], "would overwrite"),
        (["evaluate", "--samples", "a.npz", "--ref", "set", "--out", "a.npz", *QUICK], "would overwrite"),
        (["evaluate", "--ckpt", "run", "nowhere", "--ref", "set", *QUICK], "nowhere does not exist"),
        (["evaluate", "--ckpt", "run", "--ref", "set", "--sample-dir", "a.npz", *QUICK], "takes a folder"),
        (["evaluate", "--samples", "run", "--ref", "set", *QUICK], "is a training run"),
        (["stats", "set", "--features", "pixels", "--out", "a.npz"], "holds images"),
        (["sample", "run", "--out", "a.npz/grid.png"], "cannot be written"),
        (["inspect", "run", "--image", "set/cat/000.png", "--out", "set/cat/000.png"], "would overwrite"),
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
    assert everything() == before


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
    assert (run / "metrics.jsonl.earlier").read_bytes() == (sit_run / "metrics.jsonl").read_bytes()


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
    for flags, warned in (([], False), (["--vae", "project/vae"], True)):
        cli("sample", run, "--num-sampling-steps", 1, *flags)
        assert ("another encoder" in capsys.readouterr().err) == warned
    shutil.move("mine", "moved")
    assert "is gone" in refusal(capsys, "export", run, "--out", "exported")
    cli("export", run, "--out", "exported", "--vae", "moved")
    assert (tmp_path / "exported" / "vae" / "config.json").exists()
