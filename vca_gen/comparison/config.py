"""The settings of a comparison."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat

from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.runtime.limits import BatchSize, SampleCount, SamplingSteps, Seed
from vca_gen.runtime.settings import UserPath, as_items, as_list
from vca_gen.training.config import RunConfig

_HELD_OUT_IMAGES = "held-out.npz"


class CompareConfig(SamplerConfig, RunConfig):
    """The settings of `vca-gen compare`: the variants, seeds and scoring, and the training settings that they share."""

    variants: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)] = ["softmax", "vca"]
    """Mixers' names, shipped configs such as vca-no-local or fast, or config files. The first is the baseline."""
    seeds: Annotated[list[Seed], BeforeValidator(as_items), Field(min_length=1)] = [0, 1, 2]
    """Each variant trains once with each."""
    lrs: Annotated[list[PositiveFloat], BeforeValidator(as_items)] = []
    """Train each variant at each of these learning rates, and mark its best."""
    single_seed_variants: Annotated[list[str], BeforeValidator(as_list)] = []
    """More variants, which train with the first seed only."""
    val_path: UserPath | None = None
    """Held-out images or their cache, for the loss and by default for the distance."""
    ref: str | None = None
    """The distance's reference, as evaluate's --ref. By default --val-path."""
    num_fid_samples: SampleCount = 5000
    """Unguided samples in each distance."""
    num_sampling_steps: SamplingSteps = 25
    """Their sampling steps."""
    batch_size: BatchSize = 250
    """Samples at a time."""
    report: bool = True
    """Time the variants and write the report. Turn it off in jobs that share out the runs, then run once more."""
    out: UserPath = Path("results/compare")
    """The folder for the runs and the report. The same command again continues it."""

    @property
    def reference(self) -> str:
        return self.ref or str(self.val_path or self.out / _HELD_OUT_IMAGES)
