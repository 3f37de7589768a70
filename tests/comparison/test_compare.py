import json
import re
import statistics

from helpers import TINY, cli, final_state, logged, refusal, same_bits, train, write_images
from PIL import Image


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


def test_compare_pairs_its_runs_and_continues(data, tmp_path, capsys):
    out = tmp_path / "out"
    arguments = comparison(
        data, "--out", out, "--variants", "softmax", "vca-no-local", "--single-seed-variants", "hydra"
    )
    cli(*arguments, "--seeds", 0, "--no-report")
    first = {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.suffix in (".safetensors", ".json")}
    del first[out / "conditions.json"]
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


def test_whole_recipes_are_swept_over_rates_and_plotted_against_time(data, tmp_path):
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


def test_a_rate_that_diverges_costs_a_sweep_only_itself(data, tmp_path, capsys):
    arguments = comparison(data, "--variants", "softmax", "--seeds", 0, 1, "--max-skipped-steps", 1)
    cli(*arguments, "--lrs", 1e-30, 1e-2, 1e30, "--out", "out")
    summary, table = json.loads((tmp_path / "out" / "comparison.json").read_text()), tmp_path / "out" / "table.md"
    assert [(each["lr"], len(each["runs"])) for each in summary["variants"]] == [(1e-30, 2), (1e-2, 2)]
    assert "softmax@1e+30 diverged with seed 0" in table.read_text() and "widen" not in table.read_text()
    assert "not finite" in refusal(capsys, *arguments, "--lrs", 1e30, "--out", "none-left")
