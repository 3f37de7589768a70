"""Classes as people's layouts and tables give them: found rightly, or asked about, and never guessed."""

import csv
import io
import json
import shutil
import tarfile
import unicodedata
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from containers import as_parquet, as_webdataset, listing
from helpers import cli, final_state, refusal, same_bits, train, train_arguments, write_images
from PIL import Image

from vca_gen import UserError
from vca_gen.data import images as image_files
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.containers import open_images

NAMES = ["ant", "bee", "cow"]
LABELS = [0, 0, 1, 1, 1, 2]


@pytest.fixture
def pictures():
    """Each image's bytes and class, in the order of a folder of class folders, which is `plain`."""
    found, _ = listing(write_images(Path("plain"), {"ant": 2, "bee": 3, "cow": 1}))
    return [(path.read_bytes(), NAMES[label]) for path, label in found]


def pack(path, files):
    """As a zip, a tar, a compressed tar or a folder, by the path's ending."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif ".t" in path.name:
        with tarfile.open(path, "w:" + {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def found(path, labels=None, **reading):
    source = open_images(Path(path), ReadConfig(**reading), labels=labels)
    return source.digests.tolist(), [source.class_names[label] for label in source.labels]


def as_table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def write_parquet(path, pictures, marked=(), **columns):
    features = {name: {"names": names, "_type": "ClassLabel"} for name, names in dict(marked).items()}
    table = pyarrow.table(
        {"image": [{"bytes": content, "path": f"{at}.png"} for at, (content, _) in enumerate(pictures)]} | columns
    )
    pyarrow.parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path
    )
    return path


def random_layout(random, pictures, root):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    way, ending = pick("folders", "class archives", "table", "sidecars", "parquet"), pick("", ".zip", ".tar", ".tar.gz")
    wrapper, column = pick("", "photos/", "My set/v1.2/"), pick("label", "Class Name", "species")
    files = {"README.md": b"Mine"} if pick(True, False) else {}
    if way == "parquet":
        root.mkdir()
        indices = [NAMES.index(name) for _, name in pictures]
        stated = pick({"marked": {column: NAMES}, column: indices}, {column: [name for _, name in pictures]})
        return write_parquet(root / "set.parquet", pictures, **stated, caption=list("abcdef"))
    if way == "class archives":
        inside = pick("", "{}/", "images/")
        for name in NAMES:
            own = {f"{inside.format(name)}{at}.png": each for at, (each, kind) in enumerate(pictures) if kind == name}
            pack(root / f"{name}{ending or '.zip'}", files | own)
        return root
    if way == "table":
        cut = pick(0, 4)
        rows = [[f"img{at}.png"[: -cut or None], name, "a; b, c"] for at, (_, name) in enumerate(pictures)]
        table = as_table(
            [[pick("file_name", "id", "picture"), column, "note"], *random.permutation(rows)], pick(*",;\t")
        )
        folder = wrapper + pick("", "images/")
        files |= {f"{folder}img{at}.png": content for at, (content, _) in enumerate(pictures)}
        return pack(
            root.with_suffix(ending) if ending != ".tar.gz" else f"{root}.tgz",
            files | {f"{wrapper}metadata.csv": table},
        )
    parts, sidecar = [dict(files), dict(files)], pick(".cls", ".json")
    for at, (content, name) in enumerate(pictures):
        if way == "folders":
            parts[random.integers(2) if at > 1 else at][f"{wrapper}{name}/{at}.png"] = content
        else:
            label = name if sidecar == ".cls" else json.dumps({"url": "x", "label": name})
            parts[at // 3] |= {f"{wrapper}{at}.png": content, f"{wrapper}{at}{sidecar}": label.encode()}
    if pick(True, False):
        return pack(f"{root}{ending}", parts[0] | parts[1])
    for number, part in enumerate(parts):
        pack(root / f"part{number + 1}{ending}", part)
    return root


@pytest.mark.slow
def test_the_same_images_and_labels_give_the_same_run_from_every_layout(pictures):
    expected, run = found("plain"), final_state(train("plain", Path("run"), "--max-steps", 2))
    for seed in range(150):
        layout = random_layout(np.random.default_rng(seed), pictures, Path(f"layout-{seed}"))
        assert found(layout) == expected, seed
        if seed < 3:
            assert same_bits(final_state(train(layout, Path(f"run-{seed}"), "--max-steps", 2)), run)


def test_archives_thatcould_be_classes_or_parts_are_asked_about(pictures):
    for day, own in (("monday", pictures[::2]), ("friday", pictures[1::2])):
        pack(f"days/{day}.zip", {f"{name}/{day}{at}.png": content for at, (content, name) in enumerate(own)})
    with pytest.raises(UserError, match=r"--labels folders .* --labels subfolders"):
        found("days")
    assert (
        set(found("days", "folders")[1]) == {"monday", "friday"} and found("days", "subfolders")[1] == found("plain")[1]
    )


@pytest.mark.parametrize("ending", ["", ".tar"])
@pytest.mark.parametrize("labelled", [True, False])
def test_img2dataset_s_shards_are_no_classes(pictures, ending, labelled):
    for shard in range(2):
        files = {}
        for at, (content, name) in enumerate(pictures[3 * shard : 3 * shard + 3]):
            key, record = (
                f"{shard:05d}{at:04d}",
                {"url": "x", "status": "success"} | ({"label": name} if labelled else {}),
            )
            files |= {f"{key}.png": content, f"{key}.txt": b"A caption", f"{key}.json": json.dumps(record).encode()}
        pack(f"set/{shard:05d}{ending}", files)
        pack("set", {f"{shard:05d}_stats.json": b"{}"})
        pyarrow.parquet.write_table(pyarrow.table({"url": ["x"]}), f"set/{shard:05d}.parquet")
    if labelled:
        assert found("set") == found("plain")
    else:
        with pytest.raises(UserError, match="--labels none"):
            found("set")
    assert found("set", "none") == (found("plain")[0], ["set"] * 6)


def test_numbered_class_folders_stay_classes(pictures):
    pack(
        "signs",
        {
            f"{label:05d}/{label:05d}_{at:05d}.png": each
            for at, ((each, _), label) in enumerate(zip(pictures, LABELS, strict=True))
        },
    )
    assert found("signs")[1] == [f"{label:05d}" for label in LABELS]


def test_a_set_of_shards_is_whole_or_says_which_one_is_wrong(pictures):
    Path("hub").mkdir()
    for shard in range(3):
        write_parquet(f"hub/train-{shard:05d}-of-00003.parquet", pictures[2 * shard : 2 * shard + 2], label=[0, 1])
    middle = Path("hub/train-00001-of-00003.parquet")
    for copy in ("train-00001-of-00003 (1).parquet", "train-again.parquet"):
        shutil.copy(middle, f"hub/{copy}")
        with pytest.raises(UserError, match="is a second copy of"):
            open_images(Path("hub"), ReadConfig(), by_class=False)
        Path("hub", copy).unlink()
    middle.unlink()
    for path in ("hub", "hub/train*"):
        with pytest.raises(UserError, match="such as train-00001-of-00003"):
            found(path)
    assert len(found("hub/train-{00000,00002}-of-00003.parquet")[0]) == 4


def test_braces_name_a_range_of_shards(pictures):
    for number, (content, name) in enumerate(pictures[:5]):
        pack(f"set/shard-{number:03d}.tar", {f"{number}.png": content, f"{number}.cls": name.encode()})
    assert found("set/shard-{000..003}.tar") == tuple(each[:4] for each in found("plain"))
    with pytest.raises(UserError, match=r"shard-005\.tar, which does not exist"):
        found("set/shard-{000..005}.tar")
    Path("set/shard-002.tar").unlink()
    with pytest.raises(UserError, match="such as shard-002"):
        found("set")


@pytest.fixture
def flat(pictures):
    return pack("flat", {f"img{at}.png": content for at, (content, _) in enumerate(pictures)})


def from_table(header, line, values=None, **reading):
    values = values or [NAMES[label] for label in LABELS]
    lines = [line.format(f"img{at}", value, at=at) for at, value in enumerate(values)]
    Path("labels.csv").write_text("\n".join([header, *lines]))
    return found("flat", "labels.csv", **reading)[1]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("file,label,label_2", "{0}.png,{1},x{at}"),
        ("id,breed", "{0},{1}"),
        ("Filename;Width;Height;Roi.X1;ClassId", "{0}.png;3;4;0,5;{1}"),
        ("", "{0}.png\t{1}\t0\t32\t44\t6{at}"),
        ("file,label,note", '{0}.png,{1},"a; b"'),
        ("file,label,note", "{0}.png,{1},a; b"),
        ("sep=;\nMy labels, 2024\npicture;kind", "{0}.png;{1}"),
        (",id,file_name,caption,animal", "{at},{at},{0}.png,it's {at},{1}"),
    ],
)
def test_the_named_column_is_taken_or_the_only_one_left(flat, header, line):
    assert from_table(header, line) == [NAMES[label] for label in LABELS]


def test_several_candidates_are_listed_and_one_can_be_named(flat, pictures):
    table = "left,right,colour,breed", "{0}.png,img{at}.png,red,{1}"
    with pytest.raises(UserError, match=r"'colour', 'breed'.*--label-column"):
        from_table(*table)
    assert from_table(*table, label_column="Colour", image_column="right") == ["red"] * 6
    with pytest.raises(UserError, match="Did you mean 'breed'"):
        from_table(*table, label_column="bread")
    marked = {"species": NAMES, "legs": ["four", "six"]}
    write_parquet("set.parquet", pictures, marked, species=LABELS, legs=[1, 1, 1, 1, 1, 0])
    with pytest.raises(UserError, match="'species', 'legs'"):
        found("set.parquet")
    assert found("set.parquet", label_column="species") == found("plain")


@pytest.mark.parametrize(
    ("values", "row"),
    [([0.37, 0.52, 0.81, 1, 1, 1], 0), ([0.0, 1.0, float("nan"), 1.0, 1.0, 0.0], 2),
     (["0", "1", "1", "NA", "2", "2"], 3),
     (["ant", "bee", "#N/A", "bee", "bee", "cow"], 2), (["1", "1e-3", "1", "1", "0", "0"], 1)],
)  # fmt: skip
def test_a_value_that_is_no_class_is_refused_by_its_row(flat, pictures, values, row):
    with pytest.raises(UserError, match=f"img{row}.png the label .* no class"):
        from_table("file,label", "{0}.png,{1}", values)
    with pytest.raises(UserError, match=f"row {row} the label .* no class"):
        found(write_parquet("set.parquet", pictures, label=values))


def test_labels_that_count_from_one_are_warned_of(flat, caplog):
    from_table("file,label", "{0}.png,{1}", [label + 1 for label in LABELS])
    assert "no image in 1 class(es), such as class 0" in caplog.text


def test_a_zip_s_names_are_utf_8_without_the_flag_or_else_the_format_s_own(pictures):
    for name, encoded in (("mac", unicodedata.normalize("NFD", "café").encode()), ("dos", "café".encode("cp437"))):
        stand_in = "c" * len(encoded)
        path = pack(f"{name}.zip", {f"{stand_in}/0.png": pictures[0][0], "tea/0.png": pictures[1][0]})
        path.write_bytes(path.read_bytes().replace(f"{stand_in}/".encode(), encoded + b"/"))
        assert found(path)[1] == ["café", "tea"]


def test_labels_none_gives_one_class_from_any_container(pictures):
    for path in (
        as_parquet(Path("plain"), Path("hub")),
        as_webdataset(Path("plain"), Path("bare"), False),
        as_webdataset(Path("plain"), Path("tars")),
    ):
        assert found(path, "none") == (found("plain")[0], [path.name] * 6)


def test_parquet_of_paths_is_read_by_path_and_takes_a_label_file(flat, pictures):
    cells = [{"bytes": None, "path": f"flat/img{at}.png"} for at in range(6)]
    kind = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    write_parquet("set.parquet", pictures, {"label": NAMES}, image=pyarrow.array(cells, kind), label=LABELS)
    assert found("set.parquet") == found("plain")
    from_table("file,label", "{0}.png,{1}", list("aaabbb"))
    assert found("set.parquet", "labels.csv")[1] == list("aaabbb")
    shutil.rmtree("flat")
    with pytest.raises(UserError, match="holds paths in place of images"):
        found("set.parquet")


def test_each_example_is_one_picture(pictures):
    mask, files = pictures[0][0], {}
    for at, (content, name) in enumerate(pictures):
        files |= {f"{at}.png": content, f"{at}.mask.png": mask, f"{at}.cls": name.encode()}
    assert found(pack("set.tar", files)) == found("plain")
    assert len(set(found("set.tar", image_column="mask.png")[0])) == 1
    columns = {name: [{"bytes": content, "path": ""} for content, _ in pictures] for name in ("photo", "sketch")}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"label": [name for _, name in pictures]}), "set.parquet")
    with pytest.raises(UserError, match=r"photo, sketch\. Name one with --image-column"):
        found("set.parquet")
    assert found("set.parquet", image_column="photo") == found("plain")


def test_each_example_is_of_the_asked_split(flat, pictures):
    splits, expected = ["train"] * 5 + ["test"], tuple(each[:5] for each in found("plain"))
    rows = [(f"img{at}.png", name, split) for at, ((_, name), split) in enumerate(zip(pictures, splits, strict=True))]
    pack("flat", {"metadata.csv": as_table([("file_name", "label", "split"), *rows])})
    pack(
        "set.zip",
        {"README": b""}
        | {f"set/{split}/{name}/{file}": each for (file, name, split), (each, _) in zip(rows, pictures, strict=True)},
    )
    write_parquet("set.parquet", pictures, label=[name for _, name in pictures], split=splits)
    for path in ("flat", "set.zip", "set.parquet"):
        with pytest.raises(UserError, match=r"splits test, train.*--split"):
            found(path)
        assert found(path, split="train") == expected
        with pytest.raises(UserError, match="no split 'val'"):
            found(path, split="val")


def test_every_job_says_what_it_found_and_reads_a_compressed_tar_once(pictures, capsys):
    shutil.make_archive("set", "gztar", ".", "plain")
    with mock.patch("tarfile.TarFile.gzopen", wraps=tarfile.TarFile.gzopen) as opened:
        cli("encode", "set.tar.gz", "--vae", "none", "--image-size", 8, "--out", "cache")
    assert opened.call_count == 1
    assert "set.tar.gz has 6 images in 3 classes, from its folders: ant, bee, cow" in capsys.readouterr().err
    cli(*train_arguments("cache", "run", "--dry-run"))
    assert "cache has 6 images in 3 classes, from the cache's labels: ant, bee, cow" in capsys.readouterr().err
    cli("stats", "set.tar.gz", "--features", "pixels")
    assert "set.tar.gz has 6 images" in capsys.readouterr().err
    Path("set.tar.gz").write_bytes(Path("set.tar.gz").read_bytes()[:-30])
    assert "Download it again" in refusal(capsys, "stats", "set.tar.gz", "--features", "pixels")


@pytest.mark.parametrize("shape", [(3, 700), (900, 5)])
def test_a_thin_image_is_cropped_before_it_is_enlarged(shape, monkeypatch):
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (*shape, 3), np.uint8))
    with mock.patch.object(Image.Image, "resize", autospec=True, side_effect=Image.Image.resize) as resized:
        lean = np.asarray(image_files.centre_crop(image, 32), int)
    assert [call.args[1] for call in resized.call_args_list] == [(32, 32)]
    monkeypatch.setattr(image_files, "_MOST_RESIZED_ASPECT", 10**6)
    assert np.abs(lean - image_files.centre_crop(image, 32)).max() <= 2


@pytest.mark.parametrize("header", ["id,image_file,label", ",img,label"])
def test_an_index_is_not_taken_for_numbered_images_names(pictures, header):
    pack("set", {f"{at}.png": content for at, (content, _) in enumerate(pictures)})
    ending = ".png" * header.startswith("id")
    rows = [f"{5 - at},{at}{ending},{name}" for at, (_, name) in enumerate(pictures)]
    Path("labels.csv").write_text("\n".join([header, *rows]))
    assert found("set", "labels.csv") == found("plain")


@pytest.mark.parametrize("note", [",good; 'sharp'; ok", ""])
def test_a_header_s_delimiter_holds_whatever_the_notes(flat, note):
    values = [NAMES[label] + (note or "," if at == 2 else "," + "x" * (at % 2)) for at, label in enumerate(LABELS)]
    assert from_table("file,label,note", "{0}.png,{1}", values) == found("plain")[1]


def test_one_note_among_a_class_s_pictures_drops_none(pictures):
    files = {f"{name}/{name}.{at}.png": content for at, (content, name) in enumerate(pictures)}
    assert found(pack("set", files | {f"{name}/{name}.txt": b"A note" for name in NAMES})) == found("plain")


@pytest.mark.parametrize("splits", ["train dev test", "training_set test_set", "seg_train seg_test seg_pred"])
def test_splits_by_any_usual_name_are_no_classes(pictures, splits):
    for split in splits.split():
        shutil.copytree("plain", f"set/{split}")
    with pytest.raises(UserError, match="holds the splits"):
        found("set")
    assert found("set", split="test") == found("plain")


def test_two_series_of_shards_are_not_merged(pictures):
    for size in ("full", "160px"):
        Path("hub", size).mkdir(parents=True)
        write_parquet(f"hub/{size}/train-00000-of-00001.parquet", pictures, label=LABELS, width=[size] * 6)
    with pytest.raises(UserError, match="several sets"):
        found("hub")


def test_a_parquet_column_may_have_a_dot_in_its_name(pictures):
    write_parquet("set.parquet", pictures, **{"insect.kind": [name for _, name in pictures]})
    assert found("set.parquet") == found("plain")


def test_the_words_of_labels_may_have_capitals(pictures):
    for number in (1, 3):
        pack(f"set/{number:03d}.zip", {"a.png": pictures[number][0]})
    assert found("set", "Folders") == found("set", "folders")


def test_a_reference_and_a_cache_are_of_the_asked_split(pictures, capsys):
    write_parquet("set.parquet", pictures, label=LABELS, split=["train"] * 4 + ["test"] * 2)
    assert len(open_images(Path("set.parquet"), ReadConfig(split="test"), by_class=False)) == 2
    cli("encode", "set.parquet", "--split", "train", "--vae", "none", "--image-size", 8, "--out", "cache")
    assert "encoded with split train, not test" in refusal(capsys, *train_arguments("cache", "run", "--split", "test"))
    assert "--val-split" in refusal(capsys, *train_arguments("cache", "run", "--val-path", "set.parquet"))


@pytest.mark.parametrize("values", [["0.37", "0.52", "0.81", "0.9", "unknown", "tbd"], ["[0]", "[1]"] * 3])
def test_scores_among_words_and_lists_are_no_classes(flat, values):
    with pytest.raises(UserError, match=r"img0\.png the label .* no class"):
        from_table("file,label", "{0}.png,{1}", values)
