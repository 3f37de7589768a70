"""Every kind of model goes through every layout and comes back as itself, or the export is refused."""

import datetime
import shlex
import shutil
import time
import uuid
from collections import defaultdict, deque
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_small_vae
from helpers import (
    ROOT,
    cli,
    example_inputs,
    nano,
    randomised,
    refusal,
    relative_error,
    train,
    train_arguments,
    write_images,
)
from onnxruntime import InferenceSession
from safetensors.torch import load_file, save_file

import vca_gen
from vca_gen import FlowConfig, Pipeline, UserError
from vca_gen.commands.main import main
from vca_gen.data.labels.classes import imagenet_classes, match_classes
from vca_gen.models.config import ConditionInput

NAMES = ["plane", "ship", "/m/truck"]
KINDS = {
    "softmax": {"attention": "softmax"},
    "vca": {},
    "hydra": {"attention": "hydra"},
    "rope": {"attention": "softmax", "model_options": {"rope": True}},
    "oblong pool": {"attention_options": {"pool": [1, 4]}},
    "two mixers": {"attention": "softmax,efficient"},
    "stem": {"model_options": {"stem": [8]}, "early_head": 1},
    "oblong": {"attention": "softmax", "input_size": (4, 16)},
    "no null class": {"attention": "softmax", "null_class": False},
    "data prediction": {"attention": "softmax", "name": "SiT-Nano/2"},
}


@pytest.fixture(scope="module")
def scalar_vae(tmp_path_factory):
    folder = save_small_vae(tmp_path_factory.mktemp("scalar"))
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"shift_factor": 0.2', '"shift_factor": null'))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_back_as_itself_from_every_layout_or_is_refused(kind, scalar_vae, tmp_path_factory):
    model = nano(**{"in_channels": 5, "num_classes": 3} | KINDS[kind]).eval()
    flow = FlowConfig(prediction="data") if kind == "data prediction" else None
    Pipeline.from_model(model, str(scalar_vae), NAMES, flow).save_pretrained("ours.safetensors")
    own, inputs = vca_gen.load_model("ours.safetensors"), example_inputs(model)
    save_file(own.state_dict(), "bare.safetensors")
    written = ["ours.safetensors", "bare.safetensors"]
    for layout, out in {"original": "original.pt", "diffusers": "pipeline"}.items():
        if main(["export", "ours.safetensors", "--layout", layout, "--out", out]) == 0:
            written.append(out)
        else:
            assert not Path(out).exists()
    assert kind != "softmax" or len(written) == 4
    for name in written:
        is_bare = (kind, name) == ("softmax", "bare.safetensors")
        back = vca_gen.load_model(name, **{"family": "DiT", "num_heads": 2} if is_bare else {})
        assert relative_error(back(*inputs), model(*inputs)) < (0.05 if name == "pipeline" else 1e-6)
        assert back.card.flow == own.card.flow
        if not is_bare:
            assert (back.card.class_names, back.card.has_null_class) == (NAMES, own.card.has_null_class)
    local = str(tmp_path_factory.getbasetemp()).encode()
    assert not [path for path in Path().rglob("*") if path.is_file() and local in path.read_bytes()]


def test_a_diffusers_export_without_our_card_keeps_its_classes(scalar_vae):
    model = nano(attention="softmax", in_channels=5, num_classes=3)
    Pipeline.from_model(model, str(scalar_vae), NAMES).save_pretrained("ours.safetensors")
    cli("export", "ours.safetensors", "--layout", "diffusers", "--out", "pipeline")
    Path("pipeline/vca-gen.json").unlink()
    back = vca_gen.load_model("pipeline")
    assert back.card.class_names == NAMES
    assert torch.equal(back.y_embedder.embedding_table.weight, model.y_embedder.embedding_table.weight)
    assert vca_gen.load_model("pipeline/transformer").card.class_names == NAMES
    Path("pipeline/model_index.json").unlink()  # diffusers drops the names when it saves a pipeline again.
    assert vca_gen.load_model("pipeline").card.class_names == ["0", "1", "2"]


