"""Keeps non-finite steps away from the weights, and scales fp16's loss. It lives on the device and never syncs."""

import torch
from torch import Tensor

_FIRST_SCALE, _GROWTH_INTERVAL = 65536.0, 2000


class Guard:
    """Counts the steps skipped for a non-finite gradient, and adjusts fp16's dynamic loss scale."""

    def __init__(self, device: torch.device, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self.loss_scale = torch.tensor(_FIRST_SCALE if scales_loss else 1.0, device=device)
        self.skipped, self.streak, self._clean_steps = (torch.tensor(0, device=device) for _ in range(3))

    def record(self, finite: Tensor) -> None:
        self.skipped += ~finite
        # An overflow that a smaller loss scale can still fix is routine, so it does not count towards stopping.
        self.streak.copy_(torch.where(finite, 0, self.streak + (self.loss_scale <= 1)))
        if self.scales_loss:
            self._clean_steps.copy_(torch.where(finite, self._clean_steps + 1, 0))
            growth = torch.where(self._clean_steps % _GROWTH_INTERVAL == 0, 2.0, 1.0)
            self.loss_scale.mul_(torch.where(finite, growth, 0.5)).clamp_(min=1)

    def state(self) -> dict[str, Tensor]:
        scaling = {"loss_scale": self.loss_scale, "clean_steps": self._clean_steps} if self.scales_loss else {}
        return {"skipped": self.skipped, "streak": self.streak} | scaling
