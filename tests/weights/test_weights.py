"""Other people's weights in, and ours out."""

import argparse
import json
import os
import shutil
import zipfile
from datetime import UTC, date, datetime, timedelta
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from helpers import (
    TINY,
    cli,
    diffusers_dit,
    example_inputs,
    final_state,
    nano,
    refusal,
    relative_error,
    same_bits,
    train,
    write_images,
)  # fmt: skip
from huggingface_hub import ModelCard

from vca_gen import Pipeline, UserError, load_model
from vca_gen.evaluation.metrics.features import load_dinov2
from vca_gen.runtime.storage.plain_data import UnreadValue
from vca_gen.runtime.storage.tensor_files import read_foreign_file


def save_original(path, model, /, **flags):
    """A training checkpoint as the original scripts write it, whose raw weights are twice its EMA."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ema, optimizer = dict(model.state_dict()), torch.optim.AdamW(model.parameters()).state_dict()
    raw = {name: 2 * tensor for name, tensor in ema.items()}
    torch.save({"model": raw, "ema": ema, "opt": optimizer, "args": argparse.Namespace(**flags)}, path)


@pytest.mark.parametrize(("family", "learn_sigma"), [("DiT", True), ("SiT", True), ("SiT", False)])
def test_original_files_bare_or_training_with_either_head(tmp_path, family, learn_sigma):
    model = nano(f"{family}-Nano/2", attention="softmax", learn_sigma=learn_sigma, input_size=12)
    inputs = example_inputs(model)
    torch.save(dict(model.state_dict()), "bare.pt")
    save_original(tmp_path / "run" / "checkpoints" / "0400000.pt", model, model=f"{family}-Nano/2", path_type="Linear")
    cli("convert", "bare.pt", "--family", family, "--out", "converted.safetensors")
    for loaded in (load_model("bare.pt", family=family), load_model("run"), load_model("converted.safetensors")):
        assert not loaded.training and torch.equal(loaded(*inputs), model(*inputs))
    assert torch.equal(load_model("run", weights="raw").pos_embed, 2 * model.pos_embed)


def test_an_original_sit_keeps_its_path_and_refuses_a_flag_that_conflicts(tmp_path, capsys):
    model = nano("SiT-Nano/2", attention="softmax", in_channels=3)
    save_original(tmp_path / "sit.pt", model, model="SiT-Nano/2", path_type="GVP", prediction="noise", loss_weight=None)
    flow = Pipeline.from_pretrained("sit.pt").card.flow
    assert (flow.path_type, flow.prediction) == ("gvp", "noise")
    for flags in (["--model", "SiT-XL/2"], ["--num-classes", 1000], ["--path-type", "Linear"], ["--image-size", 256]):
        assert f"Drop {flags[0]}" in refusal(capsys, "sample", "--ckpt", "sit.pt", *flags)


class Booby:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_code_in_a_pickle_never_runs(data, tmp_path, capsys):
    torch.save({"ema": Booby()}, "trap.pt")
    for command in (["sample", "--ckpt"], ["evaluate", "--samples", data, "--ref", data, "--inception-weights"]):
        assert "Refusing trap.pt" in refusal(capsys, *command, "trap.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "extra",
    [
        np.float64(0.25), np.int32(7), np.bool_(True), np.float16(1.5), np.uint8(200),
        date(2024, 2, 29), datetime(2024, 2, 29, 12, tzinfo=UTC), timedelta(hours=3),
        PurePosixPath("/data/train"), PureWindowsPath("C:/data/train"),
    ],
    ids=lambda extra: type(extra).__name__,
)  # fmt: skip
def test_plain_data_beside_the_tensors_is_read(extra):
    torch.save({"weight": torch.ones(2), "extra": extra}, "run.pt")
    found = read_foreign_file(Path("run.pt"))
    assert found["weight"].tolist() == [1, 1] and found["extra"] == extra


def test_a_file_from_windows_and_numpy_1_is_read():
    torch.save({"loss": np.float32(0.5), "out": PureWindowsPath("C:/runs")}, "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("old.pt", "w") as old:
        for name in new.namelist():
            content = new.read(name).replace(b"numpy._core", b"numpy.core")
            old.writestr(name, content.replace(b"PureWindowsPath", b"WindowsPath"))
    assert read_foreign_file(Path("old.pt")) == {"loss": 0.5, "out": PureWindowsPath("C:/runs")}


class ForgedPointers:
    def __reduce__(self):
        return np.ndarray, ((1,), np.dtype(object), b"AAAAAAAA")


def test_numpy_never_builds_an_array_from_a_pickle():
    torch.save([np.random.RandomState(0).get_state()[1], ForgedPointers(), np.str_("cat")], "run.pt")
    assert [type(each) for each in read_foreign_file(Path("run.pt"))] == [UnreadValue] * 3
    torch.save({"ema": np.array([Booby()], dtype=object)}, "trap.pt")
    with pytest.raises(UserError, match=r"Refusing trap\.pt"):
        read_foreign_file(Path("trap.pt"))
    assert not Path("sprung").exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_feature_model_s_config_cannot_name_code_on_the_hub(teacher, key):
    config = Path(shutil.copytree(teacher, "named"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: "someone/kernel"}))
    assert load_dinov2("named", "--dinov2-model").config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["file.pt", "file.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04 cut short"])
def test_a_file_that_holds_no_model_is_named(tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content)
    assert name in refusal(capsys, "sample", "--ckpt", name)


def test_a_diffusers_pipeline_gives_its_own_outputs(tmp_path, vae_folder):
    from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline

    theirs = diffusers_dit(in_channels=5, out_channels=10)
    names = dict(enumerate(["ant", "bee", "cow", "doe", "elk"]))
    DiTPipeline(theirs, AutoencoderKL.from_pretrained(vae_folder), DDIMScheduler(), names).save_pretrained("theirs")
    cli("convert", "theirs", "--out", "ours")
    shutil.rmtree(tmp_path / "theirs")
    ours = load_model("ours")
    inputs = example_inputs(ours)
    assert relative_error(ours(*inputs), theirs(*inputs).sample) < 1e-5
    assert Pipeline.from_pretrained("ours")([2], num_steps=2, seed=0).images[0].size == (16, 16)


def test_fine_tuning_with_new_classes_size_and_attention(data, tmp_path, capsys):
    source = train(data, tmp_path / "source", "--max-steps", 3, "--attention", "softmax", "--path-type", "gvp")
    other = write_images(tmp_path / "other", {"dog": 4, "eel": 4})
    flags = ["--image-size", 16, "--resize", "extend", "--attention", "vca", "--lr", 1e-30, "--max-steps", 1]
    flags += ["--fit-steps", 0]
    cli("train", "--init-from", source, "--data-path", other, "--run-dir", "tuned", *TINY, *flags)
    report, old, new = capsys.readouterr().err, final_state(source), final_state(tmp_path / "tuned")
    kept, reset = (report.partition(f"  {fate}: ")[2].partition("\n")[0] for fate in ("kept", "reset"))
    assert "blocks.*.attn.qkv" in kept and "2 of 3 rows" in kept
    assert "pos_embed" in reset and "blocks.*.attn.embedding" in reset
    assert torch.equal(new["raw.blocks.2.attn.qkv.weight"], old["ema.blocks.2.attn.qkv.weight"])
    table = "y_embedder.embedding_table.weight"
    assert torch.equal(new[f"raw.{table}"][[0, 2]], old[f"ema.{table}"][[1, 3]])
    assert Pipeline.from_pretrained("tuned").card.flow.path_type == "gvp"


@pytest.mark.parametrize("source", ["original.pt", "diffusers"])
def test_fine_tuning_a_foreign_model_resumes_without_it(data, tmp_path, source):
    save_original(tmp_path / "original.pt", nano(attention="softmax", in_channels=3), model="DiT-Nano/2")
    diffusers_dit(in_channels=3, out_channels=6).save_pretrained("diffusers")
    expected = load_model(source)
    arguments = ["train", "--init-from", source, "--data-path", data, "--run-dir", "run", *TINY, "--lr", 1e-30]
    cli(*arguments, "--max-steps", 1)
    shutil.move(source, "gone")
    cli(*arguments, "--max-steps", 2)
    x, t, _ = example_inputs(expected)
    assert relative_error(load_model("run")(x, t, torch.tensor([3] * 3)), expected(x, t, torch.tensor([5] * 3))) < 1e-5


def pictures(path):
    return np.stack(Pipeline.from_pretrained(path).to("cpu")(["red panda", 0], num_steps=3, seed=0).images)


def test_an_export_is_the_ema_alone_and_draws_the_same(sit_run, tmp_path, capsys):
    cli("export", sit_run, "--out", "exported")
    Pipeline.from_pretrained("exported").save_pretrained("again")
    assert same_bits(load_model("again").state_dict(), load_model(sit_run).state_dict())
    assert np.array_equal(pictures("again"), pictures(sit_run))
    checkpoint = sit_run / "checkpoints" / "0000040.safetensors"
    assert (tmp_path / "again" / "model.safetensors").stat().st_size < checkpoint.stat().st_size / 3.5
    readme = tmp_path / "again" / "README.md"
    assert ModelCard.load(readme).data.library_name == "vca-gen" and "`red panda`" in readme.read_text()
    readme.write_text(edited := f"{readme.read_text()}Trained on my pets.")
    cli("export", sit_run, "--out", "again")
    assert readme.read_text() == edited
    with pytest.raises(UserError, match="only the EMA"):
        load_model("again", weights="raw")
    assert "left alone" in refusal(capsys, "export", "again", "--out", checkpoint)


def test_a_hub_id_opens_through_the_hub_s_own_client(sit_run, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "hub" / "models--lab--pets", "a" * 40
    cli("export", sit_run, "--out", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(pictures("lab/pets"), pictures(sit_run))
    with pytest.raises(UserError, match="the hub did not give it"):
        load_model("lab/absent")