def test_a_diffusers_export_notices_another_decoder(scalar_vae, capsys):
    Pipeline.from_model(nano(attention="softmax", in_channels=5), str(scalar_vae)).save_pretrained("ours.safetensors")
    cli("export", "ours.safetensors", "--layout", "diffusers", "--out", "pipeline")
    cli("sample", "pipeline", "--num-sampling-steps", 2)
    config = Path("pipeline/vae/config.json")
    config.write_text(config.read_text().replace('"silu"', '"relu"'))
    assert "no longer holds" in refusal(capsys, "sample", "pipeline", "--num-sampling-steps", 2)


@pytest.mark.parametrize("home", ["/home/ann", "~ann"])
@pytest.mark.parametrize("note", ["/home/ann/vae.ckpt", "made from /home/ann/vae.ckpt"])
def test_no_path_gets_out_through_a_vae_s_notes_or_the_names_of_classes(home, note):
    file, config = save_small_vae(Path("vae")) / "diffusion_pytorch_model.safetensors", Path("vae/config.json")
    save_file({name: each.clone() for name, each in load_file(file).items()}, file, {"from": "/home/ann/out"})
    config.write_text(config.read_text().replace("{", f'{{"source": "{note}",', 1))
    names = [f"{home}/wild/cat", f"{home}/tame/cat"]
    Pipeline.from_model(nano(in_channels=5, num_classes=2), "vae", names).save_pretrained("shared")
    assert not [path for path in Path("shared").rglob("*.*") if b"ann/" in path.read_bytes()]
    assert Pipeline.from_pretrained("shared")("tame/cat", num_steps=2).labels == [1]


@pytest.mark.parametrize("name", ["model.pt", "checkpoints/model.pt"])
def test_another_model_under_the_same_file_name_replaces_no_export(name, capsys):
    Path("checkpoints").mkdir()
    model, export = nano(in_channels=3), ["export", name, "--out", "shared.safetensors"]
    torch.save(model.state_dict(), name)
    cli(*export), cli(*export)
    torch.save(randomised(model, seed=1).state_dict(), name)
    assert "another model" in refusal(capsys, *export)


def test_an_export_is_no_place_for_a_run(sit_run, data, capsys):
    cli("export", sit_run, "--out", "shared/model.safetensors")
    assert "--init-from" in refusal(capsys, *train_arguments(data, "shared", "--max-steps", 1))


def test_an_export_names_the_plugin_of_its_guidance(sit_run, capsys):
    rule = ["--plugin", ROOT / "docs" / "examples" / "guidance_schedule.py", "--guidance", "ramp"]
    cli("export", sit_run, "--out", "shared", *rule, "--num-sampling-steps", 2)
    assert "plugin=['guidance_schedule.py']" in Path("shared/README.md").read_text()
    assert "guidance ramp" in refusal(capsys, "export", sit_run, "--out", "onnx", "--layout", "onnx", *rule)


@pytest.mark.parametrize(
    ("classes", "flags", "needed"),
    [
        (["ant", "bee"], [], "y_embedder.embedding_table.weight"),
        (["cat", "dog"], ["--early-head", 1], "linear.weight"),
        (["cat", "dog"], ["--condition-images", "new"], "condition"),
    ],
)
def test_a_fine_tune_does_not_freeze_what_is_new_in_it(sit_run, classes, flags, needed, capsys):
    pictures = write_images(Path("new"), dict.fromkeys(classes, 4))
    command = train_arguments(
        pictures, "run", "--init-from", sit_run, "--max-steps", 1, *flags, "--trainable", "*.bias"
    )
    patterns = refusal(capsys, *command).partition("Add these to it: ")[2]
    assert needed in patterns
    cli(*command, *shlex.split(patterns))


