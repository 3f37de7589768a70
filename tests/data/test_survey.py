"""A set is looked at as a whole: what is no example is refused, --exclude leaves it out, and nothing is lost unseen."""

import json
import re
import shlex
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from helpers import TINY, cli, refusal, train, train_arguments
from PIL import Image, ImageCms, ImageEnhance, ImageFilter, ImageOps
from pyarrow import parquet

import vca_gen
from vca_gen.data.images import Decoding, open_image
from vca_gen.data.opening import DataConfig
from vca_gen.data.survey.sizes import survey
from vca_gen.runtime.errors import UserError
from vca_gen.weights.native import checkpoints_in, read_header


def photo(seed, side=32):
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(30, 225, (4, 4, 3), np.uint8)).resize((side, side), Image.BICUBIC)
    return Image.fromarray((np.asarray(smooth) + random.integers(-20, 20, (side, side, 3))).clip(0, 255).astype("u1"))


def mask(seed, white=255):
    return Image.fromarray(
        (np.asarray(photo(seed).convert("L").resize((4, 4)).resize((32, 32))) > 127) * np.uint8(white)
    )


def write(template, make=photo, classes=("cat", "dog"), count=6, first=0):
    for place, name in enumerate(classes):
        for number in range(count):
            path = Path("set", template.format(c=name, n=number))
            path.parent.mkdir(parents=True, exist_ok=True)
            make(first + 100 * place + number).save(path)


def surveyed(**settings):
    return survey(DataConfig.parse({"data_path": "set"} | settings))


def other_photo(seed):
    return photo(seed + 1000)


def colour_map(seed):
    depth = Image.linear_gradient("L").rotate(90 * seed).resize((32, 32))
    return ImageOps.colorize(depth, "blue", "yellow")


def overlay(seed):
    image = photo(seed)
    image.paste(Image.blend(image, Image.new("RGB", image.size, "red"), 0.6).crop((4, 4, 18, 20)), (4, 4))
    return image


@pytest.mark.parametrize(
    ("examples", "others", "make"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png", mask),
        ("{c}/scan ({n}).png", "{c}/scan ({n})_mask.png", mask),
        ("{c}/img_{n}.png", "{c}/seg_{n}.png", lambda seed: mask(seed, white=3)),
        ("{c}/{n}.jpg", "{c}/{n}.png", mask),
        ("{c}/{n}.png", "{c}/{n}-depth.png", lambda seed: other_photo(seed).convert("L")),
        ("{c}/{n}.png", "{c}/thumbs/{n}.jpg", lambda seed: photo(seed).resize((16, 16))),
        ("{c}/scan ({n}).png", "{c}/scan ({n})_mask_1.png", mask),
        ("{c}/{n}_000019_leftImg8bit.png", "{c}/{n}_000019_gtFine_labelIds.png", mask),
        ("{c}/frames/IMG_{n}.png", "{c}/masks/task-9{n}7.png", mask),
        ("{c}/rgb/{n}.png", "{c}/depth/{n}.png", colour_map),
        ("{c}/{n}.png", "{c}/{n}_overlay.png", overlay),
        ("{c}/images/{n}.png", "{c}/vis/{n}.png", overlay),
        ("{c}/fox{n}.png", "{c}/fox{n}-16x16.png", lambda seed: photo(seed).resize((16, 16))),
        ("{c}/{n}.png", "{c}/{n}_20.png", lambda seed: photo(seed).resize((20, 20))),
        ("{c}/{n}.png", "{c} - Copy/{n}.png", photo),
        ("{c}/{n}.png", "all/IMG_9{n}{c}7.png", photo),
        ("colour/{c}{n}.png", "grey/{c}{n}.png", lambda seed: photo(seed).convert("L")),
        ("{c}/{n}.png", "{c}_mask/{n}.png", mask),
        ("{c}/maskless_{n}.png", "{c}/mask_{n}.png", mask),
        ("{c}/{n}.png", "{c}/test/{n}.png", other_photo),
        ("{c}/{n}.png", "{c}_test/{n}.png", other_photo),
        ("{c}/{n}.png", "{c} test/{n}.png", other_photo),
        ("{c}/{n}.png", "test_{c}/{n}.png", other_photo),
        ("{c}/{n}.png", "{c}/{n}_ov.png", overlay),
        ("photos/{c}{n}.png", "labels/{c}{n}.png", mask),
        ("{c}/{n}.png", "everything/{c}_{n}.png", photo),
        ("train{c}/{n}.png", "test{c}/{n}.png", other_photo),
        ("train_{c}/{n}.png", "test_{c}/{n}.png", other_photo),
        ("{c}/train/{n}.png", "{c}/test/{n}.png", other_photo),
        ("{c}/train/{n}.png", "{c}/holdout/{n}.png", other_photo),
        ("{c}/train/{n}.png", "{c}/dev/{n}.png", other_photo),
        ("{c}/Training/{n}.png", "{c}/Validation/{n}.png", other_photo),
        ("{c}/train_{n}.png", "{c}/test_{n}.png", other_photo),
        ("{c}/{n}.png", "test/{c}{n}.png", other_photo),
    ],
)
def test_a_part_that_is_no_example_is_refused_with_the_pattern_that_leaves_it_out(examples, others, make):
    write(examples)
    write(others, make)
    with pytest.raises(UserError, match="--exclude") as refused:
        surveyed()
    patterns = shlex.split(re.search(r"--exclude (.*?)\. To take", str(refused.value))[1])
    expected = {examples.format(c=name, n=number) for name in ("cat", "dog") for number in range(6)}
    assert set(surveyed(exclude=patterns).source.files) == expected
    assert surveyed(labels="folders").size == 24


