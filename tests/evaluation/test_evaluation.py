import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import HERE, cli, refusal, write_images
from PIL import Image

from vca_gen import Pipeline, UserError
from vca_gen.data.likeness.pictures import Shapes
from vca_gen.evaluation.metrics.features import Pixels
from vca_gen.evaluation.results import metric_title
from vca_gen.evaluation.store import FeatureStore
from vca_gen.evaluation.summary import Summary, score
from vca_gen.runtime.settings.config_files import shipped_configs
from vca_gen.runtime.storage.fingerprints import sha256_of

QUICK = ["--features", "pixels", "--num-fid-samples", 14, "--num-sampling-steps", 3]


def scored(*flags):
    cli("evaluate", *HERE, *flags)
    return json.loads(Path("result.json").read_text())


def pixels_of(folder):
    return np.stack([Image.open(path) for path in sorted(folder.rglob("*.png"))])


@pytest.mark.slow
def test_fid_and_inception_score_are_torch_fidelity_s(tmp_path, inception_weights, capsys):
    import torch_fidelity

    samples = write_images(tmp_path / "samples", {str(index): 2 for index in range(10)}, size=16)
    real = write_images(tmp_path / "real", {str(index): 1 for index in range(6)}, size=16, seed=1)
    theirs = torch_fidelity.calculate_metrics(
        input1=str(samples), input2=str(real), fid=True, isc=True, cuda=False, verbose=False, cache=False,
        samples_find_deep=True, feature_extractor_weights_path=str(inception_weights), save_cpu_ram=True,
    )  # fmt: skip
    result = scored("--samples", samples, "--ref", real, "--inception-weights", inception_weights)
    metrics, protocol, printed = result["metrics"], result["protocol"], capsys.readouterr()
    assert list(metrics) == [
        "fid",
        "sfid",
        "inception_score",
        "precision",
        "recall",
        "kid",
        "kid_std",
        "density",
        "coverage",
    ]
    assert metrics["fid"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-4)
    assert metrics["inception_score"] - 1 == pytest.approx(theirs["inception_score_mean"] - 1, rel=1e-4)
    assert metrics["inception_score"] > 1.001
    assert protocol["name"] == "FID-20" and protocol["extractor"]["weights"] == sha256_of(inception_weights)
    assert "unknown hash" in printed.err and "too few" in printed.err and "not the standard" in printed.out


@pytest.mark.slow
def test_stored_statistics_win_and_stored_images_serve_precision_and_recall(tmp_path, inception_weights):
    from vca_gen.data.sources.base import ReadConfig
    from vca_gen.evaluation.metrics.features import Inception
    from vca_gen.evaluation.reference import load_reference

    extractor = Inception(torch.device("cpu"), inception_weights)
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    stored = {"mu": np.full(2048, 3, np.float32), "sigma": np.eye(2048), "mu_s": np.ones(2023), "sigma_s": np.eye(2023)}
    np.savez("adm.npz", arr_0=images, mu_clip=np.zeros(3), **stored)
    reference = load_reference("adm.npz", extractor, ReadConfig(), Shapes((8,)))
    assert (reference.gaussians["main"].mean == 3).all() and (reference.gaussians["spatial"].mean == 1).all()
    assert torch.allclose(reference.points, extractor(torch.from_numpy(images).permute(0, 3, 1, 2))["main"])


def test_what_a_reference_cannot_support_is_skipped_with_the_reason():
    from vca_gen.evaluation.metrics.frechet import Gaussian

    gaussians = {"main": Gaussian(torch.zeros(2).double(), torch.eye(2).double())}
    samples = Summary(10, gaussians | {"spatial": gaussians["main"]}, torch.randn(10, 2), torch.randn(10, 5))
    metrics, skipped = score(samples, Summary(None, gaussians), Pixels(torch.device("cpu")))
    assert "inception_score" in metrics and not metrics.keys() & skipped.keys()
    assert "mu_s" in skipped["sfid"] and "no images" in skipped["precision_pixels"] == skipped["kid_pixels"]


def test_every_kind_of_reference_and_of_samples_gives_one_number(data, tmp_path):
    samples = write_images(tmp_path / "samples", {"a": 9, "b/c": 9}, seed=5)
    np.savez_compressed("samples.npz", pixels_of(samples))
    np.savez("images.npz", pixels_of(data))
    features = pixels_of(data).transpose(0, 3, 1, 2).reshape(21, -1) / 255
    for width in (np.float32, np.float64):
        np.savez(f"{width.__name__}.npz", mu=features.mean(0).astype(width), sigma=np.cov(features.T).astype(width))
    cli("stats", data, "--features", "pixels", "--out", "stats.npz")
    pairs = [(samples, ref) for ref in (data, "images.npz", "stats.npz", "float32.npz", "float64.npz")]
    found = [
        scored("--samples", given, "--ref", ref, "--features", "pixels")["metrics"]["fd_pixels"]
        for given, ref in [*pairs, ("samples.npz", data)]
    ]
    assert found == pytest.approx([found[0]] * 6, rel=1e-3) and found[0] > 1


