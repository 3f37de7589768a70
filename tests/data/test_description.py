"""A run's own pictures: later jobs reopen just those, and its cache follows them."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import cli, final_state, logged, refusal, same_bits, train, train_arguments, warnings_of, write_images
from PIL import Image

from vca_gen import load_model
from vca_gen.commands.main import main
from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.training.step import TrainStep
from vca_gen.weights.native import checkpoints_in, read_header

SCORING = ["--features", "pixels", "--num-fid-samples", 4, "--num-sampling-steps", 1]


@pytest.fixture
def photos():
    return write_images(Path("photos"), {"cat": 6, "dog": 6})


def scored(run, *flags):
    cli("evaluate", "--ckpt", run, *SCORING, *flags)
    result = json.loads(Path(run, "result.json").read_text())
    return result["protocol"]["reference"]["count"], result["metrics"]["fd_pixels"]


def test_a_run_on_one_split_is_scored_against_that_split(monkeypatch):
    write_images(Path(), {"set": 20})
    rows = [f"{index:03d}.png,{'ab'[index % 2]},{'train' if index < 12 else 'test'}" for index in range(20)]
    Path("l.csv").write_text("\n".join(["file,label,split", *rows]))
    run = train("set", Path("run").absolute(), "--labels", "l.csv", "--split", "train", "--max-steps", 1)
    Path("only").mkdir()
    for index in range(12):
        shutil.copy(f"set/{index:03d}.png", "only")
    expected = scored(run, "--ref", "only")
    monkeypatch.chdir("only")
    assert scored(run) == pytest.approx(expected) and expected[0] == 12


def test_a_grey_model_of_colour_files_is_scored_against_them_in_grey(photos):
    run = train(photos, "run", "--channels", 1, "--max-steps", 1)
    Path("grey").mkdir()
    for index, path in enumerate(sorted(photos.rglob("*.png"))):
        Image.open(path).convert("L").save(f"grey/{index}.png")
    assert scored(run) == pytest.approx(scored(run, "--ref", "grey"), rel=1e-3)


def test_a_run_that_skipped_a_broken_picture_is_scored_against_the_rest(photos):
    Path("photos/cat/000.png").write_bytes(b"no picture")
    assert scored(train(photos, "run", "--skip-broken", "--max-steps", 1))[0] == 11


CHANGES = {
    "replaced": lambda: write_images(Path("photos"), {"cat": 1}, seed=5),
    "added": lambda: Image.new("RGB", (8, 8), "red").save("photos/cat/new.png"),
    "removed": lambda: Path("photos/dog/000.png").unlink(),
    "moved to another class": lambda: Path("photos/cat/005.png").rename("photos/dog/-.png"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_pictures_are_not_taken_for_the_run_s_own(photos, change, capsys):
    run = train(photos, "run", "--max-steps", 1)
    CHANGES[change]()
    assert "no longer holds" in refusal(capsys, "evaluate", "--ckpt", run, *SCORING)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_run_takes_changed_pictures_in_one_command_with_or_without_its_cache(photos, change):
    runs = [train(photos, Path(name), "--max-steps", 3, f"--{name}") for name in ("encode", "no-encode")]
    CHANGES[change]()
    for run in runs:
        cli("train", "--run-dir", run, "--allow-changed", "data")
    assert same_bits(*map(final_state, runs)) and load_model(runs[0]).card.step == 6
    assert scored(runs[0])[0] == len(list(photos.rglob("*.png")))


@pytest.mark.slow
def test_only_added_pictures_are_encoded_and_the_held_out_ones_stay(photos, vae_folder):
    run = train(photos, Path("run"), "--vae", vae_folder, "--encode", "--val-share", 0.25, "--max-steps", 1)
    CHANGES["added"]()
    with mock.patch.object(VAE, "moments", autospec=True, side_effect=VAE.moments) as encoded:
        cli("train", "--run-dir", run, "--allow-changed", "data")
    assert sum(len(call.args[1]) for call in encoded.call_args_list) == 2  # The picture and its mirror image.
    assert sum(load_model(run).card.examples_by_class()) == 10


def test_a_broken_picture_that_stopped_the_encoding_may_be_deleted(photos, capsys):
    broken = Path("photos/dog/003.png")
    broken.write_bytes(broken.read_bytes()[:60])
    command = train_arguments(photos, "run", "--encode", "--max-steps", 2)
    assert "003.png" in refusal(capsys, *command)
    broken.unlink()
    cli(*command)
    assert same_bits(final_state(Path("run")), final_state(train(photos, Path("clean"), "--max-steps", 2)))


@pytest.mark.parametrize("then", ["added", "another size", "a damaged shard", "no manifest"])
def test_a_run_that_was_killed_before_its_first_save_mends_its_cache(photos, then):
    with mock.patch.object(TrainStep, "__call__", side_effect=KeyboardInterrupt):
        assert main([str(word) for word in train_arguments(photos, "run", "--encode", "--max-steps", 2)])
    flags = ["--max-steps", 2, "--image-size", 4 if then == "another size" else 8]
    if then == "added":
        CHANGES[then]()
    elif then == "a damaged shard":
        Path("run/cache/shard-00000.safetensors").write_bytes(b"")
    elif then == "no manifest":
        Path("run/cache/manifest.json").unlink()
    run, clean = train(photos, Path("run"), "--encode", *flags), train(photos, Path("clean"), *flags)
    assert same_bits(final_state(run), final_state(clean))


def test_a_cache_of_pixels_is_about_their_size():
    cli("encode", write_images(Path("set"), {"cat": 20}, size=32), "--vae", "none", "--out", "cache")
    assert sum(path.stat().st_size for path in Path("cache").iterdir()) < 1.1 * 20 * 3 * 32 * 32


@pytest.mark.slow
@pytest.mark.parametrize("moved", ["project/run", "project"])
def test_a_renamed_run_goes_on_and_replaces_its_own_outputs(moved):
    write_images(Path("project/photos"), {"cat": 6, "dog": 6})

    def draw_and_export(run):
        cli("sample", run, "--num-sampling-steps", 1, "--sample-dir", "drawn", "--out", "grid.png")
        cli("export", run, "--out", "export")
        return np.asarray(Image.open("grid.png"))

    before = draw_and_export(train("project/photos", "project/run", "--encode", "--max-steps", 2))
    Path(moved).rename("renamed")
    run = Path("project/run".replace(moved, "renamed"))
    cli("train", "--run-dir", run, "--max-steps", 30)
    assert (draw_and_export(run) != before).any() and load_model("export").card.step == logged(run)[-1][0] == 30
    assert scored(run)[0] == 12


@pytest.mark.parametrize(("length", "is_repeated"), [(["--epochs", 4], False), (["--max-steps", 6], True)])
def test_a_finished_run_trains_on_added_pictures_for_as_long_again(photos, length, is_repeated):
    run = train(photos, Path("run"), *length)
    for end in (12, 18):
        Image.new("RGB", (8, 8), (end, 0, 0)).save(f"photos/cat/new-{end}.png")
        cli("train", "--run-dir", run, "--allow-changed", "data", *length * is_repeated)
        assert load_model(run).card.step == end


def held_out_by(run):
    return read_header(checkpoints_in(Path(run, "checkpoints"))[-1])["training"]["data"]["held_out"]["digests"]


def test_a_fine_tune_with_a_new_class_holds_out_nothing_that_its_source_has_learned(photos):
    flags = ["--val-share", 0.25, "--max-steps"]
    source = train(photos, "source", *flags, 1)
    write_images(photos, {"ant": 6}, seed=3)
    for steps in (1, 2):
        assert held_out_by(train(photos, "run", "--init-from", source, *flags, steps)) == held_out_by(source)


def test_a_run_whose_held_out_pictures_are_gone_says_so(photos, capsys):
    run = train(photos, "run", "--val-share", 0.25, "--max-steps", 1)
    write_images(photos, {"cat": 6, "dog": 6}, seed=3)
    assert "cannot be found" in warnings_of(capsys, "train", "--run-dir", run, "--allow-changed", "data")


def test_a_copy_that_trains_on_or_a_new_run_under_the_same_name_is_another_model(photos, capsys):
    first, second = (train(photos, name, "--max-steps", steps) for name, steps in (("first", 1), ("second", 2)))
    cli("export", train(photos, "run", "--init-from", first, "--max-steps", 1), "--out", "export")
    cli("train", "--run-dir", shutil.copytree("run", "copy"), "--max-steps", 2)
    assert "another model" in refusal(capsys, "export", "copy", "--out", "export")
    Path("run").rename("earlier")
    train(photos, "run", "--init-from", second, "--max-steps", 1)
    assert "another model" in refusal(capsys, "export", "run", "--out", "export")
