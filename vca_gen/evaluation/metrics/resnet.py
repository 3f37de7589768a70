"""ResNet-18 as features: it has learned to see objects, and is quick enough to score a run on a CPU."""

import math
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.storage.tensor_files import read_tensors

RESNET, RESNET_REPOSITORY = "resnet18", "timm/resnet18.a1_in1k"
_WEIGHTS = "model.safetensors"
_LEAST_SIDE, _TRAINED_SIDE, _MOST_SIDE = 64, 224, 512


def resnet_weights() -> Path:
    """The weights' file. The hub is asked only if its cache lacks them."""
    from huggingface_hub import hf_hub_download

    with suppress(OSError):
        return Path(hf_hub_download(RESNET_REPOSITORY, _WEIGHTS, local_files_only=True))
    try:
        return Path(hf_hub_download(RESNET_REPOSITORY, _WEIGHTS))
    except Exception as error:  # The hub's client and its HTTP library share no base for their errors.
        raise UserError(
            f"Could not download {RESNET_REPOSITORY} ({first_line(error)[:200]}). Run vca-gen download --features "
            f"{RESNET} where there is a network, or pass --features filters."
        ) from None


def load_resnet() -> nn.Module:
    """The network without its classifier. timm's tensors have the names of torchvision's."""
    from torchvision.models import resnet18

    with torch.device("meta"):
        network = resnet18()
    network.load_state_dict(read_tensors(resnet_weights()), assign=True)
    network.fc = nn.Identity()
    return network.eval()


def sides_for_resnet(height: int, width: int) -> tuple[int, int]:
    """The size at which it sees a picture. A small one is doubled, since the network's first layers pass over fine
    detail, and a large one keeps its pixels, in which noise and blur show."""
    side = math.sqrt(height * width)
    seen = min(max(_LEAST_SIDE, min(2 * side, _TRAINED_SIDE), side), _MOST_SIDE)
    return max(1, round(height * seen / side)), max(1, round(width * seen / side))
