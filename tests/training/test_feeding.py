"""What keeps a device fed: stored crops, decoding processes, files that stay open, and the measure of waiting."""

import os
import pickle
import resource
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from containers import as_parquet
from helpers import (
    cli,
    everything,
    final_state,
    flip_a_bit,
    logged,
    refusal,
    same_bits,
    train,
    train_arguments,
    warnings_of,
)

import vca_gen
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.sources import parquet
from vca_gen.runtime import descriptors, launchers
from vca_gen.runtime.forked import ForkedReaders
from vca_gen.runtime.prefetch import prefetch
from vca_gen.training import batches, data_wait

ENCODE = ["--vae", "none", "--image-size", 8, "--shard-size", 8]


@pytest.fixture(scope="module")
def aligned(teacher):
    return ["--config", "fast", "--model", "SiT-Nano/2", "--align-teacher", teacher, "--max-steps", 3]


@pytest.fixture(scope="module")
def from_folder(data, aligned, tmp_path_factory):
    return final_state(train(data, tmp_path_factory.mktemp("aligned"), *aligned))


def test_a_cache_of_large_parquet_trains_under_fast(data, aligned, from_folder, monkeypatch, capsys):
    monkeypatch.setattr(parquet, "MOST_HELD_BYTES", 0)
    cli("encode", as_parquet(data, Path("hub")), *ENCODE, "--no-crops", "--out", "bare")
    assert "with --crops" in warnings_of(capsys, *train_arguments("bare", "slow", *aligned))
    cli("encode", "hub", *ENCODE, "--out", "cache")
    shutil.rmtree("hub")
    for run in (Path("slow"), train("cache", Path("run"), *aligned)):
        assert same_bits(final_state(run), from_folder)


def test_crops_are_added_to_a_cache_checked_and_mended(data, aligned, from_folder, capsys):
    cli("encode", data, *ENCODE, "--out", "cache")
    latents = everything("cache")
    assert not list(Path("cache").glob("crops*"))
    with mock.patch("vca_gen.autoencoders.base.PlainPixels.moments", side_effect=AssertionError("encoded again")):
        cli("encode", data, *ENCODE, "--crops", "--out", "cache")
    whole, path = everything("cache"), Path("cache/crops-00001.safetensors")
    assert latents.items() < whole.items()
    others = Path("cache/crops-00000.safetensors").read_bytes()
    for number, damage in enumerate((flip_a_bit(whole[path], len(whole[path]) - 5), whole[path][:-9], others, None)):
        path.write_bytes(damage) if damage else path.unlink()
        assert f"{path} is damaged" in refusal(capsys, *train_arguments("cache", f"run-{number}", *aligned))
        cli("encode", data, *ENCODE, "--out", "cache")
        assert everything("cache") == whole
    assert same_bits(final_state(train("cache", Path("run"), *aligned)), from_folder)


def test_decoding_processes_change_no_bit(data, aligned, from_folder):
    cli("encode", data, *ENCODE, "--out", "cache")
    for name, source in (("folder-run", data), ("cache-run", "cache")):
        with mock.patch("vca_gen.training.batches.ForkedReaders", wraps=ForkedReaders) as started:
            assert same_bits(final_state(train(source, Path(name), *aligned, "--decode-workers", 2)), from_folder)
        assert started.call_args.args[2] == 2


def test_a_broken_image_is_named_from_a_decoding_process(data, capsys):
    (shutil.copytree(data, Path("set")) / "dog" / "003.png").write_bytes(b"not a picture")
    message = refusal(capsys, *train_arguments("set", "run", "--max-steps", 3, "--decode-workers", 2))
    assert "003.png cannot be read" in message and "--skip-broken" in message


def test_a_killed_decoding_process_is_an_error_and_leaves_no_other_behind():
    before = set(psutil.Process().children())
    with ForkedReaders(lambda: (torch.ones(2, dtype=torch.uint8), os.getpid()), 2, 2) as read:
        pixels, worker = read()
        assert pixels.tolist() == [1, 1] and worker != os.getpid()
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(vca_gen.UserError, match="--decode-workers"):
            for _ in range(10_000):
                read()
    assert set(psutil.Process().children()) <= before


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
    monkeypatch.setattr(launchers.os, "sched_getaffinity", lambda _: range(64))
    with mock.patch.dict(os.environ, variables):
        assert (batches.default_decode_workers(10**6), batches.default_decode_workers(100)) == (expected, 0)


def test_loading_threads_start_no_openmp_threads_of_their_own():
    torch.set_num_threads(2)
    try:
        assert list(prefetch(lambda _: torch.get_num_threads(), range(3), 2)) == [1] * 3
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_shard_is_opened_once_while_there_are_descriptors_to_spare(data, monkeypatch):
    cli("encode", data, *ENCODE, "--out", "cache")
    cache, everyone = LatentCache(Path("cache")), (list(range(21)), [False] * 21)
    with mock.patch("os.open", wraps=os.open) as opened:
        rows = [cache.read_batch(*everyone)[0] for _ in range(3)][-1]
    assert opened.call_count == 3
    monkeypatch.setattr(descriptors.resource, "getrlimit", lambda _: (0, 0))
    assert torch.equal(pickle.loads(pickle.dumps(cache)).read_batch(*everyone)[0], rows)
    monkeypatch.setattr(descriptors.resource, "getrlimit", lambda _: (2, 1000))
    with mock.patch.object(resource, "setrlimit") as raised:
        LatentCache(Path("cache")).read(0, False)
    raised.assert_called_once_with(resource.RLIMIT_NOFILE, (4, 1000))


def test_a_run_that_waits_for_data_logs_the_share_and_says_once_what_to_change(data, monkeypatch, capsys):
    cli("encode", data, *ENCODE, "--out", "cache")
    now, read = [0.0], LatentCache.read_batch
    clock = mock.Mock(wraps=time, perf_counter=lambda: sum(now), monotonic=lambda: sum(now))
    monkeypatch.setattr(data_wait, "time", clock)
    monkeypatch.setattr("vca_gen.training.loop.time", clock)
    monkeypatch.setattr("vca_gen.training.ema.Averages.prepare", lambda *_: now.append(9))
    for seconds, share, warnings in ((3, 0.25, 1), (0.5, 0.053, 0)):
        monkeypatch.setattr(LatentCache, "read_batch", lambda *given, cost=seconds: now.append(cost) or read(*given))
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
