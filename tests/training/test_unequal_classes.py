"""--balance-classes and --fill-to."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, final_state, refusal, same_bits, train
from PIL import Image
from scenes import drawing, scenes, write_set
from torchvision.datasets import ImageFolder

import vca_gen
from vca_gen.training.step import TrainStep

COUNTS = {"common": 40, "rare": 3, "some": 9}
CLASSES = {name: scenes(count, seed, side=8) for seed, (name, count) in enumerate(COUNTS.items())}
FILL = ["--class-folders", "--sample-dir", "more", "--fill-to"]


@pytest.mark.parametrize("batch", [2, 9, 16])
def test_classes_take_equal_turns_and_every_picture_gets_some(batch):
    examples = vca_gen.open_dataset(write_set("set", CLASSES))
    indices = torch.cat([examples.step_examples(batch, 0, step, balanced=True)[1] for step in range(1800 // batch)])
    counts = examples.read_labels()[indices].bincount()
    assert counts.max() - counts.min() <= 1 and len(indices.unique()) == 52


def test_a_balanced_run_trains_on_equal_classes_and_resumes_exactly(monkeypatch, capsys):
    flags, labels, step = ["--balance-classes", "--label-dropout", 0, "--max-steps"], Counter(), TrainStep.__call__
    parted = [train(write_set("set", CLASSES), Path("parted"), *flags, steps) for steps in (1, 3)][-1]
    monkeypatch.setattr(TrainStep, "__call__", lambda *given: labels.update(given[2].labels.tolist()) or step(*given))
    assert same_bits(final_state(train("set", Path("whole"), *flags, 3)), final_state(parted))
    assert labels == {0: 8, 1: 8, 2: 8}
    assert "balance_classes was" in refusal(capsys, "train", "--run-dir", "whole", "--no-balance-classes")


def test_each_class_is_topped_up_without_copies(capsys):
    run, fresh = train(write_set("set", CLASSES), "run", "--max-steps", 1, "--val-share", 0.2), scenes(101, 9, side=8)
    pools = [torch.stack([fresh[:100], own[torch.arange(100) % len(own)]], 1).flatten(0, 1) for own in CLASSES.values()]
    with drawing(lambda _, label: pools[label]):
        cli("sample", run, *FILL, 20)
    written = ImageFolder("more")
    assert Counter(written.classes[label] for label in written.targets) == {"rare": 17, "some": 11}
    new = {image.permute(1, 2, 0).numpy().tobytes() for image in fresh}
    assert all(np.asarray(Image.open(path)).tobytes() in new for path, _ in written.samples)
    assert "larger --fill-to" in refusal(capsys, "sample", run, *FILL, 3) and len(ImageFolder("more")) == 28


def test_a_class_that_is_only_copied_is_named_and_an_export_is_refused(capsys):
    run = train(write_set("set", CLASSES), "run", "--max-steps", 1)
    with drawing(lambda _, label: CLASSES["rare"] if label == 1 else scenes(50, 9, side=8)):
        assert "Wrote 3 images to more, but rare lacks 9" in refusal(capsys, "sample", run, *FILL, 12)
    cli("export", run, "--out", "export.safetensors")
    assert "run's folder" in refusal(capsys, "sample", "export.safetensors", *FILL, 12)
    assert "--class-folders" in refusal(capsys, "sample", run, "--fill-to", 12)
