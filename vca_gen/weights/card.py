"""What a weight file says about itself, so that no model flag is ever typed twice."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.backbone import Backbone, empty_model
from vca_gen.models.config import ModelConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings import Settings

WeightsKind = Literal["ema", "raw"]


class ModelCard(Settings):
    model: ModelConfig
    flow: FlowConfig = FlowConfig()
    vae: str
    vae_encoder: str | None = None
    """The fingerprint of the encoder whose latents the model learned."""
    image_size: int
    class_names: list[str]
    step: int | None = None
    ema_initial_share: float = 0.0
    """How much of the EMA is still the random initial weights."""
    trained_unconditional: bool = True


@dataclass(frozen=True)
class LoadedWeights:
    card: ModelCard
    tensors: dict[str, Tensor]
    path: Path
    kind: WeightsKind

    def build(self) -> Backbone:
        """The model in eval mode, in fp32, on the CPU."""
        model = empty_model(self.card.model)
        tensors = {
            name: tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
            for name, tensor in self.tensors.items()
        }
        try:
            model.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            detail = " ".join(str(error).split()[6:])[:300]
            raise UserError(f"The tensors in {self.path} do not fit a {self.card.model.name}: {detail}") from None
        return model.eval()
