"""Seeded damage to every kind of stored file. Each is refused by name, or redone, or changes nothing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, cli, everything, flip_a_bit, refusal, same_bits, train, train_arguments

from vca_gen import UserError, load_model
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.likeness.pictures import Shapes
from vca_gen.data.sources.base import ReadConfig
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.features import Pixels
from vca_gen.evaluation.reference import load_reference
from vca_gen.evaluation.store import FeatureStore
from vca_gen.runtime.storage.tensor_files import DamagedFile
from vca_gen.training.checkpoints import Checkpoint

FORMATS = ROOT / "tests" / "formats"
PIXELS = Pixels(torch.device("cpu"))


def damaged_versions(content, count):
    """Flipped bits, zeroed runs and cuts. Two thirds fall in the first and last bytes, where headers are."""
    random, size = np.random.default_rng(0), len(content)
    head = min(size, 8 + int.from_bytes(content[:8], "little") if content[8:9] == b"{" else 400)
    for number in range(count):
        at = int(random.integers(*[(0, head), (max(0, size - 300), size), (0, size)][number % 3]))
        if number % 10 < 8:
            yield flip_a_bit(content, at, int(random.integers(8)))
        else:
            yield content[:at] if number % 10 == 8 else (content[:at] + bytes(64) + content[at + 64 :])[:size]


def assert_never_misread(path, read, same=same_bits, count=300):
    content, expected, refused = path.read_bytes(), read(), 0
    for damaged in damaged_versions(content, count):
        path.write_bytes(damaged)
        try:
            assert same(read(), expected), [at for at in range(len(damaged)) if damaged[at] != content[at]]
        except UserError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > count / 2


@pytest.mark.parametrize("version", sorted(path.name for path in FORMATS.iterdir()))
@pytest.mark.slow
def test_a_checkpoint_and_an_export(version):
    shutil.copytree(FORMATS / version, "old")
    (checkpoint,) = Path("old/run/checkpoints").iterdir()

    def state():
        try:
            groups = Checkpoint.read(checkpoint).groups
        except UserError as error:
            assert isinstance(error, DamagedFile)  # Only that falls back to the checkpoint before.
            raise
        return {f"{group}.{name}": tensor.clone() for group, each in groups.items() for name, tensor in each.items()}

    assert_never_misread(checkpoint, state)
    assert_never_misread(Path("old/export/model.safetensors"), lambda: load_model("old/export").state_dict(), count=100)


def encoded(data, *extra):
    cli("encode", data, "--vae", "none", "--image-size", 8, "--shard-size", 8, "--out", "cache", *extra)


@pytest.mark.parametrize("name", ["manifest.json", "shard-00001.safetensors"])
def test_a_cache(data, name):
    def rows():
        cache = LatentCache(Path("cache"))
        found, labels = cache.read_batch([*range(21)] * 2, [False] * 21 + [True] * 21)
        return found.numpy().tobytes(), labels.tolist(), cache.manifest, [cache.source_of(row) for row in range(21)]

    encoded(data)
    whole = everything("cache")
    assert_never_misread(Path("cache", name), rows, lambda ours, theirs: ours == theirs)
    for damaged in damaged_versions(whole[Path("cache", name)], 10):
        Path("cache", name).write_bytes(damaged)
        encoded(data)
        assert everything("cache") == whole


def test_zeroed_and_swapped_shards_stop_training_until_they_are_mended(data, capsys):
    encoded(data)
    first, second = (Path(f"cache/shard-0000{number}.safetensors") for number in (0, 1))
    content, arguments = second.read_bytes(), train_arguments("cache", "run", "--max-steps", 3)
    for damaged in (content[:-1000] + bytes(800) + content[-200:], first.read_bytes()):
        second.write_bytes(damaged)
        assert f"{second} is damaged" in refusal(capsys, *arguments)
        encoded(data)
        assert second.read_bytes() == content
    cli(*arguments)


def test_a_cache_with_no_manifest_is_not_mended_under_other_settings(data, capsys):
    encoded(data)
    Path("cache/manifest.json").write_text("{")
    assert "from other images" in refusal(
        capsys, "encode", data, "--vae", "none", "--image-size", 4, "--shard-size", 8, "--out", "cache"
    )


def test_a_cache_s_channel_statistics_are_those_of_draws_from_it(data, vae_folder):
    encoded(data, "--vae", vae_folder)
    cache = LatentCache(Path("cache"))
    rows, _ = cache.read_batch([*range(21)] * 400, [False, True] * 4200)
    draws = cache.latents(rows, torch.randn(8400, *cache.shape, generator=torch.Generator().manual_seed(0)))
    assert cache.manifest.channel_mean == pytest.approx(draws.mean((0, 2, 3)).tolist(), abs=0.01)
    assert cache.manifest.channel_std == pytest.approx(draws.std((0, 2, 3)).tolist(), rel=0.01)


def test_statistics(data):
    def reference():
        found = load_reference("stats.npz", PIXELS, ReadConfig(), Shapes((8,)))
        return [tensor.tolist() for tensor in found.gaussians["main"]], found.count, found.origin.get("extractor")

    cli("stats", data, "--features", "pixels")
    assert_never_misread(Path("stats.npz"), reference, lambda ours, theirs: ours == theirs, count=200)


def test_an_npz_of_images_even_when_only_some_are_scored():
    np.savez("images.npz", np.random.default_rng(0).integers(0, 256, (70, 8, 8, 3), np.uint8))

    def features():
        return torch.cat([images for images, _ in ImageSet(Path("images.npz"), ReadConfig(), most=3).batches()])

    assert_never_misread(Path("images.npz"), features, torch.equal)


def test_an_evaluation_s_unfinished_work_is_redone():
    store, rows = (
        FeatureStore(Path("work"), {}, 6),
        {"main": torch.rand(3, 50), "calls": torch.ones(3, dtype=torch.long)},
    )
    store.gaps(3)
    store.put(range(3), rows)
    (piece,) = store.folder.glob("0*")
    for damaged in damaged_versions(piece.read_bytes(), 100):
        piece.write_bytes(damaged)
        gaps = store.gaps(3)
        assert gaps == [range(3), range(3, 6)] or (gaps == [range(3, 6)] and same_bits(next(iter(store)), rows))


def test_an_export_s_copy_of_its_vae(data, vae_folder, capsys):
    cli("export", train(data, "run", "--vae", vae_folder, "--max-steps", 1), "--out", "exported")
    weights = Path("exported/vae/diffusion_pytorch_model.safetensors")
    weights.write_bytes(flip_a_bit(weights.read_bytes(), weights.stat().st_size - 9))
    assert f"{weights} is missing or damaged" in refusal(capsys, "sample", "exported")
    cli("export", "run", "--out", "exported")
    assert load_model("exported").config.in_channels == 5


def test_a_comparison_s_damaged_score_is_taken_again(data):
    flags = ["--data-path", data, "--val-path", data, "--vae", "none", "--image-size", 8, "--model", "SiT-Nano/4"]
    flags += ["--max-steps", 1, "--global-batch-size", 2, "--sample-every", 0, "--features", "pixels", "--no-report"]
    command = [
        "compare",
        *flags,
        "--num-fid-samples",
        3,
        "--num-sampling-steps",
        1,
        "--seeds",
        0,
        "--variants",
        "hydra",
    ]
    cli(*command)
    path = Path("results/compare/hydra/seed-0/result.json")
    whole = json.loads(path.read_text())
    for damaged in (json.dumps(whole | {"metrics": {"fd_pixels": 0.5}}), "{"):
        path.write_text(damaged)
        cli(*command)
        assert json.loads(path.read_text()) == whole
