"""diffusers' AutoencoderKL, of which Stable Diffusion's VAE is one, its AutoencoderDC, and TAESD."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from vca_gen.models.autoencoders.base import Autoencoder, Scaling, to_bytes
from vca_gen.models.autoencoders.names import SD_SCALE, is_stable_diffusion
from vca_gen.models.autoencoders.tiles import in_tiles
from vca_gen.models.autoencoders.upsampling import fuse_upsampling
from vca_gen.runtime.devices import Precision, computing_in, default_device, is_before_ampere
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.storage.fingerprints import digest_of, digest_tensors

_PIXELS_PER_CHUNK = 32 * 256 * 256
# Stable Diffusion's decoder takes about 4 GB for this many pixels. A larger image goes through in tiles.
MOST_UNTILED_PIXELS, TILE_PIXELS, OVERLAP_PIXELS = 1024 * 1024, 768, 128
_CLASSES = ("AutoencoderKL", "AutoencoderDC", "AutoencoderTiny")
_UNSEEN_IN_THE_WEIGHTS = ("act_fn", "norm_num_groups", "decoder_act_fns", "decoder_norm_types", "decoder_conv_act_fn")
# None uses only the config's scalar factors. "config" also uses its per-channel statistics.
ScalingChoice = Scaling | Literal["config"] | None
# More at once is slower, since the activations no longer fit the caches.
_PIXELS_DECODED_ON_A_CPU = 256**2


class VAE(Autoencoder):
    """A frozen autoencoder of diffusers', which moves itself to its input's device."""

    def __init__(self, source: str, precision: Precision = "auto", scaling: ScalingChoice = "config") -> None:
        self.source, self.network = source, _load_network(source)
        # The original scripts decode with TF32, and some VAEs overflow in half precision.
        self.precision: Precision = "tf32" if precision == "auto" else precision
        if precision == "auto" and is_stable_diffusion(source) and is_before_ampere(default_device()):
            self.precision = "fp16"  # It is as accurate for this VAE, and such a card would otherwise use fp32.
        config = self.network.config
        self.channels, self.image_channels = config.latent_channels, config.in_channels
        self.stride = 2 ** (len(config.get("encoder_block_out_channels") or config.block_out_channels) - 1)
        self._factors = [config.scaling_factor, config.get("shift_factor") or 0.0]
        mean, deviation = config.get("latents_mean"), config.get("latents_std")
        self._stated = None
        if mean is not None or deviation is not None:
            self._stated = Scaling.normalising(mean or [], deviation or [], self.channels, f"The config of {source}")
        self.scaling = self._stated if scaling == "config" else scaling
        scale, shift = self._factors
        self.shift, self.scale = self.scaling or ([shift] * self.channels, [scale] * self.channels)
        if len(self.shift) != self.channels:
            raise UserError(f"--vae {source} has {self.channels} channels, and these latents have {len(self.shift)}.")
        self.is_approximate = type(self.network).__name__ == "AutoencoderTiny"
        if self.is_approximate and self.scaling:  # TAESD takes latents that carry Stable Diffusion's factor.
            self.shift, self.scale = [SD_SCALE * each for each in self.shift], [each / SD_SCALE for each in self.scale]
        self._pixels_per_chunk = _PIXELS_PER_CHUNK
        self._on_device = torch.tensor([self.shift, self.scale])[..., None, None]

    def _fingerprint_under(self, scaling: Scaling | None) -> str:
        tensors = sorted(self.network.state_dict().items())
        encoder = [tensor for name, tensor in tensors if name.startswith(("encoder.", "quant_conv."))]
        return f"encoder {digest_tensors([*encoder, torch.tensor(scaling or self._factors)])[:12]}"

    def fingerprint(self) -> str:
        """A hash of the encoder and the scaling, so that a copy, or one with a retrained decoder, matches."""
        return self._fingerprint_under(self.scaling)

    def decoder_fingerprint(self) -> str | None:
        tensors = sorted(self.network.state_dict().items())
        weights = digest_tensors(each for name, each in tensors if name.startswith(("decoder.", "post_quant_conv.")))
        return digest_of([weights, *map(self.network.config.get, _UNSEEN_IN_THE_WEIGHTS)])[:12]

    def has_encoder(self, fingerprint: str | None) -> bool:
        return fingerprint is None or fingerprint in map(self._fingerprint_under, (self.scaling, self._stated, None))

    def describe(self) -> dict[str, str]:
        scaling = f"(latent - {self.shift[0]}) * {self.scale[0]}"
        if self.scaling:
            scaling = f"by channel, {digest_tensors([self._on_device])[:12]}"
        return {
            "source": self.source,
            "weights": digest_tensors(self.network.parameters()),
            "precision": self.precision,
            "scaling": scaling,
        }

    def _in_chunks(self, work: Callable[[Tensor], Tensor], batch: Tensor, pixels_each: int, most_pixels: int) -> Tensor:
        """Applies `work` to the batch in chunks. Running out of GPU memory halves the chunk size for good."""
        if self.network.device != batch.device:
            self.network.to(batch.device)
            self._on_device = self._on_device.to(batch.device)
        results: list[Tensor] = []
        while len(batch):
            chunk = batch[: max(1, min(most_pixels, self._pixels_per_chunk) // pixels_each)]
            try:
                with torch.no_grad(), computing_in(self.precision, batch.device):
                    results.append(work(chunk))
            except torch.OutOfMemoryError:
                if len(chunk) == 1:
                    raise
                self._pixels_per_chunk = len(chunk) // 2 * pixels_each
            else:
                batch = batch[len(chunk) :]
        return torch.cat(results)

    def _whole_or_in_tiles(self, work: Callable[[Tensor], Tensor], batch: Tensor, strides: tuple[int, int]) -> Tensor:
        def on(part: Tensor) -> Tensor:
            return work(part.contiguous(memory_format=torch.channels_last))

        if batch[0, 0].numel() * strides[1] ** 2 <= MOST_UNTILED_PIXELS:
            return on(batch)
        return in_tiles(on, batch, *strides, TILE_PIXELS // self.stride, OVERLAP_PIXELS // self.stride)

    def _encode_chunk(self, images: Tensor) -> Tensor:
        return self._whole_or_in_tiles(self._posterior, images, (self.stride, 1))

    def pixels(self, latents: Tensor) -> Tensor:
        """From latents as a model sees them to pixels around [-1, 1], in one pass."""
        shift, scale = self._on_device
        return self.network.decode(latents / scale + shift).sample.float()

    def _posterior(self, images: Tensor) -> Tensor:
        shift, scale = self._on_device
        encoded = self.network.encode(images / 127.5 - 1)
        if hasattr(encoded, "latent_dist"):
            mean, spread = encoded.latent_dist.mean, encoded.latent_dist.std
        else:  # DC-AE and TAESD are deterministic.
            mean, spread = encoded[0], torch.zeros_like(encoded[0])
        return torch.cat([(mean.float() - shift) * scale, spread.float() * scale], 1)

    def _decode_chunk(self, latents: Tensor) -> Tensor:
        images = self._whole_or_in_tiles(self.pixels, latents, (1, self.stride))
        if not images.isfinite().all():
            raise UserError(f"The VAE overflowed in {self.precision}. Try --vae-precision fp32.")
        return to_bytes(images)

    def moments(self, images: Tensor) -> Tensor:
        return self._in_chunks(self._encode_chunk, images, images[0, 0].numel(), _PIXELS_PER_CHUNK)

    def decode(self, latents: Tensor) -> Tensor:
        pixels_each = latents[0, 0].numel() * self.stride**2
        most_pixels = _PIXELS_DECODED_ON_A_CPU if latents.is_cpu else _PIXELS_PER_CHUNK
        return self._in_chunks(self._decode_chunk, latents, pixels_each, most_pixels).contiguous()


def _place_of(source: str) -> dict[str, Any]:
    """The `from_pretrained` arguments for a source. A hub id may name a subfolder: black-forest-labs/FLUX.1-dev/vae."""
    parts = source.split("/", 2)
    if len(parts) == 3 and parts[0] not in ("", ".", ".."):
        return {"pretrained_model_name_or_path": "/".join(parts[:2]), "subfolder": parts[2]}
    return {"pretrained_model_name_or_path": source, "subfolder": None}


def _load_network(source: str) -> Any:
    import diffusers

    try:
        with warnings.catch_warnings():
            # diffusers passes the hub an argument that the hub has dropped, which no user can mend.
            warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument is deprecated")
            place = _place_of(source)
            name = diffusers.AutoencoderKL.load_config(**place).get("_class_name", "AutoencoderKL")
            if name not in _CLASSES:
                raise UserError(f"--vae {source} is of the class {name}. Only {', '.join(_CLASSES)} are supported.")
            network, report = getattr(diffusers, name).from_pretrained(**place, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"it has no tensor {report['missing_keys'][0]}")
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not load the VAE '{source}'. It needs config.json and diffusion_pytorch_model.safetensors: put "
            "both in a folder and pass --vae FOLDER, name the hub's subfolder as in OWNER/MODEL/vae, or work in pixels "
            f"with --vae none. One that a plugin registers needs its --plugin. ({first_line(error)[:200]})"
        ) from None
    if name == "AutoencoderKL":
        fuse_upsampling(network.decoder)
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
