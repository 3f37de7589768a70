"""The plan of a run, and its description for the user and for the run's folder."""

import functools
from dataclasses import dataclass, field
from typing import Any

import yaml

from vca_gen.data.dataset import Dataset
from vca_gen.data.description import DataDescription
from vca_gen.models.building import empty_model
from vca_gen.models.cost import parameter_count
from vca_gen.runtime.errors import first_few
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.loss import LEAST_ALIGNED_WIDTH, Loss
from vca_gen.training.schedule import Schedule, milestones_of
from vca_gen.weights.card import LoadedWeights, ModelCard


@dataclass(frozen=True)
class UnitCosts:
    """The seconds that each kind of work takes on one of the run's processes. They are zero where none was timed."""

    step: float = 0
    """One training step with no speed-ups, once its batch is ready."""
    forward: float = 0
    """One image through the network, without gradients. The next four are for one picture too."""
    read: float = 0
    encode: float = 0
    decode: float = 0
    features: float = 0
    distance: float = 0
    """One Fréchet distance."""
    memory: int = 0
    """The bytes that a process needs on its device."""


@dataclass(kw_only=True)
class Plan:
    """A checked run that is ready to start. Nothing below it infers, inherits or rewrites a setting."""

    config: TrainConfig
    card: ModelCard
    schedule: Schedule
    data: DataDescription
    examples: Dataset
    held_out: Dataset | None
    loss: Loss
    start: LoadedWeights | None
    """The weights that a new run fine-tunes."""
    record: dict[str, Any]
    """What each checkpoint says about the run, besides its progress."""
    origin: str = ""
    """Tells this run's work from that of others, wherever its folder is moved."""
    is_automatic: bool
    """Whether the automatic plan has just chosen its settings."""
    notes: list[str]
    """What that plan has to say of the data."""
    takes_new_data: bool
    """Whether it resumes on other pictures than it had."""
    costs: UnitCosts = field(default_factory=UnitCosts)

    @functools.cached_property
    def parameters(self) -> int:
        return parameter_count(empty_model(self.card.model))

    @property
    def size_of_the_set(self) -> int:
        """The pictures of --data-path, with any that --val-share holds out."""
        return len(self.examples) + (len(self.held_out or []) if self.config.val_share else 0)

    def card_now(self) -> ModelCard:
        """The card of the weights at the schedule's step."""
        step, recipe = self.schedule.step, self.card.recipe
        recipe = recipe | {name: value for name, value in self.schedule.milestones.items() if name in recipe}
        return self.card.replace(step=step, ema_initial_share=self.config.ema_initial_share(step), recipe=recipe)

    def record_now(self) -> dict[str, Any]:
        """The record for a checkpoint at the schedule's step."""
        return self.record | {
            "identity": self.record["identity"] | self.schedule.milestones,
            "schedule": self.schedule.record().model_dump(mode="json"),
            "data": self.data.model_dump(mode="json"),
        }

    def all_settings(self) -> dict[str, Any]:
        """Every setting of the run, as written to its config.yaml."""
        config, card, schedule = self.config, self.card, self.schedule
        settings = config.model_dump(mode="json", include=set(RunConfig.model_fields))
        settings |= self.record["settings"] | self.data.reading
        # A step count derived from this run's length is left empty, so that a run of another length derives its own.
        # One derived from an earlier length is written out, or the file would not reproduce this run.
        usual = milestones_of(config, schedule.most)
        settings |= {name: None if step == usual[name] else step for name, step in schedule.milestones.items()}
        settings |= {"vae": card.vae, "image_size": card.bucket_budget or card.image_size}
        settings |= {"buckets": bool(card.bucket_budget), "plugin": config.load_plugins()}
        if config.lr_by_width:
            settings["lr"] = None
        if config.max_steps:
            settings["epochs"] = None
        if card.model.in_channels in (1, 3):
            settings["channels"] = card.model.in_channels
        return settings

    def headline(self) -> str:
        model = self.card.model
        line = (
            f"{model.description}, {self.parameters:,} parameters, "
            f"on {len(self.examples):,} examples in {len(self.card.class_names):,} class(es)."
        )
        if model.conditions:
            given = [each for name, form in model.conditions.items() for each in form.names or [name]]
            line += f" It is also conditioned on: {', '.join(given)}."
        if teacher := self.config.teacher_of(model):
            return f"{line} It is aligned to {teacher}."
        if self.config.align_teacher:
            return f"{line} It is under {LEAST_ALIGNED_WIDTH} wide, so it is not aligned."
        return line

    def describe(self) -> str:
        card, size = self.card, self.config.global_batch_size
        epochs = self.schedule.end * size / len(self.examples)
        lines = [
            self.headline(),
            f"Classes: {first_few(card.class_names, 8)}",
            f"The model sees {' x '.join(map(str, self.examples.shape))}, from {card.image_size} px images.",
            f"Steps {self.schedule.step:,} to {self.schedule.end:,} at batch {size:,}: {epochs:,.1f} epochs.",
            f"The learning rate is {self.config.lr:.3g}.",
            "This was a dry run: no run folder was made or changed.",
        ]
        return yaml.safe_dump(self.all_settings(), allow_unicode=True) + "\n" + "\n".join(lines)
