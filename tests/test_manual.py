"""Runs the README's and the manual's commands and examples as they are written, at a tiny size.

The named sizes are made narrow, the downloads are replaced by small seeded networks, and each job is cut short.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, cli, randomised, train, write_images
from PIL import Image

import vca_gen
from vca_gen.commands.parsing import layers_of, read_flags
from vca_gen.commands.verbs import VERBS
from vca_gen.evaluation.metrics.features import FEATURES
from vca_gen.evaluation.reference import NAMED
from vca_gen.models.config import SIZES
from vca_gen.runtime.settings.base import flag
from vca_gen.runtime.storage.download import RemoteFile
from vca_gen.training.step import TrainStep

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
SCRIPTS = {"train.py": "train", "sample.py": "sample", "evaluate_fid.py": "evaluate"}
# Each keeps the depth that the manual's block numbers need.
NARROW = {"S": (12, 16, 1), "B": (4, 16, 1), "XL": (10, 16, 2)}
PLAIN = "--no-compile --backend reference"
TRAINING = f"--max-steps 2 --global-batch-size 2 --sample-every 0 --num-workers 0 {PLAIN}"
SCORING = "--num-fid-samples 6 --num-sampling-steps 2"
SHORTER = {
    "train": TRAINING,
    "compare": f"{TRAINING} {SCORING} --image-size 32 --seeds 0",
    "evaluate": SCORING,
    "sample": "--num-sampling-steps 2",
    "inspect": "--num-sampling-steps 2",
    "doctor": PLAIN,
}
# These install, test or fetch something. `make demo` is tested with the wheel.
PASSED_OVER = ("make", "pip", "sudo", "curl", "python3")


def blocks_of(page):
    return re.findall(r"```(sh|python|yaml)\n(.*?)```", PAGES[page].read_text(), re.S)


def commands_in(script):
    """The words of each command of vca-gen's that the shell would run for this script."""
    shims = [f"{name}() {{ :; }}" for name in PASSED_OVER]
    shims += [
        f"{name}() {{ printf '%s\\0' \"$@\"; echo; }}" for name in ("python", "vca-gen", "torchrun", "accelerate")
    ]
    shims.append('sbatch() { shift; vca-gen train "$@"; }')
    output = subprocess.run(
        ["bash", "-ec", "\n".join([*shims, script])], capture_output=True, text=True, check=True
    ).stdout
    for line in output.splitlines():
        words = [SCRIPTS.get(word, word) for word in line.split("\0")[:-1]]
        if words[0].startswith("benchmarks/"):
            assert (ROOT / words[0]).is_file()
            continue
        words = words[next(place for place, word in enumerate(words) if word in VERBS) :]
        if words[-1] == "...":
            words[-1:] = ["--model", "SiT-Nano/4", "--data-path", "photos"]
        yield words


def tiny_vae():
    """It has the stride and the channels of Stable Diffusion's."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(**blocks, block_out_channels=[1] * 4, norm_num_groups=1, mid_block_add_attention=False).eval()


def small_fashion_mnist(folder, _source):
    for seed, split in enumerate(("train", "test")):
        write_images(folder / split, {"Sneaker": 4, "Bag": 4}, size=28, seed=seed)


@pytest.fixture(scope="module")
def stand_ins(teacher):
    from transformers import Dinov2Model

    vae, dinov2 = tiny_vae(), Dinov2Model.from_pretrained(teacher)
    call = vca_gen.Pipeline.__call__

    def in_two_steps(*arguments, **named):
        return call(*arguments, **named if "num_sampling_steps" in named else {"num_steps": 2} | named)

    with ExitStack() as stack:
        for patch in (
            mock.patch.dict(SIZES, NARROW),
            mock.patch.dict("vca_gen.weights.importers.original.USUAL_HEADS", {16: 1}),
            mock.patch.dict(NAMED, clear=True),
            mock.patch.dict(FEATURES, inception=FEATURES["pixels"]),
            mock.patch.object(RemoteFile, "fetch"),
            mock.patch.object(vca_gen.Pipeline, "__call__", in_two_steps),
            mock.patch("vca_gen.models.autoencoders.diffusers_vae._load_network", return_value=vae),
            mock.patch("transformers.AutoModel.from_pretrained", return_value=dinov2),
            mock.patch("vca_gen.weights.released._from_hub", return_value=Path("SiT-S-2-256.pt")),
            mock.patch("vca_gen.commands.export.upload"),
            mock.patch("vca_gen.commands.verbs.write_fashion_mnist", small_fashion_mnist),
        ):
            stack.enter_context(patch)
        yield


def write_imagenet(folder):
    """Four images, whose label file makes them ImageNet's 1,000 classes."""
    write_images(folder.parent, {folder.name: 4}, size=256)
    rows = [f"{index:03d}.png,{label}" for index, label in enumerate((0, 88, 207, 999))]
    (folder / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))


def write_other_tools_files():
    torch.manual_seed(0)
    original = randomised(vca_gen.create_model("DiT-S/2", attention="softmax"))
    torch.save(dict(original.state_dict()), "DiT-XL-2-256x256.pt")
    released = randomised(vca_gen.create_model("SiT-S/2", attention="softmax", input_size=4))
    torch.save(dict(released.state_dict()), "SiT-S-2-256.pt")
    options = {"norm": "rms", "mlp": "swiglu", "learn_sigma": False}
    lightning = vca_gen.create_model("SiT-S/1", attention="softmax", input_size=4, model_options=options)
    torch.save({"ema": dict(lightning.state_dict()), "config": {"latent_norm": True}}, "lightningdit.pt")
    torch.save({"mean": torch.zeros(4), "std": torch.ones(4)}, "latents_stats.pt")


