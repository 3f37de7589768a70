"""Runs every script in benchmarks/ at a tiny size, and reads its output. No test judges a speed or a quality.

Fashion-MNIST, scikit-image's photographs and the hub's networks are replaced by small seeded ones.
"""

import ast
import math
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, write_images
from PIL import Image
from scenes import scenes, write_set

from vca_gen.data import small_sets
from vca_gen.models.config import SIZES
from vca_gen.training.recipes import loss_plan

pytestmark = pytest.mark.slow

BENCHMARKS = ROOT / "benchmarks"
AUTO = "out --samples 4 --pictures 20 --judge-steps 2"
RECIPES = "{shared} --seeds 0 --share-of-steps 0.001 --batch 2 --samples 4 --images 1 1 --judge-epochs 2 --rounds 1 "
RECIPES += "--sampling-steps 2 --vae {vae}"
TINY = {
    "auto/default_sampler.py": f"{AUTO} --steps 2 --papers-steps 2",
    "auto/from_a_source.py": f"{AUTO} --seeds 0 --workers 0 --share-of-steps 0.0005 --batch 2 "
    "--sampling-steps 2 --weighed SiT-Nano/2",
    "auto/measure.py": f"{AUTO} --seeds 0 --workers 0 --sets photographs --minutes 60 --max-steps 1 "
    "--score-samples 4 --sampling-steps 2",
    "draw_manual.py": "data out --share-of-steps 0.0005 --batch 2 --sampling-steps 2",
    "kernel_resources.py": "--capabilities 90 --head-sizes 16 --tiles joined --sides 8",
    "measure_containers.py": "10 --one-process",
    "measure_default_path.py": "--model DiT-Nano/2 --batch 1 --rounds 1 --seconds 1e-9 --matrix-side 8 --no-compile "
    "--flow-map-batch 2 --flow-map-rounds 1",
    "measure_drawing.py": "--size Nano --side 32 --pictures 1 --vae {vae}",
    "measure_host.py": "--rows 8 --jpegs 2 --batches 4 2 --steps 2 --warm-up 1 --decoders 0 --teacher {teacher}",
    "measure_large.py": "--model SiT-Nano/2 --tokens 16 64 --most-tokens 256 --no-compile --side 64 --vae {vae}",
    "measure_loop.py": "--model DiT-Nano/2 --batches 2 --window 1 --seconds 1e-9 --rounds 1 --rows 8 --one-process",
    "measure_vae.py": "{vae} --side 32",
    "photographs/race.py": "out cifar --kinds fashion --counts 10 --max-steps 1 --workers 0 --judge {teacher} "
    "--judge-side 16 --judge-samples 2 --contenders planned unet-muon",
    "photographs/augmentation.py": "out cifar --count 9 --samples 4 --max-steps 1",
    "photographs/step_rate.py": "run",
    "photographs/unequal_classes.py": "out cifar --sizes 3 3 3 2 2 --max-steps 1 --classifier-steps 2",
    "photographs/scorer_costs.py": "out cifar --kinds fashion --counts 20 --max-steps 1",
    "photographs/scorer_truth.py": "out cifar --kinds cifar --counts 20 --steps 1 2 --judge {teacher} --judge-side 16 "
    "--judge-samples 8 --features filters --samples 8 --trials 1",
    "recipes/early_head.py": RECIPES + " --depth 5",
    "recipes/few_steps.py": RECIPES,
    "recipes/measure.py": RECIPES + " --depth 3 --teacher {teacher} --no-compile --rates 1 --heun-steps 2 "
    "--solver-calls 2",
}
NUMBER = r"[-+]?(?:\d[\d,]*\.?\d*(?:e[-+]\d+)?|nan|inf)"


def garments(split, _source=None):
    """Two noisy boxes of each class, some tall and some wide."""
    random, labels = np.random.default_rng(split == "test"), np.arange(20) % 10
    images = np.zeros((20, 28, 28), np.uint8)
    for image, label in zip(images, labels, strict=True):
        height, width = [(14, 28), (20, 28), (28, 28), (28, 20), (28, 14)][label % 5]
        image[:height, :width] = random.integers(64, 256, (height, width))
    return images, labels


class Photographs:
    def __getattr__(self, name):
        return lambda: np.random.default_rng(len(name)).integers(0, 256, (48, 48, 3), np.uint8)


