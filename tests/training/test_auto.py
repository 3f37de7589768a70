"""The front door: a plan from the data, the best weights that do not copy, and a verdict."""

import json
import re
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from helpers import H100, T4, cli, final_state, logged, refusal, same_bits, train, write_images
from PIL import Image
from torchvision.datasets import ImageFolder

from vca_gen import Pipeline, load_model
from vca_gen.data.survey.sizes import survey
from vca_gen.evaluation.scorer.scorer import Score
from vca_gen.models.config import ModelConfig
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.training.auto.rules import plan_automatically
from vca_gen.training.callbacks.best import reason_to_stop
from vca_gen.training.callbacks.scorer import RunScorer
from vca_gen.training.callbacks.verdict import advice as advice_for
from vca_gen.training.config import TrainConfig
from vca_gen.training.planning.shape import plan_shape
from vca_gen.training.step import TrainStep
from vca_gen.weights.native import checkpoints_in

SHORT = ["--max-steps", 20, "--score-every", 5, "--score-samples", 8, "--preview-steps", 2, "--sample-every", 0]


def pictures(sizes, mode="RGB"):
    Path("set").mkdir()
    random = np.random.default_rng(0)
    for index, (height, width) in enumerate(sizes):
        Image.fromarray(random.integers(0, 255, (height, width, 3), np.uint8)).convert(mode).save(f"set/{index}.png")
    return "set"


def chosen(data, device="cpu", card=H100, **settings):
    processes = mock.Mock(device=torch.device(device), count=1)
    with mock.patch("torch.cuda.get_device_properties", return_value=card):
        config = TrainConfig.parse({"data_path": data} | settings)
        return config.with_layer(Origin.AUTOMATIC, plan_automatically(config, survey(config), processes, None).settings)


@pytest.mark.parametrize(
    ("sizes", "device", "size", "vae"),
    [
        ([(28, 28)] * 5, "cpu", 28, "none"),
        ([(5, 5)] * 5, "cpu", 5, "none"),
        ([(27, 35), (40, 27), (300, 200)], "cpu", 24, "none"),
        ([(12, 40)] * 3, "cpu", "12x40", "none"),
        ([(300, 400), (400, 300)], "cpu", 32, "none"),
        ([(300, 400), (400, 300)], "cuda", 256, "ema"),
        ([(200, 200)] * 2, "cuda", 192, "ema"),
        ([(32, 32)] * 2, "cuda", 32, "none"),
    ],
)
def test_the_size_follows_the_pictures_and_never_enlarges(sizes, device, size, vae):
    config = chosen(pictures(sizes), device)
    assert (config.image_size, config.vae, config.attention, config.channels) == (size, vae, "vca", 3)


def test_grey_pictures_get_one_channel_and_a_flag_beats_every_rule():
    data = pictures([(16, 16)] * 30, "L")
    usual = chosen(data)
    assert (usual.channels, usual.val_share, usual.keep_best) == (1, 0.1, True) and not usual.augment
    own = {
        "model": "DiT-Nano/8",
        "lr": 0.5,
        "augment": ["zoom"],
        "global_batch_size": 3,
        "epochs": 2,
        "keep_best": False,
    }
    config = chosen(data, **own)
    assert (
        config.model_dump().items()
        >= (own | {"lr_by_width": None, "max_steps": None, "time_sampling": "uniform"}).items()
    )


@pytest.mark.parametrize(
    "asked",
    [{"model_options": {"width": 128}}, {"model_options": {"heads": 16}}, {"early_head": 3, "max_minutes": 0.1}],
)
def test_the_planned_model_suits_what_is_asked_of_it(asked):
    config = chosen(pictures([(8, 8)] * 3), **asked)
    model = ModelConfig.parse(plan_shape(config, None) | {"input_size": 8, "in_channels": 3})
    assert model.width % model.num_heads == 0 and model.depth > asked.get("early_head", 0)
    assert asked.get("model_options", {}).items() <= {"width": model.width, "heads": model.num_heads}.items()


def test_the_plan_follows_the_card_s_speed_and_memory():
    data, named = pictures([(256, 256)] * 2), {"model": "SiT-B/2", "global_batch_size": 256}
    large, small = (chosen(data, "cuda", card, **named) for card in (H100, T4))
    assert (large.micro_batch_size, small.micro_batch_size) == (None, 64)
    assert small.max_steps < large.max_steps
    assert chosen(data, "cuda", model="SiT-S/2", global_batch_size=256).micro_batch_size is None


@pytest.mark.parametrize("settings", [{}, {"model": "SiT-S/2"}, {"model": "SiT-B/4"}])
def test_a_run_on_large_latents_is_scored_before_its_end_even_on_a_cpu(settings):
    config = chosen(pictures([(256, 256)] * 2), image_size=256, **settings)
    assert config.vae == "ema" and config.score_every <= max(50, config.max_steps)