def test_a_folder_of_mixed_sizes_is_cropped(data, tmp_path):
    mixed = shutil.copytree(data, tmp_path / "mixed")
    for path in list(mixed.rglob("*.png"))[::2]:
        Image.open(path).resize((16, 16), Image.Resampling.NEAREST).save(path.with_suffix(".BMP"))
        path.unlink()
    assert scored("--samples", data, "--ref", mixed, "--features", "pixels")["metrics"]["fd_pixels"] < 1e-6


def test_mismatched_or_unreadable_references_are_refused_before_sampling(sit_run, tmp_path, capsys):
    np.savez("inception.npz", mu=np.zeros(2048), sigma=np.zeros((2048, 2048), np.float16))
    np.savez("floats.npz", np.zeros((4, 8, 8, 3)))
    np.savez("objects.npz", mu=np.array([{}]))
    (tmp_path / "text.npz").write_text("<html>")
    (tmp_path / "empty").mkdir()
    reasons = {
        "inception.npz": "2048 features (Inception)", "floats.npz": "uint8", "objects.npz": "not a readable",
        "text.npz": "not a readable", "empty": "no images", "imagenet256": "Inception statistics",
        "imagenet265": "Did you mean 'imagenet256'",
    }  # fmt: skip
    for reference, reason in reasons.items():
        assert reason in refusal(capsys, "evaluate", "--ckpt", sit_run, "--ref", reference, "--features", "pixels")
    assert not list(tmp_path.glob("result*"))


def test_a_result_carries_its_protocol_and_is_never_called_fid(data, sit_run, tmp_path, capsys):
    cli("stats", data, "--features", "pixels")
    result = scored("--ckpt", sit_run, "--ref", "stats.npz", *QUICK)
    expected = {
        "name": "FD-pixels-14", "num_samples": 14, "weights": "ema", "step": 40, "sampler": "heun", "network_calls": 6,
        "cfg_scale": 1, "labels": "data", "seed": 0, "precision": "fp32", "decoder": {"source": "none"},
        "weights_sha256": sha256_of(sit_run / "checkpoints" / "0000040.safetensors"),
    }  # fmt: skip
    assert {key: result["protocol"][key] for key in expected} == expected
    reference = result["protocol"]["reference"]
    assert (reference["count"], reference["sha256"]) == (21, sha256_of(tmp_path / "stats.npz"))
    assert "FID" not in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["result.json", "stats.npz"]


def test_only_fifty_thousand_samples_are_fid_50k():
    titles = [metric_title("fid", {"num_samples": count, "extractor": {}}) for count in (50_000, 10_000, 50_176)]
    assert titles == ["FID-50K", "FID-10K", "FID-50176"]


def test_saved_samples_are_the_pipeline_s_and_score_the_same(data, dit_run, tmp_path):
    keep = ["--labels", "balanced", "--sample-dir", "pngs", "--save-npz", "samples.npz", "--batch-size", 4]
    direct = scored("--ckpt", dit_run, "--ref", data, *QUICK, *keep)["metrics"]
    saved = np.load("samples.npz")
    assert saved["arr_1"].tolist() == [index % 3 for index in range(14)]
    assert np.array_equal(saved["arr_0"], pixels_of(tmp_path / "pngs"))
    drawn = Pipeline.from_pretrained(dit_run)(
        saved["arr_1"], cfg_scale=1, num_steps=3, sampler="ddpm", batch_size=4, seed=0
    ).images
    assert np.array_equal(saved["arr_0"], np.stack(drawn))
    assert scored("--samples", "samples.npz", "--ref", data, "--features", "pixels")["metrics"] == pytest.approx(direct)