@pytest.fixture(scope="module")
def places(teacher, tmp_path_factory):
    """The VAE has the stride and the channels of Stable Diffusion's. The recipes' scripts share their folder."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(**blocks, block_out_channels=[2] * 4, norm_num_groups=1, mid_block_add_attention=False)
    vae.save_pretrained(folder := tmp_path_factory.mktemp("vae"))
    return {"vae": folder, "teacher": teacher, "shared": tmp_path_factory.mktemp("recipes")}


@pytest.fixture
def run(places, monkeypatch, capsys):
    """Runs a script as `python SCRIPT` would, but in this process, and gives what it printed."""
    monkeypatch.setattr(small_sets, "fashion_mnist", garments)
    # Trying each model without weights would be a third of these runs' time.
    monkeypatch.setattr(loss_plan, "require_runnable", lambda *_, **__: None)
    monkeypatch.setitem(SIZES, "Nano", (3, 48, 1))
    monkeypatch.setitem(sys.modules, "skimage", SimpleNamespace(data=Photographs()))
    monkeypatch.setitem(sys.modules, "skimage.data", Photographs())

    def run_script(name, *more):
        script = BENCHMARKS / name
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [name, *(word.format(**places) for word in TINY[name].split()), *more])
        capsys.readouterr()
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    yield run_script
    for path in BENCHMARKS.glob("*/*.py"):  # They hold the stand-ins, under names as common as `sets`.
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


def figures(pattern, text):
    """The numbers that stand for each # of the pattern, wherever the text has it."""
    matches = re.finditer(pattern.replace("#", f"({NUMBER})"), text)
    return [float(each.replace(",", "")) for match in matches for each in match.groups()]


def tables(text):
    """Each Markdown table's rows, as lists of cells."""
    found = []
    for line in re.findall(r"^\|(.*)\|$", text, re.M):
        cells = [cell.strip() for cell in line.split("|")]
        if set(line) <= set("-| "):
            if found:
                found[-1].pop()  # That was this table's header.
            found.append([])
        elif found:
            found[-1].append(cells)
    return found


def column(rows, place):
    return [float(row[place].removesuffix("%")) for row in rows]


def assert_positive(values, count):
    assert len(values) == count
    assert all(0 < value < math.inf for value in values), values


def with_its_imports(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        node.value.removesuffix(".py") for node in nodes if isinstance(node, ast.Constant) and node.value == "unet.py"
    ]
    neighbours = [path for name in names if (path := script.with_name(f"{name}.py")).is_file()]
    return {script}.union(*map(with_its_imports, neighbours))


def test_every_script_is_run_here_or_imported_by_one_that_is():
    with open(__file__) as file:
        assert set(re.findall(r'\brun\("([\w/]+\.py)"', file.read())) == set(TINY)
    assert set().union(*(with_its_imports(BENCHMARKS / name) for name in TINY)) == set(BENCHMARKS.rglob("*.py"))


def test_the_page_names_each_script_that_measures_and_no_other():
    named = re.findall(r"benchmarks/([\w/]+\.py)", (ROOT / "docs" / "measurements.md").read_text())
    assert set(named) == set(TINY) - {"draw_manual.py"}


def test_the_default_path(run):
    output = run("measure_default_path.py")
    assert_positive(figures("# times the speed of (?:original|softmax|diffusers)", output), 3)
    assert_positive(figures("# of the rate of one large matrix product", output), 1)
    assert_positive(figures("takes # plain ones, and # with guidance", output), 2)


def test_the_loop(run):
    assert_positive(figures("batch 2: # of the bare step's rate, from # to #", run("measure_loop.py")), 3)


def test_the_hosts_work(run):
    [rows] = tables(run("measure_host.py"))
    names = ["Latents, batch 4", "Latents, batch 2", "fast, stored crops", "fast, JPEGs, 0 process(es)"]
    assert [row[0] for row in rows] == names
    assert all(math.isfinite(value) for place in range(1, 10) for value in column(rows, place))
    assert_positive(column(rows, 8), 4)


def test_drawing(run):
    assert_positive(figures(": # s, # times diffusers' speed", run("measure_drawing.py")), 12)


def test_the_vaes_formats(run):
    output = run("measure_vae.py")
    assert_positive(figures("# encoding, # decoding, # at 3 times", output), 3)
    bf16, fp16, tf32 = figures("(?:bf16|fp16|tf32): latents #", output)
    assert 0 < fp16 < bf16 < 1 and 0 < tf32 < bf16


def test_steps_on_many_tokens(run):
    output = run("measure_large.py", "steps")
    [rows] = tables(output)
    assert column(rows, 0) == [16, 64]
    assert_positive(column(rows, 1), 2)
    assert figures("# times the memory", output)[0] > 1


def test_a_large_picture(run):
    output = run("measure_large.py", "picture")
    assert_positive(figures("Peak memory: # GB", output) + figures("the mean error is #", output), 2)
    with Image.open("large.png") as picture:
        assert picture.size == (64, 64)


def test_the_kernels_resources(run):
    pytest.importorskip("triton")
    [[(target, _, _, stack, shared)]] = tables(run("kernel_resources.py"))
    assert target == "sm_90" and int(stack) >= 0 and int(shared) > 0


def test_the_containers(run):
    assert_positive(figures("# times the folder's rate, # GB", run("measure_containers.py")), 14)


