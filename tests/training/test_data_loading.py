"""What keeps a device fed: stored crops, decoding processes, files that stay open, and the measure of waiting."""

import multiprocessing
import os
import pickle
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from containers import as_parquet
from helpers import (
    cli,
    everything,
    final_state,
    finish,
    flip_a_bit,
    logged,
    refusal,
    same_bits,
    start,
    train,
    train_arguments,
    warnings_of,
)

from vca_gen.commands.main import main
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.decoders import Decoders
from vca_gen.data.sources import parquet
from vca_gen.runtime.prefetch import prefetch
from vca_gen.training import batches, data_wait
from vca_gen.training.averages import MovingAverage
from vca_gen.training.config import RunConfig

ENCODE = ["--vae", "none", "--image-size", 8, "--shard-size", 8]


@pytest.fixture(scope="module")
def latents(vae_folder):
    """A cache of pixels holds its crops already."""
    return [*ENCODE, "--vae", vae_folder, "--batch-size", 8]


@pytest.fixture(scope="module")
def aligned(teacher, vae_folder):
    return [
        "--vae",
        vae_folder,
        "--config",
        "fast",
        "--model",
        "SiT-Nano/2",
        "--align-teacher",
        teacher,
        "--max-steps",
        3,
    ]


@pytest.fixture(scope="module")
def from_folder(data, aligned, latents, tmp_path_factory):
    cli("encode", data, *latents, "--out", cache := tmp_path_factory.mktemp("cache"))
    return final_state(train(cache, tmp_path_factory.mktemp("aligned"), *aligned))


def test_a_cache_of_large_parquet_trains_under_fast(data, aligned, latents, from_folder, monkeypatch, capsys):
    monkeypatch.setattr(parquet, "MOST_HELD_BYTES", 0)
    cli("encode", as_parquet(data, Path("hub")), *latents, "--no-crops", "--out", "bare")
    assert "with --crops" in warnings_of(capsys, *train_arguments("bare", "slow", *aligned))
    cli("encode", "hub", *latents, "--out", "cache")
    shutil.rmtree("hub")
    for run in (Path("slow"), train("cache", Path("run"), *aligned)):
        assert same_bits(final_state(run), from_folder)


def test_crops_are_added_to_a_cache_checked_and_mended(data, aligned, latents, from_folder, capsys):
    cli("encode", data, *latents, "--out", "cache")
    bare = everything("cache")
    assert not list(Path("cache").glob("crops*"))
    with mock.patch(
        "vca_gen.models.autoencoders.diffusers_vae.VAE.moments", side_effect=AssertionError("encoded again")
    ):
        cli("encode", data, *latents, "--crops", "--out", "cache")
    whole, path = everything("cache"), Path("cache/crops-00001.safetensors")
    assert bare.items() < whole.items()
    others = Path("cache/crops-00000.safetensors").read_bytes()
    for number, damage in enumerate((flip_a_bit(whole[path], len(whole[path]) - 5), whole[path][:-9], others, None)):
        path.write_bytes(damage) if damage else path.unlink()
        assert f"{path} is damaged" in refusal(capsys, *train_arguments("cache", f"run-{number}", *aligned))
        cli("encode", data, *latents, "--out", "cache")
        assert everything("cache") == whole
    assert same_bits(final_state(train("cache", Path("run"), *aligned)), from_folder)


@pytest.mark.slow
def test_decoding_processes_change_no_bit(data, aligned, latents, from_folder):
    cli("encode", data, *latents, "--out", "cache")
    inline = final_state(train(data, Path("inline"), *aligned))
    for name, source, expected in (("folder-run", data, inline), ("cache-run", "cache", from_folder)):
        with mock.patch("vca_gen.training.batches.Decoders", wraps=Decoders) as started:
            assert same_bits(final_state(train(source, Path(name), *aligned, "--decode-workers", 2)), expected)
        assert started.call_args.args == (2,)


def test_a_broken_image_is_named_from_a_decoding_process(data, capsys):
    (shutil.copytree(data, Path("set")) / "dog" / "003.png").write_bytes(b"not a picture")
    message = refusal(capsys, *train_arguments("set", "run", "--max-steps", 3, "--decode-workers", 2))
    assert "003.png cannot be read" in message and "--skip-broken" in message


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 32),
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_CPUS_PER_TASK": "6"}, 6),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_CPUS_PER_TASK": "64", "TORCHELASTIC_RUN_ID": "0"}, 8),
        ({"LOCAL_WORLD_SIZE": "64"}, 0),
    ],
)
def test_decoding_processes_follow_a_rank_s_share_of_the_cores(monkeypatch, variables, expected):
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    config = RunConfig(data_path="photos")
    with mock.patch.dict(os.environ, variables):
        assert [batches._decoding_processes(config, images) for images in (10**6, 100)] == [expected, 0]


