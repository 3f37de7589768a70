"""Which pictures a run holds out."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, logged, refusal, train, train_arguments, warnings_of
from PIL import Image
from scenes import CPU, bursts, scenes, write_set

import vca_gen
from vca_gen.data.held_out import at_random, by_class_and_group
from vca_gen.data.images import to_pil
from vca_gen.weights.native import checkpoints_in, read_group, read_header, write_weights


def held_out(classes, share=0.1, **settings):
    examples = vca_gen.open_dataset(write_set("set", classes), **settings)
    return by_class_and_group(examples, share, CPU), examples.all_labels()


@pytest.mark.parametrize("seed", range(3))
def test_each_class_gives_its_share_and_keeps_a_picture(seed):
    counts = [1, 1, 2, *np.random.default_rng(seed).integers(3, 60, 5)]
    chosen, labels = held_out({f"c{label}": scenes(count, label) for label, count in enumerate(counts)}, 0.3)
    taken = np.bincount(labels[chosen], minlength=len(counts))
    assert taken.sum() == round(0.3 * sum(counts)) and (taken < counts).all()
    assert np.abs(taken - 0.3 * np.array(counts)).max() < 1.1


def resaved(images, quality):
    def as_jpeg(image):
        to_pil(image).save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)

    return torch.stack(list(map(as_jpeg, images)))


def together(*versions):
    return torch.stack(versions, 1).flatten(0, 1)


@pytest.mark.parametrize(
    ("images", "size"),
    [
        (together(scenes(60), scenes(60)), 2),
        (together(scenes(60), scenes(60).flip(-1)), 2),
        (together(scenes(40), resaved(scenes(40), 50), resaved(scenes(40), 80)), 3),
        (bursts(30, 4), 4),
        (bursts(20, 10), 10),
        (bursts(10, 20), 20),
        (bursts(10, 40), 40),
    ],
)
def test_near_duplicates_stay_together(images, size):
    by_scene = held_out({"all": images})[0].reshape(-1, size)
    assert (by_scene == by_scene[:, :1]).all() and 0.1 <= by_scene.mean() < 0.15


def test_a_picture_in_two_classes_is_on_one_side():
    by_class = held_out({"a": scenes(40), "b": resaved(scenes(40), 90)}, labels="folders")[0].reshape(2, -1)
    assert (by_class[0] == by_class[1]).all() and by_class.sum() == 8


def test_the_bursts_of_a_cache_stay_together():
    cli("encode", write_set("set", {"all": bursts(30, 4)}), "--vae", "none", "--out", "cache")
    by_scene = by_class_and_group(vca_gen.open_dataset("cache"), 0.1, CPU).reshape(-1, 4)
    assert (by_scene == by_scene[:, :1]).all() and by_scene.sum() == 12


@pytest.mark.slow
def test_classes_of_one_picture_are_all_trained_on(capsys):
    write_set("set", {f"c{label:02d}": scenes(1, label, side=8) for label in range(40)})
    cli("train", "--data-path", "set", "--labels", "folders", "--run-dir", "run", "--max-steps", 1, "--no-keep-best")
    assert vca_gen.load_model("run").card.examples_by_class() == [1] * 40
    assert "--val-share" in refusal(capsys, *train_arguments("set", "other", "--labels", "folders", "--val-share", 0.2))


def test_training_pictures_in_val_path_are_not_held_out(data, capsys):
    scored = ["--keep-best", "--score-samples", 4, "--preview-steps", 2, "--max-steps", 1]
    assert "also trained on" in warnings_of(capsys, *train_arguments(data, "run", "--val-path", data, *scored))
    assert "other real pictures" in Path("run/verdict.txt").read_text()
    assert "held-out" not in Path("run/verdict.txt").read_text()
    own = write_set("own", {"cat": scenes(3, side=8)})
    shutil.copytree(data / "cat", shutil.copytree(own, "mixed") + "/cat/z")
    clean, mixed = (
        train(data, Path(f"run-{name}"), "--val-path", name, "--val-labels", "folders", "--max-steps", 1)
        for name in (own, "mixed")
    )
    assert logged(mixed, "val_loss") == logged(clean, "val_loss")


def test_a_run_that_was_split_at_random_resumes_on_that_split(data):
    run = train(data, Path("run"), "--val-share", 0.3, "--max-steps", 1)
    [path] = checkpoints_in(run / "checkpoints")
    header = read_header(path)
    groups = {
        group: {name: each.clone() for name, each in read_group(path, header, group).items()}
        for group in header["crc32"]
    }
    del header["training"]["data"]["holds_out_by_class"], header["training"]["data"]["held_out"]
    write_weights(path, vca_gen.load_model(run).card, groups, header["training"], origin=header["origin"])
    cli("train", "--run-dir", run, "--max-steps", 2)
    recorded = read_header(checkpoints_in(run / "checkpoints")[-1])["training"]["data"]["held_out"]["digests"]
    order = torch.randperm(21, generator=vca_gen.runtime.seeds.generator_for("val share"))
    assert np.flatnonzero(at_random(21, 0.3)).tolist() == sorted(order[:6].tolist())
    assert recorded == vca_gen.open_dataset(data).digests[at_random(21, 0.3)].tolist()
