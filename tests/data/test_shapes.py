"""Oblong pictures, buckets, and the VAE's tiles."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    cli,
    final_state,
    in_own_process,
    logged,
    nano,
    refusal,
    relative_error,
    same_bits,
    train,
    train_arguments,
    warnings_of,
)
from PIL import Image, ImageOps

import vca_gen
from vca_gen import Pipeline, UserError, open_dataset
from vca_gen.data.buckets import Buckets, bucket_sides
from vca_gen.data.dataset import Subset
from vca_gen.data.images import Decoding, centre_crop, image_header, open_image
from vca_gen.models.autoencoders import diffusers_vae
from vca_gen.models.autoencoders.tiles import in_tiles
from vca_gen.runtime.selfcheck import decide
from vca_gen.runtime.selfcheck.speedups import Finding, SpeedupConfig
from vca_gen.training.trials import TrainingJob

BUCKETS = ["--image-size", 16, "--buckets"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Nine wide, four tall and three square images. Their brightness tells their shape."""
    folder, random = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0)
    for index, (sides, level) in enumerate([((20, 36), 0)] * 9 + [((36, 20), 100)] * 4 + [((24, 24), 200)] * 3):
        (folder / "ab"[index % 2]).mkdir(exist_ok=True)
        pixels = random.integers(level, level + 40, (*sides, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "ab"[index % 2] / f"{index:02d}.png")
    return folder


@pytest.mark.parametrize("seed", range(8))
def test_an_oblong_crop_is_the_centre_of_the_scaled_image(seed):
    random = np.random.default_rng(seed)
    (height, width), (rows, columns) = random.integers(60, 400, 2), random.integers(24, 90, 2)
    ramps = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    image = Image.fromarray(np.dstack([*ramps, ramps[0]]).astype(np.uint8))
    ours, theirs = centre_crop(image, f"{rows}x{columns}"), ImageOps.fit(image, (columns, rows))
    assert np.abs(np.asarray(ours, float) - np.asarray(theirs)).max() <= 255 / min(rows, columns)


@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("turns", [True, False])
def test_a_header_gives_the_sides_that_decoding_does(ending, turns):
    exif, path = Image.Exif(), Path(f"turned.{ending}")
    exif[274] = 6
    Image.new("RGB", (12, 8)).save(path, exif=exif)
    assert image_header(lambda: path.open("rb")).sides(turns) == open_image(path, Decoding(turns)).size[::-1]


@pytest.mark.slow
def test_an_oblong_size_goes_through_every_verb(data, vae_folder, capsys):
    cli("encode", data, "--out", "cache", "--vae", vae_folder, "--image-size", "8 X 16", "--crops")
    assert open_dataset("cache", image_size=(8, 16))[0][0].shape == (5, 4, 8)
    common = ["--model", "SiT-Nano/2", "--global-batch-size", 4, "--run-dir", "run", "--preview-steps", 2]
    cli("train", "--data-path", "cache", *common, "--max-steps", 1)
    cli("train", "--config", "run/config.yaml", "--run-dir", "run", "--max-steps", 2)
    cli("export", "run", "--out", "exported")
    cli("stats", data, "--image-size", "8x16", "--features", "pixels")
    scoring = ["--features", "pixels", "--ref", "stats.npz", "--num-fid-samples", 4, "--num-sampling-steps", 2]
    assert "The reference is of" not in warnings_of(
        capsys, "evaluate", "--ckpt", "exported", *scoring, "--sample-dir", "drawn"
    )
    assert json.loads(Path("result.json").read_text())["protocol"]["image_size"] == "8x16"
    assert Image.open("drawn/000000.png").size == (16, 8)
    edited = Pipeline.from_pretrained("exported")([0], image="drawn/000000.png", num_steps=2, seed=0).images[0]
    assert edited.size == (16, 8)
    for wrong in ("8x", "8x0", "8x8x8", "wide"):
        assert f"cannot be '{wrong}'" in refusal(capsys, "stats", data, "--image-size", wrong)


def test_height_and_width_draw_what_the_flag_does_and_leave_the_pipeline_alone(sit_run):
    pipeline, how = Pipeline.from_pretrained(sit_run), {"num_steps": 2, "output_type": "pt"}
    before, wide = (
        pipeline([1], **{"seed": 0} | how).images,
        pipeline([1], height=12, width=24, **{"seed": 0} | how).images,
    )
    assert wide.shape == (1, 3, 12, 24) and pipeline([1], width=16, **{"seed": 0} | how).images.shape == (1, 3, 8, 16)
    assert torch.equal(wide, Pipeline.from_pretrained(sit_run, image_size="12x24")([1], **{"seed": 0} | how).images)
    assert torch.equal(before, pipeline([1], **{"seed": 0} | how).images)
    with pytest.raises(UserError, match="multiple of 4"):
        pipeline([1], height=10, seed=0)


@pytest.mark.parametrize(("size", "multiple"), [(256, 16), (512, 32), (1024, 16), (28, 2), ("256x384", 16), (8, 4)])
def test_buckets_are_few_and_fit_the_budget(size, multiple):
    shapes = bucket_sides(size, multiple)
    area = 256 * 384 if size == "256x384" else size**2
    assert 3 <= len(shapes) <= 5 and {shape[::-1] for shape in shapes} == set(shapes)
    assert all(area / 2 <= math.prod(shape) <= area and shape[0] % multiple == 0 for shape in shapes)


def test_every_example_of_every_bucket_is_seen_equally_often(data):
    whole = open_dataset(data, image_size=8, vae="none")
    buckets = Buckets([Subset(whole, np.arange(count)) for count in (5, 2, 9)], 8)
    steps = [buckets.step_examples(3, 0, step) for step in range(2 * 16)]
    seen = Counter((bucket, index) for bucket, indices in steps for index in indices.tolist())
    assert len(seen) == 16 and set(seen.values()) == {6}


@pytest.mark.slow
def test_buckets_train_alike_from_images_and_from_a_cache_and_resume(mixed, teacher, capsys):
    examples = open_dataset(mixed, image_size=16, vae="none", buckets=True)
    shapes = Counter((tuple(image.shape[1:]), round(image.mean().item() + 0.1)) for image, _ in examples)
    assert shapes == {((12, 20), -1): 9, ((20, 12), 0): 4, ((16, 16), 1): 3}
    recipe = ["--config", "fast", "--align-teacher", teacher, "--route-until", 5, "--val-share", 0.25]
    options = {"model": "SiT-Nano/2"}
    whole = train(mixed, Path("whole"), *BUCKETS, *recipe, "--max-steps", 6, "--decode-workers", 1, **options)
    cli("encode", mixed, "--out", "cache", "--vae", "none", *BUCKETS)
    for steps in (3, 6):
        parted = train("cache", Path("parted"), *BUCKETS, *recipe, "--max-steps", steps, **options)
    assert same_bits(final_state(parted), final_state(whole))
    assert logged(parted, "val_loss") == logged(whole, "val_loss") != []
    again = ["train", "--config", whole / "config.yaml", "--run-dir", "again"]
    cli(*again)
    assert same_bits(final_state(Path("again")), final_state(whole))

    tuned = vca_gen.train(init_from=whole, data_path=mixed, run_dir="tuned", max_steps=1, sample_every=0)
    assert vca_gen.load_model(tuned).config.buckets == vca_gen.load_model(whole).config.buckets != []

    assert Pipeline.from_pretrained(whole)([0], num_steps=2, seed=0).images[0].size == (20, 12)
    quick = ["sample", whole, "--num-sampling-steps", 2, "--image-size"]
    assert "never seen" not in warnings_of(capsys, *quick, "20x12")
    assert "never seen 32 px" in warnings_of(capsys, *quick, 32)
    tall, x = Pipeline.from_pretrained(whole, image_size="20x12"), torch.randn(1, 3, 20, 12)
    inputs = x, torch.ones(1) / 2, torch.zeros(1, dtype=torch.long)
    assert torch.equal(tall.model(*inputs), vca_gen.load_model(whole)(*inputs)) and tall.card.flow.time_shift == 1


@pytest.mark.slow
def test_buckets_give_the_same_run_on_two_ranks(mixed):
    flags = [*BUCKETS, "--max-steps", 5, "--log-every", 1]
    in_own_process(*train_arguments(mixed, "two", *flags), ranks=2)
    losses = [[loss for _, loss in logged(run)] for run in (Path("two"), train(mixed, Path("one"), *flags))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and len(losses[0]) == 5


def test_what_cannot_take_buckets_says_so(mixed, capsys):
    assert "of --buckets" in refusal(capsys, *train_arguments(mixed, "run", *BUCKETS, "--attention", "gmm"))
    cli("encode", mixed, "--out", "plain", "--vae", "none", "--image-size", 16)
    assert "buckets False" in refusal(capsys, *train_arguments("plain", "run", *BUCKETS))
    assert "none of these buckets" in refusal(capsys, "encode", mixed, "--out", "plain", "--vae", "none", *BUCKETS)


def test_the_self_check_gives_up_a_path_that_is_wrong_on_one_bucket(monkeypatch):
    def run(_worker, trial):
        wrong = trial.job.model.input_size == (12, 4)
        return Finding(problem="it is wrong") if wrong else Finding(base_ms=2, ms=1)

    monkeypatch.setattr(decide.Worker, "run", run)
    for buckets, compiles in (([(8, 8), (4, 12)], True), ([(8, 8), (4, 12), (12, 4)], False)):
        job = TrainingJob(model=nano(buckets=buckets).config, precision="fp32", batch=2)
        selection = decide.self_check(job, SpeedupConfig(backend="reference"), torch.device("cpu"))
        assert selection.speedups.compile == compiles != ("12 x 4" in str(selection.left_out))


@pytest.mark.parametrize("sides", [(23, 50), (9, 31), (16, 17)])
def test_tiles_give_what_a_pointwise_network_gives_whole(sides):
    latents, seen = torch.randn(2, 3, *sides), []

    def enlarged(tile):
        seen.append(max(tile.shape[2:]))
        return tile.tanh().repeat_interleave(2, 2).repeat_interleave(2, 3)

    tiled = in_tiles(enlarged, latents, 1, 2, tile=16, overlap=4)
    assert max(seen) <= 16 and torch.allclose(tiled, enlarged(latents), atol=1e-6)


def test_a_large_image_goes_through_the_vae_in_tiles(vae_folder, monkeypatch):
    vae, torch_random = diffusers_vae.VAE(str(vae_folder)), torch.Generator().manual_seed(0)
    images = torch.randint(256, (1, 3, 96, 64), dtype=torch.uint8, generator=torch_random)
    moments = vae.moments(images)
    decoded = vae.decode(moments[:, :5])
    for name, value in (("MOST_UNTILED_PIXELS", 64 * 64), ("TILE_PIXELS", 64), ("OVERLAP_PIXELS", 24)):
        monkeypatch.setattr(diffusers_vae, name, value)
    assert 0 < relative_error(vae.moments(images), moments) < 0.05
    assert 0 < relative_error(vae.decode(moments[:, :5]), decoded) < 0.05


def test_a_stray_shape_joins_its_neighbour(data):
    shutil.copytree(data, "images")
    Image.new("RGB", (40, 8)).save("images/cat/panorama.png")
    examples = open_dataset("images", image_size=16, vae="none", buckets=True)
    assert [(bucket.image_size, len(bucket)) for bucket in examples.by_shape] == [(16, 22)]
