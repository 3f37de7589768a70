"""A forward pass on the meta device, which finds what a model cannot do before any work is spent on it."""

import math
from collections.abc import Sequence

import torch

from vca_gen.models.config import ModelConfig
from vca_gen.models.cost import example_inputs
from vca_gen.models.network import build_network
from vca_gen.runtime.errors import UserError, first_line


def _failure(config: ModelConfig, input_size: Sequence[int], routed: bool = False) -> str | None:
    """The error of one forward pass at that size, if there is one."""
    with torch.device("meta"), torch.no_grad():
        route = {}
        if routed:
            route["route"] = torch.empty(1, math.prod(config.grid_of(input_size)) // 4, dtype=torch.long)
        try:
            build_network(config)(*example_inputs(config, input_size), **route)
        except (RuntimeError, ValueError, AssertionError) as error:
            return first_line(error)
    return None


def require_runnable(config: ModelConfig, routed: bool) -> None:
    """Raises if the model cannot take its class tokens, one of its sizes of input, or a route's half grid."""
    if not (routed or config.class_tokens or config.buckets):
        return
    if _failure(config.replace(class_tokens=0), config.input_size):
        return  # A user's own part may need real values, so the meta device says nothing of it.

    def refuse(problem: str | None, what: str, mend: str) -> None:
        if problem:
            raise UserError(f"{config.description} cannot take {what} ({problem}). Use vca or softmax, or {mend}.")

    if config.class_tokens:
        refuse(_failure(config, config.input_size), "class tokens", "leave class_tokens out of --model-options")
    for height, width in config.input_sizes[1:]:
        refuse(_failure(config, (height, width)), f"the {height} x {width} of --buckets", "one --image-size")
    if routed:
        refuse(_failure(config, config.input_size, routed=True), "the half grid of --route", "pass --no-route")
