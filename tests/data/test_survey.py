"""A set is looked at as a whole: what is no example is refused, --exclude leaves it out, and nothing is lost unseen."""

import re
import shlex
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, cli, refusal, train, train_arguments
from PIL import Image, ImageCms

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


@pytest.mark.parametrize(
    ("examples", "others", "make"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png", mask),
        ("{c}/scan ({n}).png", "{c}/scan ({n})_mask.png", mask),
        ("{c}/img_{n}.png", "{c}/seg_{n}.png", lambda seed: mask(seed, white=2)),
        ("{c}/{n}.jpg", "{c}/{n}.png", mask),
        ("{c}/{n}.png", "{c}/{n}-depth.png", lambda seed: other_photo(seed).convert("L")),
        ("{c}/{n}.png", "{c}/thumbs/{n}.jpg", lambda seed: photo(seed).resize((16, 16))),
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


@pytest.mark.parametrize("cause", ["invisible", "off centre", "first frame"])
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
            Image.new("RGB", image.size).save(f"set/{number}.gif", save_all=True, append_images=[image])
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


def test_a_damaged_profile_is_ignored_and_a_paper_s_config_keeps_the_stored_pixels(capsys):
    Image.new("RGB", (8, 8), (93, 197, 81)).save("a.png", icc_profile=b"not a profile")
    assert open_image("a.png").getpixel((0, 0)) == (93, 197, 81)
    write("{c}/{n}.png")
    cli("train", "--config", "sit-s-2", "--model", "SiT-Nano/4", "--attention", "softmax", "--data-path", "set",
        "--run-dir", "run", *TINY, "--max-steps", 1)  # fmt: skip
    assert read_header(checkpoints_in(Path("run/checkpoints"))[0])["training"]["identity"]["colour_profiles"] is False
    assert "colour_profiles was False" in refusal(capsys, "train", "--run-dir", "run", "--colour-profiles")


@pytest.mark.parametrize(("header", "end"), [("Bangs,Male,", ""), ("Bangs,Male", ""), ("Bangs;Male;", ";")])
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
