"""Fetches all that a job will load, so that it can then run on nodes with no network."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BeforeValidator

from vca_gen.commands.parsing import layers_of
from vca_gen.data.opening import DataConfig, is_cache, open_examples
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.metrics.features import INCEPTION_WEIGHTS, ExtractorFiles, FeatureNames, load_dinov2
from vca_gen.evaluation.metrics.pretrained import is_timm, load_pretrained
from vca_gen.evaluation.metrics.resnet import RESNET, resnet_weights
from vca_gen.evaluation.reference import locate
from vca_gen.models.autoencoders.names import PIXELS, vae_source
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.config import ModelConfig, ModelName, model_changes, shape_of
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.settings.base import Settings, UserPath, as_list
from vca_gen.runtime.settings.config_files import config_layers
from vca_gen.runtime.storage.files import cache_folder, user_path
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.loss import RecipeConfig
from vca_gen.weights.card import ModelCard
from vca_gen.weights.loading import LoadConfig, load_weights

log = logging.getLogger(__name__)
Names = Annotated[list[str], BeforeValidator(as_list)]
_ONLY_OF_TRAINING = {"model", *TrainConfig.model_fields.keys() - EvaluateConfig.model_fields.keys()}


class DownloadConfig(PluginConfig, ExtractorFiles):
    """The settings of train and evaluate that name something to download."""

    model: ModelName | None = None
    """It decides which teacher --align-teacher auto takes."""
    model_options: dict[str, Any] = {}
    """Changes to that model."""
    vae: Names = []
    """By default that of the cache or the weights, or else ema."""
    data_path: UserPath | None = None
    """A latent cache, which names its own VAE."""
    align_teacher: str | None = None
    """As for train."""
    features: FeatureNames = []
    """The feature extractors. By default inception, where there is a reference."""
    keep_best: bool = False
    """As for train. Such a run scores itself by resnet18, as a planned one does."""
    auto: bool | None = None
    """As for train."""
    ref: Names = []
    """Such as imagenet256."""
    score_ref: str | None = None
    """As for train."""
    ckpt: Names = []
    """Weights, such as a hub id."""
    init_from: str | None = None
    """As for train."""
    guide: str | None = None
    """As for evaluate."""


def download_settings(given: Mapping[str, Any], settings: type[Settings]) -> Settings:
    """Builds the download's settings from flags and the configs that they name, which may hold any of train's and
    evaluate's settings. Each config adds its own VAE and reference, since one may be for training and the next for
    evaluation."""
    others = {*TrainConfig.model_fields, *EvaluateConfig.model_fields} - settings.model_fields.keys()
    others |= {f"no_{name}" for name in others}
    own = layers_of(given, settings).without(others).values
    files = [config_layers(name, settings).values for name in as_list(given.get("config") or [])]
    for name in {"vae", "ref", "features"} - given.keys():
        own[name] = [item for file in files for item in as_list(file.get(name) or [])]
    of_training = [file for file in files if file.keys() & _ONLY_OF_TRAINING and "ref" not in file]
    has_own_vae = own.get("init_from") or is_cache(user_path(own.get("data_path") or "."))
    if of_training and "vae" not in given and not has_own_vae and not any("vae" in file for file in of_training):
        own["vae"].insert(0, RunConfig.model_fields["vae"].default)
    return settings.parse(own)


def _vaes(config: DownloadConfig, cards: list[ModelCard]) -> list[str]:
    names = config.vae + [card.vae for card in cards]
    if config.data_path and is_cache(config.data_path):
        names.append(open_examples(DataConfig(data_path=config.data_path)).vae)
    return [source for source in dict.fromkeys(map(vae_source, names or ["ema"])) if source != PIXELS]


def _teacher(config: DownloadConfig, cards: list[ModelCard]) -> str | None:
    shape = shape_of(config.model or RunConfig.model_fields["model"].default) | model_changes(config.model_options)
    model = cards[0].model if cards and not config.model else ModelConfig.parse(shape)
    return RecipeConfig.parse({"align_teacher": config.align_teacher}).teacher_of(model)


def download(config: DownloadConfig) -> str:
    """Loads each thing as the job will, and returns a report. Failures are raised only after the rest is fetched."""
    from huggingface_hub.constants import HF_HUB_CACHE

    fetched, failures = [], []

    @contextmanager
    def fetching(name: str) -> Iterator[None]:
        log.info("Fetching %s.", name)
        try:
            yield
            fetched.append(name)
        except UserError as error:
            failures.append(str(error))

    cards = []  # Weights come first, since they name their VAE and their model.
    for source in filter(None, [config.init_from, *config.ckpt, config.guide]):
        with fetching(f"the weights {source}"):
            cards.append(load_weights(source, LoadConfig()).card)
    for source in _vaes(config, cards):
        with fetching(f"the VAE {source}"):
            load_autoencoder(source)
    if teacher := _teacher(config, cards):
        with fetching(f"the teacher {teacher}"):
            load_dinov2(teacher, "--align-teacher")
    references = dict.fromkeys(filter(None, [*config.ref, config.score_ref]))
    features = config.features or (["inception"] if references else [])
    if not config.features and (config.keep_best or config.auto or (config.data_path and not config.model)):
        features.append(RESNET)
    if "inception" in features and not config.inception_weights:
        with fetching("the Inception weights"):
            INCEPTION_WEIGHTS.fetch()
    if RESNET in features:
        with fetching(f"the extractor {RESNET}"):
            resnet_weights()
    if "dinov2" in features:
        with fetching(f"the extractor {config.dinov2_model}"):
            load_dinov2(config.dinov2_model, "--dinov2-model")
    for name in filter(is_timm, features):
        with fetching(f"the extractor {name}"):
            load_pretrained(name)
    for name in references:
        with fetching(f"the reference {name}"):
            locate(name)

    if failures:
        if fetched:
            failures.append(f"Fetched all the same: {', '.join(fetched)}.")
        raise UserError(" ".join(failures))
    if not fetched:
        return "These settings need no download."
    return (
        f"Ready: {', '.join(fetched)}.\nA node with no network must see {HF_HUB_CACHE} and {cache_folder()}. "
        "Set HF_HUB_OFFLINE=1 there, so that it does not wait for the hub."
    )
