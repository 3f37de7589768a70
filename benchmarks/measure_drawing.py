"""Times eight guided pictures at 256 px from an S/2 with the real VAE, against diffusers and the papers' samplers.

Run it as `python benchmarks/measure_drawing.py`. The models, and the tiny decoder, have random weights. The papers'
samplers would take many minutes, so their network's time is extended from ten calls.
"""

import tempfile
import time

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, DiTPipeline, DiTTransformer2DModel, DPMSolverMultistepScheduler

from vca_gen import Pipeline, create_model
from vca_gen.diffusion.flow_map import BARE_FLOW_MAP
from vca_gen.runtime.devices import default_device, device_name
from vca_gen.weights.importers.original import foreign_card

LABELS = list(range(8))


def seconds(work, *arguments, **named):
    began = time.perf_counter()
    work(*arguments, **named)
    return time.perf_counter() - began


@torch.no_grad()
def ours(name, vae, **options):
    model = create_model(name, **options)
    for parameter in model.parameters():
        parameter += 0.002 * torch.randn_like(parameter)  # Zeros run faster.
    if model.config.flow_map:
        model.card = foreign_card(model.config).replace(**BARE_FLOW_MAP)
    pipeline = Pipeline.from_model(model, vae)
    pipeline([0], num_steps=2)  # It loads the decoder.
    return pipeline


def theirs():
    network = DiTTransformer2DModel(6, 64, out_channels=8, num_layers=12)
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-ema")
    pipeline = DiTPipeline(network.eval(), vae, DPMSolverMultistepScheduler()).to(default_device())
    pipeline([0], num_inference_steps=2)
    return pipeline


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tiny:
        AutoencoderTiny().save_pretrained(tiny)
        dit, sit = ours("DiT-S/2", "ema"), ours("SiT-S/2", "ema")
        quick, flow_map = ours("DiT-S/2", tiny), ours("SiT-S/2", tiny, flow_map=True)
    times = {
        "our default": seconds(dit, LABELS),
        "diffusers in 25 steps": seconds(theirs(), LABELS, num_inference_steps=25),
        "our default with the tiny decoder": seconds(quick, LABELS),
        "a flow map in two calls with the tiny decoder": seconds(flow_map, LABELS),
    }
    for title, pipeline, sampler, steps in (
        ("DiT's 250 DDPM steps", dit, "ddpm", 10),
        ("SiT's 250 Heun steps", sit, "heun", 5),
    ):
        ten_calls = seconds(pipeline, LABELS, sampler=sampler, num_steps=steps, output_type="latent")
        times[title] = times["our default"] + ten_calls * (250 / steps - 25 / 10)
    print(device_name(default_device()))
    for title, taken in times.items():
        print(f"{title}: {taken:.1f} s, {times['diffusers in 25 steps'] / taken:.2f} times diffusers' speed")
