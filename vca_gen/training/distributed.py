"""Data-parallel training: DDP around a model, and the time that sharing its gradients takes."""

import inspect
import time
import warnings

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vca_gen.runtime.processes import Processes

_MOST_TIMED_FLOATS = 2**25


def distribute(model: nn.Module, device: torch.device) -> nn.Module:
    """Wraps the model in DDP directly. Accelerate's wrapper depends on the user's config, and may be none."""
    # A depthwise weight's gradient differs only in the stride of a side of 1, which moves no data.
    warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*sizes\(\) = \[\d+, 1, ")
    # Blocks compile one by one, so the all-reduce overlaps already. Cutting them up further only loses fusion.
    torch._dynamo.config.optimize_ddp = False
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # After torch 2.11.
    options: dict = {"forward_sync_buffers" if renamed else "broadcast_buffers": keeps_state(model)}
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
    if device.type == "cpu":
        # DDP regroups the gradients after a process's first step. With three ranks or more that reorders an
        # all-reduce's sums, and a resumed run would differ in the last bit.
        wrapped.register_comm_hook(None, _mean_in_rank_order)
    return wrapped


def keeps_state(model: nn.Module) -> bool:
    """Whether the model has buffers in its state dict, which may change in training. Only a user's parts have those:
    our own buffers are constants."""
    return not model.state_dict().keys().isdisjoint(name for name, _ in model.named_buffers())


def _mean_in_rank_order(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    shares = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, bucket.buffer())
    mean: torch.futures.Future[Tensor] = torch.futures.Future()
    mean.set_result(bucket.buffer().copy_(sum(shares[1:], shares[0]) / len(shares)))
    return mean


def all_reduce_milliseconds(floats: int, processes: Processes) -> float:
    """The estimated time to all-reduce that many fp32 gradients between GPUs. Every rank gets the same number."""
    if processes.count == 1 or processes.device.type != "cuda":
        return 0.0
    buffer, times = torch.zeros(min(floats, _MOST_TIMED_FLOATS), device=processes.device), []
    for _ in range(3):
        start = time.perf_counter()
        dist.all_reduce(buffer)
        buffer[0].item()
        times.append(time.perf_counter() - start)
    return max(processes.gather(1000 * min(times) * floats / len(buffer)))
