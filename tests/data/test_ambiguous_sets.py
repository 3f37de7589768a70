"""Every image and every row is used or accounted for, and a paired picture keeps its contrast and its place."""

import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import cli, refusal, train, train_arguments, write_images
from PIL import Image

import vca_gen
from vca_gen import UserError, load_model
from vca_gen.data.caches import encoding

CORNER = np.kron([[1, 0], [0, 0]], np.ones((4, 4))).astype(np.uint8)


def opened(path="set", **settings):
    return vca_gen.open_dataset(path, **{"vae": "none", "image_size": 8} | settings)


def flat(rows, header="file,label", count=None, name="set"):
    """A flat folder of images, and a label file whose rows get their images' names as {}."""
    write_images(Path(), {name: count or len(rows)})
    lines = [row.format(f"{index:03d}.png") for index, row in enumerate(rows)]
    Path("labels.txt").write_text("\n".join([header, *lines]))
    return {"path": name, "labels": "labels.txt"}


def unreadable(count):
    for index in range(count):
        Path(f"set/cat/photo{index}.heic").write_bytes(b"ftypheic")


@pytest.mark.parametrize(
    ("lose", "settings"),
    [
        (unreadable, {}),
        (lambda count: write_images(Path(), {"set": count}), {}),
        (
            lambda count: Path("labels.csv").write_text("".join(f"{at:03d}.png,cat\n" for at in range(12 + count))),
            {"labels": "labels.csv"},
        ),
    ],
)
@pytest.mark.parametrize("count", [1, 9])
def test_a_stray_image_is_a_note_and_more_are_refused(lose, settings, count):
    write_images(Path("set"), {"cat": 12})
    lose(count)
    if count > 1:
        with pytest.raises(UserError, match=r"9 of 21 images.*--skip-broken"):
            opened(**settings)
    assert len(opened(**settings, skip_broken=count > 1)) == 12


def shards(*names):
    Path("shards").mkdir()
    for seed, name in enumerate(names):
        write_images(Path(f"of-{name}"), {"cat": 1, "dog": 1}, seed=seed)
        with tarfile.open(f"shards/{name}.tar", "w") as archive:
            for label, path in enumerate(sorted(Path(f"of-{name}").glob("*/*"))):
                archive.add(path, f"{name}_{label}.png")
                Path("label").write_text(str(label))
                archive.add("label", f"{name}_{label}.cls")
    return "shards"


@pytest.mark.parametrize("other", ["validation", "testing", "eval", "spare"])
def test_two_series_of_shards_are_not_one_set(other):
    with pytest.raises(UserError, match="--split"):
        opened(shards("training-000", f"{other}-000"))
    assert len(opened("shards", split="train")) == len(opened("shards", split=other)) == 2


def test_a_series_of_shards_starts_at_zero():
    with pytest.raises(UserError, match="shard-000000"):
        opened(shards("shard-000001", "shard-000002"))
    assert len(opened("shards/shard-{000001..000002}.tar")) == 4


def test_a_reference_with_splits_is_asked_about(data):
    write_images(Path("set"), {"train/cat": 3, "test/cat": 3})
    for name, flag in (("ref", "--split"), ("ref_val", "--ref-val-split")):
        with pytest.raises(UserError, match=flag):
            vca_gen.evaluate(**{"samples": data, "ref": data, "features": "pixels", name: "set"})


def test_a_row_labels_only_the_image_of_its_own_folder():
    with pytest.raises(UserError, match=r"train/000.png are about another folder"):
        opened(**flat(["train/{},cat", "train/{},dog"], name="val"))
    Path("labels.txt").write_text("train/000.png,cat\ntrain/001.png,cat\nval/000.png,dog\n/elsewhere/val/001.png,ant")
    assert opened("val", labels="labels.txt").all_labels().tolist() == [1, 0]


@pytest.mark.parametrize("odd", ["cat;dog", "cat dog", "cat|bird", '"cat, dog"', "NA"])
def test_a_label_that_may_be_no_class_is_asked_about(odd):
    settings = flat(["{},cat", "{},dog", "{},red panda", "{}," + odd])
    with pytest.raises(UserError, match="--literal-labels"):
        opened(**settings)
    assert len(opened(**settings, literal_labels=True).class_names) == 4


def test_classes_that_may_lie_one_folder_down_are_asked_about():
    write_images(Path("set"), {"images/cat": 4, "images/dog": 4, "docs": 1})
    with pytest.raises(UserError, match="--labels folders"):
        opened()
    assert opened(labels="folders").class_names == ["docs", "images"]


def test_a_label_file_that_contradicts_the_folders_is_asked_about():
    write_images(Path("set"), {"monday": 2, "tuesday": 1})
    Path("set/labels.csv").write_text("file,label\nmonday/000.png,cat\nmonday/001.png,dog\ntuesday/000.png,cat")
    with pytest.raises(UserError, match="other classes than their folders"):
        opened()


@pytest.mark.parametrize("rows", [["0,{},cat", "1,{},dog"], ["{},cat", "{},dog,5"], ["{},cat", "{}"]])
def test_every_row_has_as_many_cells_as_the_header(rows):
    with pytest.raises(UserError, match="wrong column"):
        opened(**flat(rows))