def test_an_interrupted_evaluation_fills_only_its_own_gaps(data, sit_run, monkeypatch, capsys):
    monkeypatch.setattr("vca_gen.evaluation.evaluate.ROUNDS_OF_EXTRAS", 0)
    flags, put, spans = ["--ckpt", sit_run, "--ref", data, *QUICK], FeatureStore.put, []
    whole, other_seed = scored(*flags)["metrics"], scored(*flags, "--seed", 1)["metrics"]

    def failing_once(store, span, tensors):
        spans.append((span.start, span.stop))
        if len(spans) == 3:
            raise UserError("stopped")
        put(store, span, tensors)

    monkeypatch.setattr(FeatureStore, "put", failing_once)
    refusal(capsys, "evaluate", *HERE, *flags, "--batch-size", 3)
    assert scored(*flags, "--seed", 1)["metrics"] == other_seed != whole
    assert scored(*flags, "--batch-size", 5)["metrics"] == pytest.approx(whole, rel=1e-4)
    assert spans == [(0, 3), (3, 6), (6, 9), (0, 14), (6, 11), (11, 14)]


@pytest.mark.slow
def test_seeds_and_sweeps(data, sit_run, tmp_path):
    flags = ["--ckpt", sit_run, "--ref", data, *QUICK]
    result = scored(*flags, "--all-checkpoints", "--cfg-scale", 1, 2, "--seed", 0, 1)
    points = {(point["protocol"]["step"], point["protocol"]["cfg_scale"]): point for point in result["sweep"]}
    assert (
        list(points) == [(20, 1), (20, 2), (40, 1), (40, 2)] and Image.open(tmp_path / "result-sweep.png").width > 300
    )
    single = [scored(*flags, "--cfg-scale", 2, "--seed", seed)["metrics"]["fd_pixels"] for seed in (0, 1)]
    assert points[40, 2]["metrics"]["fd_pixels"] == pytest.approx(np.mean(single))
    assert points[40, 2]["spread"]["fd_pixels"] == pytest.approx(np.std(single, ddof=1))
    assert points[40, 1]["metrics"]["fd_pixels"] < points[20, 1]["metrics"]["fd_pixels"]


@pytest.mark.parametrize("name", [name for name in shipped_configs() if re.fullmatch(r"fid/[ds]it[a-z-]*", name)])
@pytest.mark.slow
def test_each_paper_s_protocol_takes_250_network_calls(name, data, sit_run, dit_run):
    ours = ["--ref", data, "--features", "pixels", "--vae", "none", "--num-fid-samples", 2]
    protocol = scored("--config", name, "--ckpt", dit_run if "dit" in name else sit_run, *ours)["protocol"]
    assert (protocol["network_calls"], protocol["cfg_channels"]) == (250, "3")
    assert protocol["cfg_scale"] == (1.5 if "guided" in name else 1)


def test_existing_images_cannot_be_swept(data, capsys):
    assert "need --ckpt" in refusal(capsys, "evaluate", "--samples", data, "--ref", data, "--seed", 0, 1)


@pytest.mark.parametrize("flags", [[], ["--image-size", 6], ["--num-fid-samples", 9]])
def test_a_folder_and_an_npz_are_cropped_and_subsampled_alike(flags):
    random = np.random.default_rng(0)
    for name, shape in (("samples", (20, 12, 18, 3)), ("real", (15, 30, 25, 3))):
        Path(name).mkdir()
        np.savez(f"{name}.npz", images := random.integers(0, 256, shape, np.uint8))
        for index, image in enumerate(images):
            Image.fromarray(image).save(f"{name}/{index:02d}.png")
    found = [
        scored("--samples", samples, "--ref", real, "--features", "pixels", *flags)["metrics"]["fd_pixels"]
        for samples, real in (("samples", "real"), ("samples.npz", "real"), ("samples", "real.npz"))
    ]
    assert found == pytest.approx([found[0]] * 3, rel=1e-6)


@pytest.mark.slow
def test_several_feature_sets_come_from_the_same_samples(data, sit_run, teacher, monkeypatch, capsys):
    flags = ["--ckpt", sit_run, "--num-fid-samples", 4, "--num-sampling-steps", 2, "--dinov2-model", teacher]
    monkeypatch.setattr("vca_gen.evaluation.evaluate.ROUNDS_OF_EXTRAS", 0)
    few, put, spans = shutil.copytree(data / "red panda", "few"), FeatureStore.put, []
    cli("stats", data, "--features", "pixels")
    apart = scored(*flags, "--features", "dinov2", "--ref", few)["metrics"]
    apart |= scored(*flags, "--features", "pixels", "--ref", "stats.npz")["metrics"]
    monkeypatch.setattr(FeatureStore, "put", lambda store, span, rows: spans.append(span) or put(store, span, rows))
    result = scored(*flags, "--features", "dinov2", "pixels", "--ref", few, "stats.npz")
    assert result["metrics"] == pytest.approx(apart) and spans == [range(4)]
    assert result["protocol"]["feature_sets"]["fd_pixels"]["reference"]["name"] == "stats.npz"
    assert "one for each" in refusal(capsys, "evaluate", *flags, "--ref", few, few)
