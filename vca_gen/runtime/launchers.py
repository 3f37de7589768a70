"""What a launcher asks for through the environment: followed where we can, and otherwise refused or named."""

import ipaddress
import logging
import os
import socket
from contextlib import suppress

from vca_gen.runtime.errors import UserError

log = logging.getLogger(__name__)
_SHARDING = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "tensor, context or sharded parallelism",
    "ACCELERATE_USE_SAGEMAKER": "SageMaker",
}
# For each, the values that ask for nothing, and the flag of ours that does its job.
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


def launcher_precision() -> str | None:
    """accelerate's --mixed_precision. It also says `no` when it was told nothing, so that is no wish."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if asked not in ("no", "bf16", "fp16"):
        raise UserError(f"accelerate's mixed_precision {asked} is not supported. Use bf16, fp16 or no.")
    return None if asked == "no" else asked


def _is_loopback(host: str) -> bool:
    """A name that does not resolve counts too, since gloo then falls back to loopback."""
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return True


def _interface_towards(master: str) -> str | None:
    import psutil

    addresses = {
        address.address: name
        for name, found in sorted(psutil.net_if_addrs().items())
        for address in found
        if address.family == socket.AF_INET and psutil.net_if_stats()[name].isup
    }
    if not _is_loopback(master):
        # Connecting a datagram socket sends nothing. It only looks the route up.
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((master, 1))
            return addresses.get(probe.getsockname()[0])
    # This is the master, whose own name tells nothing of the way that the others reach it.
    outward = [name for name in addresses.values() if not name.startswith(("lo", "docker", "virbr", "br-"))]
    preferred = tuple(os.environ.get("NCCL_SOCKET_IFNAME", "").lstrip("=").split(","))
    return next((name for name in outward if name.startswith(preferred)), next(iter(outward), None))


def choose_gloo_interface() -> None:
    """gloo listens where the host's name points. Debian and Ubuntu point it at loopback, out of other nodes' reach."""
    environment, master = os.environ, os.environ.get("MASTER_ADDR", "localhost")
    spans_nodes = environment.get("LOCAL_WORLD_SIZE") != environment.get("WORLD_SIZE")
    if not spans_nodes or "GLOO_SOCKET_IFNAME" in environment or master == "localhost" or master.startswith("127."):
        return
    if _is_loopback(socket.gethostname()) and (interface := _interface_towards(master)):
        environment["GLOO_SOCKET_IFNAME"] = interface
        log.info(
            "This host's name points at loopback, so the ranks meet over %s. GLOO_SOCKET_IFNAME sets it.", interface
        )
