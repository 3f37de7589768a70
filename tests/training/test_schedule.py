"""A run's length under a time limit, on a clock that only the tests' own work moves."""

import math
import shutil
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from helpers import cli, final_state, logged, nano, refusal, same_bits, train, train_arguments, write_images

from vca_gen import Pipeline, load_model
from vca_gen.commands.main import main
from vca_gen.evaluation.scorer.scorer import Score
from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.runtime import timing
from vca_gen.training import train as training
from vca_gen.training.callbacks.plot import LossPlot
from vca_gen.training.callbacks.preview import Preview
from vca_gen.training.callbacks.scorer import RunScorer
from vca_gen.training.callbacks.verdict import Verdict
from vca_gen.weights.native import checkpoints_in

# Decoding processes are waited for by the clock, which stands still here.
TIMED = [
    "--no-auto",
    "--max-minutes",
    1,
    "--log-every",
    1,
    "--decode-workers",
    0,
    "--no-compile",
    "--backend",
    "reference",
]
SCHEDULED = [*TIMED, "--model", "SiT-Nano/2", "--route", "--lr-schedule", "cosine"]


class Clock:
    """A training step takes `seconds_of(step)`, and other work takes no time unless it is given a cost."""

    def __init__(self, monkeypatch):
        self.now, self.patch, self.seconds_of, self.routed = 1000.0, monkeypatch.setattr, lambda step: 1, {}
        self.patch(time, "monotonic", lambda: self.now)

        def timed_step(trainer, step, batch):
            self.now += self.seconds_of(step)
            self.routed[step] = "route" in batch.extras
            trainer(step, batch)

        run_loop = training.run_loop
        self.patch(training, "run_loop", lambda trainer, *rest: run_loop(partial(timed_step, trainer), *rest))

    def charge(self, owner, name, seconds):
        work = getattr(owner, name)

        def timed(*arguments, **named):
            self.now += seconds(*arguments) if callable(seconds) else seconds
            return work(*arguments, **named)

        self.patch(owner, name, timed)

    @property
    def used(self):
        return self.now - 1000


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def last_step(run):
    return load_model(run).card.step


@pytest.mark.slow
@pytest.mark.parametrize(
    "seconds_of",
    [
        lambda step: 1,
        lambda step: 9 if step == 0 else 1,
        lambda step: 9 if step == 3 else 1,
        lambda step: 1 + (step > 20),
    ],
    ids=["steady", "the first step stalls", "a later step stalls", "the machine slows"],
)
def test_a_timed_run_ends_its_route_and_its_cosine_within_its_time(data, clock, seconds_of):
    clock.seconds_of = seconds_of
    run = train(data, Path("run"), *SCHEDULED)
    rates, routed = [rate for _, rate in logged(run, "lr")], list(clock.routed.values())
    assert 35 < clock.used <= 60 and len(rates) == last_step(run) > 25
    assert rates == sorted(rates, reverse=True) and rates[-1] == pytest.approx(1e-4, rel=0.05)
    assert routed == sorted(routed, reverse=True) and routed.count(False) / len(routed) == pytest.approx(0.2, abs=0.04)


@pytest.mark.slow
def test_a_killed_timed_run_resumes_to_the_same_end_and_the_same_bits(data, clock):
    whole = train(data, Path("whole"), *SCHEDULED, "--ckpt-every", 20)
    shutil.copytree(whole, cut := Path("cut"))
    for path in checkpoints_in(cut / "checkpoints")[1:]:
        path.unlink()
    clock.seconds_of = lambda step: 0.1
    train(data, cut, *SCHEDULED, "--ckpt-every", 20)
    assert same_bits(final_state(cut), final_state(whole)) and logged(cut, "lr") == logged(whole, "lr")


def test_milestones_that_were_typed_stay_where_they_are(data, clock):
    clock.seconds_of = lambda step: 3
    run = train(data, Path("run"), *SCHEDULED, "--route-until", 3, "--decay-steps", 100)
    assert list(clock.routed.values()).count(True) == 3
    assert dict(logged(run, "lr"))[11] == pytest.approx(1e-4 + 9e-4 * (1 + math.cos(math.pi / 10)) / 2)


def test_a_run_whose_steps_fit_in_its_time_is_the_run_without_a_limit(data, clock):
    timed = train(data, Path("timed"), *SCHEDULED, "--max-steps", 15)
    plain = train(data, Path("plain"), *SCHEDULED[3:], "--max-steps", 15)
    assert same_bits(final_state(timed), final_state(plain))


@pytest.mark.slow
def test_a_timed_run_keeps_snapshots_up_to_its_last_step(data, clock):
    run = train(data, Path("run"), *TIMED, "--posthoc-ema")
    steps = [int(path.stem) for path in checkpoints_in(run / "ema-snapshots")]
    assert len(steps) > 30 and steps[-1] == last_step(run)
    cli("sample", run, "--ema-width", 0.07, "--num-sampling-steps", 1)