@pytest.mark.parametrize(
    ("settings", "scores", "previews"),
    [
        ({"max_minutes": 1}, False, False),
        ({"max_minutes": 15}, False, True),
        ({"max_minutes": 600}, True, True),
        ({"max_minutes": 1, "keep_best": True}, True, False),
        ({"max_minutes": 1, "device": "cuda"}, True, True),
    ],
)
def test_the_plan_asks_for_no_more_decoding_than_a_time_limit_has_room_for(settings, scores, previews):
    config = chosen(pictures([(256, 256)] * 2), image_size=256, **settings)
    assert (config.keep_best, bool(config.sample_every)) == (scores, previews)


def test_a_dry_run_says_the_plan_in_ten_lines_and_makes_nothing(capsys):
    cli("train", "--data-path", pictures([(9, 9)] * 5), "--run-dir", "run", "--dry-run")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 10 and "of memory and" in lines[-3] and "too small" in lines[-2] and not Path("run").exists()


def scores(*distances, copying=0):
    return [(100 * (at + 1), Score(each, 0, 0, at >= len(distances) - copying)) for at, each in enumerate(distances)]


def test_a_run_stops_when_its_samples_stop_improving_or_begin_to_copy():
    assert reason_to_stop(scores(9, 5, 6, 6), 2) == "its samples stopped improving"
    assert "copy" in reason_to_stop(scores(9, 5, 4, 3, copying=3), 5)
    for going_on in (scores(9, 5, 6), scores(9, 6, 7, 5), scores(*range(20, 10, -1), 12, 12)):
        assert reason_to_stop(going_on, 2) is None
    assert reason_to_stop(scores(9, 5, 6, 6), 0) is None


@pytest.mark.slow
def test_three_commands_go_from_a_folder_to_a_score(data, capsys):
    cli("train", "--data-path", data, "--run-dir", "run", *SHORT)
    verdict = Path("run/verdict.txt").read_text()
    assert verdict in capsys.readouterr().err and all(
        word in verdict for word in ("held-out", "recognises", "No copying", "help")
    )
    card = load_model("run").card
    distances = dict(logged(Path("run"), "kid_filters_8"))
    assert distances[card.step] == min(distances.values()) and Path("run/grid.png").exists()
    cli("sample", "--ckpt", "run")
    cli("evaluate", "--ckpt", "run", "--num-fid-samples", 8)
    protocol = json.loads(Path("run/result.json").read_text())["protocol"]
    assert (protocol["name"], protocol["network_calls"], protocol["reference"]["count"]) == ("FD-filters-8", 25, 21)
    assert (protocol["cfg_scale"], protocol["step"]) == (card.sampling["cfg_scale"], card.step)
    cli("export", "run", "--out", "export")
    assert load_model("export").card == card and "--ref" in refusal(capsys, "evaluate", "--ckpt", "export")


@pytest.mark.slow
def test_a_planned_run_resumes_and_repeats_exactly_with_or_without_its_cache(data):
    flags = [
        "train",
        "--data-path",
        data,
        *SHORT,
        "--patience",
        0,
        "--augment",
        "flip",
        "shift",
        "--model-options",
        "dropout=0.1",
    ]
    cli(*flags, "--run-dir", "whole")
    assert (
        yaml.safe_load(Path("whole/config.yaml").read_text())["encode"] and Path("whole/cache/manifest.json").exists()
    )
    cli(*flags, "--run-dir", "cut", "--ckpt-every", 7, "--no-encode")
    for later in checkpoints_in(Path("cut/checkpoints"))[1:]:
        later.unlink()
    cli(*flags, "--run-dir", "cut")
    cli("train", "--config", "whole/config.yaml", "--run-dir", "again")
    assert all(same_bits(final_state(Path(name)), final_state(Path("whole"))) for name in ("cut", "again"))


@pytest.mark.slow
def test_the_best_weights_are_those_from_before_the_copying(data, capsys):
    planned = iter([Score(9, 0, 0, False), Score(5, 0, 0, False), *[Score(1, 0, 0.5, True)] * 3])
    command = ["train", "--data-path", data, "--run-dir", "run", *SHORT, "--max-steps", 500]
    with mock.patch.object(RunScorer, "judged", lambda *_: next(planned, Score(1, 0, 0.5, True))):
        cli(*command)
    assert "began to copy" in capsys.readouterr().err and logged(Path("run"))[-1][0] == 32
    assert Pipeline.from_pretrained("run").card.step == 10
    cli(*command)
    assert "--patience 0" in capsys.readouterr().err
    cli(*command, "--no-keep-best", "--max-steps", 33)
    assert Pipeline.from_pretrained("run").card.step == 33 and Path("run/earlier-1-best.safetensors").exists()


