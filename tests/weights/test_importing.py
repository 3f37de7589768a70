"""Other people's training files: what is known outranks our guesses, and each way of saving loads or is refused."""

import argparse
import json
import types
from pathlib import Path

import pytest
import torch
from helpers import HERE, TINY, cli, final_state, logged, nano, refusal, same_bits, train, write_images

from vca_gen import Pipeline, UserError, load_model
from vca_gen.data.labels.classes import imagenet_classes, match_classes

TABLE = "y_embedder.embedding_table.weight"
FLAGS = {"model": "SiT-Nano/2", "path_type": "GVP", "prediction": "noise", "num_classes": 5}


@pytest.fixture(scope="module")
def weights():
    """In a new dict, which drops the note that our models leave on theirs."""
    return dict(nano("SiT-Nano/2", attention="softmax", in_channels=3).state_dict())


def renamed(tensors, change):
    return {change(name): tensor for name, tensor in tensors.items()}


def doubled(tensors):
    return {name: 2 * tensor for name, tensor in tensors.items()}


def averaged(tensors):
    return renamed(tensors, "module.{}".format) | {"n_averaged": torch.tensor(3)}


@pytest.mark.parametrize(
    "saved",
    [
        lambda w: {"ema": renamed(w, lambda name: name.replace(".attn.", "._orig_mod.attn.")), "args": FLAGS},
        lambda w: {"ema": renamed(w, "_orig_mod.module.{}".format), "args": types.SimpleNamespace(**FLAGS)},
        lambda w: {"model": w, "ema": None, "args": argparse.Namespace(**FLAGS, data_path=Path("/data"))},
        lambda w: {"model": w, "ema": {}, "opt": None, "config": FLAGS},
        lambda w: {"model_state_dict": doubled(w), "ema_state_dict": averaged(w), "args": FLAGS},
        lambda w: {
            "state_dict": renamed(doubled(w), "net.{}".format) | renamed(w, "model_ema.{}".format),
            "hyper_parameters": FLAGS,
        },
        lambda w: {"ema": {name: w[name] for name in w if name != "pos_embed"}, "args": FLAGS | {"image_size": 8}},
    ],
)
def test_each_way_of_saving_gives_the_model_and_its_flags(weights, saved):
    torch.save(saved(weights), "theirs.pt")
    pipeline = Pipeline.from_pretrained("theirs.pt")
    assert same_bits(pipeline.model.state_dict(), weights)
    assert (pipeline.card.model.family, pipeline.card.flow.path_type, pipeline.card.flow.prediction) == (
        "SiT",
        "gvp",
        "noise",
    )


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (lambda w: {"model": None, "ema": [*w.values()]}, "not a DiT or SiT file"),
        (lambda w: [w], "not a DiT or SiT file"),
        (lambda w: {"teacher": w, "student": w}, "several models"),
        (lambda w: {name: w[name] for name in w if "mlp.fc" not in name}, "it lacks blocks.0.mlp.fc1.weight"),
        (lambda w: {name: w[name] for name in w if not name.startswith("blocks")}, "depth cannot be 0"),
        (lambda w: renamed(w, lambda name: name.replace(".attn.", ".mixer.")), "it lacks blocks.0.attn"),
        (lambda w: w | {TABLE: torch.tensor(1.0)}, "usual shape"),
        (lambda w: {"ema": w, "args": {"path_type": "Cosine"}}, "path_type cannot be"),
    ],
)
def test_what_cannot_be_loaded_whole_is_not_fine_tuned(data, weights, capsys, saved, reason):
    torch.save(saved(weights), "theirs.pt")
    message = refusal(capsys, "train", "--init-from", "theirs.pt", "--family", "SiT", "--data-path", data, *TINY)
    assert "theirs.pt" in message and reason in message


def test_raw_weights_are_never_the_ema_in_disguise(weights):
    torch.save({"ema": weights, "args": FLAGS}, "theirs.pt")
    with pytest.raises(UserError, match="only the EMA"):
        load_model("theirs.pt", weights="raw")


