"""Image files and folders as people have them."""

import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from helpers import logged, refusal, train, train_arguments, write_images
from PIL import Image

from vca_gen import UserError
from vca_gen.data.images import Decoding, centre_crop, open_image
from vca_gen.data.labels.classes import class_index, imagenet_classes
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.folder import ImageFolder

COLOUR = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8))
GREY, FEW_COLOURS = COLOUR.convert("L"), COLOUR.quantize(16)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("name", "image", "options", "twin"),
    [
        ("grey.png", GREY, {}, GREY),
        ("grey-alpha.png", GREY.convert("LA"), {}, GREY),
        ("palette.png", FEW_COLOURS, {}, FEW_COLOURS),
        ("palette.gif", FEW_COLOURS, {}, FEW_COLOURS),
        ("opaque.png", COLOUR.convert("RGBA"), {}, COLOUR),
        ("clear.png", Image.new("RGBA", (20, 12)), {}, Image.new("RGB", (20, 12), "white")),
        ("cmyk.tiff", COLOUR.convert("CMYK"), {}, COLOUR),
        ("16-bit.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}, GREY),
        ("16-bit.tif", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}, GREY),
        ("lossless.webp", COLOUR, {"lossless": True}, COLOUR),
        ("turned.png", COLOUR.transpose(Image.Transpose.ROTATE_90), {"exif": exif(6)}, COLOUR),
        ("bad-exif.png", COLOUR, {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7f"}, COLOUR),
        ("really-a-png.JPEG", COLOUR, {"format": "PNG"}, COLOUR),
        ("no ending", COLOUR, {"format": "PNG"}, COLOUR),
        ("deep/er/猫 é.PNG", COLOUR, {}, COLOUR),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_file_gives_the_pixels_of_its_clean_twin(tmp_path, name, image, options, twin):
    path = tmp_path / "set" / "class" / name
    path.parent.mkdir(parents=True)
    image.save(path, **options)
    folder = ImageFolder(tmp_path / "set", ReadConfig())
    assert folder.class_names == ["class"]
    assert np.array_equal(folder.read(0, 12, 3).transpose(1, 2, 0), np.asarray(twin.convert("RGB"))[:, 4:16])


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    assert open_image(tmp_path / "a.jpg").getpixel((8, 8)) == pytest.approx((200, 30, 90), abs=2)


def test_exif_rotation_can_be_turned_off(tmp_path):
    COLOUR.save(tmp_path / "a.jpg", exif=exif(6))
    assert [open_image(tmp_path / "a.jpg", Decoding(turn)).size for turn in (True, False)] == [(12, 20), (20, 12)]


def test_the_crop_halves_by_averaging_and_takes_the_centre():
    small = np.random.default_rng(1).integers(0, 256, (8, 13, 3), np.uint8)
    large = Image.fromarray(small.repeat(4, 0).repeat(4, 1))
    assert np.array_equal(centre_crop(large, 8), small[:, 2:10])


def test_any_shape_crops_to_the_asked_square():
    for width, height, size in np.random.default_rng(2).integers(1, 90, (200, 3)).tolist():
        assert centre_crop(Image.new("L", (width, height), 200), size).getcolors() == [(size * size, 200)]


def test_clutter_is_passed_over(data, tmp_path):
    messy = shutil.copytree(data, tmp_path / "messy")
    write_images(messy, {".ipynb_checkpoints": 1, "cat/.cache": 1, "__MACOSX": 1})
    for name in ("cat/._000.png", "cat/notes.txt", "dog/Thumbs.db", ".DS_Store", "labels.csv"):
        (messy / name).write_bytes(b"\0\5\26\7 not an image")
    (messy / "empty").mkdir()
    (messy / "cat" / "loop").symlink_to(messy)
    ours, clean = (ImageFolder(path, ReadConfig()) for path in (messy, data))
    assert (ours.files, ours.class_names) == (clean.files, ["cat", "dog", "red panda"])


def test_labels_are_torchvision_s(tmp_path):
    import torchvision

    root = write_images(tmp_path / "set", dict.fromkeys(["b", "B", "10", "9", "a b", "a"], 2))
    ours, theirs = ImageFolder(root, ReadConfig()), torchvision.datasets.ImageFolder(root)
    assert [(str(root / name), label) for name, label in zip(ours.files, ours.labels, strict=True)] == theirs.samples


def test_a_flat_folder_is_one_class_that_repeats_within_a_batch(tmp_path):
    flat = write_images(tmp_path, {unicodedata.normalize("NFD", "café"): 3}) / unicodedata.normalize("NFD", "café")
    assert ImageFolder(flat, ReadConfig()).class_names == ["café"]
    assert len(logged(train(flat, tmp_path / "run", "--max-steps", 2))) == 1


def test_a_broken_image_is_named_and_skipped_only_on_request(data, tmp_path, capsys):
    folder = shutil.copytree(data, tmp_path / "set")
    broken = folder / "dog" / "003.png"
    broken.write_bytes(broken.read_bytes()[:80])
    message = refusal(capsys, *train_arguments(folder, "run", "--max-steps", 4))
    assert str(broken) in message and "--skip-broken" in message
    assert logged(train(folder, tmp_path / "run", "--max-steps", 4, "--skip-broken"))[-1][0] == 4
    assert str(broken) in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    COLOUR.save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match="80,000,000 pixels"):
        open_image(tmp_path / "a.png")


def test_imagenet_s_classes_are_timm_s_and_go_by_name():
    from timm.data import ImageNetInfo

    names = list(imagenet_classes())
    assert names == ImageNetInfo().label_names()
    typed = ["golden retriever", "Golden_Retriever", "n02099601", "207", "red panda", "Cardigan", "cardigan", 88]
    assert [class_index(label, names) for label in typed] == [207, 207, 207, 207, 387, 264, 474, 88]


def test_a_name_wins_over_an_index():
    assert [class_index(label, ["1", "10", "2"]) for label in ("1", "2", "0", 0, 2.0)] == [0, 2, 0, 0, 2]
    assert class_index("2", ["01", "02", "03"]) == 1
    with pytest.raises(UserError, match="could be an index, or the class named '1'"):
        class_index(1, ["1", "10", "2"])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_turned_tiff_is_its_png_twin(image, orientation):
    for name in ("a.tiff", "a.png"):
        image.save(name, exif=exif(orientation))
    assert np.array_equal(open_image("a.tiff"), open_image("a.png"))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_of_unknown_range_are_refused_by_name(dtype):
    Image.fromarray(np.asarray(GREY).astype(dtype) * 100_000).save("a.tiff")
    with pytest.raises(UserError, match=r"a\.tiff.*unknown range"):
        open_image("a.tiff")


def test_a_class_of_heic_photos_does_not_vanish(data, tmp_path, caplog):
    folder = shutil.copytree(data, tmp_path / "set")
    (folder / "cat" / "000.CR2").write_bytes(b"II*\0")
    assert len(ImageFolder(folder, ReadConfig())) == 21 and "000.CR2" in caplog.text
    (folder / "owl").mkdir()
    (folder / "owl" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(UserError, match="owl holds only HEIC"):
        ImageFolder(folder, ReadConfig())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ending", ["avif", "webp", "jpg", "png", "gif", "tiff", "bmp"])
def test_any_damage_to_an_image_can_be_skipped(tmp_path, ending):
    COLOUR.save(path := tmp_path / f"a.{ending}")
    content, random, skipped = path.read_bytes(), np.random.default_rng(0), 0
    folder = ImageFolder(tmp_path, ReadConfig(skip_broken=True))
    for at in random.integers(0, len(content), 40).tolist():
        path.write_bytes(content[:at] + (random.bytes(8) + content[at + 8 :]) * (at % 2))
        skipped += folder.read(0, 8, 3) is None
    assert skipped > 5
