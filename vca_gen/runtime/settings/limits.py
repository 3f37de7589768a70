"""The largest sizes that are accepted. Each is far above real use, so what lies beyond it is a slip of the keyboard."""

from typing import Annotated

from pydantic import Field

MOST_IMAGE_SIDE = 8192
MOST_TOKENS = 512 * 512
MOST_BATCH = 2**17
MOST_SAMPLES = 10_000_000
MOST_GRID_IMAGES = 100_000
MOST_SAMPLING_STEPS = 100_000
MOST_TRAINING_STEPS = 10**12
MOST_MINUTES = 10**7
MOST_CLASSES = 1_000_000
MOST_WORKERS = 256
MOST_POOL_CELLS = 128 * 128
MOST_MIXER_SIZE = 4096
MOST_STRENGTH = 1000

ImageSide = Annotated[int, Field(gt=0, le=MOST_IMAGE_SIDE)]
BatchSize = Annotated[int, Field(gt=0, le=MOST_BATCH)]
SampleCount = Annotated[int, Field(ge=2, le=MOST_SAMPLES)]
SamplingSteps = Annotated[int, Field(gt=0, le=MOST_SAMPLING_STEPS)]
TrainingSteps = Annotated[int, Field(gt=0, le=MOST_TRAINING_STEPS)]
ClassCount = Annotated[int, Field(gt=0, le=MOST_CLASSES)]
Workers = Annotated[int, Field(ge=0, le=MOST_WORKERS)]
Strength = Annotated[float, Field(ge=0, le=MOST_STRENGTH)]
"""That of a guidance, or of a sampler's noise."""
# What torch's generators take.
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
