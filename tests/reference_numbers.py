"""Computes every number by which we are held to the original DiT and SiT, for any tiny model and inputs.

The originals' own numbers are kept outside the project, in ../shared/reference. So that every clone has a parity test,
tests/reference_numbers.safetensors holds what this code gives for seeded weights and inputs of our own. Running this
file writes it, and only where this same code agrees with the originals' numbers.
"""

import json
from pathlib import Path

import numpy as np
import torch
from helpers import relative_error
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import vca_gen
from vca_gen.diffusion.ddpm import DiffusionObjective, respace
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.diffusion.guidance import guided
from vca_gen.diffusion.sampling import SamplerConfig, integrate

ORIGINALS = Path(__file__).parents[2] / "shared" / "reference"
OURS = Path(__file__).with_suffix(".safetensors")
SIT_SAMPLERS = {"ode_euler": "euler", "ode_heun": "heun", "sde_euler": "sde", "sde_heun": "sde_heun"}
SAMPLINGS = {"dit.ddpm_10": ("ddpm", 1), "dit.ddim_10": ("ddim", 1), "dit.ddpm_10_cfg1.5_3ch": ("ddpm", 1.5)}
SAMPLINGS |= {f"sit.{key}_10.{path}": (name, 1) for key, name in SIT_SAMPLERS.items() for path in ("linear", "gvp")}
FLOW_LOSSES = [
    (prediction, weight) for prediction in ("noise", "score") for weight in ("none", "velocity", "likelihood")
]
OUR_VCA_CASES = {
    "default": {"grid": (4, 4), "pool": (2, 2)},
    "ragged_with_prefix": {"grid": (3, 5), "pool": (2, 3), "prefix": 1, "depth": 3},
    "no_local": {"grid": (4, 4), "pool": (2, 2), "local": False},
    "separate_half_scale": {"grid": (4, 4), "pool": (2, 2), "joint": False, "half_scale": True},
    "pool_above_grid": {"grid": (2, 2), "pool": (3, 3)},
}


@torch.no_grad()
def numbers_of(models, given):
    """`models` holds a DiT and a SiT of five classes, and `given` their inputs, under the originals' keys."""
    found, labels = {f"dit.timesteps_{count}": torch.tensor(respace(count)) for count in (10, 250)}, given["labels"]
    for family, model in models.items():
        found[f"{family.lower()}.forward"] = model(given["data"], given[f"{family.lower()}.t"], labels)
    objective, example = DiffusionObjective(), (given["data"], given["noise"], given["dit.t"])
    output = models["DiT"](objective.noised(*example), given["dit.t"], labels)
    found["dit.loss.mse"], found["dit.loss.vb"] = objective.terms(output, *example)
    example = given["data"], given["noise"], given["sit.t"]
    for path in ("linear", "gvp", "vp"):
        for prediction, weight in [("velocity", "none"), *FLOW_LOSSES]:
            objective = FlowObjective(FlowConfig(path_type=path, prediction=prediction, loss_weight=weight))
            output = models["SiT"](objective.noised(*example), given["sit.t"], labels)
            found[f"sit.loss.{path}.{prediction}.{weight}"] = objective.loss(output, *example)
    for name, (sampler, scale) in SAMPLINGS.items():
        family, flow = (
            "DiT" if name.startswith("dit") else "SiT",
            FlowConfig(path_type="gvp" if "gvp" in name else "linear"),
        )
        config = SamplerConfig(sampler=sampler, num_sampling_steps=10, cfg_channels="3")
        field = guided(models[family], family, given["sample_labels"], 5, scale, config)
        found[name] = integrate(field, given["noise"], iter(given["step_noise"]).__next__, flow, config)
    return found


def _vca_layer(options):
    own = {name: value for name, value in options.items() if name not in ("grid", "prefix", "heads")}
    return vca_gen.VisualContrastAttention(32, options.get("heads", 2), **own).requires_grad_(False)


def ours_and_the_originals():
    """Our numbers for the originals' weights and inputs, and their own."""
    theirs, cases = (load_file(ORIGINALS / f"{name}.safetensors") for name in ("tiny_outputs", "vca_cases"))
    weights = ORIGINALS / "tiny_weights.safetensors"
    ours = numbers_of({name: vca_gen.load_model(weights, family=name, num_heads=2) for name in ("DiT", "SiT")}, theirs)
    inputs = ("data", "noise", "labels", "sample_labels", "step_noise", "dit.t", "sit.t")
    theirs = {name: tensor for name, tensor in theirs.items() if name not in inputs}
    with safe_open(ORIGINALS / "vca_cases.safetensors", "pt") as file:
        all_options = {case: json.loads(file.metadata()[case]) for case in OUR_VCA_CASES}
    for case, options in all_options.items():
        tensors = {name.partition("/")[2]: each.float() for name, each in cases.items() if name.startswith(f"{case}/")}
        tokens, theirs[f"vca.{case}"], layer = tensors.pop("input"), tensors.pop("output"), _vca_layer(options)
        layer.load_state_dict(tensors)
        ours[f"vca.{case}"] = layer(tokens, grid=options["grid"])
    return ours, theirs


def ours_on_seeded_inputs():
    random = np.random.RandomState(0)  # numpy promises never to change this generator's stream.

    def normal(*shape):
        return torch.from_numpy(random.standard_normal(shape)).float()

    def seeded(module):
        for _, parameter in sorted(module.named_parameters()):
            if parameter.requires_grad or not hasattr(module, "pos_embed"):
                parameter.data = 0.1 * normal(*parameter.shape)
        return module

    shape = {"input_size": 4, "num_classes": 5, "model_options": {"depth": 2, "width": 32}}
    models = {name: seeded(vca_gen.create_model(f"{name}-Nano/2", "softmax", **shape)) for name in ("DiT", "SiT")}
    given = {"data": normal(3, 4, 4, 4), "noise": normal(3, 4, 4, 4), "step_noise": normal(10, 3, 4, 4, 4)}
    given |= {"labels": torch.tensor([0, 4, 5]), "sample_labels": torch.tensor([1, 2, 3])}
    found = numbers_of(models, given | {"dit.t": torch.tensor([0, 300, 999]), "sit.t": torch.tensor([0.1, 0.5, 0.9])})
    for case, options in OUR_VCA_CASES.items():
        tokens = normal(1, np.prod(options["grid"]) + options.get("prefix", 0), 32)
        found[f"vca.{case}"] = seeded(_vca_layer(options))(tokens, grid=options["grid"])
    return found


def disagreements(found, expected):
    """The relative error of each number that is off. The bound at step 0 cancels in fp32, and so gets 5%."""
    errors = {name: relative_error(found[name], expected[name]) for name in expected if name != "dit.loss.vb"}
    bounds = found["dit.loss.vb"], expected["dit.loss.vb"]
    errors["dit.loss.vb"] = relative_error(*(each[1:] for each in bounds))
    at_step_zero = relative_error(*(each[:1] for each in bounds))
    wrong = {name: error for name, error in errors.items() if not error < (1e-9 if "timesteps" in name else 1e-4)}
    return wrong | ({} if at_step_zero < 0.05 else {"dit.loss.vb at step 0": at_step_zero})


if __name__ == "__main__":
    if wrong := disagreements(*ours_and_the_originals()):
        raise SystemExit(f"This code disagrees with the originals, so nothing was written: {wrong}")
    save_file({name: tensor.contiguous() for name, tensor in ours_on_seeded_inputs().items()}, OURS)
