"""DiT's diffusion: noise prediction with a learned variance (Nichol and Dhariwal, arXiv 2102.09672).

Step 0 is nearly data and step 999 nearly noise.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.diffusion.objective import Objective
from vca_gen.diffusion.samplers import SolverConfig, once_a_step, register_sampler
from vca_gen.runtime.errors import UserError

TRAINING_STEPS = 1000
CLEAN = -1
"""The time that stands for clean data, one past the last step."""


def respace(count: int) -> list[int]:
    """`count` evenly spaced steps. The stride is added up, not multiplied, because the original rounds that way."""
    if not 2 <= count <= TRAINING_STEPS:
        raise UserError(f"DiT samples in 2 to {TRAINING_STEPS} steps, not {count}. Change --num-sampling-steps.")
    stride = (TRAINING_STEPS - 1) / (count - 1)
    return [round(position) for position in itertools.accumulate([stride] * (count - 1), initial=0.0)]


class Schedule:
    """The float64 coefficient tables of the diffusion chain that visits only `steps`."""

    def __init__(self, steps: Sequence[int] = range(TRAINING_STEPS)) -> None:
        training_betas = torch.linspace(1e-4, 0.02, TRAINING_STEPS, dtype=torch.float64)
        self.alpha_bar = (1 - training_betas).cumprod(0)[list(steps)]
        self.alpha_bar_before = F.pad(self.alpha_bar[:-1], (1, 0), value=1.0)
        beta = 1 - self.alpha_bar / self.alpha_bar_before
        # The posterior q(x_{t-1} | x_t, data): Ho et al., arXiv 2006.11239, eq. 7.
        self.data_weight = beta * self.alpha_bar_before.sqrt() / (1 - self.alpha_bar)
        self.noisy_weight = (1 - self.alpha_bar_before) * (1 - beta).sqrt() / (1 - self.alpha_bar)
        variance = beta * (1 - self.alpha_bar_before) / (1 - self.alpha_bar)
        # The variance is zero at the first step, so the second step's is used for its log.
        self.least_log_variance = torch.cat([variance[1:2], variance[1:]]).log()
        self.most_log_variance = beta.log()


def learned_log_variance(output: Tensor, least: Tensor | float, most: Tensor | float) -> Tensor:
    return (output + 1) / 2 * (most - least) + least


def _discretised_log_likelihood(data: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """The log-likelihood of `data` under a Gaussian discretised to 256 bins on [-1, 1], with open tails.

    It uses the tanh approximation of the normal CDF, as the original does.
    """

    def cdf(edge: float) -> Tensor:
        z = (data - mean + edge) * torch.exp(-0.5 * log_variance)
        return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))

    upper = torch.where(data > 0.999, 1.0, cdf(1 / 255))
    lower = torch.where(data < -0.999, 0.0, cdf(-1 / 255))
    return (upper - lower).clamp(min=1e-12).log()


class DiffusionObjective(Objective):
    """DiT's objective: the noise's mean squared error, and a variational bound that trains the variance.

    Args:
        device: Where its tables start. Like any module, it can be moved.
    """

    family = "DiT"
    samplers = ("ddpm", "ddim", "dpmpp", "unipc")
    _table: Tensor

    @staticmethod
    def noise_level(t: float) -> float:
        return t / (TRAINING_STEPS - 1)

    @staticmethod
    def time_at(noise_level: float) -> float:
        return round(noise_level * (TRAINING_STEPS - 1))

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        schedule = Schedule()
        columns = [
            schedule.alpha_bar.sqrt(),
            (1 - schedule.alpha_bar).sqrt(),
            schedule.data_weight,
            schedule.least_log_variance,
            schedule.most_log_variance,
        ]
        self.register_buffer("_table", torch.stack(columns).float().to(device), persistent=False)

    def times(self, uniform: Tensor) -> Tensor:
        return (uniform * TRAINING_STEPS).long().clamp(max=TRAINING_STEPS - 1)

    def noised(self, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        signal, spread = self._table[:2, t, None, None, None]
        return signal * data + spread * noise

    def terms(self, output: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """For each example, the noise's mean squared error and the variational bound in bits."""
        signal, spread, data_weight, least, most = self._table[:, t, None, None, None]
        channels = data.shape[1]
        miss = output[:, :channels] - noise
        mse = miss.square().mean((1, 2, 3))
        if output.shape[1] == channels:
            return mse, torch.zeros_like(mse)
        log_variance = learned_log_variance(output[:, channels:], least, most)
        # The bound trains the variance alone. The true mean less the model's is written so that nothing cancels.
        mean_gap = data_weight * spread / signal * miss.detach()
        kl = 0.5 * (log_variance - least - 1 + (least - log_variance).exp() + mean_gap**2 * (-log_variance).exp())
        last = -_discretised_log_likelihood(data, data - mean_gap, log_variance)
        return mse, torch.where(t.view(-1, 1, 1, 1) == 0, last, kl).mean((1, 2, 3)) / math.log(2)

    def loss(self, output: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        mse, bound = self.terms(output, data, noise, t)
        return mse + bound


@register_sampler("ddpm", SolverConfig, stepwise=True, families=("DiT",), calls=once_a_step, reads=("clip_denoised",))
@register_sampler(
    "ddim", SolverConfig, stepwise=True, families=("DiT",), calls=once_a_step, reads=("clip_denoised", "eta")
)
def sample_chain(field: Any, x: Tensor, times: Sequence[float], options: Any) -> Tensor:
    """DDPM, or DDIM (Song et al., arXiv 2010.02502, eq. 12), whichever `options.sampler` names."""
    x, times = field.trajectory.begin(x, [*reversed(respace(len(times) - 1)), CLEAN])
    steps = [int(t) for t in reversed(times[:-1])]
    schedule = Schedule(steps)
    channels = x.shape[1]
    for index in reversed(range(len(steps))):
        output = field.network(x, steps[index])
        alpha_bar, before = schedule.alpha_bar[index].item(), schedule.alpha_bar_before[index].item()
        data = (x - math.sqrt(1 - alpha_bar) * output[:, :channels]) / math.sqrt(alpha_bar)
        if options.clip_denoised:
            data = data.clamp(-1, 1)
        if index == 0:
            break
        least, most = schedule.least_log_variance[index].item(), schedule.most_log_variance[index].item()
        if options.sampler == "ddpm":
            spread: Any = math.exp(least / 2)
            if output.shape[1] > channels:
                spread = (learned_log_variance(output[:, channels:], least, most) / 2).exp()
            mean = schedule.data_weight[index].item() * data + schedule.noisy_weight[index].item() * x
            x = mean + spread * field.noise()
        else:
            fresh = options.eta * math.exp(least / 2)
            noise = (x - math.sqrt(alpha_bar) * data) / math.sqrt(1 - alpha_bar)
            x = math.sqrt(before) * data + math.sqrt(1 - before - fresh**2) * noise
            if fresh:
                x = x + fresh * field.noise()
        x = field.trajectory.after_step(x, steps[index - 1])
    return field.trajectory.after_step(data, CLEAN)
