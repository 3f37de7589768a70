"""diffusers' AutoencoderKL, of which Stable Diffusion's VAE is one."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.codec import Autoencoder
from vca_gen.data.images import to_bytes
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.precision import Precision, computing_in
from vca_gen.runtime.tensor_files import fingerprint_of

_PIXELS_PER_CHUNK = 32 * 256 * 256


class VAE(Autoencoder):
    """It follows its input to any device."""

    def __init__(self, source: str, precision: Precision = "auto") -> None:
        self.source, self.network = source, _load_network(source)
        # The original scripts decode with TF32, and some VAEs overflow in half precision.
        self.precision: Precision = "tf32" if precision == "auto" else precision
        config = self.network.config
        self.channels, self.image_channels = config.latent_channels, config.in_channels
        self.stride = 2 ** (len(config.block_out_channels) - 1)
        self.scale, self.shift = config.scaling_factor, config.shift_factor or 0.0
        self._pixels_per_chunk = _PIXELS_PER_CHUNK

    def fingerprint(self) -> str:
        """Of the encoding alone, so that a copy, or the same VAE with a retrained decoder, counts as the same."""
        tensors = sorted(self.network.state_dict().items())
        encoder = [tensor for name, tensor in tensors if name.startswith(("encoder.", "quant_conv."))]
        return f"encoder {fingerprint_of([*encoder, torch.tensor([self.scale, self.shift])])[:12]}"

    def describe(self) -> dict[str, str]:
        return {
            "source": self.source,
            "weights": fingerprint_of(self.network.parameters()),
            "precision": self.precision,
            "scaling": f"(latent - {self.shift}) * {self.scale}",
        }

    def _in_chunks(self, work: Callable[[Tensor], Tensor], batch: Tensor, pixels_each: int) -> Tensor:
        """A chunk that does not fit in the GPU's memory is halved, and stays so."""
        if self.network.device != batch.device:
            self.network.to(batch.device)
        results: list[Tensor] = []
        while len(batch):
            chunk = batch[: max(1, self._pixels_per_chunk // pixels_each)]
            try:
                with torch.no_grad(), computing_in(self.precision, batch.device):
                    results.append(work(chunk.contiguous(memory_format=torch.channels_last)))
            except torch.OutOfMemoryError:
                if len(chunk) == 1:
                    raise
                self._pixels_per_chunk = len(chunk) // 2 * pixels_each
            else:
                batch = batch[len(chunk) :]
        return torch.cat(results)

    def _encode_chunk(self, images: Tensor) -> Tensor:
        posterior = self.network.encode(images / 127.5 - 1).latent_dist
        return torch.cat([posterior.mean.float() - self.shift, posterior.std.float()], 1) * self.scale

    def _decode_chunk(self, latents: Tensor) -> Tensor:
        images = self.network.decode(latents / self.scale + self.shift).sample.float()
        if not images.isfinite().all():
            raise UserError(f"The VAE overflowed in {self.precision}. Try --vae-precision fp32.")
        return to_bytes(images)

    def moments(self, images: Tensor) -> Tensor:
        return self._in_chunks(self._encode_chunk, images, images[0, 0].numel())

    def decode(self, latents: Tensor) -> Tensor:
        return self._in_chunks(self._decode_chunk, latents, latents[0, 0].numel() * self.stride**2).contiguous()


def _load_network(source: str) -> Any:
    from diffusers import AutoencoderKL

    try:
        with warnings.catch_warnings():
            # diffusers passes the hub an argument that the hub has dropped, which no user can mend.
            warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument is deprecated")
            network, report = AutoencoderKL.from_pretrained(source, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"it has no tensor {report['missing_keys'][0]}")
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not load the VAE '{source}'. It needs config.json and diffusion_pytorch_model.safetensors: put "
            f"both in a folder and pass --vae FOLDER, or work in pixels with --vae none. ({first_line(error)[:200]})"
        ) from None
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
