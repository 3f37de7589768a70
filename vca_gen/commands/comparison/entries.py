"""The settings of a comparison, and what it trains: each variant's settings, at each learning rate."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat

from vca_gen.attention.registry import list_attentions, options_by_mixer
from vca_gen.data.opening import is_cache
from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings.base import UserPath, as_items, as_list, flag
from vca_gen.runtime.settings.config_files import config_layers, shipped_configs
from vca_gen.runtime.settings.limits import BatchSize, SampleCount, SamplingSteps, Seed
from vca_gen.runtime.settings.resolver import Layers, Origin, merge
from vca_gen.runtime.tables import Figure
from vca_gen.training.config import RunConfig
from vca_gen.weights.card import USUAL_CFG_SCALE, ModelCard

log = logging.getLogger(__name__)
# Between a variant's name and its learning rate.
RATE_MARK = "@"
_HELD_OUT_IMAGES, _USUAL_STEPS = "held-out.npz", 25


class CompareConfig(SamplerConfig, RunConfig):
    """The settings of `vca-gen compare`: the variants, seeds and scoring, and the training settings that they share."""

    auto: bool | None = None
    """Plan the runs from the data and the machine, all alike. By default unless both a model and a length are given."""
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
    num_sampling_steps: SamplingSteps | None = None  # type: ignore[assignment]
    """Their sampling steps. By default the model's own, or else 25."""
    batch_size: BatchSize = 250
    """Samples at a time."""
    drop_conditions: bool = False
    """For models with conditions, where --val-path is no cache that could lend them some: go without them."""
    report: bool = True
    """Time the variants and write the report. Turn it off in jobs that share out the runs, then run once more."""
    out: UserPath = Path("results/compare")
    """The folder for the runs and the report. The same command again continues it."""

    @property
    def reference(self) -> str:
        return self.ref or str(self.val_path or self.out / _HELD_OUT_IMAGES)

    def reading(self) -> ReadConfig:
        """The settings for reading the reference, which may be --val-path."""
        return ReadConfig.derived(self.part(ReadConfig) | {"split": self.split if self.ref else self.val_split})

    def sampling(self, card: ModelCard) -> SamplerConfig:
        """How that model is sampled for its score."""
        steps = self.num_sampling_steps or card.sampling.get("num_sampling_steps", _USUAL_STEPS)
        layers = self.as_layers().only(SamplerConfig.model_fields)
        return SamplerConfig.resolve(layers.add(Origin.DERIVED, {"num_sampling_steps": steps}))

    def grid_scale(self, card: ModelCard) -> float:
        """The guidance of that model's row in the grid."""
        return card.default_guidance(USUAL_CFG_SCALE if self.cfg_scale is None else self.cfg_scale)

    @property
    def condition_cache(self) -> Path | None:
        """The held-out cache, whose examples lend their conditions to the scored samples."""
        return self.val_path if self.val_path and is_cache(self.val_path) else None


# A variant's file may be a whole recipe, but a comparison means nothing unless these are the same for all.
_ALWAYS_SHARED = (
    *("data_path", "labels", "split", "label_column", "image_column", "max_steps", "epochs"),
    *("val_path", "val_labels", "val_split", "val_share", "val_samples"),
)


def _variant(name: str) -> tuple[str, Layers]:
    """A folder name, and the training settings that make the variant."""
    if all(part in list_attentions() for part in name.split(",")):
        return name, Layers().add(Origin.TYPED, {"attention": name})
    ablations = {path.stem: path for key, path in shipped_configs().items() if key.startswith("attention/")}
    if name in ablations:
        return name, config_layers(str(ablations[name]), RunConfig)
    if name in shipped_configs() or Path(name).is_file():
        return Path(name).stem, config_layers(name, RunConfig)
    hint = suggestion(name, [*list_attentions(), *ablations])
    raise UserError(f"The variant '{name}' is no mixer, shipped ablation or file.{hint}")


def _warn_of_overruled(name: str, variant: RunConfig, shared: dict[str, Any]) -> None:
    """Warns where a variant's own setting overrides a shared one, since elsewhere a flag wins over a file."""
    own = variant.to_store(shared)
    wanted = merge(own, shared)
    if lost := [key for key in shared if key not in own or own[key] != wanted[key]]:
        log.warning("The variant %s has its own %s, in place of the shared.", name, ", ".join(map(flag, sorted(lost))))


