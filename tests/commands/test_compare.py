import json
import re
import statistics
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from helpers import TINY, cli, final_state, logged, refusal, same_bits, train, write_images
from PIL import Image
from scipy.stats import ttest_1samp

from vca_gen import Pipeline
from vca_gen.commands.comparison.answer import is_beyond_chance
from vca_gen.commands.comparison.divergence import train_unless_diverged
from vca_gen.commands.comparison.entries import CompareConfig, entries_of
from vca_gen.runtime.errors import Diverged
from vca_gen.runtime.settings.resolver import Layers, Origin
from vca_gen.runtime.tables import Figure
from vca_gen.training.tracking import read_metrics
from vca_gen.weights.loading import run_checkpoints


def typed(settings):
    return Layers().add(Origin.TYPED, settings | {"run_dir": Path("run").absolute()})


def comparison(data, *extra):
    flags = [
        "--model",
        "SiT-Nano/4",
        "--data-path",
        data,
        "--val-path",
        data,
        *TINY,
        "--max-steps",
        3,
        "--log-every",
        1,
    ]
    return ["compare", *flags, "--features", "pixels", "--num-fid-samples", 6, "--num-sampling-steps", 2, *extra]


@pytest.mark.slow
def test_compare_pairs_its_runs_and_continues(data, tmp_path, capsys):
    out = tmp_path / "out"
    arguments = comparison(
        data, "--out", out, "--variants", "softmax", "vca-no-local", "--single-seed-variants", "hydra"
    )
    cli(*arguments, "--seeds", 0, "--no-report")
    first = {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.suffix in (".safetensors", ".json")}
    cli(*arguments, "--seeds", 0, 1)
    assert first == {path: path.stat().st_mtime_ns for path in first}

    other = write_images(tmp_path / "other", {"dog": 3})
    for change, name in ((["--max-steps", 2], "max_steps"), (["--val-path", other], "val_path")):
        assert f"{name} was" in refusal(capsys, *arguments, *change)

    # A fresh model outputs zero, so the first loss is that of the data and noise alone.
    opening = {(run.name, logged(run)[0][1]) for run in out.glob("*/seed-*")}
    assert len(opening) == len({loss for _, loss in opening}) == 2
    by_hand = train(data, tmp_path / "run", "--max-steps", 3, "--global-seed", 1, "--attention-options", "local=false")
    assert same_bits(final_state(by_hand), final_state(out / "vca-no-local" / "seed-1"))

    softmax, vca, hydra = json.loads((out / "comparison.json").read_text())["variants"]
    gaps = [ours["val_loss"] - base["val_loss"] for ours, base in zip(vca["runs"], softmax["runs"], strict=True)]
    assert f"{statistics.fmean(gaps):+.3g}" in (out / "table.md").read_text()
    assert len(hydra["runs"]) == 1 and vca["parameters"] > softmax["parameters"] == hydra["parameters"]
    assert all(Image.open(out / f"{name}.png").width > 300 for name in ("comparison", "curves", "grids"))


