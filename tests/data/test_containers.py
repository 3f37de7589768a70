"""The same images from every container. Each is written by its format's own library."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from containers import WRITERS, as_class_tars, as_edm2_zip, as_parquet, as_tar, as_webdataset, as_zip, listing
from helpers import TINY, cli, final_state, logged, refusal, same_bits, train, train_arguments, write_images

import vca_gen
from vca_gen.data.held_out import by_class_and_group
from vca_gen.data.sources import archives, parquet
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.containers import open_images
from vca_gen.runtime.storage import file_digests

NAMES = ["cat", "dog", "red panda"]
LABELS = [0] * 7 + [1] * 8 + [2] * 6


def opened(path, **options):
    return vca_gen.open_dataset(path, image_size=8, vae="none", **options)


def contents(dataset):
    return [part.tolist() for part in dataset.read_batch(list(range(len(dataset))), [False] * len(dataset))]


@pytest.fixture(scope="module")
def from_folder(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("from-folder"), "--max-steps", 3)


@pytest.mark.parametrize("write", [*WRITERS, as_class_tars])
@pytest.mark.slow
def test_every_container_gives_the_folder_s_latents_statistics_and_run(data, from_folder, write):
    container = write(data, Path("container"))
    for name, source in (("folder", data), ("other", container)):
        cli("encode", source, "--vae", "none", "--image-size", 8, "--out", f"{name}-cache")
        cli("stats", source, "--features", "pixels", "--out", f"{name}.npz")
    assert contents(opened("other-cache")) == contents(opened("folder-cache"))
    assert np.array_equal(np.load("other.npz")["sigma"], np.load("folder.npz")["sigma"])
    assert opened(container).class_names == (["0", "1", "2"] if write in (as_webdataset, as_edm2_zip) else NAMES)
    assert vca_gen.evaluate(samples=container, ref=container, features="pixels").metrics["fd_pixels"] < 1e-6
    for steps in (1, 3):
        run = train(container, Path("run"), "--max-steps", steps, "--val-path", container)
    assert same_bits(final_state(run), final_state(from_folder))


def test_repa_s_image_folder_takes_its_labels_and_not_its_chunks(data):
    zipfile.ZipFile(as_edm2_zip(data, Path("packed"))).extractall("images")
    assert contents(opened("images"))[1] == LABELS
    Path("images/dataset.json").write_text('{"labels": null}')
    assert len(opened("images").class_names) == 1


def test_several_splits_are_asked_about_and_a_label_of_minus_one_is_refused(data, capsys):
    hub = as_parquet(data, as_parquet(data, Path("hub")), "test", lambda _: -1)
    assert "Give one with --split" in refusal(capsys, *train_arguments(hub, "run"))
    assert contents(opened("hub/data/train*"))[1] == LABELS
    assert "test-00000-of-00002.parquet, row 0 the label -1" in refusal(
        capsys, *train_arguments("hub/data/test*", "run")
    )
    assert (
        vca_gen.evaluate(samples="hub/data/test*", ref="hub/data/train*", features="pixels").metrics["fd_pixels"] < 1e-6
    )


def test_large_parquet_is_encoded_in_order_and_not_trained_on(data, monkeypatch, capsys):
    monkeypatch.setattr(parquet, "MOST_HELD_BYTES", 0)
    assert "vca-gen encode on it first" in refusal(capsys, *train_arguments(as_parquet(data, Path("hub")), "run"))
    cli("encode", "hub", "--vae", "none", "--image-size", 8, "--out", "cache")
    assert contents(opened("cache"))[1] == LABELS


@pytest.mark.parametrize("write", WRITERS)
def test_a_shard_cut_anywhere_is_named(data, write):
    container = write(data, Path("container"))
    path = container if container.is_file() else sorted(container.rglob("train*"))[-1]
    whole = path.read_bytes()
    used = len(whole.rstrip(b"\0"))
    for cut in [0, 1024, 2048, *np.random.default_rng(0).integers(1, used, 12).tolist()]:
        path.write_bytes(whole[:cut])
        with pytest.raises(vca_gen.UserError, match=f"{path.name}.* again"):
            opened(container)


def test_a_damaged_tar_header_does_not_pass_for_the_end(data):
    path = as_tar(data, Path("set"))
    with tarfile.open(path) as archive:
        at = archive.getmembers()[9].offset
    whole = path.read_bytes()
    for damage in (bytes(512), b"x" * 512):
        path.write_bytes(whole[:at] + damage + whole[at + 512 :])
        with pytest.raises(vca_gen.UserError, match=r"set\.tar cannot be read"):
            opened(path)


def test_what_is_not_understood_says_the_way_forward(data, capsys):
    Path("set.tar.zst").write_bytes(b"(\xb5/\xfd")
    Path("set.rar").touch()
    for path, reason in (
        ("set.tar.zst", "decompress it to a .tar"),
        ("set.rar", "parquet, tar or zip"),
        (as_webdataset(data, Path("bare"), False), "no .cls files"),
    ):
        assert reason in refusal(capsys, *train_arguments(path, "run"))


def test_an_archive_is_indexed_once_until_it_changes(data, monkeypatch):
    monkeypatch.setattr(file_digests, "SMALLEST_REMEMBERED", 0)
    monkeypatch.setattr(file_digests, "_SETTLING_NANOSECONDS", 0)
    index, passes = archives._index, []
    monkeypatch.setattr(archives, "_index", lambda path: passes.append(path) or index(path))
    path = as_zip(data, Path("set"))
    assert contents(opened(path)) == contents(opened(path)) and len(passes) == 1
    assert np.array_equal(*(open_images(each, ReadConfig()).digests for each in (path, data)))
    assert len(opened(as_zip(write_images(Path("other"), {"a": 2, "b": 1}), path))) == 3


@pytest.fixture
def flat(data):
    """Each image's file name and class."""
    Path("flat").mkdir()
    images, classes = listing(data)
    return [
        (Path(shutil.copy(path, f"flat/img_{index:02d}.png")).name, classes[label])
        for index, (path, label) in enumerate(images)
    ]


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("labels.csv", "file_name,label\n", "{name},{label}\n"),
        ("labels.csv", "\ufeffMy pets;\r\n\r\nLabel;Image;Note\r\n", '"{label}"; {name};a, b\r\n;;\r\n'),
        ("labels.tsv", "", "C:\\pets\\{name}\t{label}\n"),
        ("labels.txt", "", "val/{name} {index}\n"),
        ("labels.csv", ",id,target\n", "7,{stem},{index}.0\n"),
        ("LOC_val_solution.csv", "ImageId,PredictionString\n", "{stem},n0{index} 1 2 3 4 n09 1 2 3 4\n"),
        ("flat/metadata.csv", "file_name,label\n", "{name},{label}\n"),
        ("flat/metadata.jsonl", "", '{{"file_name": "{name}", "label": {index}}}\n'),
    ],
)
def test_label_files_as_people_save_them(flat, name, header, line):
    lines = [line.format(name=file, stem=file[:-4], label=label, index=NAMES.index(label)) for file, label in flat]
    Path(name).write_bytes((header + "".join(reversed(lines))).encode())
    dataset = opened("flat", labels=None if "metadata" in name else name)
    assert contents(dataset)[1] == LABELS and (dataset.class_names == NAMES) == ("{label}" in line)


