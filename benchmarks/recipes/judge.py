"""The judge of the recipes' comparison: a small classifier of the real latents, on whose features distances are taken.

Decoding a thousand samples costs a CPU more than training the model that drew them, so the judge reads latents.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from vca_gen import Gaussian, frechet_distance, open_dataset
from vca_gen.data.dataset import Dataset

_BATCH = 100


def _rows(examples: Dataset) -> tuple[Tensor, Tensor]:
    """Every example in both flips."""
    count = len(examples)
    return examples.read_batch(list(range(count)) * 2, [False] * count + [True] * count)


def _drawn(examples: Dataset, rows: Tensor, generator: torch.Generator | None) -> Tensor:
    return examples.latents(rows, torch.randn(len(rows), *examples.shape, generator=generator))


class Judge(nn.Module):
    def __init__(self, folder: Path, epochs: int) -> None:
        """`folder` holds the caches `train` and `test`. The judge is trained once, and kept beside them."""
        super().__init__()
        examples, held_out = open_dataset(folder / "train"), open_dataset(folder / "test")
        generator, path = torch.Generator().manual_seed(0), folder / "judge.safetensors"
        rows, labels = _rows(examples)
        channels, side, _ = examples.shape
        torch.manual_seed(0)
        self.features = nn.Sequential(
            nn.Conv2d(channels, 32, 3, stride=side // 16 + 1, padding=1), nn.GELU(),
            nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.GELU(), nn.Conv2d(64, 64, 3, padding=1), nn.GELU(),
            nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten()), nn.Linear(64 * 4 * 4, 64),
        )  # fmt: skip
        self.head = nn.Sequential(nn.GELU(), nn.Linear(64, 10))
        if not path.exists():
            self._fit(examples, rows, labels, epochs)
            save_model(self, path)
        load_model(self.requires_grad_(False), path)
        self.reference = Gaussian.fit(self.features(_drawn(examples, rows, generator)))
        rows, labels = _rows(held_out)
        real = _drawn(held_out, rows, generator)
        self.accuracy = (self.head(self.features(real)).argmax(1) == labels).float().mean().item()
        self.distance_of_real_images = self.distance(real)

    def _fit(self, examples: Dataset, rows: Tensor, labels: Tensor, epochs: int) -> None:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * math.ceil(len(rows) / _BATCH))
        for _ in range(epochs):
            for chosen in torch.randperm(len(rows)).split(_BATCH):
                optimizer.zero_grad()
                logits = self.head(self.features(_drawn(examples, rows[chosen], None)))
                F.cross_entropy(logits, labels[chosen]).backward()
                optimizer.step()
                schedule.step()

    def distance(self, latents: Tensor) -> float:
        return frechet_distance(Gaussian.fit(self.features(latents.cpu())), self.reference)