@pytest.mark.parametrize("names", [("trainData", "testData"), ("trainval", "test"), ("trainA", "testA")])
def test_splits_under_other_names_are_not_classes(names):
    write("{c}/{n}.png", classes=names)
    with pytest.raises(UserError, match=r"--split|--exclude"):
        surveyed()


def test_ordinary_sets_pass():
    write("{c}/monday/{n}.png", classes=("bullet train", "test tube", "valid", "invalid", "cat", "dog", "ant"))
    write("{c}/tuesday/{n}.jpg", other_photo)
    write("{c}/{n}.png", mask, classes=["icons"], first=5000)
    assert surveyed().size == 60


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image,
        lambda image: ImageEnhance.Brightness(image).enhance(1.4),
        lambda image: image.filter(ImageFilter.SHARPEN),
        ImageOps.mirror,
    ],
)
def test_a_user_s_own_versions_are_examples(change):
    write("{c}/{n}.png")
    write("{c}/{n}_edited.png", lambda seed: change(photo(seed)))
    assert surveyed().size == 24


@pytest.mark.parametrize("count", range(6, 30, 5))
def test_the_pictures_that_alternate_with_their_masks_are_not_blamed_with_them(count):
    write("{c}/{n}-z.png", count=count), write("{c}/{n}-mask.png", mask, count=count), write("{c}/{n}.jpg", other_photo)
    with pytest.raises(UserError, match=r"--exclude '\*-mask.png'\. "):
        surveyed()


def test_a_thumbnail_may_be_cut_square_and_a_banner_is_no_class():
    write("{c}/{n}.png", lambda seed: photo(seed).resize((64, 36)))
    write("{c}/small/{n}.png", lambda seed: ImageOps.fit(photo(seed).resize((64, 36)), (20, 20)))
    write("assets/banner.png", lambda seed: photo(seed).resize((400, 40)), classes=["x"], count=1, first=900)
    with pytest.raises(UserError, match="--exclude small assets"):
        surveyed()
    assert surveyed(exclude=["set/cat/small", Path("set/dog/small").absolute(), "assets"]).size == 12


