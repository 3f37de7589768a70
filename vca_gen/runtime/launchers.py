"""Reads the environment that accelerate, torchrun or srun sets. What is not supported raises or warns."""

import ipaddress
import logging
import os
import socket
import subprocess

from vca_gen.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)
_SHARDING = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "tensor, context or sharded parallelism",
    "ACCELERATE_USE_SAGEMAKER": "SageMaker",
}
# For each variable: the values that mean it is off, accelerate's name for it, and our flag that does its job.
_OURS_TO_SET = {
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (("1", "auto"), "gradient_accumulation_steps", "--micro-batch-size"),
    "ACCELERATE_DYNAMO_BACKEND": (("no",), "dynamo_backend", "--compile"),
}


def check_accelerate_config() -> None:
    for variable, name in _SHARDING.items():
        if os.environ.get(variable, "").lower() in ("1", "true", "yes", "on"):
            raise UserError(
                f"The accelerate config asks for {name}, and vca-gen keeps a whole model on each GPU. Start it with "
                "accelerate launch --multi_gpu or torchrun. To save memory, use --micro-batch-size."
            )
    for variable, (idle, name, flag) in _OURS_TO_SET.items():
        if os.environ.get(variable, idle[0]).lower() not in idle and os.environ.get("RANK", "0") == "0":
            log.warning("The accelerate config's %s has no effect here. Use %s.", name, flag)


def _first_node(nodes: str) -> str:
    """The first host in one of Slurm's compressed node lists, such as gpu[03-04,07]."""
    try:
        listed = subprocess.run(["scontrol", "show", "hostnames", nodes], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"Under srun the tasks meet on the first node, and scontrol could not name it ({first_line(error)}). "
            "Set MASTER_ADDR to that node."
        ) from None
    return listed.stdout.split()[0]


def join_srun_tasks() -> None:
    """Makes the tasks of a plain `srun` the ranks of one job, by setting the variables that torchrun would."""
    environment = os.environ
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", 1)))
    # Under srun --pty only the first task runs the user's shell.
    if "WORLD_SIZE" in environment or tasks == 1 or "SLURM_PTY_PORT" in environment:
        return
    if "SLURM_STEP_NODELIST" not in environment:
        if environment.get("SLURM_PROCID", "0") != "0":
            raise UserError(
                f"This is task {environment['SLURM_PROCID']} of Slurm's {tasks}, and SLURM_STEP_NODELIST does not say "
                "where the others are. Each would train alone. Start them with srun, or with torchrun."
            )
        log.warning("This Slurm job has %d tasks, and this is one process. Put srun before it to use them all.", tasks)
        return
    if "MASTER_ADDR" not in environment:
        on_one_node = environment.get("SLURM_STEP_NUM_NODES") == "1"
        environment["MASTER_ADDR"] = "localhost" if on_one_node else _first_node(environment["SLURM_STEP_NODELIST"])
    # Jobs that share a node need different ports. These lie below the range from which Linux picks for itself.
    job, step = (int(environment.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    environment.setdefault("MASTER_PORT", str(15_000 + (16 * job + step) % 14_000))
    # Such as 8(x2), or 3,2 for uneven nodes, of which the first has the most.
    on_a_node = environment.get("SLURM_STEP_TASKS_PER_NODE", str(tasks)).replace("(", ",").partition(",")[0]
    environment.update(WORLD_SIZE=str(tasks), RANK=environment["SLURM_PROCID"], LOCAL_WORLD_SIZE=on_a_node)
    environment["LOCAL_RANK"] = environment["SLURM_LOCALID"]


def launched_processes() -> int:
    """The number of processes that torchrun, accelerate or MPI says it has started."""
    names = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
    return max(int(os.environ.get(name, 1)) for name in names)


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def check_ranks_have_gpus(visible: int) -> None:
    """Raises if the node has more ranks than GPUs. One visible GPU is allowed outside torchrun, which shows each rank
    all of them: a scheduler may show each rank only its own."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks > visible and (visible > 1 or _is_under_torchrun()):
        raise UserError(f"This node has {ranks} processes and {visible} GPU(s). Start one process for each GPU.")


def cores_of_this_rank() -> int:
    """The cores that this process may use, divided among the node's ranks unless Slurm has done that already."""
    import loky

    usable, ranks = loky.cpu_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if "SLURM_CPUS_PER_TASK" in os.environ and not _is_under_torchrun():
        return min(usable, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, usable // ranks)


def require_gloo_interface() -> None:
    """Raises for a job on several nodes if this host's name resolves to loopback, as on Debian and Ubuntu. gloo would
    listen there, out of the other nodes' reach."""
    master = os.environ.get("MASTER_ADDR", "localhost")
    spans_nodes = os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    if not spans_nodes or "GLOO_SOCKET_IFNAME" in os.environ or master == "localhost" or master.startswith("127."):
        return
    if _is_loopback(socket.gethostname()):
        raise UserError(
            "This host's name points at loopback, so the other nodes could not reach it. Set GLOO_SOCKET_IFNAME to "
            "the network interface that joins the nodes, such as eth0."
        )


def launcher_precision() -> str | None:
    """accelerate's --mixed_precision, or None for `no`, which accelerate also reports when it was not set."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if asked not in ("no", "bf16", "fp16"):
        raise UserError(f"accelerate's mixed_precision {asked} is not supported. Use bf16, fp16 or no.")
    return None if asked == "no" else asked


def _is_loopback(host: str) -> bool:
    """Whether the host resolves to loopback, or does not resolve, in which case gloo falls back to loopback."""
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return True
