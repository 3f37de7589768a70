"""The settings of a training run."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from vca_gen.attention.registry import MixerPattern
from vca_gen.data.conditions import DropoutConfig
from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.families import has_flow
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.evaluation.metrics.features import FeatureConfig, metric_name, metric_on
from vca_gen.models.config import TRANSFORMER, Family, ModelName
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.settings.base import Settings, UserPath, as_items
from vca_gen.runtime.settings.limits import (
    MOST_MINUTES,
    MOST_SAMPLES,
    MOST_TRAINING_STEPS,
    SampleCount,
    TrainingSteps,
    Workers,
)
from vca_gen.training.loss import RecipeConfig
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.planning.datasets import RunDataConfig
from vca_gen.training.recipes.loss_plan import LossPlan
from vca_gen.training.step import SpeedConfig
from vca_gen.training.tracking import TrackerConfig
from vca_gen.weights.loading import LoadConfig


class MonitorConfig(ReadConfig, FeatureConfig):
    """The settings of the previews, the held-out loss and the periodic scores."""

    sample_every: NonNegativeInt = 10_000
    """Steps between preview grids. The last step gets one too. 0 turns them off."""
    cfg_scale: float | None = None
    """The guidance of previews. It has no bearing on the trained model."""
    preview_steps: int = Field(25, ge=2, le=1000)
    """Sampling steps of previews and of the periodic score."""
    val_every: PositiveInt = 1000
    """Steps between held-out losses. The last step gets one too."""
    val_samples: int = Field(2048, gt=0, le=MOST_SAMPLES)
    """The most held-out images to use."""
    score_ref: str | None = None
    """A reference, as evaluate's --ref, for a small unguided Fréchet distance during the run."""
    keep_best: bool = False
    """Score samples against the run's own pictures, look for copies, and keep the best weights that do not copy. At the
    end, pick the guidance and say how good the model is."""
    patience: NonNegativeInt = 5
    """With --keep-best: stop after this many scores with no better one, or once the samples copy. 0 never stops."""
    score_every: PositiveInt = 10_000
    """Steps between those scores. The last step gets one too."""
    score_samples: SampleCount = 2500
    """Images in each of those scores."""

    @property
    def reference_score_key(self) -> str:
        """The key in a run's log of the distance to `score_ref`."""
        return f"{metric_name(self.features)}_{self.score_samples}"

    @property
    def own_score_key(self) -> str:
        """That of the distance to the run's own pictures."""
        return f"{metric_on('kid', metric_name(self.features))}_{self.score_samples}"


