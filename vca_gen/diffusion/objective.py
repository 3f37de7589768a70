"""The family picks the objective: DiT is diffusion and SiT is flow."""

import torch

from vca_gen.diffusion.ddpm import DiffusionObjective
from vca_gen.diffusion.flow import FlowConfig, FlowObjective

Objective = DiffusionObjective | FlowObjective


def objective_for(family: str, flow: FlowConfig, device: torch.device) -> Objective:
    return DiffusionObjective(device) if family == "DiT" else FlowObjective(flow)
