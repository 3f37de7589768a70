"""What a user asks for is done, or they are told that it is not."""

import json
from pathlib import Path

import pytest
from helpers import (
    HERE,
    ROOT,
    TINY,
    cli,
    refusal,
    train,
    train_arguments,
    warnings_of,
)

QUICK = ["--features", "pixels", "--num-fid-samples", 3, "--num-sampling-steps", 1]


@pytest.mark.slow
def test_what_will_have_no_effect_or_another_one_is_warned_of(data, sit_run, capsys):
    routed = train_arguments(data, "routed", "--model", "SiT-Nano/2", "--route", "--max-steps")
    assert "dense" not in warnings_of(capsys, *routed, 5)
    assert "no dense step" in warnings_of(capsys, *routed, 3, "--route-until", 800, "--run-dir", "short")
    drawing = ["sample", sit_run, "--num-sampling-steps", 1]
    assert "the very weights" in refusal(capsys, *drawing, "--guide", sit_run)
    assert "--model-options has no effect" in refusal(capsys, *drawing, "--model-options", "rope=true")
    tuning = ["train", "--init-from", sit_run, "--data-path", data, *TINY, "--dry-run"]
    assert not warnings_of(capsys, *tuning)
    said = warnings_of(capsys, *tuning, "--prediction", "noise", "--model-options", "rope=true")
    assert "rope was False" in said and "prediction was 'velocity'" in said


def test_an_objective_s_own_head_is_named_and_its_plugin_is_not_in_another_protocol(data, sit_run, capsys):
    plugin = ["--plugin", ROOT / "docs/examples/weighted_objective.py", "--objective", "weighted"]
    run = train(data, Path("run"), *plugin, "--max-steps", 1)
    assert "objective, 'weighted', is left out" in warnings_of(
        capsys, "evaluate", *HERE, "--ckpt", run, "--ref", data, *QUICK
    )
    assert "left out" not in warnings_of(capsys, "evaluate", *HERE, "--ckpt", sit_run, "--ref", data, *QUICK)
    assert json.loads(Path("result.json").read_text())["protocol"]["plugins"] == []


def test_a_margin_that_the_path_does_not_follow_is_refused(data, sit_run, capsys):
    planning = ["train", "--model", "SiT-Nano/2", "--data-path", data, *TINY, "--dry-run"]
    assert "--train-eps has no effect with a velocity" in refusal(capsys, *planning, "--train-eps", 0.01)
    assert not warnings_of(capsys, *planning, "--train-eps", 0, "--sample-eps", 0)
    assert not warnings_of(capsys, *planning, "--prediction", "noise", "--train-eps", 0.01)
    assert "--train-eps has no effect at 0" in refusal(capsys, *planning, "--path-type", "vp", "--train-eps", 0)
    drawing = ["sample", sit_run, "--num-sampling-steps", 2, "--sample-eps", 0.2]
    assert "--sample-eps has no effect" in refusal(capsys, *drawing)
    cli(*drawing, "--sampler", "sde", "--diffusion-form", "sbdm")


def test_class_folders_refuse_a_condition_scale_without_a_condition(data, capsys):
    run = train(data, "run", "--condition-images", data, "--max-steps", 1)
    command = ["sample", run, "--class-folders", "--sample-dir", "set", "--num-sampling-steps", 1]
    assert "--condition-scale has no effect" in refusal(capsys, *command, "--condition-scale", 2)