def test_a_table_that_nobody_named_does_not_vouch_for_held_out_pictures():
    write("{c}/train/{n}.png"), write("{c}/test/{n}.png", other_photo)
    rows = [f"{path.relative_to('set').as_posix()},{path.parts[1]}" for path in Path("set").rglob("*.png")]
    Path("set/metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    with pytest.raises(UserError, match="--exclude test"):
        surveyed()
    assert surveyed(labels="set/metadata.csv").size == 24
    assert {name.split("/")[1] for name in surveyed(split="train").source.files} == {"train"}


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("Usage", ("Training", "PublicTest")),
        ("is_valid", ("False", "True")),
        ("is_train", "10"),
        ("is_training_image", "10"),
    ],
)
def test_a_column_of_splits_is_known_by_its_cells(column, cells):
    write("{n}.png", classes=["x"])
    rows = [f"{n}.png,{'ab'[n % 2]},{cells[n >= 4]}" for n in range(6)]
    Path("labels.csv").write_text("\n".join([f"file,label,{column}", *rows]))
    with pytest.raises(UserError, match="--split"):
        surveyed(labels="labels.csv")
    assert surveyed(labels="labels.csv", split="train").source.files == [f"{n}.png" for n in range(4)]
    assert surveyed(labels="labels.csv", split="all").size == 6
    assert survey(DataConfig(data_path="set", labels="labels.csv"), is_new_work=False).size == 6


def test_the_flags_of_several_splits_are_read_together():
    write("{n}.png", classes=["x"])
    rows = [f"{n}.png,{'ab'[n % 2]},{int(n in (2, 3))},{int(n > 3)},{n % 2}" for n in range(6)]
    Path("labels.csv").write_text("\n".join(["file,label,is_val,is_test,is_extra_large", *rows]))
    for split, first in {"train": 0, "validation": 2, "test": 4}.items():
        assert surveyed(labels="labels.csv", split=split).source.files == [f"{first}.png", f"{first + 1}.png"]


def test_a_tool_s_deep_folder_is_no_class_and_a_camera_s_is():
    write("{c}/{n}.png", classes=("cat", "dog", "test_tube", "tube"), count=12)
    write("{c}/DCIM/100CANON/{n}.png", classes=["bee"], count=12, first=900)
    write("{c}/{n}.png", lambda seed: photo(seed, 128), classes=["rare"], count=3, first=2000)
    write("cat/screenshot{n}00.png", mask, classes=["x"], count=3)
    assert surveyed().size == 66
    write("wandb/run/media/{n}.png", other_photo, classes=["x"], count=3)
    with pytest.raises(UserError, match="--exclude wandb"):
        surveyed()


def test_held_out_pictures_are_surveyed_too(data, capsys):
    write("{c}/{n}.png"), write("{c}/{n}_mask.png", mask)
    command = train_arguments(data, "run", "--val-path", "set", "--dry-run")
    assert "--val-labels" in refusal(capsys, *command)
    cli(*command, "--exclude", "*_mask.png")
    assert "set has 12 images" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Trash", "Papierkorb"])
def test_takeout_s_bin_is_known_by_its_sidecars(name):
    write("{c}/{n}.png", classes=("Photos from 2020", name))
    for path in Path("set").glob("*/*.png"):
        Path(f"{path}.json").write_text(json.dumps({"title": path.name, "trashed": path.parent.name == name}))
    with pytest.raises(UserError, match=f"--exclude {name}"):
        surveyed()


@pytest.mark.parametrize(
    ("make", "said"), [(lambda _: mask(1), "same flat picture"), (None, "cannot be read as images")]
)
def test_stand_ins_for_missing_pictures_are_refused(make, said):
    write("{c}/{n}.png", count=12)
    write("{c}/9{n}9.png", make or other_photo)
    for path in [] if make else Path("set").glob("*/9?9.png"):
        path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match=said):
        surveyed()


def test_our_grid_under_any_name_is_no_example(sit_run):
    write("{c}/{n}.png")
    cli("sample", sit_run, "--out", "set/cat/attempt.jpg", "--num-sampling-steps", 1)
    with pytest.raises(UserError, match="--exclude cat/attempt"):
        surveyed()


