"""The jobs as a notebook calls them."""

import io
import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from helpers import ROOT
from PIL import Image

import vca_gen

QUICK = {"model": "SiT-Nano/4", "max_steps": 1, "global_batch_size": 4, "sample_every": 0}
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel_beside_the_caller_s_accelerator(data, tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "examples" / "own_pictures.ipynb", 4)
    settings = {"max_steps": 2, "features": "filters", "score_samples": 4, "preview_steps": 2, "decode_workers": 0}
    own = "import accelerate\naccelerate.Accelerator(mixed_precision='bf16')"
    notebook.cells[1].source = f"PICTURES, SETTINGS = {str(data)!r}, {settings}\n{own}"
    notebook.cells[-1].source = notebook.cells[-1].source.replace("200", "4")
    notebook.cells.append(nbformat.v4.new_code_cell(own))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    _, training, drawing, scoring, _ = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    said = "".join(each.get("text", "") for each in training)
    assert "Expect up to" in said and "What would help most" in said
    assert "image/png" in drawing[-1].data and "<td>fd_filters</td>" in scoring[-1].data["text/html"]


@pytest.mark.slow
def test_a_notebook_s_backend_does_not_stop_a_command_that_lacks_it():
    code = (
        "import sys; sys.modules['matplotlib_inline'] = None; from vca_gen.sampling.grid import _font_for as f; f('a')"
    )
    environment = os.environ | {"MPLBACKEND": "module://matplotlib_inline.backend_inline", "PYTHONPATH": str(ROOT)}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


@pytest.mark.parametrize(
    ("images", "labels", "names"),
    [
        (PIXELS, ["b", "a"] * 3, ["a", "b"]),
        (torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor([0, 1, 2] * 2), ["0", "1", "2"]),
        ([Image.fromarray(each) for each in PIXELS], None, ["pictures"]),
    ],
)
def test_train_takes_arrays_and_its_run_resumes_without_them(images, labels, names):
    vca_gen.train(images=images, labels=labels, run_dir="run", **QUICK)
    card = vca_gen.Pipeline.from_pretrained(vca_gen.train(run_dir="run", max_steps=2)).card
    assert (card.class_names, card.step) == (names, 2)
    assert np.array_equal(np.load(next(Path().glob("pictures-*.npz")))["images"], PIXELS)


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (PIXELS, ["a"], "6 pictures and 1 labels"),
        (PIXELS / 64 - 2, None, "runs from -"),
        (PIXELS, ["a", None] * 3, "missing"),
    ],
)
def test_wrong_arrays_are_refused_before_anything_is_written(images, labels, cause):
    with pytest.raises(vca_gen.UserError, match=cause):
        vca_gen.train(images=images, labels=labels, run_dir="run", **QUICK)
    assert not list(Path().iterdir())


def test_an_unseeded_call_draws_new_pictures_that_follow_torch_s_seed(sit_run):
    pipeline = vca_gen.Pipeline.from_pretrained(sit_run)
    torch.manual_seed(0)
    first, second = (pipeline("cat", num_steps=1) for _ in range(2))
    torch.manual_seed(0)
    assert first.images == pipeline("cat", num_steps=1).images != second.images
    assert Image.open(io.BytesIO(first._repr_png_())).width > 84
    with pytest.raises(vca_gen.UserError, match="repeat the labels"):
        pipeline("cat", num_images_per_prompt=2)


def test_compare_is_a_function(data):
    found = vca_gen.compare(
        data_path=data, out="comparison", seeds=[0], features="pixels", num_fid_samples=4, num_sampling_steps=1,
        val_share=0.2, vae="none", image_size=8, **QUICK,
    )  # fmt: skip
    assert len(found.summary["variants"]) == 2 and "<td>vca" in found._repr_html_() and "comparison.json" in str(found)