def test_the_manuals_pictures(run, tmp_path):
    small_sets.write_fashion_mnist(tmp_path / "data")
    run("draw_manual.py")
    for name in ("growing", "buckets", "super-resolution"):
        with Image.open(f"out/{name}.png") as picture:
            assert picture.width > picture.height > 3 * 28 and np.asarray(picture).std() > 0


def test_the_default_sampler(run):
    output = run("auto/default_sampler.py", "DiT")
    assert_positive(figures("DiT, (?:the default|ddpm): a distance of #", output), 2)


def test_the_automatic_plan(run, tmp_path, monkeypatch):
    monkeypatch.setattr("vca_gen.training.callbacks.verdict._GRID_PICTURES", 2)
    [rows] = tables(run("auto/measure.py"))
    assert [row[0] for row in rows] == ["photographs"]
    assert_positive([column(rows, place)[0] for place in (1, 2, 4, 5)], 4)
    assert 0 <= column(rows, 6)[0] <= 1
    assert [path.parent.name for path in tmp_path.glob("out/photographs/*/verdict.txt")] == ["auto-0"]


def test_starting_from_a_trained_model(run):
    output = run("auto/from_a_source.py")
    [rows] = tables(output)
    assert [row[0] for row in rows] == ["converted", "without-data"]
    assert_positive([value for place in (1, 2, 3) for value in column(rows, place)], 6)
    assert_positive(figures(r"(?:grown|tuned): \[\[#, #\]", output), 4)
    assert_positive(figures("guided by (?:itself|the source): #", output), 2)
    assert 0 < figures("over that with all: #", output)[0] < 0.5


def test_the_race_of_the_recipes(run, places):
    rates, race, solvers = tables(run("recipes/measure.py"))
    assert_positive(column(rates, 2), 3)
    assert [row[0] for row in race][:3] == ["papers", "adamw", "fast"]
    assert_positive([value for place in (1, 2, 3) for value in column(race, place)], 30)
    assert [row[0] for row in solvers] == ["heun", "dpmpp", "unipc", "euler"]
    assert_positive(column(solvers, 2), 4)
    assert (places["shared"] / "race.png").is_file()


def test_few_steps(run):
    costs, distances = tables(run("recipes/few_steps.py"))
    assert_positive(column(costs, 1), 4)
    assert_positive(column(distances, 1) + column(distances, 2), 22)


def test_the_early_head_inside_fast(run):
    [rows] = tables(run("recipes/early_head.py"))
    assert_positive(column(rows, 1) + column(rows, 2), 8)


def test_the_scorer_s_truth(run):
    for split, seed in (("train", 0), ("test", 10)):
        write_set(f"cifar/{split}", {name: scenes(10, seed + label, side=8) for label, name in enumerate("ab")})
    [rows] = tables(run("photographs/scorer_truth.py"))
    assert [row[0] for row in rows] == ["cifar, 20", "all"] and rows[0][2:4] == ["0 of 9", "0 of 1"]


def test_the_scorer_s_costs(run, monkeypatch):
    monkeypatch.setattr("vca_gen.training.callbacks.verdict._GRID_PICTURES", 2)
    monkeypatch.setattr("vca_gen.training.auto.rules._USUAL_SAMPLES", 4)
    output = run("photographs/scorer_costs.py")
    assert_positive(figures("take # times the time and # times the memory", output), 2)
    assert 0 < figures("scoring took #%", output)[0] < 100


def test_the_race_on_photographs(run):
    [rows] = tables(run("photographs/race.py"))
    assert [row[1:4] for row in rows] == [["planned", "0", "1"], ["unet-muon", "0", "1"]]
    assert all(math.isfinite(float(row[4].split()[0])) for row in rows)
    Path("out/fashion-10/planned-10-0").rename("run")
    assert_positive(figures("does # GFLOP/s, which is #%", run("photographs/step_rate.py")), 2)


def test_the_classifier_is_trained_on_each_way_of_topping_up(run):
    for seed, split in enumerate(("train", "test")):
        write_images(
            Path("cifar", split), dict.fromkeys(["bicycle", "cloud", "lion", "maple_tree", "sunflower"], 3), 32, seed
        )
    [rows] = tables(run("photographs/unequal_classes.py"))
    assert [row[1] for row in rows] == ["0", "2", "2", "2", "2"]
    assert all(0 <= float(each) <= 100 for row in rows for each in row[2].split())


def test_what_augmentation_shows_and_gains(run):
    write_images(Path("cifar/train"), dict.fromkeys(["apple", "sunflower", "castle"], 3), 8)
    [rows] = tables(run("photographs/augmentation.py"))
    assert [row[0] for row in rows] == ["none", "shift zoom"] and all(0 <= float(row[1]) <= 1 for row in rows)