def test_a_run_records_what_it_excludes_and_a_mistyped_pattern_is_refused(capsys):
    write("{c}/{n}.png", classes=("cat", "dog", "Trash"))
    assert "'Trsh'" in refusal(capsys, *train_arguments("set", "run", "--exclude", "Trsh"))
    train("set", "run", "--exclude", "Trash", "cat/0.png", "--max-steps", 1)
    cli("train", "--run-dir", "run", "--max-steps", 2)
    card = vca_gen.Pipeline.from_pretrained("run").card
    assert (card.class_names, card.examples_by_class(), card.step) == (["cat", "dog"], [5, 6], 2)


def test_a_label_file_may_name_what_is_excluded():
    write("{c}{n}.png")
    Path("labels.csv").write_text("file,label\n" + "".join(f"{c}{n},{c}\n" for c in ("cat", "dog") for n in range(6)))
    assert surveyed(labels="labels.csv", exclude=["dog*"]).class_names == ["cat"]


def test_our_own_outputs_among_the_pictures_are_not_trained_on(sit_run, monkeypatch):
    write("{c}/{n}.png")
    run = train("set", Path("run").resolve(), "--max-steps", 1)
    cli("export", sit_run, "--out", "set/shared")
    cli("sample", sit_run, "--sample-dir", "set/drawn", "--num-sampling-steps", 1)
    for folder in ("set", "cat"):
        monkeypatch.chdir(folder)
        cli("sample", run, "--num-sampling-steps", 1)
    cli("train", "--run-dir", run, "--max-steps", 2)
    assert vca_gen.Pipeline.from_pretrained(run).card.examples_by_class() == [6, 6]


def test_spacers_are_refused_and_a_few_small_pictures_do_not_set_the_size():
    write("{c}/{n}.png", lambda seed: photo(seed, 64), count=9)
    write("{c}/{n}0.png", lambda seed: photo(seed + 50, 24), count=1)
    assert surveyed().sides == (64, 64)
    Image.new("P", (1, 1)).save("set/cat/spacer.gif")
    with pytest.raises(UserError, match=r"--exclude cat/spacer\.gif"):
        surveyed()


def test_many_small_pictures_make_the_size_a_question(capsys):
    write("{c}/{n}.png", lambda seed: photo(seed, 64))
    write("{c}/{n}7.png", lambda seed: photo(seed + 50, 8), count=3)
    assert "--image-size" in refusal(capsys, "train", "--data-path", "set", "--dry-run")


def test_a_class_of_far_smaller_pictures_makes_the_size_a_question(capsys):
    write("{c}/{n}.png", classes="abcde")
    write("{c}/{n}.png", lambda seed: photo(seed, 8), classes=["small"], first=900)
    assert "class 'small'" in refusal(capsys, "train", "--data-path", "set", "--dry-run")


@pytest.mark.parametrize("place", ["red/{n}.png", "cat/9{n}9.png"])
def test_three_colour_pictures_make_a_set_one_of_colour(place):
    write("{c}/{n}.png", lambda seed: photo(seed, 8).convert("L").convert("RGB"), count=200)
    assert surveyed().is_grey
    write(place, lambda seed: photo(seed + 7000, 8), classes=["x"], count=3)
    assert not surveyed().is_grey


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_beside_the_classes_is_a_leftover_only_if_they_came_out_of_it(kind):
    write("{c}/{n}.png", classes=("cat", "dog", "bird"))
    shutil.make_archive("set/bird", kind, "set/bird")
    assert surveyed().size == 18
    shutil.rmtree("set/bird")
    with pytest.raises(UserError, match=r"--exclude bird\."):
        surveyed()


def birds():
    return np.stack([photo(900 + number) for number in range(6)])


def write_zip(path):
    photo(900).save("bird.png")
    with zipfile.ZipFile(path, "w") as archive:
        archive.write("bird.png")


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("bird.cbz", write_zip),
        ("2.zip", write_zip),
        ("bird.zip", lambda path: path.write_bytes(b"PK\3\4 and then cut short")),
        ("bird.7z", lambda path: path.write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(99))),
        ("bird.npz", lambda path: np.savez(path, images=birds())),
        ("bird/all.npy", lambda path: np.save(path, birds())),
        ("bird/film.mp4", lambda path: path.write_bytes(bytes(99))),
        ("bird.parquet", lambda path: parquet.write_table(pyarrow.table({"image": [b"\x89PNG"]}), path)),
        ("bird", lambda path: path.symlink_to("unmounted")),
    ],
)
def test_pictures_that_no_reader_would_take_are_refused(name, pack):
    write("{c}/{n}.png")
    Path("set", name).parent.mkdir(exist_ok=True)
    pack(Path("set", name))
    with pytest.raises(UserError, match=f"--exclude {name}"):
        surveyed()


