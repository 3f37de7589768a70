"""A learning rate that follows the model's width, and how it meets --lr in configs, flags and resumed runs."""

from pathlib import Path

import pytest
import yaml
from helpers import cli, final_state, logged, refusal, same_bits, warnings_of

FAST = ["--config", "fast", "--align-teacher", "none"]


def train_arguments(data, run, *flags, model="SiT-Nano/2"):
    """Unlike the shared ones, these give no rate."""
    small = ["--vae", "none", "--image-size", 8, "--global-batch-size", 8, "--sample-every", 0]
    return ["train", "--model", model, "--data-path", data, "--run-dir", run, *small, *flags]


def planned(capsys, data, *flags, model="SiT-Nano/2"):
    capsys.readouterr()
    cli(*train_arguments(data, "run", "--dry-run", "--no-auto", *flags, model=model))
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "flags", "rate"),
    [
        ("SiT-B/2", FAST, "0.000195"),
        ("SiT-XL/2", FAST, "0.00013"),
        ("SiT-Nano/2", [*FAST, "--model-options", "width=120", "heads=2"], "0.00125"),
        ("SiT-Nano/2", [*FAST, "--lr", 0.5], "0.5"),
        ("SiT-Nano/2", [*FAST, "--config", "paper"], "0.0001"),
        ("SiT-Nano/2", ["--config", "paper", "--lr-by-width", 0.64], "0.01"),
    ],
)
def test_the_rate_follows_the_width_unless_a_later_rate_is_given(data, capsys, model, flags, rate):
    assert f"The learning rate is {rate}.\n" in planned(capsys, data, *flags, model=model)


@pytest.mark.slow
def test_it_trains_as_that_rate_does_and_either_resumes_the_other(data, capsys):
    by_width, plain = ["--lr-by-width", 0.125], ["--lr", 0.125 / 64]
    cli(*train_arguments(data, expected := Path("plain"), *plain, "--max-steps", 4, "--log-every", 1))
    for steps, flags in enumerate([by_width, [], plain, by_width], 1):
        assert not warnings_of(capsys, *train_arguments(data, "mixed", *flags, "--max-steps", steps, "--log-every", 1))
    assert same_bits(final_state(Path("mixed")), final_state(expected))
    assert logged(Path("mixed"), "lr") == logged(expected, "lr")
    assert "Cannot resume" in refusal(capsys, *train_arguments(data, "mixed", "--lr", 0.5, "--max-steps", 5))

    assert yaml.safe_load(Path("mixed/config.yaml").read_text())["lr"] is None
    wider = planned(capsys, data, "--config", "mixed/config.yaml", "--model-options", "width=128")
    assert "The learning rate is 0.000977.\n" in wider


def test_both_at_once_are_refused(data, capsys):
    both = train_arguments(data, "run", "--lr", 0.5, "--lr-by-width", 0.1, "--dry-run")
    assert "--lr has no effect beside --lr-by-width" in refusal(capsys, *both)