@pytest.mark.slow
def test_the_time_of_previews_is_kept_free_and_is_not_taken_for_that_of_steps(data, clock):
    clock.charge(Preview, "__call__", 8)
    run = train(data, Path("run"), *TIMED, "--sample-every", 10, "--preview-steps", 2)
    assert 45 < clock.used <= 60 and (run / "samples" / f"{last_step(run):07d}.png").exists()
    assert {speed for _, speed in logged(run, "images_per_second")} == {8}


@pytest.mark.slow
def test_a_planned_run_on_a_machine_far_slower_than_its_estimate_ends_in_the_planned_time(data, clock):
    clock.seconds_of = lambda step: 60
    cli("train", "--data-path", data, "--run-dir", "run", *TIMED[3:], "--score-samples", 4, "--preview-steps", 2)
    assert 12 * 60 <= clock.used <= 15 * 60 and Path("run/verdict.txt").exists()
    first = logged(Path("run"), "lr")
    cli("train", "--run-dir", "run", "--log-every", 1)
    further = [rate for step, rate in logged(Path("run"), "lr") if step > first[-1][0]]
    assert len(further) > 9 and max(further[-1], first[-1][1] / 4) < max(further) / 4


def with_a_slow_vae(data, vae_folder, clock):
    """Each picture takes 5 seconds to encode, and so does its mirror image."""
    clock.charge(VAE, "moments", lambda vae, images, *_: 5 * len(images))
    return train_arguments(data, "run", *TIMED, "--vae", vae_folder, "--encode")


def test_a_limit_that_the_encoding_would_pass_is_refused_before_the_work(data, vae_folder, clock, capsys):
    clock.patch(timing, "_clock_after_queued_work", time.monotonic)
    message = refusal(capsys, *with_a_slow_vae(data, vae_folder, clock), "--max-minutes", 2)
    assert "--max-minutes 2 cannot be kept" in message and "encoding 3." in message and not Path("run").exists()


def test_encoding_that_is_slower_than_forecast_stops_at_the_limit(vae_folder, clock, capsys):
    command = with_a_slow_vae(write_images(Path("set"), {"cat": 200}), vae_folder, clock)
    assert "--max-minutes 1 ran out while encoding" in refusal(capsys, *command)
    cli(*command, "--max-minutes", 100, "--max-steps", 1)


@pytest.mark.parametrize("flags", [["--fit-steps", 10**6], ["--score-samples", 50_000]])
def test_a_conversion_that_cannot_end_in_time_is_refused(flags, capsys):
    Pipeline.from_model(nano("SiT-Nano/2", attention="softmax", in_channels=3)).save_pretrained("source")
    command = ["train", "--config", "to-vca", "--init-from", "source", "--run-dir", "run", "--max-minutes", 0.2, *flags]
    message = refusal(capsys, *command)
    assert "cannot be kept" in message and not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("killed_in", [Preview, LossPlot, Verdict])
def test_what_a_kill_cuts_off_after_an_early_stop_is_made_by_the_same_command(data, killed_in):
    command = ["train", "--data-path", data, "--run-dir", "run", "--max-steps", 500, "--score-every", 2]
    command += ["--patience", 1, "--score-samples", 8, "--preview-steps", 2, "--sample-every", 100]

    def killed_at_the_end(callback):
        if callback.schedule.is_over:
            raise KeyboardInterrupt

    with mock.patch.object(RunScorer, "judged", return_value=Score(5, 0, 0, False)):
        with mock.patch.object(killed_in, "__call__", killed_at_the_end):
            assert main([str(word) for word in command])
        step = logged(Path("run"))[-1][0]
        cli(*command)
    assert logged(Path("run"))[-1][0] == step < 500
    assert all(Path("run", name).exists() for name in (f"samples/{step:07d}.png", "loss.png", "verdict.txt"))


@pytest.mark.slow
def test_a_run_that_stops_early_first_ends_its_route_and_its_cosine_even_across_a_kill(data, clock):
    flags = [*SCHEDULED[3:], "--max-steps", 500, "--keep-best", "--features", "filters", "--score-every", 10]
    flags += ["--patience", 1, "--score-samples", 4, "--preview-steps", 2, "--ckpt-every", 22]
    with mock.patch.object(RunScorer, "judged", return_value=Score(5, 0, 0, False)):
        whole = train(data, Path("whole"), *flags)
        assert list(clock.routed.values()) == [True] * 20 + [False] * 5
        assert logged(whole, "lr")[-1] == (25, pytest.approx(1e-4, rel=0.05))
        for kept in (2, 1):  # The saves of step 22, and of step 10, which is before the decision.
            shutil.copytree(whole, cut := Path(f"cut-{kept}"))
            checkpoints_in(cut / "checkpoints")[-1].unlink()
            if kept == 1:
                for path in checkpoints_in(cut / "checkpoints")[1:]:
                    path.unlink()
            assert same_bits(final_state(train(data, cut, *flags)), final_state(whole))


def test_a_fine_tune_in_epochs_shortens_the_warm_up_that_it_inherits(data):
    source = train(data, "source", "--warmup-steps", 1000, "--max-steps", 1)
    assert logged(train(data, Path("run"), "--init-from", source, "--epochs", 4), "lr")[-1][1] == 1e-3