def test_documents_features_and_unpacked_archives_beside_the_classes_pass():
    write("{c}/{n}.png")
    write_zip("set/notes.docx")
    with zipfile.ZipFile("set/notes.docx", "a") as document:
        document.writestr("[Content_Types].xml", "")
    np.save("set/features.npy", np.zeros((12, 197, 384)))
    Path("set/cat.rar").write_bytes(b"Rar!" + bytes(99))
    Path("set/cat/clip.mp4").write_bytes(bytes(99))
    assert surveyed().size == 12


@pytest.mark.parametrize("ending", ["gif", "webp", "png"])
def test_an_animation_is_one_picture_unless_its_frames_would_be_much_of_the_set(ending):
    write("{c}/{n}.png")
    photo(50).save(f"set/cat/film.{ending}", save_all=True, append_images=[photo(51)])
    assert surveyed().size == 13
    photo(50).save(f"set/cat/film.{ending}", save_all=True, append_images=[photo(51 + n) for n in range(9)])
    with pytest.raises(UserError, match="frames after the first"):
        surveyed()
    assert surveyed(skip_broken=True).size == 13


def test_a_banner_does_not_stand_for_the_archives_beside_it():
    write("{c}/{n}.png")
    for name in ("cat", "dog"):
        shutil.make_archive(f"set/{name}", "zip", f"set/{name}")
        shutil.rmtree(f"set/{name}")
    write("assets/banner.png", classes=["x"], count=1, first=900)
    with pytest.raises(UserError, match=r"cat\.zip"):
        surveyed()
    assert surveyed(exclude=["assets"]).class_names == ["cat", "dog"]


def test_a_class_of_arrays_is_refused_and_a_folder_of_notes_is_not():
    write("{c}/{n}.png")
    Path("set/notes").mkdir(), Path("set/bird").mkdir()
    for number in range(6):
        Path(f"set/notes/{number}.xml").write_text("<box/>")
    assert surveyed().size == 12
    for number in range(6):
        np.save(f"set/bird/{number}.npy", np.asarray(photo(number)))
    with pytest.raises(UserError, match="--exclude bird"):
        surveyed()


def test_the_pages_of_a_tiff_are_not_lost():
    write("{c}/{n}.png")
    photo(1).save("set/cat/preview.tif", save_all=True, append_images=[photo(1, 8)])
    assert surveyed().size == 13
    photo(1).save("set/cat/stack.tif", save_all=True, append_images=[photo(2), photo(3)])
    with pytest.raises(UserError, match=r"stack\.tif"):
        surveyed()