def _shared_options(given: dict[str, Any], known: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The shared attention options that the `known` mixers have. Each goes under its mixer's name, so that a
    variant's own wins."""
    plain = {mixer: {key: given[key] for key in given if key in options} for mixer, options in known.items()}
    return merge(plain, {mixer: given[mixer] for mixer in known if mixer in given})


def _over_the_shared(shared: Layers, own: Layers) -> Layers:
    """A variant's own settings beat even the flags. Those of a shipped config may still be without effect."""
    values, origins = own.without(_ALWAYS_SHARED).resolve()
    of_ours = [name for name in values if origins[name] == Origin.SHIPPED_CONFIG]
    return shared.add(Origin.TYPED, values).excusing(of_ours)


def _variant_settings(config: CompareConfig) -> dict[str, Layers]:
    """Each variant's training settings, by name. All are checked here, before the first one trains."""
    names = RunConfig.model_fields.keys() - {"attention", "attention_options"}
    shared = config.as_layers().only(names)
    chosen = list(map(_variant, [*config.variants, *config.single_seed_variants]))
    if not all(own.values.keys() <= {"attention", "attention_options"} for _, own in chosen):
        shared = shared.excusing(names)  # A shared setting may be meant for only some of the recipes.
    if "score_every" in shared.values and not config.score_ref:
        shared = shared.add(Origin.DERIVED, {"score_ref": config.reference})
    typed = {name for name in names if not config.is_open(name)} - ({"lr", "lr_by_width"} if config.lrs else set())
    variants = {}
    used = set(list_attentions())
    for name, own in chosen:
        if name in variants:
            raise UserError(f"Two variants are named '{name}'. Give each its own name.")
        mixers = as_items(own.values.get("attention", "vca"))
        known = options_by_mixer(mixers, {})
        used.update(*known.values())
        attention = {"attention": "vca", "attention_options": _shared_options(config.attention_options, known)}
        variants[name] = _over_the_shared(shared.add(Origin.TYPED, attention), own)
        parsed = RunConfig.resolve(variants[name])
        options_by_mixer(mixers, parsed.attention_options)
        if config.internal_guidance != 1 and not parsed.early_head and not parsed.init_from:
            raise UserError(f"--internal-guidance needs --early-head in every variant, and {name} has none.")
        _warn_of_overruled(name, parsed, config.to_store(typed))
    if unused := config.attention_options.keys() - used:
        raise UserError(f"No variant has the option '{min(unused)}'.")
    return variants


@dataclass
class Entry:
    """One variant at one learning rate, and what has been found of it."""

    name: str
    variant: str
    settings: Layers
    seeds: list[int]
    lr: float | None = None
    """Its rate of --lrs."""
    runs: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Each finished seed's record, as comparison.json holds it."""
    costs: dict[str, Any] = field(default_factory=dict)
    diverged_with: int | None = None

    def run_settings(self, folder: Path, seed: int) -> Layers:
        return self.settings.add(Origin.DERIVED, {"run_dir": folder, "global_seed": seed, "auto": False})

    def described(self) -> dict[str, Any]:
        if self.name == self.variant:
            return {"name": self.name}
        return {"name": self.name, "recipe": self.variant, "lr": self.lr}

    def by_seed(self, key: str) -> dict[int, Any]:
        return {seed: run[key] for seed, run in self.runs.items()}

    def figure(self, key: str) -> Figure:
        return Figure.over(list(self.by_seed(key).values()))

    @property
    def is_copying(self) -> bool:
        return any(self.by_seed("is_copying").values())

    @property
    def first_run(self) -> dict[str, Any]:
        return self.runs[self.seeds[0]]


def entries_of(config: CompareConfig) -> list[Entry]:
    entries = []
    for number, (variant, settings) in enumerate(_variant_settings(config).items()):
        seeds = config.seeds if number < len(config.variants) else config.seeds[:1]
        for lr in dict.fromkeys(config.lrs):
            entries.append(
                Entry(f"{variant}{RATE_MARK}{lr:g}", variant, settings.add(Origin.TYPED, {"lr": lr}), seeds, lr)
            )
        if not config.lrs:
            entries.append(Entry(variant, variant, settings, seeds))
    return entries