@pytest.fixture(scope="module")
def readers_folder(stand_ins, tmp_path_factory):
    """The files that the pages assume their reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    with chdir(folder), mock.patch.dict(os.environ, VCA_GEN_CACHE=str(folder / "downloads")):
        for name in ("photos", "small-copies", "birds", "my/train", "my/val", "imagenet256"):
            write_images(
                Path(name),
                dict.fromkeys(["cat", "dog"], 10 if name in ("photos", "small-copies") else 2),
                size=256 if name == "birds" else 8,
            )
        write_imagenet(Path("imagenet/train"))
        shutil.make_archive("ILSVRC2012_img_train", "tar", "imagenet/train")
        write_images(Path(), {"faces": 2})
        Path("faces.csv").write_text("file,age,smiling\n000.png,20,yes\n001.png,40,no\n")
        for name in ("photo.jpg", "small.png", "mask.png"):
            Image.new("RGB", (16, 16), "white").save(name)
        for name in ("my-samples.npz", "admnet_guided_upsampled_imagenet256.npz"):
            np.savez(name, np.random.default_rng(0).integers(0, 255, (4, 8, 8, 3), np.uint8))
        write_other_tools_files()
        cli("encode", "imagenet/train", "--no-exif-rotate", "--out", "caches/imagenet256")
        for name in ("dit-s", "sit-s", "sit-b"):
            data = ["--data-path", "caches/imagenet256", "--run-dir", f"results/{name}", "--posthoc-ema"]
            cli("train", "--model", f"{name}/2", *data, *TRAINING.split())
        for name in ("softmax", "vca"):
            train("photos", Path("runs", name), "--max-steps", 1, "--attention", name)
        Path("docs").symlink_to(ROOT / "docs")
    return folder


def run_command(words):
    verb = words[0]
    if "--data-path" in words or verb == "encode":  # The page makes this itself, in place of the reader's own.
        for name in {"--run-dir", "--out"} & set(words):
            shutil.rmtree(words[words.index(name) + 1], ignore_errors=True)
    shorter = "--num-fid-samples 4" if "--samples" in words else SHORTER.get(verb, "")
    if verb == "train" and (not {"--model", "--config"} & set(words) or {"to-vca", "fine-tune"} & set(words)):
        shorter += " --score-samples 4 --preview-steps 2" + " --fit-steps 1" * ("to-vca" in words)
    cli(*words, *shorter.split())


def run_python(source, names):
    if named := re.match(r"# (\w+\.py)\n", source):
        Path(named[1]).write_text(source)
        return
    source = source.replace("vca_gen.train(", "vca_gen.train(global_batch_size=2, sample_every=0, ")
    source = source.replace("vca_gen.evaluate(", "vca_gen.evaluate(num_sampling_steps=2, ")
    exec(re.sub(r"\b(max_steps|num_steps|num_fid_samples)=\d+", r"\1=2", source), names)


@pytest.mark.slow
@pytest.mark.plots
@pytest.mark.parametrize("page", [page for page in PAGES if page not in ("measurements", "code")])
def test_every_command_and_example_of_a_page_runs(page, readers_folder, tmp_path):
    shutil.copytree(readers_folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    names = {"vca_gen": vca_gen, "torch": torch, "pipeline": vca_gen.Pipeline.from_pretrained("results/sit-s")}
    assert blocks_of(page)
    for language, source in blocks_of(page):
        if language == "python":
            run_python(source, names)
        elif language == "yaml":
            Path("example.yaml").write_text(source)
            cli("train", "--config", "example.yaml", "--data-path", "photos", "--dry-run")
        else:
            for words in commands_in(source):
                run_command(words)


def test_the_commands_behind_the_measurements_are_valid():
    commands = [words for _, source in blocks_of("measurements") for words in commands_in(source)]
    assert len(commands) > 5
    for name, *arguments in commands:
        verb = VERBS[name]
        assert verb.settings.resolve(layers_of(read_flags(name, verb.settings, arguments), verb.settings))


def test_every_flag_in_the_text_exists():
    ours = {name for verb in VERBS.values() for name in verb.settings.model_fields}
    known = {flag(prefix + name) for name in {*ours, "config", "help"} for prefix in ("", "no_")}
    of_other_tools = {"--mixed", "--nproc-per-node", "--reverse", "--likelihood"}
    for path in (*PAGES.values(), ROOT / "CHANGELOG.md"):
        text = re.sub(r"```.*?```", "", path.read_text(), flags=re.S)
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text)) <= known | of_other_tools, path.name


def test_every_link_leads_somewhere():
    for path in (*PAGES.values(), ROOT / "CHANGELOG.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / name if name else path
            assert target.is_file(), f"{path.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{path.name} links to {name}#{anchor}"


def test_the_contributors_page_names_files_that_exist():
    for name in re.findall(r"`(\w+/[\w/]+\.py)`", PAGES["code"].read_text()):
        assert (ROOT / name).is_file() or (ROOT / "vca_gen" / name).is_file(), name


def test_the_contributors_page_lists_the_files_of_a_training_step(data, monkeypatch):
    package, seen, call = ROOT / "vca_gen", set(), TrainStep.__call__

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(package)):
            seen.add(Path(frame.f_code.co_filename).relative_to(package).as_posix())

    def profiled_from_step_2_to_3(trainer, step, batch):
        sys.setprofile(note if step == 2 else None)
        call(trainer, step, batch)

    monkeypatch.setattr(TrainStep, "__call__", profiled_from_step_2_to_3)
    train(data, "run", "--max-steps", 4, "--num-workers", 0)
    table = PAGES["code"].read_text().partition("| One training step |")[2].partition("\n\n")[0]
    assert seen == set(re.findall(r"`([\w/]+\.py)`", table))
