"""The plan of a run, and its description for the user and for the run's folder."""

from dataclasses import dataclass
from typing import Any

import yaml

from vca_gen.data.dataset import Dataset
from vca_gen.models.building import empty_model
from vca_gen.models.cost import parameter_count
from vca_gen.runtime.errors import first_few
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.loss import LEAST_ALIGNED_WIDTH, Loss
from vca_gen.weights.card import LoadedWeights, ModelCard


def steps_by_length(config: RunConfig, end: int) -> dict[str, int]:
    """The default `decay_steps` and `route_until` of a run of that length, where it uses them."""
    steps = {}
    if config.lr_schedule == "cosine":
        steps["decay_steps"] = end
    if config.route:
        steps["route_until"] = max(1, end * 4 // 5)
    return steps


@dataclass(kw_only=True)
class Plan:
    """A checked run that is ready to start. Nothing below it infers, inherits or rewrites a setting."""

    config: TrainConfig
    card: ModelCard
    examples: Dataset
    held_out: Dataset | None
    loss: Loss
    start: LoadedWeights | None
    """The weights that a new run fine-tunes."""
    first_step: int
    end: int
    record: dict[str, Any]
    """What each checkpoint says about the run, besides its progress."""
    notes: list[str]
    """What an automatic plan has to say of the data."""

    def all_settings(self) -> dict[str, Any]:
        """Every setting of the run, as written to its config.yaml."""
        config, card = self.config, self.card
        settings = config.model_dump(mode="json", include=set(RunConfig.model_fields)) | self.record["settings"]
        # A step count derived from this run's length is left empty, so that a run of another length derives its own.
        # One derived from an earlier length is written out, or the file would not reproduce this run.
        for name, step in steps_by_length(config, self.end).items():
            if getattr(config, name) == step:
                settings[name] = self.record["settings"].get(name)
            else:
                settings[name] = getattr(config, name)
        settings |= {"vae": card.vae, "image_size": card.bucket_budget or card.image_size}
        settings |= {"buckets": bool(card.bucket_budget), "plugin": config.load_plugins()}
        if config.lr_by_width:
            settings["lr"] = None
        if card.model.in_channels in (1, 3):
            settings["channels"] = card.model.in_channels
        return settings

    def headline(self) -> str:
        model = self.card.model
        line = (
            f"{model.description}, {parameter_count(empty_model(model)):,} parameters, "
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
        epochs = self.end * size / len(self.examples)
        lines = [
            self.headline(),
            f"Classes: {first_few(card.class_names, 8)}",
            f"The model sees {' x '.join(map(str, self.examples.shape))}, from {card.image_size} px images.",
            f"Steps {self.first_step:,} to {self.end:,} at batch {size:,}: {epochs:,.1f} epochs.",
            f"The learning rate is {self.config.lr:.3g}.",
            "This was a dry run: no run folder was made or changed.",
        ]
        return yaml.safe_dump(self.all_settings(), allow_unicode=True) + "\n" + "\n".join(lines)