def test_a_label_file_is_never_passed_over_or_half_used(flat, data, capsys):
    lines = [f"{file},{label}\n" for file, label in flat]
    Path("flat/answers.csv").write_text("".join(lines))
    assert "answers.csv may hold" in refusal(capsys, *train_arguments("flat", "run"))
    assert len(opened("flat", labels="none").class_names) == 1
    assert logged(
        train(data, Path("held"), "--val-path", "flat", "--val-labels", "flat/answers.csv", "--max-steps", 1),
        "val_loss",
    )
    arguments = train_arguments("flat", "run", "--labels", "flat/answers.csv", "--max-steps")
    cli(*arguments, 1)
    wrong = {
        "no label for 1 image": lines[1:],
        "two labels": [*lines, "img_00.png,dog\n"],
        "which is no class": ["img_00.png,\n", *lines[1:]],
        "data_path was": ["img_00.png,dog\n", *lines[1:]],
    }
    for reason, text in wrong.items():
        Path("flat/answers.csv").write_text("".join(text))
        assert reason in refusal(capsys, *arguments, 2)


@pytest.mark.slow
def test_a_held_out_share_is_never_trained_on_and_resumes(data, capsys):
    whole = opened(data)
    is_held_out = by_class_and_group(whole, 0.2, torch.device("cpu"))
    kept, held = (contents(whole.subset(np.flatnonzero(part)))[0] for part in (~is_held_out, is_held_out))
    assert len(held) == 4 and sorted(kept + held) == sorted(contents(whole)[0])
    for name, steps in (("whole", 3), ("split", 1), ("split", 3)):
        run = train(data, Path(name), "--val-share", 0.2, "--max-steps", steps)
    assert logged(run, "val_loss") == logged(Path("whole"), "val_loss") and logged(run, "epoch") == [(3, 24 / 17)]
    assert "val_share was" in refusal(capsys, *train_arguments(data, run, "--val-share", 0.3))
    scoring = ["--features", "pixels", "--num-fid-samples", 3, "--num-sampling-steps", 1, "--seeds", 0, "--no-report"]
    for _ in range(2):
        cli(
            "compare",
            "--model",
            "SiT-Nano/4",
            "--data-path",
            data,
            *TINY,
            "--val-share",
            0.2,
            "--max-steps",
            1,
            *scoring,
        )
    assert torch.from_numpy(np.load("results/compare/held-out.npz")["arr_0"]).permute(0, 3, 1, 2).tolist() == held
    assert json.loads(Path("results/compare/vca/seed-0/result.json").read_text())["protocol"]["reference"]["count"] == 4
