"""A plugin with the race's rival: diffusers' U-Net, and Muon for its convolutions."""

import torch
from diffusers import UNet2DModel

import vca_gen
from vca_gen.training.muon import orthogonalised


class Options(vca_gen.Settings):
    widths: list[int] = [16, 32, 32]
    """The channels of the three levels."""


@vca_gen.register_backbone("unet", Options)
class UNet(torch.nn.Module):
    def __init__(self, site, options):
        super().__init__()
        self.unet = UNet2DModel(
            in_channels=site.shape[0],
            out_channels=site.output_channels,
            block_out_channels=tuple(options.widths),
            down_block_types=("DownBlock2D",) * 3,
            up_block_types=("UpBlock2D",) * 3,
            layers_per_block=1,
            norm_num_groups=8,
            num_class_embeds=site.num_classes + 1,
        )

    def forward(self, x, t, y):
        return self.unet(x.contiguous(memory_format=torch.channels_last), 1000 * t, y).sample


@vca_gen.register_optimizer("muon-for-convolutions")
class MuonForConvolutions(vca_gen.Optimizer):
    """Our Muon's rule for the inner convolutions, at its usual ten times the rate, and AdamW for the rest."""

    def __init__(self, parameters, settings, lr):
        super().__init__(parameters, settings, lr)
        self.momenta = {
            name: torch.zeros_like(each) for name, each in parameters.items() if each.ndim == 4 and "block" in name
        }
        rest = [each for name, each in parameters.items() if name not in self.momenta]
        self.rest = torch.optim.AdamW(rest, lr, settings.betas, weight_decay=0, fused=True)

    def update(self):
        self.rest.step()
        for name, momentum in self.momenta.items():
            weight = self.parameters[name]
            matrix = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95).flatten(1)
            rate = 10 * self.lr * max(1, len(matrix) / matrix.shape[1]) ** 0.5
            weight -= rate * orthogonalised(matrix[None]).reshape(weight.shape)
