"""How a step is computed. None of this changes anything but rounding, so all of it may change on resuming."""

from typing import Literal

import torch
from pydantic import PositiveInt

from vca_gen.ops.backend import Backend
from vca_gen.runtime.checked_gpus import is_checked
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.precision import Precision, resolve_precision
from vca_gen.runtime.settings import Settings


class SpeedConfig(Settings):
    precision: Precision = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU. fp16 scales the loss."""
    backend: Backend = "auto"
    """Plain PyTorch or the fused kernels."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the blocks. auto does so on a GPU."""
    cuda_graph: bool | Literal["auto"] = "auto"
    """Replay the step as a CUDA graph. auto does so in a compiled run on one GPU, of a kind that has been checked."""
    micro_batch_size: PositiveInt | None = None
    """The most images a process takes at a time. Gradients add up to the global batch."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""

    def on_device(self, device: torch.device, processes: int) -> "SpeedConfig":
        on_gpu = device.type == "cuda"
        if self.cuda_graph is True and not on_gpu:
            raise UserError("--cuda-graph needs a GPU.")
        compiled = on_gpu if self.compile == "auto" else self.compile
        graphed = (compiled and processes == 1 and is_checked(device)) if self.cuda_graph == "auto" else self.cuda_graph
        chosen = {"precision": resolve_precision(self.precision, device), "compile": compiled, "cuda_graph": graphed}
        return SpeedConfig.parse(self.part(SpeedConfig) | chosen)
