"""Numbers from the original DiT and SiT, and VCA cases in float64. They are kept outside the project."""

import json
from pathlib import Path

import pytest
import torch
from helpers import relative_error
from safetensors import safe_open
from safetensors.torch import load_file

import vca_gen
from vca_gen.diffusion.ddpm import DiffusionObjective, respace
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.diffusion.sampling import SamplerConfig, guided, integrate

FOLDER = Path(__file__).parents[2] / "shared" / "reference"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the reference numbers are not beside this checkout")
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def theirs():
    return load_file(FOLDER / "tiny_outputs.safetensors")


def tiny(family):
    return vca_gen.load_model(FOLDER / "tiny_weights.safetensors", family=family, num_heads=2).requires_grad_(False)


@pytest.mark.parametrize(
    "case", ["default", "ragged_with_prefix", "no_local", "separate_half_scale", "pool_above_grid"]
)
def test_vca_cases(case):
    with safe_open(FOLDER / "vca_cases.safetensors", "pt") as file:
        options = json.loads(file.metadata()[case])
    tensors = load_file(FOLDER / "vca_cases.safetensors")
    tensors = {name.removeprefix(f"{case}/"): value.float() for name, value in tensors.items() if name.startswith(case)}
    tokens, expected, grid = tensors.pop("input"), tensors.pop("output"), options.pop("grid")
    options.pop("prefix", None)
    layer = vca_gen.VisualContrastAttention(32, options.pop("heads"), **options)
    layer.load_state_dict(tensors)
    assert relative_error(layer(tokens, grid=grid), expected) < TOLERANCE


@pytest.mark.parametrize("family", ["DiT", "SiT"])
def test_forward(theirs, family):
    output = tiny(family)(theirs["data"], theirs[f"{family.lower()}.t"], theirs["labels"])
    assert relative_error(output, theirs[f"{family.lower()}.forward"]) < TOLERANCE


def test_diffusion_loss(theirs):
    objective, example = DiffusionObjective(), (theirs["data"], theirs["noise"], theirs["dit.t"])
    mse, bound = objective.terms(tiny("DiT")(objective.noised(*example), theirs["dit.t"], theirs["labels"]), *example)
    assert relative_error(mse, theirs["dit.loss.mse"]) < TOLERANCE
    assert relative_error(bound[1:], theirs["dit.loss.vb"][1:]) < TOLERANCE
    assert relative_error(bound[:1], theirs["dit.loss.vb"][:1]) < 0.05


def test_flow_losses(theirs):
    model, example = tiny("SiT"), (theirs["data"], theirs["noise"], theirs["sit.t"])
    names = [name for name in theirs if name.startswith("sit.loss.")]
    assert len(names) == 15
    for name in names:
        path, prediction, weight = name.split(".")[2:]
        objective = FlowObjective(FlowConfig(path_type=path, prediction=prediction, loss_weight=weight))
        output = model(objective.noised(*example), theirs["sit.t"], theirs["labels"])
        assert relative_error(objective.loss(output, *example), theirs[name]) < TOLERANCE, name


@pytest.mark.parametrize("count", [10, 250])
def test_respacing(theirs, count):
    assert respace(count) == theirs[f"dit.timesteps_{count}"].tolist()


SIT_SAMPLERS = {"ode_euler": "euler", "ode_heun": "heun", "sde_euler": "sde", "sde_heun": "sde_heun"}


@pytest.mark.parametrize(
    ("name", "sampler", "scale", "path"),
    [
        ("dit.ddpm_10", "ddpm", 1, "linear"),
        ("dit.ddim_10", "ddim", 1, "linear"),
        ("dit.ddpm_10_cfg1.5_3ch", "ddpm", 1.5, "linear"),
    ]
    + [
        (f"sit.{key}_10.{path}", sampler, 1, path)
        for key, sampler in SIT_SAMPLERS.items()
        for path in ("linear", "gvp")
    ],
)
def test_samplers(theirs, name, sampler, scale, path):
    family = "DiT" if name.startswith("dit") else "SiT"
    config = SamplerConfig(sampler=sampler, num_sampling_steps=10, cfg_channels="3")
    field = guided(tiny(family), family, theirs["sample_labels"], 5, scale, config)
    with torch.no_grad():
        ours = integrate(
            field, theirs["noise"], iter(theirs["step_noise"]).__next__, FlowConfig(path_type=path), config
        )
    assert relative_error(ours, theirs[name]) < TOLERANCE