class RunConfig(
    PluginConfig,
    TrackerConfig,
    MonitorConfig,
    SpeedConfig,
    RecipeConfig,
    FlowConfig,
    OptimizationConfig,
    DropoutConfig,
    RunDataConfig,
):
    """The training settings that a checkpoint stores: everything but those of `StartConfig`."""

    model: ModelName = "DiT-XL/2"
    """{DiT,SiT}-{Nano,S,B,L,XL,H}/{1,2,4,8,16,32}. DiT is diffusion and SiT is flow."""
    attention: MixerPattern = "vca"
    """A mixer's name, or several with commas between, which repeat from block to block."""
    attention_options: dict[str, Any] = {}
    """The mixer's options, such as pool=4,4 local=false."""
    model_options: dict[str, Any] = {}
    """Changes to the named model, such as depth=6 width=96 heads=3 norm=rms mlp=swiglu rope=true qk_norm=true."""
    backbone: str = TRANSFORMER
    """The network: our transformer, or one that a plugin registers. --model still names the family."""
    backbone_options: dict[str, Any] = {}
    """That backbone's options, as name=value."""
    early_head: PositiveInt | None = None
    """Train a second output layer after this many blocks, which sampling's --internal-guidance pushes away from."""
    objective: str | None = None
    """The training loss. By default diffusion for DiT and flow for SiT. flow-map trains a SiT that draws in one or two
    network calls. A plugin may add others."""
    objective_options: dict[str, Any] = {}
    """That objective's options, as name=value."""
    lr_by_width: PositiveFloat | None = None
    """In place of --lr: the learning rate is this divided by the model's width, so one value suits every size."""
    align_images: UserPath | None = None
    """Where the images of a latent cache are now, for alignment. By default where they were when it was encoded."""
    resize: Literal["stretch", "extend"] = "stretch"
    """With --init-from at another size: stretch the trained positions, keep VCA's pool and shift a SiT's times, or
    only extend the position table."""
    init_from: str | None = None
    """Weights to fine-tune, such as a run or SiT-S-2-256. They also give each setting that you leave out."""
    fit_steps: NonNegativeInt = 100
    """Where --init-from had another attention: first fit each new mixer to the old one, for this many steps."""
    drop_conditions: bool = False
    """Go without the conditions that the --init-from model has."""
    family: Family | None = None
    """DiT or SiT, for an --init-from file that does not record which."""
    num_heads: PositiveInt | None = None
    """The number of attention heads, for an --init-from file of an unusual width."""
    latent_stats: UserPath | None = None
    """For an --init-from file of LightningDiT's: its latents_stats.pt."""
    max_steps: TrainingSteps | None = None
    """The length of the run in steps."""
    epochs: float = Field(1400, gt=0, le=MOST_TRAINING_STEPS)
    """The length of the run in passes over the data, where --max-steps is not given."""
    max_minutes: float | None = Field(None, gt=0, le=MOST_MINUTES)
    """End within this many minutes of each start, with all its work counted. A new run ends its schedules in them."""
    encode: bool = False
    """First encode the images into a latent cache in the run's folder, and train from that."""
    log_every: PositiveInt = 100
    """Steps between lines of metrics.jsonl."""
    ckpt_every: PositiveInt = 50_000
    """Steps between checkpoints that stay."""
    save_every_minutes: NonNegativeFloat = 15
    """Time between rolling checkpoints, which newer ones replace. 0 turns them off."""
    max_skipped_steps: PositiveInt = 10
    """Stop after this many non-finite steps in a row."""
    num_workers: Workers = 4
    """Threads that load data, for each process."""
    decode_workers: Workers | None = None
    """Processes that decode image files, for each rank. By default one for each of its cores. With 0 the threads of
    --num-workers decode them."""

    @model_validator(mode="after")
    def _one_cache_of_every_image(self) -> Self:
        if self.encode and (self.buckets or self.skip_broken):
            raise ValueError(
                "--encode cannot go with --buckets or --skip-broken. Run vca-gen encode, or pass --no-encode"
            )
        return self

    def require_sources(self) -> None:
        """Raises if the data or the weights that these settings need are not named."""
        if not self.init_from and (self.distil or self.trainable or self.source_samples):
            raise UserError("These settings start from a trained model. Name it with --init-from.")
        if not (self.data_path or (self.init_from and self.source_samples)):
            raise UserError("--data-path is required.")

    def require_a_flow_for_its_settings(self, model: str) -> None:
        if (of_a_flow := self.off_default(FlowConfig)) and not has_flow(model):
            raise UserError(f"{of_a_flow[0]} is for SiT models, and --model is {model}.")

    def refuse_idle_settings(self) -> None:
        def fields_from(prefix: str) -> list[str]:
            return [name for name in RunConfig.model_fields if name.startswith(prefix)]

        self.require_a_flow_for_its_settings(self.model)
        if self.lr_schedule == "constant":
            self.refuse_idle(["decay_steps", "min_lr_ratio"], "with --lr-schedule constant")
        if self.prediction in ("velocity", "data"):
            self.refuse_idle(["loss_weight"], "with --prediction velocity or data")
        if self.time_sampling == "uniform":
            self.refuse_idle(["logit_mean", "logit_std"], "with --time-sampling uniform")
        if self.optimizer != "muon":
            self.refuse_idle(["muon_lr_ratio"], "without --optimizer muon")
        if not self.route:
            self.refuse_idle(["route_until"], "without --route")
        if not self.align_teacher:
            self.refuse_idle(fields_from("align_"), "without --align-teacher")
        if not self.val_path:
            self.refuse_idle(["val_labels", "val_split", "val_condition_images"], "without --val-path")
        if not (self.val_path or self.val_share):
            idle = ["val_every"] if self.distil else ["val_every", "val_samples"]
            self.warn_of_idle(idle, "without --val-path or --val-share")
        if not self.keep_best:
            self.refuse_idle(["patience"], "without --keep-best")
        if self.flip and "flip" in self.augment:
            self.refuse_idle(["flip"], "beside --augment flip, which tells the model of each mirror")
        if not (self.score_ref or self.keep_best or self.distil):
            self.warn_of_idle(["score_every", "score_samples"], "without --score-ref or --keep-best")
        if not self.init_from:
            self.refuse_idle(["family", "num_heads", "latent_stats", "resize", "fit_steps"], "without --init-from")
        for margin in ("train_eps", "sample_eps"):
            self.loss_plan().flow.refuse_idle_margin(self, margin)
        if self.lr_by_width:
            self.refuse_overruled(["lr"], "beside --lr-by-width")
        if self.max_steps:
            self.refuse_overruled(["epochs"], "beside --max-steps")

    def loss_plan(self) -> LossPlan:
        flow, recipes = FlowConfig.parse(self.part(FlowConfig)), RecipeConfig.parse(self.part(RecipeConfig))
        return LossPlan(objective=self.objective, options=self.objective_options, flow=flow, recipes=recipes)

    def load_config(self) -> LoadConfig:
        """The settings for loading the `init_from` weights."""
        return LoadConfig.parse({name: getattr(self, name) for name in ("family", "num_heads", "latent_stats")})

    def images_at_a_time(self, processes: int) -> int:
        """The images that a monitor puts through the model at a time. Without gradients, twice training's fit."""
        return 2 * (self.micro_batch_size or self.global_batch_size // processes)

    @property
    def steps_between_looks(self) -> int:
        """The steps between previews, scores or checkpoints that stay, whichever come most often."""
        is_scored = self.keep_best or self.score_ref
        return min(filter(None, [self.sample_every, self.score_every if is_scored else 0, self.ckpt_every]))

    @property
    def patches_a_cell(self) -> int:
        """The patches along one side of the cells that a picture must divide into. A route's are 2 x 2."""
        return 2 if self.route else 1

    def total_steps(self, examples: int) -> int:
        return self.max_steps or math.ceil(self.epochs * examples / self.global_batch_size)


class StartConfig(Settings):
    """The settings of one invocation of train, such as the run's folder. Checkpoints do not store them."""

    results_dir: UserPath = Path("results")
    """A new numbered run folder is made in here."""
    run_dir: UserPath | None = None
    """Exactly this folder. The same command again resumes the run in it."""
    auto: bool | None = None
    """Choose each setting that is left out from the data and the machine. By default that holds for a new run, unless
    it has both a model, or --init-from, and a length in steps or epochs."""
    dry_run: bool = False
    """Print the plan, and stop without making a run."""
    allow_changed: Annotated[list[Literal["data", "plugin"]], BeforeValidator(as_items)] = []
    """Go on although pictures were added, removed or replaced, or a plugin was edited: data, plugin or both. A finished
    run then trains on the changed data for as long again."""


class TrainConfig(StartConfig, RunConfig):
    """All the settings of `vca-gen train`."""

    @model_validator(mode="after")
    def _apart_from_the_data(self) -> Self:
        if self.run_dir and self.data_path and self.run_dir.resolve() == self.data_path.resolve():
            raise ValueError("--run-dir and --data-path must be different folders")
        return self
