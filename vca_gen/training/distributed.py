"""Wraps a model for data-parallel training."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vca_gen.runtime.processes import Processes


def _mean_in_rank_order(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    shares = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, bucket.buffer())
    mean: torch.futures.Future[Tensor] = torch.futures.Future()
    mean.set_result(bucket.buffer().copy_(sum(shares[1:], shares[0]) / len(shares)))
    return mean


def distribute(model: nn.Module, processes: Processes) -> nn.Module:
    processes.accelerator.free_memory()
    # A depthwise weight's gradient differs only in the stride of a side of 1, which moves no data.
    warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*sizes\(\) = \[\d+, 1, ")
    # Blocks compile one by one, so the all-reduce overlaps already. Cutting them at DDP's buckets only loses fusion.
    torch._dynamo.config.optimize_ddp = False
    # Moving the model, even to `cpu:0` from `cpu`, would copy its weights out of the buffer that the EMA follows.
    wrapped = processes.accelerator.prepare_model(model, device_placement=False)
    if processes.device.type == "cpu":
        # DDP regroups its buckets after a process's first step. With three ranks or more that reorders an all-reduce's
        # sums, and a resumed run would differ in the last bit.
        wrapped.register_comm_hook(None, _mean_in_rank_order)
    return wrapped