@pytest.mark.parametrize("kind", ["hydra", "rope", "oblong pool", "two mixers", "stem", "oblong"])
def test_a_fresh_model_s_bare_tensors_describe_it_and_load_strictly(kind):
    model = nano(**KINDS[kind]).eval()
    save_file({f"module.{name}": each.half() for name, each in model.state_dict().items()}, "bare.safetensors")
    assert vca_gen.load_model("bare.safetensors").config == model.config
    nano(**KINDS[kind]).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    "path",
    [
        "/home/ann/encoder",
        "~/encoder",
        "C:\\Users\\ann\\encoder",
        "../ann/encoder",
        "file:///home/ann/encoder",
        "timm:/home/ann/encoder",
    ],
)
def test_a_model_that_depends_on_a_local_path_is_exported_only_under_a_public_name(path, capsys):
    model = nano(in_channels=3, conditions={"text": ConditionInput(size=4, options={"encoder": path})})
    with pytest.raises(UserError, match="--condition-options encoder="):
        Pipeline.from_model(model).save_pretrained("shared")
    torch.save(model.state_dict(), "mine.pt")
    cli("export", "mine.pt", "--out", "shared.safetensors", "--condition-options", "encoder=ann/encoder")
    assert vca_gen.load_model("shared.safetensors").config.conditions["text"].options == {"encoder": "ann/encoder"}


def test_a_path_on_record_is_cut_to_its_name_at_any_depth(sit_run):
    card = Pipeline.from_pretrained(sit_run).card.replace(objective_options={"teachers": [{"file": "/home/ann/t.pt"}]})
    assert card.without_paths().objective_options == {"teachers": [{"file": "t.pt"}]}


def test_another_decoder_or_latent_space_is_never_taken_unasked(data, capsys):
    save_small_vae(Path("vae")), save_small_vae(Path("other"), seed=1)
    train(data, "run", "--vae", "vae", "--max-steps", 1)
    draw, file = ["sample", "run", "--num-sampling-steps", 1], "diffusion_pytorch_model.safetensors"
    assert "another encoder" in refusal(capsys, *draw, "--vae", "other")
    shutil.copytree("vae", "half")
    save_file({name: each.half() for name, each in load_file(f"vae/{file}").items()}, f"half/{file}")
    cli(*draw, "--vae", "half")
    retrained = {name: each for name, each in load_file(f"other/{file}").items() if name.startswith("decoder.")}
    save_file({name: each.clone() for name, each in (load_file(f"vae/{file}") | retrained).items()}, f"vae/{file}")
    assert "no longer holds" in refusal(capsys, *draw)
    cli("train", "--run-dir", "run", "--max-steps", 2)
    assert "no longer holds" in refusal(capsys, *draw)
    cli(*draw, "--vae", "vae")
    cli("encode", data, "--vae", "other", "--image-size", 8, "--out", "cache")
    tune = ["train", "--init-from", "run", "--data-path", "cache", "--max-steps", 1, "--dry-run"]
    assert "--vae" in refusal(capsys, *tune)
    assert "--distil" in refusal(capsys, *tune, "--vae", "other", "--distil", 1)
    cli(*tune, "--vae", "other")


def test_a_folder_s_name_finds_its_synset():
    synsets = list(imagenet_classes())
    names = ["goldfish", "Golden_Retriever", "Carassius auratus", "my cat"]
    assert match_classes(names, True, synsets, False) == {0: 1, 1: 207, 2: 1}
    assert match_classes([synsets[1]], True, ["ant hill", "goldfish"], True) == {0: 1}
    assert match_classes(["n02085620-Chihuahua", "n01443537_goldfish"], True, synsets, False) == {0: 151, 1: 1}
    assert match_classes(["Red_Panda", "a", "BUS"], True, ["A", "a", "red panda", "Bus", "bus"], True) == {0: 2, 1: 1}


def test_a_fine_tune_says_which_classes_it_drops(sit_run, capsys):
    pictures = write_images(Path("new"), {"cat": 4, "bird": 4})
    train(pictures, "run", "--init-from", sit_run, "--max-steps", 1)
    assert "2 class(es) that the new model cannot draw (dog, red panda)" in capsys.readouterr().err


