"""No command replaces another model's scores, samples or weights, and no export tells where it was made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import cli, everything, refusal, train

from vca_gen import Pipeline, load_model

QUICK = ["--features", "pixels", "--num-fid-samples", 4, "--num-sampling-steps", 1]


def test_a_result_goes_into_its_run_and_an_earlier_one_is_kept(data, sit_run):
    run = shutil.copytree(sit_run, Path("run"))
    for scale in (1, 1, 2):
        cli("evaluate", "--ckpt", run, "--ref", data, *QUICK, "--cfg-scale", scale)
    scales = {path.name: json.loads(path.read_text())["protocol"]["cfg_scale"] for path in run.glob("*.json")}
    assert scales == {"result.json": 2, "result-earlier-1.json": 1} and not Path("result.json").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["export", "--out", "export"],
        ["export", "--out", "export.safetensors"],
        ["sample", "--sample-dir", "drawn", *QUICK[4:]],
        ["evaluate", "--save-npz", "drawn.npz", "--ref", "set", "--out", "result.json", *QUICK],
    ],
)
def test_only_the_same_model_replaces_its_output(data, sit_run, dit_run, capsys, command):
    shutil.copytree(data, "set")
    for step in (20, 40):
        cli(*command, "--ckpt", sit_run / "checkpoints" / f"{step:07d}.safetensors")
    before = everything()
    other = train(data, data.parent / f"other-{Path.cwd().name}", "--max-steps", 1)
    assert "another model" in refusal(capsys, *command, "--ckpt", other) and everything() == before


def test_one_table_leaves_another_s_curves(data, sit_run):
    cli("report", sit_run, "--out", "table.tex")
    cli("evaluate", "--samples", data, "--ref", data, *QUICK[:2])
    cli("report", "result.json", "--out", "table.csv")
    assert Path("table-curves.pdf").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["folder"], ["one.safetensors"], ["theirs", "--layout", "diffusers"], ["one.pt", "--layout", "original"]]
)
def test_an_export_holds_no_path(data, vae_folder, tmp_path, flags):
    vae = shutil.copytree(vae_folder, tmp_path / "home" / "someone" / "vae")
    config = json.loads((vae / "config.json").read_text())
    (vae / "config.json").write_text(json.dumps(config | {"shift_factor": None, "_name_or_path": str(vae)}))
    run = train(data, "run", "--vae", vae, "--attention", "softmax", "--max-steps", 1, model="DiT-Nano/2")
    cli("export", run, "--out", f"out/{flags[0]}", *flags[1:])
    assert not any(b"someone" in content for content in everything("out").values())
    told = {"vae": vae} if "original" in flags else {}
    assert Pipeline.from_pretrained(f"out/{flags[0]}", **told)([0], num_steps=2, seed=0).images[0].size == (8, 8)


def test_a_name_that_promises_another_format_is_refused(sit_run, data, capsys):
    assert "would be neither" in refusal(capsys, "export", sit_run, "--out", "model.h5")
    assert "another ending" in refusal(capsys, "evaluate", "--ckpt", sit_run, "--ref", data, "--out", "result.csv")
    cli("export", sit_run, "--out", "model-v1.5")


def test_a_state_dict_says_what_it_predicts_or_is_asked_about(data, capsys):
    run = train(data, "run", "--attention", "softmax", "--prediction", "noise", "--max-steps", 1)
    cli("export", run, "--layout", "original", "--out", "model.pt")
    assert load_model("model.pt").card.flow.prediction == "noise"
    torch.save(dict(load_model(run).state_dict()), "model.pt")
    assert "--family" in refusal(capsys, "convert", "model.pt", "--out", "converted")
