"""Times eight guided pictures at 256 px from an S/2 with the real VAE, against diffusers and the papers' samplers.

Run it as `python benchmarks/measure_drawing.py`. The models, and the tiny decoder, have random weights. The papers'
samplers would take many minutes, so their network's time is extended from ten calls.
"""

import argparse
import tempfile
import time

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, DiTPipeline, DiTTransformer2DModel, DPMSolverMultistepScheduler

from vca_gen import Pipeline, create_model
from vca_gen.diffusion.flow_map import BARE_FLOW_MAP
from vca_gen.models.autoencoders.names import vae_source
from vca_gen.models.config import SIZES
from vca_gen.runtime.devices import default_device, device_name
from vca_gen.weights.importers.original import foreign_card


def seconds(work, *arguments, **named):
    began = time.perf_counter()
    work(*arguments, **named)
    return time.perf_counter() - began


@torch.no_grad()
def ours(flags, family, vae, **options):
    model = create_model(f"{family}-{flags.size}/2", input_size=flags.side // 8, **options)
    for parameter in model.parameters():
        parameter += 0.002 * torch.randn_like(parameter)  # Zeros run faster.
    if model.config.flow_map:
        model.card = foreign_card(model.config).replace(**BARE_FLOW_MAP)
    pipeline = Pipeline.from_model(model, vae)
    pipeline([0], num_steps=2)  # It loads the decoder.
    return pipeline


def theirs(flags):
    depth, width, heads = SIZES[flags.size]
    network = DiTTransformer2DModel(
        heads, width // heads, out_channels=8, num_layers=depth, sample_size=flags.side // 8
    )
    vae = AutoencoderKL.from_pretrained(vae_source(flags.vae))
    pipeline = DiTPipeline(network.eval(), vae, DPMSolverMultistepScheduler()).to(default_device())
    pipeline([0], num_inference_steps=2)
    return pipeline


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="S", help="The size of the models.")
    parser.add_argument("--side", type=int, default=256, help="The side of the pictures.")
    parser.add_argument("--pictures", type=int, default=8, help="Pictures in the batch.")
    parser.add_argument("--vae", default="ema", help="A VAE with the stride and the channels of Stable Diffusion's.")
    flags = parser.parse_args()
    labels = list(range(flags.pictures))
    with tempfile.TemporaryDirectory() as tiny:
        AutoencoderTiny().save_pretrained(tiny)
        dit, sit = ours(flags, "DiT", flags.vae), ours(flags, "SiT", flags.vae)
        quick, flow_map = ours(flags, "DiT", tiny), ours(flags, "SiT", tiny, flow_map=True)
    times = {
        "our default": seconds(dit, labels),
        "diffusers in 25 steps": seconds(theirs(flags), labels, num_inference_steps=25),
        "our default with the tiny decoder": seconds(quick, labels),
        "a flow map in two calls with the tiny decoder": seconds(flow_map, labels),
    }
    for title, pipeline, sampler, steps in (
        ("DiT's 250 DDPM steps", dit, "ddpm", 10),
        ("SiT's 250 Heun steps", sit, "heun", 5),
    ):
        ten_calls = seconds(pipeline, labels, sampler=sampler, num_steps=steps, output_type="latent")
        times[title] = times["our default"] + ten_calls * (250 / steps - 25 / 10)
    print(device_name(default_device()))
    for title, taken in times.items():
        print(f"{title}: {taken:.3g} s, {times['diffusers in 25 steps'] / taken:.3g} times diffusers' speed")
