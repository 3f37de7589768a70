"""Pretrained image models as features, for --features timm:NAME."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vca_gen.runtime.errors import UserError, first_line, import_extra, suggestion
from vca_gen.runtime.storage.files import read_json_object, user_path

TIMM = "timm:"


class Pretrained(NamedTuple):
    """A frozen image model, with the input that it was trained on."""

    network: nn.Module
    pooled: Callable[[Tensor], Tensor]
    """From normalised (batch, 3, side, side) images to (batch, features)."""
    side: int
    mean: list[float]
    deviation: list[float]


def is_timm(features: str) -> bool:
    return features.startswith(TIMM)


def _file_of(source: str, name: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    return read_json_object(Path(source) / name if Path(source).is_dir() else Path(hf_hub_download(source, name)))


def _from_timm(name: str, side: int | None) -> Pretrained:
    timm = import_extra("timm", f"--features {TIMM}")
    if ":" not in name and not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'.{suggestion(name, timm.list_pretrained())}")
    network = timm.create_model(name, pretrained=True, num_classes=0)
    config = timm.data.resolve_model_data_config(network)
    if side and hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(side, side))
    return Pretrained(network, network, side or config["input_size"][-1], list(config["mean"]), list(config["std"]))


def _side_of(processor: dict[str, Any]) -> int | None:
    """The side of the square that a preprocessor's config ends with."""
    size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = size or processor.get("size")
    return size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size


def transformers_model(source: str, needed_for: str) -> tuple[Any, dict[str, Any]]:
    """A model in transformers' format, and the report of its loading. Nothing in its files chooses code to run."""
    transformers = import_extra("transformers", needed_for)
    transformers.logging.disable_progress_bar()
    if hasattr(transformers.AutoConfig.from_pretrained(source, trust_remote_code=False), "quantization_config"):
        raise UserError(f"{source} is quantised, which takes further code to run. Give the model in full precision.")
    # A config.json may name a hub repository as its attention. None overrules that with the library's own choice.
    return transformers.AutoModel.from_pretrained(
        source, use_safetensors=True, trust_remote_code=False, attn_implementation=None, output_loading_info=True
    )


def _from_transformers(source: str, side: int | None) -> Pretrained:
    network, report = transformers_model(source, f"--features {TIMM}{source}")
    # A ViT's pooler is not among its classifier's weights. It would be random, so the class token stands in for it.
    missing = {name for name in report["missing_keys"] if not name.startswith("pooler.")}
    if missing:
        raise ValueError(f"it has no tensor {min(missing)}")
    has_pooler = not report["missing_keys"]
    network = getattr(network, "vision_model", network)  # CLIP and SigLIP also hold a text model.
    if hasattr(network.config, "mask_ratio"):
        network.config.mask_ratio = 0.0  # MAE would hide most of the image.
    processor, usual = _file_of(source, "preprocessor_config.json"), getattr(network.config, "image_size", None)
    side = side or _side_of(processor) or usual or 224
    takes = inspect.signature(network.forward).parameters
    resized = {"interpolate_pos_encoding": True} if side != usual and "interpolate_pos_encoding" in takes else {}

    def pooled(images: Tensor) -> Tensor:
        in_order = {}
        if "noise" in takes:  # MAE sorts its patches by this, which would change the rounding from call to call.
            patches = (side // network.config.patch_size) ** 2
            in_order["noise"] = torch.arange(patches, device=images.device).expand(len(images), -1)
        output = network(pixel_values=images, **resized, **in_order)
        if has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        return output.last_hidden_state[:, 0]

    return Pretrained(network, pooled, side, processor["image_mean"], processor["image_std"])


def load_pretrained(features: str) -> Pretrained:
    """Loads timm:NAME or timm:NAME@SIDE. NAME is timm's own, or a hub id or folder of timm's or transformers' files."""
    name, _, side = features.removeprefix(TIMM).partition("@")
    if not name or (side and not (side.isdecimal() and int(side))):
        raise UserError(f"--features {features} must look like timm:resnet50.a1_in1k or timm:resnet50.a1_in1k@256.")
    size, is_folder = int(side) if side else None, user_path(name).is_dir()
    source = str(user_path(name)) if is_folder else name
    try:
        if not (is_folder or "/" in name):
            found = _from_timm(name, size)
        elif "architecture" in _file_of(source, "config.json"):
            found = _from_timm(f"{'local-dir' if is_folder else 'hf-hub'}:{source}", size)
        else:
            found = _from_transformers(source, size)
        found.network.float().eval()
    except UserError:
        raise
    except Exception as error:  # The hub's client, timm and transformers share no base for their errors.
        raise UserError(
            f"Could not load '{name}'. Put its config.json and model.safetensors in a folder, and pass --features "
            f"{TIMM}FOLDER. ({first_line(error)[:200]})"
        ) from None
    try:
        with torch.no_grad():
            found.pooled(torch.zeros(1, 3, found.side, found.side))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UserError(f"'{name}' cannot take images of {found.side} px: {first_line(error)}") from None
    return found