def test_what_a_plugin_s_constructor_sets_is_kept_and_its_other_layers_start_as_ours():
    def zeroed(layer):
        layer.weight.data.zero_()
        return layer

    @vca_gen.register_attention("gated")
    class Gated(vca_gen.ProjectedMixer):
        def __init__(self, site, _options):
            super().__init__(site.dim, site.num_heads)
            self.gate = zeroed(torch.nn.Linear(site.dim, 1))
            torch.nn.init.constant_(self.gate.bias, -3)
            self.proj.weight = torch.nn.Parameter(torch.eye(site.dim))
            self.table = torch.nn.Embedding(3, 4, padding_idx=1)

    mixers = []
    for attention in ("gated", "softmax"):
        torch.manual_seed(0)
        mixers.append(vca_gen.create_model("DiT-Nano/2", attention=attention).blocks[0].attn)
    gated, softmax = mixers
    assert (
        not gated.gate.weight.any() and gated.gate.bias.item() == -3 and torch.equal(gated.proj.weight, torch.eye(64))
    )
    assert torch.equal(gated.qkv.weight, softmax.qkv.weight) and not gated.table.weight[1].any()


@pytest.mark.slow
def test_onnx_holds_a_model_s_internal_guidance_and_each_of_its_buckets():
    shape = {
        "in_channels": 3,
        "early_head": 1,
        "buckets": [(8, 8), (4, 12)],
        "model_options": {"stem": [4], "depth": 1},
    }
    model = nano("SiT-Nano/2", attention="softmax", **shape).eval()
    Pipeline.from_model(model).save_pretrained("ours.safetensors")
    cli("export", "ours.safetensors", "--layout", "onnx", "--out", "onnx", "--internal-guidance", 1.5)
    _, t, y = example_inputs(model)
    for name, sides in {"model": (8, 8), "model-4x12": (4, 12)}.items():
        x = torch.randn(3, 3, *sides)
        final, _, early = model(x, t, y, early=True)
        (found,) = InferenceSession(f"onnx/{name}.onnx").run(None, {"x": x.numpy(), "t": t.numpy(), "y": y.numpy()})
        assert relative_error(torch.from_numpy(found), early + 1.5 * (final - early)) < 1e-4


def test_a_training_file_may_hold_plain_values_of_many_kinds():
    model = nano(attention="softmax")
    extras = [np.random.RandomState(0), np.random.default_rng(0), datetime.time(1, 2), torch.__version__, range(3)]
    extras += [
        defaultdict(list, loss=[1.0]),
        deque([1, 2], 5),
        Decimal("0.1"),
        uuid.uuid4(),
        time.gmtime(),
        np.float32,
        b"",
    ]
    torch.save({"ema": model.state_dict(), "extras": extras}, "theirs.pt")
    assert torch.equal(vca_gen.load_model("theirs.pt").final_layer.linear.weight, model.final_layer.linear.weight)


def test_a_plugin_s_backbone_is_not_reported_as_a_transformer(data, capsys):
    plugin = ["--plugin", ROOT / "docs" / "examples" / "unet_backbone.py"]
    train(data, "run", *plugin, "--backbone", "unet", "--max-steps", 1)
    for scored in (False, True):
        if scored:
            cli(
                "evaluate",
                "--ckpt",
                "run",
                *plugin,
                "--features",
                "pixels",
                "--num-fid-samples",
                4,
                "--num-sampling-steps",
                1,
            )
        capsys.readouterr()
        cli("report", "run")
        said = capsys.readouterr().out
        assert "SiT with the backbone unet" in said and "Nano" not in said and "| vca" not in said


def test_an_unusual_count_of_heads_at_a_usual_width_comes_back():
    model = nano(attention="softmax", model_options={"width": 384, "heads": 12, "depth": 1})
    save_file(model.state_dict(), "bare.safetensors")
    assert vca_gen.load_model("bare.safetensors", family="DiT").config.num_heads == 12
