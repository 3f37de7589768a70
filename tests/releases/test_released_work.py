"""What the first release's commands left on a disk, and the types that its settings had."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, final_state, refusal, same_bits, train
from PIL import Image, ImageOps

from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.metrics.features import load_extractor
from vca_gen.training.checkpoints import Checkpoints
from vca_gen.weights.native import write_weights


def test_a_reference_and_features_keep_the_type_that_they_were_given():
    one, several = (
        EvaluateConfig(ckpt="run", ref=ref, features=name) for ref, name in (("a", "pixels"), (["a"], ["pixels"]))
    )
    assert (one.ref, one.features, several.ref, several.features) == ("a", "pixels", ["a"], ["pixels"])
    assert load_extractor(one, "cpu").metric == "fd_pixels" and one.references == several.references == ["a"]


@pytest.mark.parametrize("layout", ["beside a label file", "inside one folder"])
def test_an_earlier_run_resumes_on_the_classes_that_it_had(data, layout):
    shutil.copytree(*((data / "cat", "set") if layout == "beside a label file" else (data, "set/photos")))
    Path("set/labels.csv").write_text("000.png,cat\n")
    whole, run = (
        train("set", Path(name), "--labels", "folders", "--max-steps", steps)
        for name, steps in (("whole", 3), ("run", 1))
    )
    saved = Checkpoints(run).newest()
    del saved.training["settings"]["labels"], saved.training["path"]
    write_weights(saved.path, saved.card, saved.groups, saved.training)
    for steps in (2, 3):
        train("set", run, "--max-steps", steps)
    assert same_bits(final_state(run), final_state(whole))


@pytest.mark.parametrize("ending", ["png", "jpg", "webp"])
def test_untagged_grids_and_samples_give_way_and_a_framed_photograph_does_not(sit_run, ending, capsys):
    drawing = ["sample", sit_run, "--num-sampling-steps", 1, "--sample-dir", "drawn", "--out"]
    cli(*drawing, "tagged.png")
    for source, target in (("tagged.png", f"old.{ending}"), *((path, path) for path in Path("drawn").glob("*.png"))):
        Image.fromarray(np.asarray(Image.open(source))).save(target)
    cli(*drawing, f"old.{ending}", "--class-labels", "dog")
    assert [path.name for path in Path("drawn").glob("*.png")] == ["000000-dog.png"]
    assert len(list(Path("drawn").glob(".earlier-*/*.png"))) == 3
    for border in (4, 20):
        ImageOps.expand(Image.new("RGB", (200, 100), "navy"), border, "white").save(f"photo.{ending}")
        assert "left alone" in refusal(capsys, *drawing, f"photo.{ending}")


def test_the_first_release_s_npz_gives_way(data, sit_run):
    with zipfile.ZipFile("samples.npz", "w") as archive:
        for name in ("arr_1.npy", "arr_0.npy"):
            np.save(content := io.BytesIO(), np.zeros(1))
            archive.writestr(name, content.getvalue())
    flags = ["--features", "pixels", "--num-fid-samples", 3, "--num-sampling-steps", 1, "--save-npz", "samples.npz"]
    cli("evaluate", "--ckpt", sit_run, "--ref", data, *flags)
    assert len(np.load("samples.npz")["arr_0"]) == 3
