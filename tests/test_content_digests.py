"""Whatever resumes or reuses work knows its inputs by content."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    cli,
    everything,
    final_state,
    logged,
    refusal,
    same_bits,
    train,
    train_arguments,
)  # fmt: skip
from PIL import Image

from vca_gen.attention.registry import Site, create_attention
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.seeds import batch_indices
from vca_gen.runtime.storage import file_digests
from vca_gen.training.checkpoints import Checkpoints
from vca_gen.training.config import TrainConfig
from vca_gen.training.planning.resuming import check_resume

ENCODE = ["encode", "set", "--vae", "none", "--image-size", 8, "--shard-size", 8, "--out", "cache"]
COMPARE = ["compare", "--model", "SiT-Nano/4", "--data-path", "set", "--val-path", "held", *TINY, "--max-steps", 1]
COMPARE += ["--features", "pixels", "--num-fid-samples", 3, "--num-sampling-steps", 1, "--seeds", 0, "--no-report"]
PLUGIN = """
import vca_gen

@vca_gen.register_attention("scaled")
class Scaled(vca_gen.ProjectedMixer):
    def __init__(self, site, options):
        super().__init__(site.dim, site.num_heads)

    def mix(self, qkv, grid):
        return self.values(qkv) * {}
"""


@pytest.fixture
def images(data):
    """As BMP files, so that a changed one keeps its size."""
    for path in data.rglob("*.png"):
        Path("set", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(Path("set", path.parent.name, f"{path.stem}.bmp"))
    return sorted(Path("set").rglob("*.bmp"))


def change_one_pixel(path, random):
    """Neither the file's size nor its time of change shows it."""
    before, pixels = path.stat(), np.array(Image.open(path))
    pixels[tuple(random.integers(0, (8, 8, 3)))] ^= 1
    Image.fromarray(pixels).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("command", "changed", "named"),
    [
        (ENCODE, "set", "has changed"),
        (train_arguments("set", "run", "--max-steps", 1), "set", "the data's content was"),
        ([*COMPARE, "--variants", "softmax"], "set", "content of data_path was"),
        ([*COMPARE, "--variants", "softmax", "--ref", "set"], "held", "content of val_path was"),
        ([*COMPARE, "--variants", "softmax", "--ref", "real"], "real", "content of the reference was"),
    ],
)
@pytest.mark.slow
def test_a_rerun_notices_any_one_changed_pixel(images, capsys, command, changed, named, seed):
    for name in ("held", "real"):
        shutil.copytree("set", name)
    cli(*command)
    random = np.random.default_rng(seed)
    change_one_pixel(Path(changed, *images[random.integers(21)].parts[1:]), random)
    before = everything()
    assert named in refusal(capsys, *command)
    assert everything() == before


def test_a_large_set_is_read_once_and_known_on_another_disk(images, monkeypatch):
    monkeypatch.setattr(file_digests, "FEWEST_REMEMBERED", 1)
    monkeypatch.setattr(file_digests, "_SETTLING_NANOSECONDS", 0)
    read, reads, names = file_digests._content, [], [str(path.relative_to("set")) for path in images]
    monkeypatch.setattr(file_digests, "_content", lambda path: reads.append(path) or read(path))

    def digests(folder="set"):
        reads.clear()
        return file_digests.file_digests(Path(folder), names).tolist(), len(reads)

    first, _ = digests()
    assert digests() == (first, 0) and digests(shutil.copytree("set", "copy")) == (first, 21)
    change_one_pixel(images[5], np.random.default_rng(0))
    changed, count = digests()
    assert count == 1 and np.flatnonzero(np.array(changed) != first).tolist() == [5]
    for memo in Path("downloads").rglob("*.npz"):
        memo.write_bytes(memo.read_bytes().replace(np.int64(first[0]).tobytes(), bytes(8)))
    assert digests() == (changed, 21)


def test_a_replaced_broken_image_joins_the_cache_and_a_run_on_the_rest_refuses(images, capsys):
    good = images[9].read_bytes()
    images[9].write_bytes(b"")
    cli(*ENCODE, "--skip-broken")
    cache = LatentCache(Path("cache"))
    assert [cache.source_of(row) for row in range(len(cache))] == np.delete(
        ImageFolder(Path("set"), ReadConfig()).digests, 9
    ).tolist()
    train("cache", "run", "--max-steps", 1)
    images[9].write_bytes(good)
    cli(*ENCODE, "--skip-broken")
    cli(*ENCODE[:-1], "clean")
    assert sorted(everything("cache").values()) == sorted(everything("clean").values())
    assert "--allow-changed data" in refusal(capsys, *train_arguments("cache", "run", "--max-steps", 2))
    train("cache", "run", "--max-steps", 2, "--allow-changed", "data")
    assert json.loads(Path("run/starts.jsonl").read_text().splitlines()[-1])["allow_changed"] == ["data"]


