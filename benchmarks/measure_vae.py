"""Prints how far each --vae-precision is from fp32 on two photographs, and how near the VAE comes to fp16's limit.

Run it as `python benchmarks/measure_vae.py [VAE]`.
"""

import argparse

import numpy as np
import torch
from sklearn.datasets import load_sample_images

from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.models.autoencoders.names import vae_source
from vca_gen.models.trials import relative_error
from vca_gen.runtime.devices import default_device


def round_to_tf32(tensor):
    """A CPU has no TF32, so its ten bits of mantissa are imitated."""
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def imitate_tf32(network):
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.copy_(round_to_tf32(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: round_to_tf32(inputs[0]))


def largest_activation(vae, work):
    largest = []
    hooks = [
        layer.register_forward_hook(lambda _layer, _inputs, output: largest.append(output.abs().max().item()))
        for layer in vae.network.modules()
        if type(layer).__name__ in ("Conv2d", "Linear", "ResnetBlock2D", "Attention")
    ]
    result = work()
    for hook in hooks:
        hook.remove()
    return result, max(largest)


def report(source, side):
    device = default_device()
    crops = np.stack([photo[100 : 100 + side, 200 : 200 + side] for photo in load_sample_images().images])
    images, vae = torch.from_numpy(crops).permute(0, 3, 1, 2).to(device), VAE(source, "fp32")
    moments, encoding = largest_activation(vae, lambda: vae.moments(images))
    means = moments[:, : vae.channels]
    decoded, decoding = largest_activation(vae, lambda: vae.decode(means).float())
    # Strong guidance overshoots the latents' range, and an untrained model gives noise.
    _, strained = largest_activation(
        vae, lambda: vae.decode(torch.cat([3 * means[:1], 3 * torch.randn_like(means[:1])]))
    )
    print(
        f"Largest activation: {encoding:,.0f} encoding, {decoding:,.0f} decoding, {strained:,.0f} at 3 times the range"
    )
    print(f"fp32 reconstruction: {10 * torch.log10(255**2 / (decoded - images).square().mean()):.1f} dB")
    for vae.precision in ("bf16", "fp16", "tf32"):
        if vae.precision == "tf32" and device.type == "cpu":
            imitate_tf32(vae.network)
        error, gaps = relative_error(vae.moments(images), moments), (vae.decode(means) - decoded).abs()
        print(f"{vae.precision}: latents {error:.1e}, pixels {gaps.mean():.2f} levels of 255, at most {gaps.max():.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("vae", nargs="?", default="ema", help="A VAE, as --vae names it.")
    parser.add_argument("--side", type=int, default=256, help="The side of the two crops, up to 320.")
    flags = parser.parse_args()
    report(vae_source(flags.vae), flags.side)