def test_loading_threads_start_no_openmp_threads_of_their_own():
    torch.set_num_threads(2)
    try:
        assert list(prefetch(lambda _: torch.get_num_threads(), range(3), 2)) == [1] * 3
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_run_that_waits_for_data_logs_the_share_and_says_once_what_to_change(data, monkeypatch, capsys):
    cli("encode", data, *ENCODE, "--out", "cache")
    now, read = [0.0], LatentCache.read_batch
    clock = mock.Mock(wraps=time, perf_counter=lambda: sum(now), monotonic=lambda: sum(now))
    monkeypatch.setattr(data_wait, "time", clock)
    monkeypatch.setattr("vca_gen.training.schedule.time", clock)
    monkeypatch.setattr("vca_gen.training.averages.MovingAverage.prepare", lambda *_: now.append(9))
    for seconds, share, warnings in ((3, 0.25, 1), (0.5, 0.053, 0)):
        monkeypatch.setattr(
            LatentCache, "read_batch", lambda *given, cost=seconds, pinned: now.append(cost) or read(*given)
        )
        flags = ["--max-steps", 8, "--log-every", 2, "--num-workers", 0]
        said = warnings_of(capsys, *train_arguments("cache", f"run-{seconds}", *flags))
        assert logged(Path(f"run-{seconds}"), "data_wait")[1:] == [(4, share), (6, share), (8, share)]
        assert said.count("waiting for data. Copy the cache to a local disk") == warnings


def test_a_gpu_s_wait_is_taken_from_its_own_stream(monkeypatch):
    """Only the second of these waits outlasts the work that was queued, and the third has not been reached yet."""
    stamps = iter([0, 50, 50, 80, 87, None, None])

    def event(**_):
        stamp = next(stamps)
        return mock.Mock(stamp=stamp, query=lambda: stamp is not None, elapsed_time=lambda end: end.stamp - stamp)

    monkeypatch.setattr(torch.cuda, "Event", event)
    wait = data_wait.DataWait(torch.device("cuda"))
    for _ in range(3):
        with wait.waiting():
            pass
    assert (wait.take_seconds(), wait.take_seconds()) == (0.007, 0)


def test_a_killed_decoding_process_stops_the_run_with_a_save(data, monkeypatch, capsys):
    prepare, before = MovingAverage.prepare, set(multiprocessing.active_children())

    def signalling(average, step):
        if step == 2:
            os.kill((set(multiprocessing.active_children()) - before).pop().pid, signal.SIGKILL)
        prepare(average, step)

    monkeypatch.setattr(MovingAverage, "prepare", signalling)
    arguments = train_arguments(data, "run", "--max-steps", 30, "--decode-workers", 2, "--model-options", "depth=1")
    message = refusal(capsys, *arguments)
    assert "--decode-workers" in message and "is saved" in message
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_all_of_a_job_s_processes_stops_it_with_a_save(data, monkeypatch, number):
    prepare, before = MovingAverage.prepare, set(multiprocessing.active_children())

    def signalling(average, step):
        if step == 2:
            for process in set(multiprocessing.active_children()) - before:
                os.kill(process.pid, number)
            signal.raise_signal(number)
        prepare(average, step)

    monkeypatch.setattr(MovingAverage, "prepare", signalling)
    arguments = train_arguments(data, "run", "--max-steps", 30, "--decode-workers", 2, "--model-options", "depth=1")
    assert main([str(word) for word in arguments]) == 128 + number
    assert Path("run/checkpoints/0000003.rolling.safetensors").exists()
    assert set(multiprocessing.active_children()) <= before


def test_a_shard_is_opened_once_and_a_copy_of_the_cache_reads_the_same(data):
    cli("encode", data, *ENCODE, "--out", "cache")
    cache, everyone = LatentCache(Path("cache")), (list(range(21)), [False] * 21)
    rows = cache.read_batch(*everyone)[0]
    with mock.patch.object(Path, "open", side_effect=AssertionError("opened again")):
        assert torch.equal(cache.read_batch(*everyone)[0], rows)
    assert torch.equal(pickle.loads(pickle.dumps(cache)).read_batch(*everyone)[0], rows)


@pytest.mark.slow
def test_no_file_of_the_working_folder_runs_in_place_of_a_library(data):
    for name in ("random", "signal", "socket", "pickle", "tempfile", "threading", "numpy"):
        Path(f"{name}.py").write_text(f"open('{name}.ran', 'w')")
    finish(start(*train_arguments(data, "run", "--max-steps", 2, "--decode-workers", 2)))
    assert not list(Path().glob("*.ran"))
