"""What training, evaluate, compare and the model card say of models whose samples are known."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import cli, everything, final_state, logged, refusal, same_bits, train, train_arguments
from PIL import Image
from scenes import bursts, drawing, grainy, scenes, write_set

import vca_gen
from vca_gen.data.images import to_pil
from vca_gen.evaluation.metrics.features import Pixels
from vca_gen.evaluation.scorer.scorer import Score
from vca_gen.training.callbacks.drawing import Way
from vca_gen.training.callbacks.scorer import RunScorer
from vca_gen.training.callbacks.verdict import nearest_way

pytestmark = pytest.mark.slow

FRESH = scenes(500, 99)
SCORED = ["--image-size", 16, "--keep-best", "--features", "pixels", "--score-samples", 32, "--val-share", 0.1]
SCORED += ["--model-options", "depth=1", "--preview-steps", 2]


def verdict_of(classes, pool_of, *flags):
    with drawing(pool_of):
        run = train(write_set("set", classes), Path("run"), *SCORED, "--max-steps", 1, *flags)
    return (run / "verdict.txt").read_text()


def card_of(run="run", *flags):
    cli("export", run, "--out", "export", *flags)
    return Path("export/README.md").read_text(), Path("export/samples.png").exists()


def test_a_model_that_redraws_bursts_is_said_to_copy_everywhere(capsys):
    training = bursts(30, 4)
    assert "It copies: " in verdict_of({"all": training}, lambda *_: grainy(training, 5))
    with drawing(lambda *_: grainy(training, 5)):
        own = vca_gen.evaluate(ckpt="run", num_fid_samples=40)
        cli("evaluate", "--ckpt", "run", "--num-fid-samples", 40, "--ref", "set", "--features", "pixels")
        text, has_grid = card_of()
    assert own.memorisation["copies_training_images"] and own.metrics["memorised"] > 0.8
    assert "It copies: " in capsys.readouterr().out and "found to copy" in text and not has_grid


def test_a_class_of_one_picture_that_is_copied_is_named_and_kept_off_the_card():
    only = scenes(1, 7)

    def pool_of(_, label):
        return grainy(only, 3) if label else FRESH

    assert "It copies training pictures in: solo." in verdict_of({"many": scenes(200), "solo": only}, pool_of)
    with drawing(pool_of):
        assert not card_of()[1]
        assert vca_gen.evaluate(ckpt="run", num_fid_samples=20).memorisation["classes"] == ["solo"]


def test_a_small_bucket_that_is_copied_is_named():
    wide = scenes(12, 5, side=12, width=20)
    write_set("set", {"all": scenes(200)})
    for number, image in enumerate(wide):
        to_pil(image).save(f"set/all/wide-{number}.png")

    def pool_of(generator, _):
        return FRESH if generator.card.image_size == 16 else grainy(wide, 3)

    assert "It copies training pictures in: 12x20 px." in verdict_of({}, pool_of, "--buckets", "--score-samples", 16)


def test_a_model_that_draws_only_the_largest_class_is_half_recognised():
    def tinted(images, channel):
        return images // 2 + 120 * (torch.arange(3) == channel)[:, None, None].byte()

    verdict = verdict_of(
        {"common": tinted(scenes(185), 0), "rare": tinted(scenes(15, 1), 2)}, lambda *_: tinted(FRESH, 0)
    )
    assert "recognises 50%" in verdict and "fails on the samples of: rare." in verdict
    assert "No copying was found" in verdict and "too small" not in verdict


def test_guidance_is_taken_only_where_it_is_clearly_nearer():
    def pool_of(generator, _):
        return FRESH // {1: 3, 1.5: 2, 2: 1, 3: 4}[generator.request.cfg_scale]

    assert "at a guidance of 2." in verdict_of({"a": scenes(40), "b": scenes(40, 1)}, pool_of)


@pytest.mark.parametrize(
    ("distances", "copying", "kept"),
    [((1, 0.95), None, 1), ((1, 0.1), 2, 1), ((1, 0.94, 0.88, 0.85), None, 3), ((1, 1.01, 0.1), None, 1)],
)
def test_small_gains_of_guidance_add_up_and_a_loss_or_a_copy_ends_the_search(distances, copying, kept):
    tried = ((Way(scale), Score(each, 0.1, 0, scale == copying)) for scale, each in enumerate(distances, 1))
    assert nearest_way(tried) == Way(kept)


def test_the_plan_takes_resnet18_where_it_can_be_had(data, resnet, capsys):
    cli("train", "--data-path", data, "--dry-run")
    assert "by resnet18" in capsys.readouterr().out
    run = train(data, Path("run"), "--keep-best", "--max-steps", 1, "--score-samples", 4, "--preview-steps", 2)
    assert logged(run, "kid_resnet18_4") and "not known to see objects" not in (run / "verdict.txt").read_text()


def test_without_the_network_the_plan_says_so_and_the_verdict_makes_no_claim(capsys):
    write_set("set", {"all": scenes(300)})
    with drawing(lambda *_: FRESH):
        cli("train", "--data-path", "set", "--run-dir", "run", "--max-steps", 1, "--sample-every", 0)
    assert "ResNet-18 could not be downloaded" in capsys.readouterr().err
    assert "cannot say whether the samples look real" in Path("run/verdict.txt").read_text()


def test_real_pictures_are_measured_once_and_never_through_the_vae(data, vae_folder):
    flags = [*SCORED, "--image-size", 8, "--vae", vae_folder, "--encode", "--score-samples", 4]
    real = {np.asarray(Image.open(path)).tobytes() for path in data.rglob("*.png")}
    with mock.patch.object(Pixels, "_features", autospec=True, side_effect=Pixels._features) as measured:
        run = train(data, Path("run"), *flags, "--max-steps", 1)
        train(data, run, *flags, "--max-steps", 2)
        first = vca_gen.evaluate(ckpt=run, num_fid_samples=4, num_sampling_steps=2)
    seen = [image.permute(1, 2, 0).numpy().tobytes() for call in measured.call_args_list for image in call.args[1]]
    assert sorted(each for each in seen if each in real) == sorted(real)
    for path in (run / "reference").glob("*/*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert vca_gen.evaluate(ckpt=run, num_fid_samples=4, num_sampling_steps=2).metrics == pytest.approx(first.metrics)


def by_step(good, copies):
    """The first weights to be scored draw from the `good` pool, and all others from the `copies`."""
    pools = {}

    def pool_of(generator, _):
        key = sum(each.sum().item() for each in generator.denoiser.model.parameters())
        return pools.setdefault(key, copies if pools else good)

    return pool_of


@pytest.mark.parametrize(
    "change", [["--score-samples", 2], ["--score-samples", 48], ["--features", "filters"], ["--preview-steps", 3]]
)
def test_no_other_way_of_scoring_lets_a_copier_replace_the_best_weights(change):
    training = scenes(100)
    pool_of = by_step(FRESH // 4 * 3, torch.cat([FRESH[:4], training[:28]]))
    verdict_of({"all": training}, pool_of, "--max-steps", 2, "--score-every", 1)
    with drawing(pool_of):
        train("set", "run", *SCORED, "--max-steps", 3, "--patience", 0, *change)
    assert logged(Path("run"))[-1][0] == 3 and vca_gen.load_model("run").card.step == 1


def test_added_pictures_do_not_cost_the_best_weights():
    training = scenes(100)
    pool_of = by_step(FRESH, training)
    verdict_of({"all": training}, pool_of, "--max-steps", 2, "--score-every", 1)
    to_pil(scenes(1, 5)[0]).save("set/all/new.png")
    with drawing(pool_of):
        cli("train", "--run-dir", "run", "--allow-changed", "data")
    assert logged(Path("run"))[-1][0] == 4 and vca_gen.load_model("run").card.step == 1


def test_slightly_worse_weights_do_not_replace_the_best(data):
    scores = iter([Score(5, 1, 0, False), Score(5.01, 1, 0, False)])
    with mock.patch.object(RunScorer, "judged", lambda *_: next(scores, Score(5, 1, 0, False))):
        run = train(data, "run", *SCORED, "--image-size", 8, "--max-steps", 2, "--score-every", 1)
    assert vca_gen.load_model(run).card.step == 1


def test_a_conversion_resumes_after_its_source_s_best_weights_have_moved_on(data):
    scored = [*SCORED, "--image-size", 8, "--attention", "softmax", "--score-samples", 4]
    convert = ["train", "--config", "to-vca", "--init-from", "source", "--fit-steps", 1, "--global-batch-size", 4]
    convert += ["--score-samples", 4, "--preview-steps", 2, "--sample-every", 0, "--max-steps", 2, "--ckpt-every", 1]
    scores = (Score(100 - count, 1, 0, False) for count in range(100))
    with mock.patch.object(RunScorer, "judged", lambda *_: next(scores)):
        train(data, "source", *scored, "--max-steps", 1)
        cli(*convert, "--run-dir", "run")
        expected = {name: each.clone() for name, each in final_state(Path("run")).items()}
        Path("run/checkpoints/0000002.safetensors").unlink()
        with mock.patch("vca_gen.training.callbacks.best._Kept", lambda *_: None):
            train(data, "source", *scored, "--max-steps", 2)
        assert vca_gen.load_model("source").card.step == 2
        cli(*convert, "--run-dir", "run")
    assert same_bits(final_state(Path("run")), expected)


def test_a_run_that_never_looked_for_copies_has_its_card_s_samples_checked():
    training = scenes(30, side=8)
    run = train(write_set("set", {"all": training}), "run", "--max-steps", 1)
    for pool, has_grid in ((scenes(9, 1, side=8), True), (training, False)):
        with drawing(lambda *_, pool=pool: pool):
            assert card_of(run)[1] == has_grid
    shutil.rmtree("set")
    assert not card_of(run)[1]


def test_a_card_has_scores_only_for_the_settings_that_it_ships():
    verdict_of({"a": scenes(40), "b": scenes(40, 1)}, lambda *_: FRESH)
    with drawing(lambda *_: FRESH):
        shipped, other = (
            f"is {vca_gen.evaluate(ckpt='run', num_fid_samples=count, **way).metrics['fd_pixels']:.4g}."
            for count, way in ((20, {}), (30, {"cfg_scale": 3}))
        )
        text, has_grid = card_of()
        assert has_grid and "| Noise" in text and shipped in text and other not in text
        text = card_of("run", "--cfg-scale", 3)[0]
        assert other in text and shipped not in text and "Kernel distance" not in text
        assert "distance" not in vca_gen.load_model("export").card.scores
        for flags in (["--num-sampling-steps", 5], ["--weights", "raw"], ["--time-shift", 2]):
            assert "These scores" not in card_of("run", *flags)[0]
    assert {path.name for path in everything("export")} <= {
        "model.safetensors",
        "README.md",
        "samples.png",
        "config.json",
    }


def test_evaluate_gives_each_metric_for_equally_many_real_pictures_and_noise(capsys):
    real, held_out = write_set("real", {"all": scenes(150)}), write_set("held", {"all": scenes(40, 1)})
    alone = vca_gen.evaluate(samples=held_out, ref=real, features="pixels").metrics
    cli(
        "evaluate",
        "--samples",
        write_set("drawn", {"all": FRESH[:90] // 2}),
        "--ref",
        real,
        "--ref-val",
        held_out,
        "--features",
        "pixels",
    )
    beside = json.loads(Path("result.json").read_text())["yardsticks"]
    assert "Each column is of 40 pictures" in capsys.readouterr().out
    for key in ("fd_pixels", "density_pixels", "coverage_pixels"):
        assert beside[key]["real"] == pytest.approx(alone[key], rel=1e-4) != beside[key]["samples"]


@pytest.mark.parametrize("stored", [False, True])
def test_versions_of_the_reference_s_pictures_do_not_shrink_its_coverage(stored):
    write_set("clean", {"all": scenes(40)})
    for quality in range(60, 96, 5):
        for path in Path("clean/all").iterdir():
            Path("resaved").mkdir(exist_ok=True)
            Image.open(path).save(f"resaved/{path.stem}-{quality}.jpg", quality=quality, subsampling=0)
    if stored:
        cli("stats", "resaved", "--features", "pixels")
    samples = write_set("drawn", {"all": FRESH[:80]})
    clean, resaved = (
        vca_gen.evaluate(samples=samples, ref=ref, features="pixels").metrics["coverage_pixels"]
        for ref in ("clean", "stats.npz" if stored else "resaved")
    )
    assert resaved == pytest.approx(clean, abs=0.1) and clean > 0.8


def test_a_sweep_refuses_sizes_that_do_not_compare_and_does_not_prefer_a_copier(data, sit_run, capsys):
    other = train(data, "other", "--image-size", 4, "--max-steps", 1)
    assert "would not compare" in refusal(
        capsys, "evaluate", "--ckpt", sit_run, other, "--ref", data, "--features", "pixels"
    )
    training = scenes(60, side=8)
    run = train(write_set("set", {"all": training}), "run", "--max-steps", 1)
    with drawing(lambda generator, _: training if generator.request.cfg_scale == 2 else scenes(60, 1, side=8)):
        swept = vca_gen.evaluate(ckpt=run, features="pixels", num_fid_samples=60, cfg_scale=[1, 2])
    assert swept.protocol["cfg_scale"] == 1 and swept.sweep[1].metrics["fd_pixels"] < swept.metrics["fd_pixels"]


def test_compare_does_not_rank_a_copier_and_gives_its_yardsticks(capsys):
    training = scenes(60, side=8)
    flags = train_arguments(write_set("set", {"all": training}), "", "--max-steps", 1, "--val-share", 0.2)
    flags = ["compare", *flags[1:5], *flags[7:], "--features", "pixels", "--num-fid-samples", 30, "--seeds", 0]
    with drawing(lambda generator, _: training if generator.card.model.attention == "vca" else scenes(60, 1, side=8)):
        cli(*flags)
    said = capsys.readouterr().out
    assert "the samples of vca copy" in said and "real training pictures have a distance of" in said


def test_removing_the_copied_pictures_does_not_clear_a_model():
    training = scenes(60)
    assert "It copies: " in verdict_of({"all": training}, lambda *_: training[:30])
    for number in range(30):
        Path(f"set/all/{number:04d}.png").unlink()
    with drawing(lambda *_: training[:30]):
        cli("train", "--run-dir", "run", "--allow-changed", "data")
        text, has_grid = card_of()
    assert "It did copy before" in Path("run/verdict.txt").read_text() and "found to copy" in text and not has_grid


def test_a_small_class_of_a_model_with_conditions_is_judged_too():
    classes = {"many": scenes(60), "solo": scenes(1, 7)}
    write_set("pairs", classes)
    verdict = verdict_of(classes, lambda _, label: classes["solo"] if label else FRESH, "--condition-images", "pairs")
    assert "It copies training pictures in: solo." in verdict


def test_a_sweep_over_two_runs_searches_each_one_s_pictures():
    training = scenes(60, side=8)
    write_set("set", {"all": training})
    runs = [train("set", name, "--max-steps", steps) for name, steps in (("fair", 1), ("copier", 2))]
    with drawing(lambda generator, _: training if generator.card.step == 2 else scenes(60, 1, side=8)):
        assert vca_gen.evaluate(ckpt=runs, ref="set", features="pixels", num_fid_samples=60).protocol["step"] == 1
