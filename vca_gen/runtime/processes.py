"""The processes of one job, as started by `accelerate launch`, `torchrun`, `srun` or plain Python."""

import atexit
import functools
import gc
import logging
import os
import socket
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist

from vca_gen.runtime.devices import default_device, why_no_gpu
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.launchers import (
    check_accelerate_config,
    check_ranks_have_gpus,
    join_srun_tasks,
    launched_processes,
    require_gloo_interface,
)

log = logging.getLogger(__name__)
T = TypeVar("T")


class Processes:
    """This process's rank and device, and the collectives of its job. A new one is a process that works alone, whose
    collectives do nothing. `join` gives the job that a launcher started.

    Collectives over Python values use a gloo group on the CPU, so that waiting on a slow disk neither stalls a GPU nor
    hits NCCL's timeout.
    """

    def __init__(self, device: torch.device) -> None:
        self.rank, self.count, self.device = 0, 1, device
        self.is_joined = False
        self._channel: Any = None

    def join(self) -> Self:
        check_accelerate_config()
        join_srun_tasks()
        if launched_processes() == 1:  # accelerate's state is global, and a lone process leaves it to the caller.
            if self.device.type == "cuda" and torch.cuda.device_count() > 1:
                log.info("This uses one of %d GPUs. To use all, start it with torchrun.", torch.cuda.device_count())
            return self
        from accelerate import PartialState

        require_gloo_interface()
        if reason := why_no_gpu():
            raise UserError(
                f"PyTorch {torch.__version__} cannot use this machine's GPUs: {reason} Update the driver, or install "
                "a PyTorch that suits it. To work on the CPUs on purpose, set CUDA_VISIBLE_DEVICES=-1."
            )
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            check_ranks_have_gpus(torch.cuda.device_count())
        # Without cpu=True, torchrun on CPUs gives unrelated processes that all believe they are rank 0.
        self._state = PartialState(cpu=not on_gpu)
        self.rank, self.count = self._state.process_index, self._state.num_processes
        if on_gpu:
            self.device = self._state.device
        if self.count != int(os.environ.get("WORLD_SIZE", self.count)):
            raise UserError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but only {self.count} process(es) joined.")
        if self.count > 1:
            self.is_joined, self._channel = True, dist.new_group(backend="gloo", timeout=timedelta(days=2))
        if self.device.type == "cpu":
            self.close_at_exit()
        if not self.is_main:
            logging.getLogger("vca_gen").setLevel(logging.ERROR)
        if on_gpu and self.count > 1:
            self._refuse_shared_gpus()
        return self

    def _refuse_shared_gpus(self) -> None:
        gpu = torch.cuda.get_device_properties(self.device)
        gpus = self.gather((socket.gethostname(), str(getattr(gpu, "uuid", self.device))))
        if len(set(gpus)) < self.count:
            raise UserError(f"{self.count} processes share {len(set(gpus))} GPU(s). Start one process for each GPU.")

    def close_at_exit(self) -> None:
        """Destroys the process group at exit. NCCL's shutdown can wait for every rank, so on a GPU call this only after
        success: a rank that failed alone would hang the job."""
        atexit.register(self._close)

    def _close(self) -> None:
        """Drops our gloo group and destroys the rest. gloo's threads end only with the last reference to their group,
        and one that freed a tensor after the interpreter had gone would abort a job that had succeeded."""
        self._channel = None
        gc.collect()
        self._state.destroy_process_group()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share_of(self, size: int) -> slice:
        """This rank's part of that many items."""
        return slice(size * self.rank // self.count, size * (self.rank + 1) // self.count)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._channel)
        return values

    def on_each(self, job: Callable[[], T]) -> list[T]:
        """Runs `job` on every rank and gathers the results. An error on one rank is raised on all, since the others
        would otherwise wait for that rank for ever."""
        try:
            result = job()
        except Exception as error:
            self.gather((None, error if isinstance(error, UserError | OSError) else UserError(first_line(error))))
            raise
        outcomes: list[tuple[T, Exception | None]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [each for each, _ in outcomes]

    def on_main(self, job: Callable[[], T]) -> T:
        """Runs `job` on rank 0 alone, and gives every rank its result."""
        return cast(T, self.on_each(lambda: job() if self.is_main else None)[0])

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has raised it."""
        if self.count == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self._channel)
        return votes.bool().tolist()

    def add_up(self, values: torch.Tensor) -> None:
        """Replaces the values, which are on the device, by their sum over the ranks."""
        if self.is_joined:
            dist.all_reduce(values)

    def gather_rows(self, rows: torch.Tensor) -> None:
        """`rows` is (ranks, size), on the device. Each rank has filled its own row, and gets the others'."""
        if self.is_joined:
            dist.all_gather(list(rows), rows[self.rank].clone())

    def copy_from_main(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.is_joined:
            for tensor in tensors:
                dist.broadcast(tensor, 0)


@functools.cache
def current_processes() -> Processes:
    return Processes(default_device()).join()


def close_after_success() -> None:
    if (
        current_processes.cache_info().currsize
        and current_processes().is_joined
        and current_processes().device.type != "cpu"
    ):
        current_processes().close_at_exit()