def test_compare_checks_every_variant_before_training(data, tmp_path, capsys):
    assert "Did you mean 'vca-no-local'" in refusal(capsys, *comparison(data, "--variants", "vca", "vca-nolocal"))
    assert "holds no images" in refusal(capsys, *comparison(data, "--ref", tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_whole_recipes_are_swept_over_rates_and_plotted_against_time(data, tmp_path, capsys):
    (tmp_path / "quick.yaml").write_text("extends: fast\nalign_teacher: none\nalign_spatial:\nalign_weight:")
    scoring = ["--score-every", 2, "--score-samples", 4, "--preview-steps", 2, "--out", "out"]
    cli(*comparison(data, "--variants", "vca", "quick.yaml", "--lrs", 1e-30, 1e-2, "--seeds", 0, *scoring))
    variants = json.loads((tmp_path / "out" / "comparison.json").read_text())["variants"]
    assert [variant["name"] for variant in variants] == ["vca@1e-30", "vca@0.01", "quick@1e-30", "quick@0.01"]
    assert re.findall(r"(\S+) \(best rate\)", (tmp_path / "out" / "table.md").read_text()) == ["vca@0.01", "quick@0.01"]
    (early, _), (late, _) = variants[3]["runs"][0]["distance_curve"]
    assert 0 < early < late and (tmp_path / "out" / "time.png").exists()
    assert variants[3]["runs"][0]["protocol"]["recipe"]["route"]
    table = (tmp_path / "out" / "table.md").read_text()
    assert "against vca@0.01" in table and "share of the time to vca@0.01's last score" in table
    assert "vca was best at the highest rate tried" in table and (tmp_path / "out" / "rates.png").exists()

    again = comparison(data, "--variants", "vca", "--lrs", 1e-2, "--seeds", 0, *scoring)
    assert "score_samples was 4 and is now 6" in refusal(capsys, *again, "--score-samples", 6)
    cli(*again)
    assert not (tmp_path / "out" / "rates.png").exists()


@pytest.mark.slow
def test_a_rate_that_diverges_costs_a_sweep_only_itself(data, tmp_path, capsys):
    arguments = comparison(data, "--variants", "softmax", "--seeds", 0, 1, "--max-skipped-steps", 1)
    cli(*arguments, "--lrs", 1e-30, 1e-2, 1e30, "--out", "out")
    summary, table = json.loads((tmp_path / "out" / "comparison.json").read_text()), tmp_path / "out" / "table.md"
    assert [(each["lr"], len(each["runs"])) for each in summary["variants"]] == [(1e-30, 2), (1e-2, 2)]
    assert "softmax@1e+30 diverged with seed 0" in table.read_text() and "widen" not in table.read_text()
    said = refusal(capsys, *arguments, "--lrs", 1e30, "--out", "none-left")
    assert "not finite" in said and "softmax@1e+30 diverged" in said


@pytest.mark.parametrize("patience", [1, 10])
def test_a_diverged_run_stays_so_though_it_could_skip_its_way_to_the_end(tmp_path, data, patience):
    settings = {"model": "SiT-Nano/4", "vae": "none", "image_size": 8, "data_path": data, "global_batch_size": 4}
    settings |= {"lr": 1e30, "max_steps": 4, "max_skipped_steps": patience, "sample_every": 0}
    stops = set()
    for _ in range(3):
        with pytest.raises(Diverged):
            train_unless_diverged(typed(settings), tmp_path / "run")
        stops.add(run_checkpoints(tmp_path / "run")[-1])
    assert len(stops) == 1


def test_a_routine_fp16_overflow_is_no_divergence(tmp_path, data, monkeypatch):
    monkeypatch.setattr("vca_gen.training.step._FIRST_SCALE", 2.0**40)
    settings = {"model": "SiT-Nano/4", "vae": "none", "image_size": 8, "data_path": data, "global_batch_size": 4}
    train_unless_diverged(typed(settings | {"precision": "fp16", "max_steps": 1, "sample_every": 0}), tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["skipped_steps"] == 1


@pytest.mark.parametrize(("more", "named"), [({}, "--lr, --route"), ({"lrs": [1e-3]}, "--route")])
def test_a_variant_that_overrules_a_shared_flag_says_so(data, caplog, more, named):
    shared = {"data_path": data, "model": "SiT-Nano/2", "model_options": {"depth": 4}, "betas": [0.9, 0.95]}
    entries_of(CompareConfig.parse(shared | {"variants": ["vca", "fast"], "lr": 0.01, "route": False} | more))
    assert caplog.messages == [f"The variant fast has its own {named}, in place of the shared."]


def test_variants_that_are_scored_unalike_are_refused(data, tmp_path, capsys):
    (tmp_path / "own.yaml").write_text("score_samples: 8")
    arguments = comparison(data, "--variants", "vca", "own.yaml", "--score-every", 2, "--score-samples", 4)
    assert "scored alike" in refusal(capsys, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "own", ["init_from: {start}", "global_batch_size: 4", "condition_images: {data}\nval_condition_images: {data}"]
)
def test_what_a_variant_has_of_its_own_does_not_stop_the_comparison_from_continuing(data, tmp_path, own):
    start = train(data, tmp_path / "start", "--max-steps", 1, model="SiT-Nano/4")
    (tmp_path / "own.yaml").write_text(own.format(start=start, data=data))
    arguments = comparison(data, "--variants", "vca", "own.yaml", "--seeds", 0, "--no-report", "--drop-conditions")
    arguments[arguments.index("--max-steps") : arguments.index("--log-every")] = ["--epochs", 1]
    cli(*arguments)
    cli(*arguments)
    arguments[arguments.index("vca")] = "softmax"
    cli(*arguments)


@pytest.mark.slow
def test_changed_data_is_refused_under_buckets_before_another_seed_trains(tmp_path, capsys):
    images, held_out = (write_images(tmp_path / name, {"cat": 8}) for name in ("images", "held-out"))
    arguments = comparison(images, "--val-path", held_out, "--ref", images, "--buckets", "--variants", "softmax")
    cli(*arguments, "--seeds", 0, "--no-report")
    write_images(held_out, {"cat": 8}, seed=1)
    assert "content of val_path was" in refusal(capsys, *arguments, "--seeds", 1)


@pytest.mark.slow
def test_a_saved_score_keeps_its_form_and_a_run_from_another_gpu_is_timed_on_the_plain_path(data, tmp_path):
    arguments = comparison(data, "--variants", "softmax", "--seeds", 0, "--out", "out")
    cli(*arguments, "--no-report")
    run = tmp_path / "out" / "softmax" / "seed-0"
    # A score is taken again if these differ, so every existing comparison depends on their form.
    asked = json.loads((run / "result.json").read_text())["settings"]
    assert (asked["ref"], asked["features"], asked["seed"]) == (str(data), "pixels", [0])
    start = json.loads((run / "starts.jsonl").read_text())
    (run / "starts.jsonl").write_text(json.dumps(start | {"device": "another", "backend": "triton"}) + "\n")
    cli(*arguments)


@pytest.mark.slow
def test_the_report_states_how_each_variant_was_trained_and_draws_from_the_scored_weights(data, tmp_path):
    start = train(data, tmp_path / "start", "--max-steps", 1)  # Its batch of 8 is inherited.
    (tmp_path / "own.yaml").write_text("global_batch_size: 4")
    arguments = comparison(data, "--variants", "vca", "own.yaml", "--init-from", start, "--seeds", 0, "--out", "out")
    batch = arguments.index("--global-batch-size")
    del arguments[batch : batch + 2]
    with mock.patch.object(Pipeline, "from_pretrained", wraps=Pipeline.from_pretrained) as opened:
        cli(*arguments, "--keep-best", "--score-every", 3, "--score-samples", 4, "--preview-steps", 2)
    table = (tmp_path / "out" / "table.md").read_text()
    names, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines() if "|" in line)
    assert [(row[1], row[names.index("batch")]) for row in rows] == [("vca", "8"), ("own", "4")]
    assert json.loads((tmp_path / "out" / "comparison.json").read_text())["batch"] == 8
    assert [Path(call.args[0]).parent.name for call in opened.call_args_list] == ["checkpoints"] * 2


@pytest.mark.slow
def test_a_folder_alone_is_compared_under_one_automatic_plan_and_gets_an_answer(data, capsys):
    command = ["compare", "--config", "auto", "--data-path", data, "--out", "out", "--max-steps", 2, "--seeds", 0, 1]
    cli(*command, "--num-fid-samples", 4, "--num-sampling-steps", 1)
    settings = [yaml.safe_load(path.read_text()) for path in Path("out").glob("*/seed-*/config.yaml")]
    assert len(settings) == 4 and {(each["image_size"], each["optimizer"]) for each in settings} == {(8, "muon")}
    sentence = json.loads(Path("out/comparison.json").read_text())["answer"]
    assert re.match(r"vca (is better than|is worse than|cannot be told from) softmax", sentence)
    assert sentence in capsys.readouterr().out and sentence in Path("out/table.md").read_text()


@pytest.mark.parametrize("seed", range(20))
def test_the_answer_is_that_of_a_paired_t_test(seed):
    chance = np.random.default_rng(seed)
    gaps = chance.normal(chance.choice([-2, 0, 2]), 1, chance.integers(2, 6))
    assert is_beyond_chance(Figure.over(gaps.tolist()), len(gaps)) == (ttest_1samp(gaps, 0).pvalue < 0.05)
