"""Measures whole S/2 training steps at many tokens, or the drawing of one 2,048 px picture with the real VAE.

Run it as `python benchmarks/measure_large.py steps` or `python benchmarks/measure_large.py picture`.
"""

import argparse
import math
import resource
from functools import partial

import torch
from PIL import Image
from sklearn.datasets import load_sample_image

import vca_gen
from vca_gen.attention.kernels import linear
from vca_gen.data.images import to_array, to_pil
from vca_gen.models.autoencoders import diffusers_vae
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.runtime.devices import default_device, resolve_precision
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.tables import markdown_table
from vca_gen.runtime.timing import measure, milliseconds_by_turns
from vca_gen.training.trials import TrainingJob

DEVICE = default_device()


def step_at(name, attention, tokens, batch, fast):
    """A step on the plain form, or on the one that the self-check takes for a long run on a CPU."""
    model = ModelConfig.parse(shape_of(name) | {"attention": attention, "input_size": 2 * math.isqrt(tokens)})
    tiles = {linear.KERNEL_NAME: linear.ONEDNN} if fast and DEVICE.type == "cpu" else {}
    job = TrainingJob(model=model, precision=resolve_precision("auto", DEVICE), batch=batch)
    return job.step_to_time(Speedups(compile=fast, tiles=tiles), batch, DEVICE)


def measure_steps(flags):
    scale, rows = 16 if DEVICE.type == "cuda" else 1, []
    forms = {"plain": False} | ({"compiled": True} if flags.compile else {})
    for tokens in flags.tokens:
        batch, ratios = scale * max(flags.tokens) // tokens, []
        for fast in forms.values():
            steps = [step_at(flags.model, name, tokens, batch, fast) for name in ("softmax", "vca")]
            softmax, vca = milliseconds_by_turns(steps, 3)
            ratios.append(f"{softmax / vca:.3g}")
        rows.append([f"{tokens:,}", *ratios])
    print(markdown_table(["Tokens", *(f"Softmax over VCA, {form}" for form in forms)], rows), flush=True)
    ends = min(flags.tokens), flags.most_tokens
    small, large = (measure(partial(step_at, flags.model, "vca", tokens, 1, False), DEVICE, 0.5) for tokens in ends)
    time, memory = (after / before for before, after in zip(small, large, strict=True))
    print(f"From {ends[0]:,} to {ends[1]:,} tokens: {time:.3g} times the time, and {memory:.3g} times the memory.")


def measure_picture(flags):
    """The model is untrained, so a photograph's latents replace its result. Any seam would show in those."""
    pipeline = vca_gen.Pipeline.from_model(vca_gen.create_model(flags.model), vae=flags.vae)
    vae, photograph = pipeline.autoencoder, Image.fromarray(load_sample_image("china.jpg"))
    pixels = torch.from_numpy(to_array(photograph, flags.side, 3))[None].to(DEVICE)
    state = {"latents": vae.moments(pixels)[:, :4]}
    how = {"height": flags.side, "width": flags.side, "num_steps": 1, "sampler": "euler", "output_type": "pt"}
    drawn = 255 * pipeline([0], seed=0, **how, callback_on_step_end=lambda *_: state).images
    to_pil(drawn[0].round().byte()).save("large.png")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
    tile = diffusers_vae.TILE_PIXELS
    print(f"In tiles of {tile} px, the mean error is {(drawn - pixels).abs().mean():.2f} of 255. Wrote large.png")


if __name__ == "__main__":
    jobs = {"steps": measure_steps, "picture": measure_picture}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("job", choices=jobs)
    add("--model", default="SiT-S/2", help="A model with patches of 2.")
    add("--tokens", type=int, nargs="+", default=[1024, 4096], help="steps: the rows. A batch holds the most.")
    add("--most-tokens", type=int, default=16384, help="steps: how far VCA's time and memory are followed.")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="steps: also time compiled steps.")
    add("--side", type=int, default=2048, help="picture: its side.")
    add("--vae", default="ema", help="picture: a VAE of four channels.")
    flags = parser.parse_args()
    jobs[flags.job](flags)