@pytest.mark.parametrize("cause", ["invisible", "off centre", "zeros and ones"])
def test_pictures_that_arrive_blank_are_noticed(cause):
    Path("set").mkdir()
    for number in range(6):
        image = photo(number)
        if cause == "invisible":
            image.putalpha(0)
            image.save(f"set/{number}.png")
        elif cause == "off centre":
            image.crop((0, 0, 200, 32)).save(f"set/{number}.png")
        else:
            Image.fromarray(np.asarray(image) // 128).save(f"set/{number}.png")
    with pytest.raises(UserError, match="one flat colour"):
        surveyed()


@pytest.mark.parametrize(("ink", "mode", "background"), [(255, "RGBA", 0), (245, "LA", 0), (20, "RGBA", 255)])
def test_an_icon_is_laid_over_what_it_shows_on(ink, mode, background):
    opacity = np.pad(np.full((8, 8), 255, np.uint8), 4)
    Image.fromarray(np.stack([np.full_like(opacity, ink), opacity], -1)).convert(mode).save("icon.png")
    assert [open_image("icon.png").getpixel(at)[0] for at in ((0, 0), (8, 8))] == [background, ink]


def display_p3():
    """sRGB's profile with Display P3's primaries, as Apple's own profile has them, and under another name."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, values in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(each * 65536) for each in values))
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))


@pytest.mark.parametrize(("ending", "mode"), [("png", "RGB"), ("png", "RGBA"), ("jpg", "RGB"), ("tif", "RGB")])
def test_a_colour_profile_is_applied(ending, mode):
    Image.new("RGB", (8, 8), (93, 197, 81)).convert(mode).save(f"a.{ending}", icc_profile=display_p3())
    assert open_image(f"a.{ending}").getpixel((4, 4)) == pytest.approx((20, 200, 60), abs=6)
    assert open_image(f"a.{ending}", Decoding(colour_profiles=False)).getpixel((4, 4)) == pytest.approx(
        (93, 197, 81), abs=1
    )


def test_a_grey_profile_is_applied():
    white = struct.pack(">3i", 63190, 65536, 54061)
    header = struct.pack(">I4xB3x12s12x4s28x12s48x", 192, 2, b"mntrGRAYXYZ ", b"acsp", white)
    table = struct.pack(">I4s2I4s2I", 2, b"wtpt", 156, 20, b"kTRC", 176, 16)
    linear = header + table + b"XYZ \0\0\0\0" + white + b"curv" + bytes(12)
    Image.new("L", (8, 8), 128).save("a.png", icc_profile=linear)
    assert open_image("a.png").getpixel((0, 0))[0] == pytest.approx(255 * (1.055 * 0.502 ** (1 / 2.4) - 0.055), abs=1)


def test_a_damaged_profile_is_ignored_and_a_paper_s_config_keeps_the_stored_pixels(capsys):
    Image.new("RGB", (8, 8), (93, 197, 81)).save("a.png", icc_profile=b"not a profile")
    assert open_image("a.png").getpixel((0, 0)) == (93, 197, 81)
    write("{c}/{n}.png")
    cli("train", "--config", "sit-s-2", "--model", "SiT-Nano/4", "--attention", "softmax", "--data-path", "set",
        "--run-dir", "run", *TINY, "--max-steps", 1)  # fmt: skip
    assert read_header(checkpoints_in(Path("run/checkpoints"))[0])["training"]["identity"]["colour_profiles"] is False
    assert "colour_profiles was False" in refusal(capsys, "train", "--run-dir", "run", "--colour-profiles")


@pytest.mark.parametrize(
    ("header", "end"), [("Bangs,Male,", ""), ("Bangs,Male", ""), ("Bangs;Male;", ";"), ("Bangs,Male,Unnamed: 2", "")]
)
def test_a_header_that_lacks_the_column_of_names_is_moved_on(header, end):
    write("{n}.png", classes=["x"])
    rows = [header[5].join([f"{n}.png", "1", "1" if n < 2 else "-1"]) + end for n in range(6)]
    Path("labels.csv").write_text("\n".join([header, *rows]))
    assert surveyed(labels="labels.csv", label_column="Male").source.labels.tolist() == [1, 1, 0, 0, 0, 0]


def test_a_column_for_each_class_gives_the_classes_in_a_split_of_another_spelling():
    for split in ("Training", "valid"):
        write(split + "/{n}.png", classes=["x"], count=3)
        rows = "filename, Unlabeled, cat, dog\n0.png, 0, 0, 1\n1.png, 0, 1, 0\n2.png, 0, 0, 1\n"
        Path("set", split, "_classes.csv").write_text(rows)
    source = surveyed(split="train").source
    assert [source.class_names[label] for label in source.labels] == ["dog", "cat", "dog"]
    assert all(name.startswith("Training/") for name in source.files)


@pytest.mark.parametrize("names", [("{}_images", "{}_labels"), ("x_{}", "y_{}")])
@pytest.mark.parametrize("form", [lambda x: x, lambda x: x[..., 0], lambda x: x.transpose(0, 3, 1, 2) / 255])
def test_an_npz_of_splits_is_a_set(names, form):
    pixels = np.stack([np.asarray(photo(seed, 8).convert("L").convert("RGB")) for seed in range(10)])
    arrays = {}
    for split, part in {"train": slice(6), "val": slice(6, 10)}.items():
        arrays |= {names[0].format(split): form(pixels[part]), names[1].format(split): np.arange(10)[part, None] % 2}
    np.savez("set.npz", **arrays)
    for split, first, count in ((None, 0, 6), ("validation", 6, 4)):
        source = surveyed(data_path="set.npz", split=split).source
        assert source.labels.tolist() == [0, 1] * (count // 2) and np.array_equal(source.open(1), pixels[first + 1])


@pytest.mark.parametrize(("names", "yes", "no"), [("abc", 1, -1), ("012", 1, ""), (["arrow", "bow", "target"], 1, 0)])
def test_a_column_for_each_class_may_have_any_name_and_any_sign_for_no(names, yes, no):
    write("{n}.png", classes=["x"])
    rows = [",".join([f"{n}.png", *(str(yes if n % 3 == at else no) for at in range(3))]) for n in range(6)]
    Path("set/_classes.csv").write_text("\n".join([",".join(["filename", *names]), *rows]))
    source = surveyed().source
    assert (source.class_names, source.labels.tolist()) == (list(names), [0, 1, 2] * 2)
    Path("set/_classes.csv").write_text("\n".join([",".join(["filename", *names]), *rows[:5], "5.png,1,1,0"]))
    with pytest.raises(UserError, match=r"the row of 5\.png"):
        surveyed()


def test_an_npz_may_hold_names_splits_and_ids_beside_a_row_of_labels():
    pixels = np.stack([photo(seed, 8) for seed in range(30)])
    Path("set").mkdir()
    np.savez(
        "set/all.npz", images=pixels / 127.5 - 1, y=np.arange(30)[None] % 2, ids=np.arange(30), classes=["cat", "dog"],
        split=["test"] * 4 + ["train"] * 26,
    )  # fmt: skip
    source = surveyed().source
    assert (source.class_names, source.labels.tolist()) == (["cat", "dog"], [0, 1] * 13)
    assert np.array_equal(source.open(0), pixels[4])


def test_a_star_stands_for_no_slash_and_a_leftover_archive_hides_no_mistyped_pattern():
    write("{c}/{n}.png", classes=("with_mask", "bare"))
    write("{c}/{n}_mask.png", mask, classes=("with_mask", "bare"))
    shutil.make_archive("set/bare", "zip", "set/bare")
    assert surveyed(exclude=["*mask*.png"]).class_sizes == [6, 6]
    with pytest.raises(UserError, match="matches nothing"):
        surveyed(exclude=["*mask*.png", "trash"])


def test_a_class_that_samples_were_copied_into_stays():
    write("{c}/{n}.png")
    Path("set/cat/.origin").write_text("0")
    assert surveyed().class_names == ["cat", "dog"]


def test_tables_that_only_look_like_those_forms_are_not_taken_for_them():
    write("{c}/{n}.png")
    rows = [f"{name}/{n}.png,{n % 2},{1 - n % 2}" for name in ("cat", "dog") for n in range(6)]
    Path("set/metadata.csv").write_text("\n".join(["file_name,indoor,outdoor", *rows]))
    assert surveyed().class_names == ["cat", "dog"]
    Path("labels.csv").write_text("\n".join(["photo_ref,label", *rows]))
    with pytest.raises(UserError, match="Name every column"):
        surveyed(labels="labels.csv")


def test_an_npz_of_zeros_and_ones_is_not_black():
    np.savez("set.npz", images=np.eye(8, dtype=np.uint8)[None].repeat(4, 0), train_idx=[0, 1], test_idx=[2])
    with pytest.raises(UserError, match="--image-column"):
        surveyed(data_path="set.npz")
    assert surveyed(data_path="set.npz", image_column="images").source.open(0).getpixel((1, 1)) == (255,) * 3
