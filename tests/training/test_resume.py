"""A run is never lost: not to a kill, a signal, a damaged file, a full disk, a changed setting or a second job."""

import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from helpers import (
    ENDLESS,
    ROOT,
    cli,
    final_state,
    finish,
    flip_a_bit,
    logged,
    refusal,
    same_bits,
    start,
    train,
    train_arguments,
    write_images,
)  # fmt: skip

from vca_gen.training.step import TrainStep
from vca_gen.weights.native import checkpoints_in

FLAGS = ["--log-every", 2, "--ckpt-every", 3]


def names_in(run):
    return sorted(path.name.removesuffix(".safetensors") for path in (run / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("alone"), *FLAGS, "--max-steps", 10)


@pytest.fixture(scope="module")
def seven_steps(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("seven"), *FLAGS, "--max-steps", 7)


@pytest.fixture
def run(seven_steps, tmp_path):
    return shutil.copytree(seven_steps, tmp_path / "run")


def assert_ends_alike(run, alone):
    assert same_bits(final_state(run), final_state(alone))
    assert logged(run) == logged(alone)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("DiT-Nano/4", ["--max-grad-norm", 0.1, "--lr-schedule", "cosine", "--decay-steps", 10, "--warmup-steps", 3]),
        ("SiT-Nano/4", ["--precision", "fp16", "--micro-batch-size", 5]),
    ],
)
@pytest.mark.slow
def test_ten_steps_equal_five_and_five(data, tmp_path, model, flags):
    for name, steps in (("whole", 10), ("split", 5), ("split", 10)):
        train(data, tmp_path / name, *FLAGS, *flags, "--max-steps", steps, model=model)
    assert_ends_alike(tmp_path / "split", tmp_path / "whole")
    assert [step for step, _ in logged(tmp_path / "split")] == [2, 4, 6, 8, 10]


def test_the_run_folder_or_its_config_is_enough_to_resume(run, alone):
    cli("train", "--run-dir", run, "--max-steps", 8)
    cli("train", "--config", run / "config.yaml", "--run-dir", run, "--max-steps", 10)
    assert_ends_alike(run, alone)


def test_a_finished_run_is_left_as_it_is(data, run):
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    train(data, run, *FLAGS, "--max-steps", 7)
    assert before == {path: path.read_bytes() for path in run.rglob("*.*")}


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing():
    drill = subprocess.run([sys.executable, ROOT / "tests" / "kill_drill.py", "6"], capture_output=True, text=True)
    assert "the same bits and the same losses" in drill.stdout, drill.stderr[-3000:]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_saves_the_step_it_lands_in(data, alone, tmp_path, monkeypatch, number):
    from vca_gen.commands.main import main

    step_once = TrainStep.__call__

    def signalled(trainer, step, batch):
        for _ in range(2 * (step == 4)):
            signal.raise_signal(number)
        step_once(trainer, step, batch)

    arguments = [str(word) for word in train_arguments(data, tmp_path / "run", *FLAGS, "--max-steps", 10)]
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", signalled)
        assert main(arguments) == 128 + number
    assert names_in(tmp_path / "run") == ["0000003", "0000005.rolling"]
    assert main(arguments) == 0
    assert_ends_alike(tmp_path / "run", alone)


@pytest.mark.slow
def test_a_second_job_is_refused_and_the_first_stops_cleanly(data, tmp_path, capsys):
    arguments = train_arguments(data, tmp_path / "run", *ENDLESS, "--log-every", 1)
    first, metrics = start(*arguments), tmp_path / "run" / "metrics.jsonl"
    try:
        while first.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.1)
        assert "Another job is writing" in refusal(capsys, *arguments)
    finally:
        first.terminate()
    assert "is saved" in finish(first, 128 + signal.SIGTERM)
    assert names_in(tmp_path / "run") == [f"{logged(tmp_path / 'run')[-1][0]:07d}.rolling"]


def test_milestones_stay_and_rolling_saves_give_way(data, tmp_path):
    train(data, tmp_path / "run", "--max-steps", 10, "--ckpt-every", 4, "--save-every-minutes", 1e-9)
    assert names_in(tmp_path / "run") == ["0000004", "0000008", "0000009.rolling", "0000010"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: flip_a_bit(content, len(content) // 2),
        lambda content: flip_a_bit(content, content.index(b"red panda")),
        lambda content: flip_a_bit(content, content.index(b"raw.blocks.3.mlp.fc2.weight") + 26),
    ],
    ids=["empty", "cut short", "a bit of a tensor", "a bit of the header", "a bit of a name"],
)
def test_a_damaged_newest_checkpoint_falls_back_loudly(data, run, alone, capsys, damage):
    newest = checkpoints_in(run / "checkpoints")[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "lo')
    train(data, run, *FLAGS, "--max-steps", 10)
    assert f"warning: {newest} is damaged" in capsys.readouterr().err
    assert newest.with_name(f"{newest.name}.damaged").exists()
    assert_ends_alike(run, alone)


def test_a_run_with_no_whole_checkpoint_is_not_started_afresh(data, run, capsys):
    for path in checkpoints_in(run / "checkpoints"):
        path.write_bytes(b"")
    assert "Every checkpoint" in refusal(capsys, *train_arguments(data, run, "--max-steps", 10))
    assert len(logged(run)) == 4


def test_a_full_disk_loses_nothing_already_saved(data, run, alone, capsys):
    before, limits = names_in(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        message = refusal(capsys, *train_arguments(data, run, *FLAGS, "--max-steps", 10))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not write" in message and names_in(run) == before
    assert_ends_alike(train(data, run, *FLAGS, "--max-steps", 10), alone)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--lr", 0.5], "lr"),
        (["--global-batch-size", 4], "global_batch_size"),
        (["--global-seed", 1], "global_seed"),
        (["--model", "DiT-Nano/4"], "model"),
        (["--attention", "softmax"], "attention"),
        (["--attention-options", "local=false"], "attention_options"),
        (["--image-size", 16], "image_size"),
        (["--prediction", "noise"], "prediction"),
        (["--flip"], "flip"),
    ],
)
def test_a_changed_setting_is_refused_by_name(data, run, capsys, flags, name):
    config = (run / "config.yaml").read_text()
    assert f"{name} was" in refusal(capsys, *train_arguments(data, run, "--max-steps", 10, *flags))
    assert (run / "config.yaml").read_text() == config


def test_data_may_move_but_not_change(data, run, alone, tmp_path, capsys):
    moved = shutil.copytree(data, tmp_path / "moved")
    train(moved, run, *FLAGS, "--max-steps", 10, "--num-workers", 0)
    assert_ends_alike(run, alone)
    write_images(moved, {"cat": 8})
    assert "data_path was '21 files" in refusal(capsys, *train_arguments(moved, run, "--max-steps", 12))


@pytest.mark.slow
def test_the_config_of_an_extended_run_repeats_it(data):
    flags = ["--model", "SiT-Nano/2", "--route", "--lr-schedule", "cosine", "--log-every", 1, "--max-steps"]
    for steps in (5, 10):
        run = train(data, Path("run"), *flags, steps)
    cli("train", "--config", run / "config.yaml", "--run-dir", "again")
    written = yaml.safe_load((run / "config.yaml").read_text())
    assert logged(Path("again")) == logged(run) and (written["route_until"], written["decay_steps"]) == (4, 5)