def test_a_run_that_stopped_at_a_broken_image_goes_on_once_the_unread_ones_are_mended(images, capsys):
    order, flags = batch_indices(21, 21, 0, 0).tolist(), ["--max-steps", 4, "--log-every", 1]
    clean, good = train("set", Path("clean"), *flags), {path: path.read_bytes() for path in images}
    for place in (10, 18):
        images[order[place]].write_bytes(b"broken")
    assert "Step 1 is saved" in refusal(capsys, *train_arguments("set", "run", *flags))
    change_one_pixel(images[order[3]], np.random.default_rng(0))
    assert "content was" in refusal(capsys, *train_arguments("set", "run", *flags))
    for path, original in good.items():
        path.write_bytes(original)
    assert same_bits(final_state(train("set", Path("run"), *flags)), final_state(clean))


def test_a_run_moves_from_its_images_to_their_cache(images):
    cli(*ENCODE)
    train("set", "run", "--max-steps", 1)
    assert same_bits(
        final_state(train("cache", Path("run"), "--max-steps", 3)),
        final_state(train("set", Path("whole"), "--max-steps", 3)),
    )


def test_a_first_version_cache_is_never_written_to(data, capsys):
    before = everything(shutil.copytree(ROOT / "tests" / "formats" / "v1" / "cache", "cache"))
    for flags in ([], ["--crops"], ["--buckets"]):
        assert "has no checksums" in refusal(capsys, "encode", data, "--vae", "none", "--out", "cache", *flags)
    assert everything("cache") == before


def test_another_tool_s_cache_is_known_by_its_arrays(capsys):
    for part, arrays in (("features", np.ones((3, 1, 4, 4, 4), np.float32)), ("labels", np.zeros((3, 1), int))):
        Path(f"set/imagenet256_{part}").mkdir(parents=True)
        for index, array in enumerate(arrays):
            np.save(f"set/imagenet256_{part}/{index}.npy", array)
    arguments = train_arguments("set", "run", "--vae", "ema", "--image-size", 32, "--max-steps")
    cli(*arguments, 1)
    np.save("set/imagenet256_features/1.npy", np.zeros((1, 4, 4, 4), np.float32))
    assert "content was" in refusal(capsys, *arguments, 2)
    assert "1.npy is damaged" in refusal(capsys, *arguments, 2, "--allow-changed", "data")


def test_an_edited_plugin_is_named(images, capsys):
    shutil.copytree("set", "held")
    Path("mine.py").write_text(PLUGIN.format(1))
    command = [*COMPARE, "--plugin", "mine.py", "--variants", "scaled"]
    cli(*command)
    run = Path("results/compare/scaled/seed-0")
    assert str(Path("mine.py").resolve()) in (run / "config.yaml").read_text()
    assert "plugin" not in Checkpoints(run).newest().training["settings"]
    Path("mine.py").write_text(PLUGIN.format(2))
    assert "the plugins' code was" in refusal(capsys, *command)
    resume = ["train", "--config", run / "config.yaml", "--run-dir", run, "--max-steps", 2]
    assert "the plugins' code was" in refusal(capsys, *resume)
    cli(*resume, "--allow-changed", "plugin")
    assert logged(run)[-1][0] == 2


def test_starting_weights_are_known_by_content_not_by_name(data, sit_run, capsys):
    source = shutil.copytree(sit_run, "source")
    tune = train_arguments(data, "run", "--max-steps")
    cli(*tune, 1, "--init-from", source)
    train(data, source, "--max-steps", 41)
    cli(*tune, 2, "--init-from", source)
    cli("export", sit_run, "--out", "renamed")
    cli(*tune, 3, "--init-from", "renamed")
    cli("export", source, "--out", "other/source")
    assert "did not start from other/source" in refusal(capsys, *tune, 4, "--init-from", "other/source")


def test_a_changed_held_out_set_is_named(images, capsys):
    shutil.copytree("set", "held")
    train("set", "run", "--val-path", "held", "--max-steps", 1)
    change_one_pixel(Path("held/cat/000.bmp"), np.random.default_rng(0))
    train("set", "run", "--max-steps", 2)
    assert "--val-path has changed" in capsys.readouterr().err


def test_a_setting_that_a_run_predates_is_held_to_its_default(sit_run):
    saved = Checkpoints(sit_run).newest()
    now = json.loads(json.dumps(saved.training["identity"]))
    del saved.training["identity"]["weight_decay"]
    config, examples = TrainConfig(data_path="set"), mock.Mock(class_names=saved.card.class_names)
    check_resume(saved, now, config, examples)
    with pytest.raises(ValueError, match=r"weight_decay was 0\.0 and is now 0\.1"):
        check_resume(saved, now | {"weight_decay": 0.1}, config, examples)


def test_an_edited_helper_of_a_plugin_is_run_afresh(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.py").write_text("import my_factor\n" + PLUGIN.format("my_factor.FACTOR"))
    found = []
    for factor in (2, 3):
        Path("my_factor.py").write_text(f"FACTOR = {factor}")
        digests = PluginConfig(plugin=["mine.py"]).plugin_digests()
        found.append(
            (digests, create_attention("scaled", Site(2, 1, (1, 1))).mix(torch.ones(1, 1, 6), (1, 1))[0, 0, 0])
        )
    assert found[0][0] != found[1][0] and [value for _, value in found] == [2, 3]
