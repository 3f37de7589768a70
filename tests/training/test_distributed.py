"""Real ranks, on loopback."""

import json
import shutil
import signal
import time

import pytest
import torch
from helpers import (
    ENDLESS,
    HERE,
    cli,
    final_state,
    finish,
    free_port,
    in_own_process,
    logged,
    same_bits,
    start,
    torchrun,
    train,
    train_arguments,
    write_images,
)  # fmt: skip

from vca_gen.data.caches.latent_cache import LatentCache

FLAGS = ["--log-every", 2, "--ckpt-every", 5, "--max-steps", 10, "--global-batch-size", 7, "--micro-batch-size", 2]


def assert_close_losses(run, other, key="loss"):
    assert torch.allclose(torch.tensor(logged(run, key)), torch.tensor(logged(other, key)), rtol=1e-4)


def back_to_step_five(run, copy):
    shutil.copytree(run, copy)
    (copy / "checkpoints" / "0000010.safetensors").unlink()
    return copy


@pytest.mark.slow
def test_two_ranks_match_one_and_resume_under_two_launchers_or_as_one(data, tmp_path):
    flags, two = [*FLAGS, "--val-path", data], tmp_path / "two"
    one = train(data, tmp_path / "one", *flags)
    assert "2 x CPU" in finish(start(*train_arguments(data, two, *flags), launcher=torchrun(2)))
    for key in ("loss", "grad_norm", "val_loss"):
        assert_close_losses(two, one, key)

    assert_close_losses(train(data, back_to_step_five(two, tmp_path / "shrunk"), *flags), one)

    nodes, port = back_to_step_five(two, tmp_path / "nodes"), free_port()
    launchers = [torchrun(1, "--nnodes", 2, "--node-rank", rank, port=port) for rank in (0, 1)]
    for process in [start(*train_arguments(data, nodes, *flags), launcher=launcher) for launcher in launchers]:
        finish(process)
    assert same_bits(final_state(nodes), final_state(two)) and logged(nodes) == logged(two)


@pytest.mark.slow
def test_ranks_skip_a_bad_step_together_and_stop_together(data, tmp_path):
    (tmp_path / "poison.py").write_text(
        "import os, itertools\n"
        "from vca_gen.data.dataset import Dataset\n"
        "clean, calls = Dataset.latents, itertools.count()\n"
        "bad = lambda: os.environ['RANK'] == '1' and next(calls) == 1\n"
        "Dataset.latents = lambda *given: clean(*given) * (float('nan') if bad() else 1)\n"
    )
    run = tmp_path / "run"
    arguments = train_arguments(data, run, *ENDLESS, "--log-every", 1, "--plugin", "poison.py")
    launcher, metrics = start(*arguments, launcher=torchrun(2)), run / "metrics.jsonl"
    while launcher.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 3):
        time.sleep(0.1)
    launcher.send_signal(signal.SIGTERM)
    assert "is saved" in finish(launcher, 1)
    state = final_state(run)
    assert state["guard.skipped"] == 1 and all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.slow
def test_seven_images_on_two_ranks_give_seven_rows(tmp_path):
    images = write_images(tmp_path / "images", {"a": 3, "b": 4})
    flags = ["encode", images, "--vae", "none", "--image-size", 8, "--shard-size", 2, "--out"]
    in_own_process(*flags, "two", ranks=2)
    cli(*flags, "one")
    cache = LatentCache(tmp_path / "two")
    assert [cache.read(index, False)[1] for index in range(len(cache))] == [0, 0, 0, 1, 1, 1, 1]
    assert all(
        path.read_bytes() == (tmp_path / "one" / path.name).read_bytes() for path in (tmp_path / "two").iterdir()
    )


@pytest.mark.slow
def test_two_ranks_score_as_one(data, sit_run, tmp_path):
    flags = ["evaluate", *HERE, "--ckpt", sit_run, "--ref", data, "--features", "pixels", "--num-fid-samples", 23]
    flags += ["--sampler", "sde", "--num-sampling-steps", 4]
    in_own_process(*flags, "--batch-size", 5, "--out", "two.json", ranks=2)
    cli(*flags, "--out", "one.json")
    one, two = (json.loads((tmp_path / name).read_text()) for name in ("one.json", "two.json"))
    assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-4)
    assert two["protocol"] == one["protocol"] and two["protocol"]["num_samples"] == 23