def test_any_run_ends_within_its_minutes_and_goes_on_from_there(data):
    clock = iter(range(10**6))  # Each look at the clock takes a second.
    with mock.patch.object(time, "monotonic", lambda: next(clock)):
        run = train(data, Path("run"), "--max-steps", 1000, "--max-minutes", 1, "--num-workers", 0, "--no-compile")
        assert 40 < next(clock) < 75
    step = load_model(run).card.step
    cli("train", "--run-dir", run, "--max-steps", step + 2)
    assert same_bits(final_state(run), final_state(train(data, Path("whole"), "--max-steps", step + 2)))


@pytest.mark.slow
def test_a_cache_of_one_class_goes_the_same_road_and_is_scored_against_its_images(data, capsys):
    cli("encode", data / "dog", "--vae", "none", "--image-size", 8, "--out", "cache")
    cli("train", "--data-path", "cache", "--run-dir", "run", *SHORT, "--max-steps", 5, "--max-minutes", 2)
    card = load_model("run").card
    assert (card.image_size, card.step, card.sampling["cfg_scale"]) == (8, 5, 1) and "recognised" not in card.scores
    cli("evaluate", "--ckpt", "run", "--num-fid-samples", 4, "--num-sampling-steps", 2)
    assert f"Reference: {data / 'dog'} (8 images)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("logged_scores", "advice"),
    [
        (scores(9, 5, 4, copying=1), "--augment flip shift zoom, since training any longer makes it copy"),
        (scores(9, 5), "the same command again"),
        (scores(9, 5, 4), "a larger --max-steps"),
        (scores(5, 6, 7), "a larger model"),
    ],
)
def test_the_verdict_advises_what_the_scores_call_for(logged_scores, advice):
    plan = mock.Mock(size_of_the_set=105, schedule=mock.Mock(most=300), config=mock.Mock(patience=2, augment=[]))
    report = mock.Mock(copies=mock.Mock(is_copying_anywhere=False, whole=mock.Mock(is_copying=False)))
    with mock.patch("vca_gen.training.callbacks.verdict.looks_real", return_value=False):
        assert advice in advice_for(plan, report, logged_scores)


def test_the_time_of_compiling_is_not_taken_for_that_of_every_step(data, monkeypatch, capsys):
    clock, take_step = [0], TrainStep.__call__

    def timed_step(trainer, step, batch):
        clock[0] += 1 if step else 50
        take_step(trainer, step, batch)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(TrainStep, "__call__", timed_step)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    run = train(data, Path("run"), "--max-steps", 30, "--max-minutes", 2, "--log-every", 10, "--compile")
    assert logged(run, "images_per_second") == [(10, 8), (20, 8), (30, 8)]
    assert re.findall(r"(\S+) left", capsys.readouterr().err) == ["00:20", "00:10"]


def test_class_folders_open_in_torchvision_and_replace_only_themselves(capsys):
    write_images(Path(), {"set": 4})
    Path("labels.csv").write_text("000.png,a/b\n001.png,a_b\n002.png,..\n003.png,cat")
    command = ["sample", train("set", "run", "--labels", "labels.csv", "--max-steps", 1), "--num-sampling-steps", 1]
    cli(*command, "--sample-dir", "flat", "--per-class", 3, "--out", "grid.png")
    command += ["--class-folders", "--sample-dir", "drawn"]
    cli(*command, "--per-class", 3, "--batch-size", 5)
    drawn = ImageFolder("drawn")
    assert drawn.classes == ["__", "a_b-1", "a_b-2", "cat"] and len(drawn) == 12 and not Path("sample.png").exists()
    assert np.array_equal(Image.open("drawn/cat/000007.png"), Image.open("flat/000007-cat.png"))
    cli(*command, "--class-labels", "cat")
    assert (ImageFolder("drawn").classes, len(ImageFolder("drawn"))) == (["cat"], 1)
    Image.new("RGB", (8, 8)).save("drawn/cat/mine.png")
    assert "other files" in refusal(capsys, *command)


@pytest.mark.parametrize(
    ("sizes", "steps", "is_balanced"),
    [((60, 10), 100, True), ((30, 10), 100, False), ((60, 2), 10, False), ((60, 10), 4000, False)],
)
def test_unequal_classes_are_balanced_unless_the_smallest_would_be_copied(sizes, steps, is_balanced):
    data = write_images(Path("unequal"), dict(zip("ab", sizes, strict=True)))
    assert chosen(data, max_steps=steps).balance_classes == is_balanced


def test_more_minutes_give_a_cpu_larger_pictures_with_the_same_patch():
    data = pictures([(200, 200)] * 2)
    plans = [chosen(data, max_minutes=minutes) for minutes in (15, 70, 120, 600)]
    assert [(each.image_size, each.model) for each in plans] == [(side, "SiT-Nano/4") for side in (32, 48, 64, 96)]
    assert all(each.early_head for each in plans)  # It has one class.