def test_celeba_s_attributes_are_read():
    settings = flat(["{} -1  1 -1", "{}  1  1  1", "{} -1 -1  1"], "3\nBald Male Young ")
    by_sex = opened(**settings, label_column="Male", condition_columns="Young")
    assert (by_sex.class_names, by_sex.all_labels().tolist()) == (["-1", "1"], [1, 1, 0])
    unlabelled = opened(**settings, condition_columns="Bald,Young")
    assert len(unlabelled.class_names) == 1
    assert unlabelled.read_inputs([0, 1], [False] * 2)["columns"].tolist() == [[-1, -1], [1, 1]]


def test_a_decimal_comma_between_semicolons():
    examples = opened(**flat(["{};30,5", "{};-2"], "file;age"), condition_columns="age")
    assert examples.read_inputs([0, 1], [False] * 2)["columns"].tolist() == [[30.5], [-2]]


def test_quantities_are_standardised_in_float64_and_follow_their_names():
    flat([f"{{}},{1_700_000_000 + 20 * at},0.1,{at % 3}" for at in range(7)], "file,time,constant,age")
    reading = ["--labels", "labels.txt", "--condition-columns"]
    cli("encode", "set", "--vae", "none", "--image-size", 8, *reading, "time", "constant", "age", "--out", "cache")
    times = opened("cache").read_inputs([0, 1], [False] * 2)["columns"][:, 0]
    source = load_model(train("cache", "run", "--max-steps", 4))
    assert times.diff() == 20 and source.config.conditions["columns"].deviation[:2] == [40, 1]
    tuned = load_model(
        train(
            "set", "tuned", "--init-from", "run", *reading, "age", "time", "constant", "--max-steps", 1, "--lr", 1e-12
        )
    )
    values = torch.tensor([[1_700_000_020, 0.1, 2], [1_700_000_040, 0.1, 2]], dtype=torch.float64)
    before, after = (
        source.condition_embedders.of_columns(values),
        tuned.condition_embedders.of_columns(values[:, [2, 0, 1]]),
    )
    assert torch.allclose(before, after, atol=1e-7) and not torch.allclose(before[0], before[1], atol=1e-5)


def test_twelve_bits_in_sixteen_need_their_white_level():
    Path("set").mkdir()
    Image.fromarray(CORNER.astype(np.uint16) * 4095).save("set/0.png")
    with pytest.raises(UserError, match="--white-level 4095"):
        opened()
    assert np.array_equal(opened(white_level=4095, channels=1)[0][0][0], 2.0 * CORNER - 1)
    cli("encode", "set", "--out", "cache", "--vae", "none", "--image-size", 8, "--white-level", 4095)
    with pytest.raises(UserError, match="encoded with white_level 4095, not 65535"):
        vca_gen.open_dataset("cache", white_level=65535)


def pair(partner, name="0001.png", orientation=1, photo=CORNER):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for folder in ("set", "pairs"):
        Path(folder).mkdir(exist_ok=True)
    Image.fromarray(255 * photo).save("set/0001.png", exif=exif)
    Image.fromarray(partner).save(f"pairs/{name}")


def partner_is_the_photo(**settings):
    examples = opened(condition_images="pairs", **settings)
    return torch.equal(examples.read_inputs([0], [False])["image"], examples.read_batch([0], [False])[0])


@pytest.mark.parametrize("white", [np.uint8(1), np.uint8(3), np.uint16(5000)])
def test_a_dark_partner_needs_its_white_level_in_training_and_keeps_it_in_sampling(white):
    pair(white * CORNER)
    with pytest.raises(UserError, match="--condition-white-level"):
        partner_is_the_photo()
    assert partner_is_the_photo(condition_white_level=int(white))
    flags = ["--condition-images", "pairs", "--condition-white-level", white, "--max-steps", 3]
    pipeline = vca_gen.Pipeline.from_pretrained(train("set", "run", *flags))
    with mock.patch.object(pipeline.autoencoder, "means", wraps=pipeline.autoencoder.means) as encoded:
        pipeline([0], num_steps=1, condition_image="pairs/0001.png", seed=0)
    assert encoded.call_args.args[0].max() == 255


def test_white_lines_on_transparency_are_read_on_black():
    pair(np.stack([np.full_like(CORNER, 255), 255 * CORNER], -1))
    assert partner_is_the_photo()


@pytest.mark.parametrize("name", ["0001x4.png", "0001_mask.png"])
def test_partners_may_share_a_suffix(name):
    pair(255 * CORNER, name)
    assert partner_is_the_photo()


def test_a_partner_is_turned_with_its_photo():
    oblong = np.concatenate([CORNER, CORNER.T[::-1]], 1)
    pair(255 * oblong, orientation=6, photo=oblong)
    assert partner_is_the_photo() and partner_is_the_photo(exif_rotate=False)
    pair(255 * CORNER, orientation=3)
    with pytest.raises(UserError, match="--condition-orientation"):
        partner_is_the_photo()
    assert partner_is_the_photo(condition_orientation="stored")
    assert not partner_is_the_photo(condition_orientation="upright")


def test_a_cache_whose_conditions_were_half_replaced_is_unfinished(capsys):
    flags = ["--vae", "none", "--image-size", 8, "--labels", "labels.txt", "--condition-columns", "age"]
    command = ["encode", "set", *flags, "--shard-size", 2, "--out", "cache"]
    flat(["{},1"] * 4, "file,age")
    cli(*command)
    flat(["{},2"] * 4, "file,age")
    with mock.patch.object(encoding._Encoder, "finish", side_effect=UserError("killed")):
        refusal(capsys, *command)
    assert "unfinished" in refusal(capsys, *train_arguments("cache", "run"))
    cli(*command)
    assert opened("cache").read_inputs([0, 3], [False] * 2)["columns"].tolist() == [[2], [2]]
