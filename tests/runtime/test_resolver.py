"""Where a setting comes from: the resolver's layers, and what each command makes of them."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import HERE, TINY, cli, logged, refusal, train, write_images

from vca_gen import Pipeline, load_model
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.runtime.settings.base import flag
from vca_gen.runtime.settings.resolver import Layers, Origin
from vca_gen.training.config import TrainConfig

SHORT = ["--max-steps", 2, "--score-samples", 4, "--preview-steps", 2]
ORDER = [Origin.AUTOMATIC, Origin.SOURCE, Origin.CHECKPOINT, Origin.USERS_CONFIG, Origin.TYPED]


def written(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.mark.parametrize("seed", range(20))
def test_the_strongest_layer_gives_the_value_and_the_origin_in_any_order_of_adding(seed):
    chance, names = random.Random(seed), ["global_seed", "warmup_steps", "patience", "log_every"]
    default = TrainConfig.resolve(Layers())
    # A layer's value may be the default's, and is still that layer's.
    said = {
        origin: {
            name: chance.choice([getattr(default, name), chance.randint(1, 9)]) for name in chance.sample(names, 2)
        }
        for origin in chance.sample(ORDER, chance.randint(0, 5))
    }
    layers = Layers()
    for origin, values in said.items():
        layers = layers.add(origin, values)
    config = TrainConfig.resolve(layers)
    for name in names:
        origin = next((each for each in reversed(ORDER) if name in said.get(each, {})), Origin.DEFAULT)
        assert config.origin_of(name) == origin
        assert getattr(config, name) == said.get(origin, {}).get(name, getattr(default, name))


@pytest.mark.parametrize(
    "flags",
    [
        ["--lr-by-width", 0.64, "--lr", 1e-4],
        ["--max-steps", 5, "--epochs", 1400],
        ["--val-share", 0.2, "--val-path", "."],
        ["--config", "both.yaml"],
    ],
)
def test_rival_settings_are_refused_even_where_one_has_its_default(data, flags, capsys):
    Path("both.yaml").write_text("lr: 0.0001\nlr_by_width: 0.64")
    assert re.search(r"--(lr|epochs|val-share)", refusal(capsys, "train", "--data-path", data, *flags, "--dry-run"))


@pytest.mark.parametrize("weaker", [[], ["--config", "wide.yaml"], ["--config", "fast"]])
def test_a_typed_default_beats_the_plan_and_a_config(data, weaker):
    Path("wide.yaml").write_text("lr_by_width: 0.64\nwarmup_steps: 5")
    cli("train", "--data-path", data, "--run-dir", "run", *SHORT, *weaker, "--lr", 1e-4, "--warmup-steps", 0)
    assert logged(Path("run"), "lr") == [(2, 1e-4)]


def test_naming_a_model_keeps_the_plan(data, capsys):
    cli("train", "--data-path", data, "--model", "SiT-Nano/4", "--dry-run")
    plan = capsys.readouterr().out
    assert all(line in plan for line in ("image_size: 8\n", "vae: none\n", "keep_best: true\n", "optimizer: muon\n"))


def test_no_command_enlarges_a_set_unless_a_size_is_asked_for(data, capsys):
    cli(
        "train", "--data-path", data, "--model", "SiT-Nano/4", "--max-steps", 1, "--sample-every", 0, "--run-dir", "run"
    )
    cli("encode", data, "--out", "cache")
    cli("stats", data, "--features", "filters", "--out", "stats.npz")
    cli("evaluate", *HERE, "--ckpt", "run", "--ref", "stats.npz", "--features", "filters", "--num-fid-samples", 3)
    assert load_model("run").card.image_size == LatentCache(Path("cache")).image_size == 8
    cli("encode", data, "--vae", "none", "--image-size", 16, "--out", "larger")
    assert LatentCache(Path("larger")).image_size == 16
    tuning = [
        "train",
        "--init-from",
        "run",
        "--data-path",
        write_images(Path("small"), {"cat": 3}, size=4),
        "--dry-run",
    ]
    assert "--image-size" in refusal(capsys, *tuning)


@pytest.mark.slow
def test_each_default_in_the_help_is_what_the_first_command_gets(data, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--help")
    entries = re.findall(r"^  (--[\w-]+)(.*?)(?=^  --|^\S|\Z)", capsys.readouterr().out, re.M | re.S)
    shown = {
        name: found[1] for name, text in entries if (found := re.search(r"\. \[([^]]*)\]$", " ".join(text.split())))
    }
    cli("train", "--data-path", data, "--run-dir", "run", *SHORT)
    plain = {name: value for name, value in written().items() if "plan" not in shown.get(flag(name), "plan")}
    assert len(plain) > 30 and shown["--model"] == shown["--image-size"] == "planned"
    assert plain == {name: yaml.safe_load(shown[flag(name)]) for name in plain}


@pytest.mark.slow
def test_a_run_from_trained_weights_is_planned(data, sit_run):
    Path("short.yaml").write_text("score_samples: 4\npreview_steps: 2\nscore_every: 1\npatience: 1\nlr: 1e-30")
    cli("train", "--init-from", sit_run, "--data-path", data, "--run-dir", "run", "--config", "short.yaml")
    assert Path("run/verdict.txt").exists() and written()["model"] == "SiT-Nano/4"


@pytest.mark.slow
def test_a_model_without_a_null_class_is_drawn_unguided_by_every_command(data, capsys):
    run = train(data, Path("run"), "--label-dropout", 0, "--max-steps", 1, "--sample-every", 1, "--preview-steps", 2)
    cli("sample", run, "--num-sampling-steps", 1)
    cli("evaluate", "--ckpt", run, "--features", "pixels", "--num-fid-samples", 3, "--num-sampling-steps", 1)
    cli("export", run, "--out", "export")
    pipeline = Pipeline.from_pretrained("export")
    assert np.array_equal(
        pipeline([0], num_steps=1, seed=0).images[0], pipeline([0], num_steps=1, cfg_scale=1, seed=0).images[0]
    )
    assert "without label dropout" in refusal(capsys, "sample", run, "--cfg-scale", 2)


@pytest.mark.slow
def test_a_time_shift_for_sampling_changes_the_samples_and_no_fine_tune(data, sit_run):
    cli("export", sit_run, "--out", "shifted", "--time-shift", 3)
    shifted, plain = (
        Pipeline.from_pretrained(each)([0], num_steps=3, output_type="latent", seed=0) for each in ("shifted", sit_run)
    )
    assert not torch.allclose(shifted.images, plain.images)
    for name, source in {"first": "shifted", "second": sit_run}.items():
        cli("train", "--init-from", source, "--data-path", data, "--run-dir", name, *TINY, "--max-steps", 2)
    assert logged(Path("first")) == logged(Path("second"))


def test_a_paper_s_config_does_not_enlarge_a_set(data, capsys):
    cli("train", "--config", "sit-s-2", "--data-path", data, "--dry-run")
    assert "The model sees 3 x 8 x 8, from 8 px images." in capsys.readouterr().out