def test_the_user_s_and_the_file_s_class_counts_outrank_the_guess(weights):
    torch.save(weights, "bare.pt")
    torch.save({"ema": weights | {TABLE: torch.zeros(1000, 64)}, "args": FLAGS | {"num_classes": 999}}, "told.pt")
    bare, told = Pipeline.from_pretrained("bare.pt", num_classes=6, path_type="gvp"), load_model("told.pt")
    assert (bare.card.model.num_classes, bare.card.model.null_class, bare.card.model.family) == (6, False, "SiT")
    assert (told.config.num_classes, told.config.null_class) == (999, True)


@pytest.mark.parametrize("recorded", [{}, {"image_size": 8}])
def test_the_image_size_comes_from_the_file_and_the_vae(data, vae_folder, capsys, recorded):
    """The VAE's stride is 2, where the guess is 8."""
    model = nano(attention="softmax", in_channels=5, input_size=4, num_classes=3)
    torch.save({"ema": dict(model.state_dict()), "args": {"model": "DiT-Nano/2"} | recorded}, "theirs.pt")
    scoring = ["--ref", data, "--features", "pixels", "--num-fid-samples", 2, "--num-sampling-steps", 2]
    cli("convert", "theirs.pt", "--vae", vae_folder, "--out", "ours")
    cli(
        "train",
        "--init-from",
        "theirs.pt",
        "--vae",
        vae_folder,
        "--data-path",
        data,
        "--run-dir",
        "tuned",
        "--max-steps",
        1,
        *TINY[4:],
    )
    for source in (["theirs.pt", "--vae", vae_folder], ["ours"], ["tuned"]):
        cli("evaluate", *HERE, "--ckpt", *source, *scoring)
        protocol = json.loads(Path("result.json").read_text())["protocol"]
        assert protocol["image_size"] == protocol["reference"]["image_size"] == 8
    torch.save({"ema": dict(model.state_dict()), "args": {"model": "DiT-Nano/2", "image_size": 64}}, "theirs.pt")
    assert "trained at 64 px" in refusal(capsys, "sample", "theirs.pt", "--vae", vae_folder)


def test_made_up_numbers_are_not_matched_with_folders_named_by_number():
    model = nano(attention="softmax", in_channels=3, num_classes=12)
    torch.save({"ema": dict(model.state_dict()), "args": {"model": "DiT-Nano/2"}}, "theirs.pt")
    cli("convert", "theirs.pt", "--out", "ours")

    def rows_after(names, run):
        images = write_images(Path(f"{run}-set"), dict.fromkeys(map(str, names), 1))
        cli(
            "train",
            "--init-from",
            "ours",
            "--data-path",
            images,
            "--run-dir",
            run,
            *TINY,
            "--lr",
            1e-30,
            "--max-steps",
            1,
        )
        return final_state(Path(run))[f"raw.{TABLE}"]

    theirs = model.state_dict()[TABLE]
    assert torch.equal(rows_after(range(12), "same"), theirs)  # The folder 10 is class 2 on both sides.
    assert (rows_after([3, 10], "some") == theirs[-1]).all()


def test_synsets_match_by_name_and_a_flat_folder_s_name_never_does():
    synsets = list(imagenet_classes())
    assert match_classes(synsets[5:7], True, synsets, False) == {0: 5, 1: 6}
    assert match_classes(["car", "train"], True, ["train"], False) == {}


@pytest.mark.slow
def test_flat_folders_give_a_held_out_loss(data, capsys):
    write_images(Path("faces"), {"train": 3, "val": 2})
    assert logged(train("faces/train", Path("run"), "--val-path", "faces/val", "--max-steps", 1), "val_loss")
    assert logged(train(data, Path("dogs"), "--val-path", data / "dog", "--max-steps", 1), "val_loss")
    assert "no class names to match by" in refusal(
        capsys, "train", "--data-path", data, *TINY, "--val-path", "faces/val"
    )
