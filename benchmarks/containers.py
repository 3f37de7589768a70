"""Writes a folder of class folders as each container, with that format's own library. The tests use it too."""

import json
import tarfile
import zipfile


def listing(folder):
    classes = sorted(path.name for path in folder.iterdir())
    return [(path, label) for label, name in enumerate(classes) for path in sorted((folder / name).iterdir())], classes


def as_parquet(folder, out, split="train", relabel=lambda label: label):
    import datasets

    datasets.disable_progress_bars()
    images, classes = listing(folder)
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=classes)})
    columns = {"image": [{"bytes": path.read_bytes(), "path": path.name} for path, _ in images]}
    whole = datasets.Dataset.from_dict(columns | {"label": [relabel(label) for _, label in images]}, features)
    (out / "data").mkdir(parents=True, exist_ok=True)
    for index in range(2):
        path = out / "data" / f"{split}-{index:05d}-of-00002.parquet"
        whole.shard(2, index, contiguous=True).to_parquet(path, batch_size=min(100, len(images) // 5))
    return out


def as_webdataset(folder, out, labelled=True):
    import webdataset

    images, _ = listing(folder)
    out.mkdir(parents=True)
    with webdataset.ShardWriter(str(out / "train-%04d.tar"), maxcount=len(images) // 2 + 1, verbose=0) as shards:
        for index, (path, label) in enumerate(images):
            sample = {"__key__": f"{index:08d}", path.suffix[1:]: path.read_bytes()}
            shards.write(sample | ({"cls": label} if labelled else {}))
    return out


def as_zip(folder, out):
    with zipfile.ZipFile(out := out.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, _ in reversed(listing(folder)[0]):
            archive.write(path, f"photos/{path.relative_to(folder)}")
        archive.writestr("__MACOSX/photos/._cat", "clutter")
    return out


def as_tar(folder, out):
    with tarfile.open(out := out.with_suffix(".tar"), "w") as archive:
        archive.add(folder, ".")
    return out


def as_class_tars(folder, out):
    out.mkdir(parents=True)
    for name in listing(folder)[1]:
        as_tar(folder / name, out / name)
    return out


def as_tar_of_tars(folder, out):
    return as_tar(as_class_tars(folder, out), out)


def as_edm2_zip(folder, out):
    images, _ = listing(folder)
    names = [f"{index // 10:05d}/img{index:08d}{path.suffix}" for index, (path, _) in enumerate(images)]
    with zipfile.ZipFile(out := out.with_suffix(".zip"), "w") as archive:
        for name, (path, _) in zip(names, images, strict=True):
            archive.write(path, name)
        labels = [[name, label] for name, (_, label) in zip(names, images, strict=True)]
        archive.writestr("dataset.json", json.dumps({"labels": labels}))
    return out


WRITERS = [as_parquet, as_webdataset, as_zip, as_tar, as_tar_of_tars, as_edm2_zip]
