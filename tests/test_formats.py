"""Files that released versions wrote. They are never rewritten: a new format gets a folder beside them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import HERE, cli, logged, refusal

from vca_gen import Pipeline
from vca_gen.data.caches import latent_cache
from vca_gen.evaluation import reference
from vca_gen.weights import native
from vca_gen.weights.migrations import with_current_names

RELEASED = sorted((Path(__file__).parent / "formats").iterdir())


@pytest.fixture(params=RELEASED, ids=lambda path: path.name)
def expected(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("source", ["run", "export"])
def test_weights_draw_what_they_drew(expected, source):
    (image,) = Pipeline.from_pretrained(source)("dog", num_steps=3, sampler="heun", seed=0).images
    assert np.asarray(image).flatten().tolist() == pytest.approx(expected["pixels"], abs=1)


def test_a_run_resumes_on_its_cache_with_its_config(expected):
    cli("train", "--config", "run/config.yaml", "--run-dir", "run", "--data-path", "cache", "--max-steps", 6)
    assert [loss for _, loss in logged(Path("run"))] == pytest.approx(expected["losses"], rel=1e-4)


def test_statistics_give_the_score_they_gave(expected):
    flags = ["--features", "pixels", "--num-fid-samples", 8, "--num-sampling-steps", 3]
    cli("evaluate", *HERE, "--ckpt", "export", "--ref", "stats.npz", *flags)
    found = json.loads(Path("result.json").read_text())["metrics"]["fd_pixels"]
    assert found == pytest.approx(expected["fd_pixels"], rel=1e-2)


@pytest.mark.parametrize(
    ("module", "command"),
    [
        (native, ["sample", "--ckpt", "export"]),
        (native, ["train", "--run-dir", "run"]),
        (latent_cache, ["train", "--data-path", "cache"]),
        (reference, ["evaluate", "--ckpt", "export", "--ref", "stats.npz", "--features", "pixels"]),
    ],
)
def test_a_newer_format_is_refused_plainly(expected, monkeypatch, capsys, module, command):
    monkeypatch.setattr(module, next(name for name in vars(module) if name.endswith("_VERSION")), 0)
    assert "Upgrade vca-gen" in refusal(capsys, *command)


def test_a_cache_and_an_export_with_buckets_and_conditions_open(tmp_path):
    shutil.copytree(Path(__file__).parent / "formats" / "v3" / "conditioned", tmp_path, dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    cli("train", "--data-path", "cache", "--init-from", "export", "--run-dir", "run", "--flip", *expected["flags"])
    assert logged(Path("run"))[0][1] == pytest.approx(expected["loss"], rel=1e-4)
    (image,) = Pipeline.from_pretrained("export")(
        0, num_steps=2, sampler="heun", height=4, width=6, condition={"age": 3}, seed=0
    ).images
    assert np.asarray(image).flatten().tolist() == pytest.approx(expected["pixels"], abs=1)


def test_an_automatic_run_opens_with_its_best_weights_and_goes_on(tmp_path):
    shutil.copytree(Path(__file__).parent / "formats" / "v4" / "automatic", tmp_path, dirs_exist_ok=True)
    expected, pipeline = json.loads(Path("expected.json").read_text()), Pipeline.from_pretrained("run")
    assert pipeline.source.name == "best.safetensors" and pipeline.card.scores == pytest.approx(expected["scores"])
    assert np.asarray(pipeline("dog", seed=0).images[0]).flatten().tolist() == pytest.approx(expected["pixels"], abs=1)
    cli("train", "--run-dir", "run", "--data-path", Path("cache").resolve(), "--max-steps", 6)
    assert [loss for _, loss in logged(Path("run"))] == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize("group", ["objective", "optimizer"])
def test_an_objective_s_tensors_of_version_4_get_today_s_names(group):
    """These are the names that version 4 wrote under `fast`, with a teacher, a cosine loss and a plugin's objective."""
    identity = {"route": True, "cosine_weight": 1, "the weights of align_teacher": "a", "time_sampling": "logit-normal"}
    header = {"names_are_nested": True, "training": {"identity": identity}, "card": {"model": {}}}
    start = "objective." * (group == "optimizer")
    renamed = {
        "inner.inner.inner.inner.log_difficulty.weight": "log_difficulty.weight",
        "inner.inner.inner.inner.inner.weight": "inner.weight",  # The plugin's own module has that name.
        "projector.bias": "terms.align.projector.bias",
    }
    found = with_current_names(header, group, {start + old: new for old, new in renamed.items()})
    assert found == {start + new: new for new in renamed.values()}
