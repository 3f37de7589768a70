"""An export for ONNX Runtime: the network, its decoder, and the few facts that a sampler needs."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from vca_gen.data.caches.shards import input_shape
from vca_gen.diffusion.guidance import internally_guided
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.config import ModelConfig
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError, first_line, import_extra
from vca_gen.runtime.storage.files import write_json
from vca_gen.weights.card import ModelCard


class _Network(nn.Module):
    """The model with flat inputs: x, t and y, and then those of `names`. Its internal guidance is built in."""

    def __init__(self, model: Backbone, names: Sequence[str], internal_guidance: float) -> None:
        super().__init__()
        self.model, self.names, self.internal_guidance = model, names, internal_guidance

    def forward(self, x: Tensor, t: Tensor, y: Tensor, further: list[Tensor]) -> Tensor:
        given: dict[str, Any] = dict(zip(self.names, further, strict=True))
        named = {"end": given.pop("end")} if self.model.config.flow_map else {}
        if given:
            named["conditions"] = given
        if self.internal_guidance == 1:
            return self.model(x, t, y, **named)
        final, _, early = self.model(x, t, y, early=True, **named)
        return internally_guided(final, early, self.internal_guidance, self.model.config.in_channels)


class _Decoder(nn.Module):
    """From latents as the model gives them to pixels in [-1, 1]."""

    def __init__(self, vae: VAE) -> None:
        super().__init__()
        self.network, self._pixels = vae.network, vae.pixels

    def forward(self, latents: Tensor) -> Tensor:
        return self._pixels(latents).clamp(-1, 1)


def _further_inputs(config: ModelConfig, shape: tuple[int, ...]) -> dict[str, Tensor]:
    inputs = {"end": torch.ones(2)} if config.flow_map else {}
    for name, form in config.conditions.items():
        dtype = torch.float64 if form.names else torch.float32
        inputs[name] = torch.zeros(2, *input_shape(form, shape), dtype=dtype)
    return inputs


def _write(module: nn.Module, inputs: tuple[Any, ...], names: list[str], output: str, path: Path) -> None:
    any_batch = tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # They are about the exporter's own insides.
            program = torch.export.export(module.eval(), inputs, dynamic_shapes=any_batch)
            exported: Any = torch.onnx.export(program, input_names=names, output_names=[output], verbose=False)
    except Exception as error:  # The exporters have errors of many kinds.
        raise UserError(f"This model cannot be written as ONNX: {first_line(error)}") from error
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # Each holds a stack trace, with this machine's paths.
    exported.save(path)


def export_onnx(folder: Path, card: ModelCard, model: Backbone, autoencoder: Autoencoder) -> None:
    import_extra("onnxscript", "--layout onnx")
    if card.vae != PIXELS and not isinstance(autoencoder, VAE):
        raise UserError(f"The onnx layout cannot hold the plugin's autoencoder '{card.vae}'.")
    for part in card.plugins:
        if part.startswith(("sampler ", "guidance ")):
            raise UserError(f"The onnx layout cannot hold the plugin's {part}. Export with one of ours in its place.")
    config, sampling = card.model, dict(card.sampling)
    factor = sampling.pop("internal_guidance", 1)
    for sides in config.input_sizes:
        x = torch.zeros(2, config.in_channels, *sides)
        further = _further_inputs(config, tuple(x.shape[1:]))
        ending = ".onnx" if sides == config.input_size else "-{}x{}.onnx".format(*sides)
        inputs = x, torch.ones(2), torch.zeros(2, dtype=torch.long), list(further.values())
        network = _Network(model, list(further), factor)
        _write(network, inputs, ["x", "t", "y", *further], "output", folder / f"model{ending}")
        if isinstance(autoencoder, VAE):
            _write(_Decoder(autoencoder), (x,), ["latents"], "images", folder / f"decoder{ending}")
    facts = card.without_paths().model_dump(
        mode="json", include={"class_names", "image_size", "license", "base_model", "base_license"}
    )
    facts |= {"family": config.family, "shape": [config.in_channels, *config.input_size], "sampling": sampling}
    facts["can_be_guided"] = card.has_null_class
    write_json(folder / "config.json", facts | card.sampling_flow.model_dump())
