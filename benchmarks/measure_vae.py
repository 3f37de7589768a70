"""Prints how far each --vae-precision is from fp32, on crops of two photographs.

Run it as `python benchmarks/measure_vae.py [VAE]`. The default is seeded weights in Stable Diffusion's shape.
"""

import sys
import tempfile

import numpy as np
import torch
from diffusers import AutoencoderKL
from sklearn.datasets import load_sample_images

from vca_gen.data.autoencoder import VAE, vae_source
from vca_gen.runtime.precision import default_device
from vca_gen.trials.measures import relative_error


def round_to_tf32(tensor):
    """A CPU has no TF32, so its ten bits of mantissa are imitated."""
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def imitate_tf32(network):
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.copy_(round_to_tf32(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: round_to_tf32(inputs[0]))


def report(source):
    device = default_device()
    side = 256 if device.type == "cuda" else 64
    crops = np.stack([photo[150 : 150 + side, 250 : 250 + side] for photo in load_sample_images().images])
    images, vae = torch.from_numpy(crops).permute(0, 3, 1, 2).to(device), VAE(source, "fp32")
    moments = vae.moments(images)
    means = moments[:, : vae.channels]
    decoded = vae.decode(means).float()
    for vae.precision in ("bf16", "fp16", "tf32"):
        if vae.precision == "tf32" and device.type == "cpu":
            imitate_tf32(vae.network)
        error, gaps = relative_error(vae.moments(images), moments), (vae.decode(means) - decoded).abs()
        print(f"{vae.precision}: latents {error:.1e}, pixels {gaps.mean():.2f} levels of 255, at most {gaps.max():.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) == 1:
            torch.manual_seed(0)
            blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
            AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2).save_pretrained(
                scratch
            )
        report(vae_source(sys.argv[1]) if len(sys.argv) > 1 else scratch)
