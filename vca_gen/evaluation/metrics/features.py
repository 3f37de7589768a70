"""From uint8 images to the features that distances are measured on. Always in true fp32."""

import io
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, BeforeValidator
from torch import Tensor

from vca_gen.attention.mixer import average_pool
from vca_gen.evaluation.metrics import resnet
from vca_gen.evaluation.metrics.filters import RandomFilters
from vca_gen.evaluation.metrics.pretrained import TIMM, is_timm, load_pretrained, transformers_model
from vca_gen.evaluation.metrics.resnet import RESNET, load_resnet, sides_for_resnet
from vca_gen.runtime.devices import computing_in, device_for_statistics
from vca_gen.runtime.errors import UserError, first_line, suggestion
from vca_gen.runtime.registry import Builder, NoOptions, Registry, digests_behind
from vca_gen.runtime.settings.base import Settings, UserPath, as_items
from vca_gen.runtime.storage.download import RemoteFile
from vca_gen.runtime.storage.fingerprints import digest_of, digest_tensors, sha256_of
from vca_gen.runtime.storage.tensor_files import read_foreign_file

log = logging.getLogger(__name__)

INCEPTION_WEIGHTS = RemoteFile(
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth",
    "--inception-weights",
    "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
)
_CHUNK = 64
FEATURES = Registry("features")


def register_features(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a function that takes its options and gives a callable from uint8 images, as (batch, 3, height,
    width), to (batch, features). A module is moved to the job's device, and its weights become part of its identity.

    Args:
        name: What `--features` calls it, in lower case. Its distance is `fd_NAME`.
        options: The class of its `--features-options`.
    """
    if name != name.lower():
        raise UserError(f"A feature extractor's name must be in lower case, such as '{name.lower()}'.")
    return FEATURES.register(name, options)


def metric_name(features: str) -> str:
    """The key of the Fréchet distance on those features."""
    return "fid" if features == "inception" else f"fd_{features}"


def is_distance(key: str) -> bool:
    return key == "fid" or (key.startswith("fd_") and not key.startswith("fd_ratio"))


def metric_on(metric: str, distance: str) -> str:
    """The key of a metric such as kid, on the features of the distance with the key `distance`."""
    return metric if distance == "fid" else f"{metric}_{distance.removeprefix('fd_')}"


def features_name(typed: str) -> str:
    """A value of --features in its usual spelling. It raises for an unknown one."""
    if is_timm(typed.lower()):
        return TIMM + typed[len(TIMM) :]
    return FEATURES.require(typed.lower())


def _as_names(value: Any) -> Any:
    return list(dict.fromkeys(features_name(str(name)) for name in as_items(value)))


FeatureNames = Annotated[list[str], BeforeValidator(_as_names)]


class ExtractorFiles(Settings):
    """The settings that feature extractors are built from: where their weights are, and a plugin's options."""

    inception_weights: UserPath | None = None
    """A local copy of torch-fidelity's or pytorch-fid's Inception weights."""
    dinov2_model: str = "facebook/dinov2-large"
    """A hub id or a folder."""
    features_options: dict[str, Any] = {}
    """The options of a plugin's features, as name=value."""


class FeatureConfig(ExtractorFiles):
    """The choice of one feature extractor, with its settings."""

    features: Annotated[str, AfterValidator(features_name)] = "inception"
    """inception gives FID and the rest of ADM's suite. resnet18 is quick, and the default of a run that scores itself.
    filters and pixels need no download. timm:NAME takes any of timm's models."""


class Extractor:
    """Maps uint8 images (batch, channels, height, width) to a dict of (batch, features) tensors.

    `main` holds the features of the Fréchet distance. Inception also gives `spatial` and `logits`.
    """

    metric: str
    """The key of its Fréchet distance in a result."""
    size: int | None = None
    """The number of features, where it is known beforehand."""
    fingerprint: dict[str, Any]
    """Describes the extractor. Statistics are comparable only where `name` and `weights` agree."""
    sees_objects = False
    """Whether it is known to have been trained on photographs. Only then does a small distance say that samples look
    real."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        with torch.no_grad(), computing_in("fp32", self.device):
            chunk = _CHUNK if self.device.type == "cuda" else _CHUNK // 8
            parts = [self._features(part.to(self.device).expand(-1, 3, -1, -1)) for part in images.split(chunk)]
        place = device_for_statistics(self.device)
        return {name: torch.cat([part[name] for part in parts]).to(place) for name in parts[0]}


class Pixels(Extractor):
    """Uses the image itself, averaged down to 8 x 8, as its features."""

    metric, size = "fd_pixels", 3 * 8 * 8
    fingerprint = {"name": "pixels", "weights": None, "resize": "area, to 8 x 8"}

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        return {"main": average_pool(rgb / 255, (8, 8)).flatten(1)}


class Filters(Extractor):
    """Uses the answers of seeded random convolutions as the features."""

    metric, size = "fd_filters", RandomFilters.size

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.network = RandomFilters().to(device)
        weights = digest_tensors(self.network.parameters())
        self.fingerprint = {"name": "filters", "weights": weights, "resize": "antialiased bilinear, to 32 and 64"}

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        return {"main": self.network(rgb / 255)}


class Inception(Extractor):
    """The Inception-v3 of FID, which gives 2,048 pooled features, sFID's spatial features and the logits."""

    metric, size, sees_objects = "fid", 2048, True

    def __init__(self, device: torch.device, weights: Path | None) -> None:
        from torch_fidelity import FeatureExtractorInceptionV3

        super().__init__(device)
        path = weights or INCEPTION_WEIGHTS.fetch()
        if not path.is_file():
            raise UserError(f"--inception-weights {path} is not a file.")
        # torch-fidelity unpickles without limits, so it only gets what has passed the safe reader.
        checked = io.BytesIO()
        torch.save(read_foreign_file(path), checked)
        checked.seek(0)
        try:
            self.network = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], checked).to(device)
        except (RuntimeError, TypeError):
            raise UserError(
                f"{path} does not hold the Inception of FID. Use the file {INCEPTION_WEIGHTS.url}"
            ) from None
        self.network.Mixed_6d.branch1x1.register_forward_hook(self._keep_spatial)
        digest = sha256_of(path)
        standard = digest == INCEPTION_WEIGHTS.sha256
        self.fingerprint = {
            "name": "inception",
            "weights": digest,
            "standard_weights": standard,
            "resize": "TF1 bilinear",
        }
        if not standard:
            log.warning("%s has an unknown hash. Its scores cannot be compared with published ones.", path)

    def _keep_spatial(self, _module: Any, _inputs: Any, output: Tensor) -> None:
        # TensorFlow keeps channels last, and ADM's statistics are flattened in that order.
        self._spatial = output[:, :7].permute(0, 2, 3, 1).flatten(1)

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        pooled, logits = self.network(rgb)
        return {"main": pooled, "spatial": self._spatial, "logits": logits}


def load_dinov2(model: str, flag: str) -> Any:
    try:
        network, _ = transformers_model(model, flag)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not load '{model}'. It needs config.json and model.safetensors: put both in a folder and pass "
            f"{flag} FOLDER. ({first_line(error)[:200]})"
        ) from None
    if not network.config.model_type.startswith("dinov2"):
        raise UserError(f"{flag} {model} is a {network.config.model_type} model, not DINOv2.")
    return network.float().eval()


def imagenet_normalised(rgb: Tensor) -> Tensor:
    """Normalises (batch, 3, height, width) in [0, 1] by ImageNet's mean and standard deviation.

    The constants are Python floats, since copying a tensor to the GPU would make the host wait.
    """
    channels = zip(rgb.unbind(1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
    return torch.stack([(channel - mean) / deviation for channel, mean, deviation in channels], dim=1)


class Dinov2(Extractor):
    """Uses DINOv2's pooled output at 224 px as the features."""

    metric, sees_objects = "fd_dinov2", True

    def __init__(self, device: torch.device, model: str) -> None:
        super().__init__(device)
        self.network = load_dinov2(model, "--dinov2-model").to(device)
        self.size = self.network.config.hidden_size
        weights = digest_tensors(self.network.parameters())
        self.fingerprint = {
            "name": "dinov2",
            "weights": weights,
            "model": model,
            "resize": "antialiased bicubic, to 224",
        }

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        resized = F.interpolate(rgb / 255, (224, 224), mode="bicubic", antialias=True)
        return {"main": self.network(pixel_values=imagenet_normalised(resized)).pooler_output}


class ResNet(Extractor):
    """Uses ResNet-18's pooled output, at a size that follows the pictures', as the features."""

    metric, size, sees_objects = metric_name(RESNET), 512, True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.network = load_resnet().to(device)
        self.fingerprint = {
            "name": RESNET,
            "weights": digest_tensors(self.network.state_dict().values()),
            "resize": "antialiased bicubic, to twice the size within 64 to 224, and never down but to 512",
        }

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        resized = F.interpolate(rgb / 255, sides_for_resnet(*rgb.shape[2:]), mode="bicubic", antialias=True)
        return {"main": self.network(imagenet_normalised(resized).contiguous(memory_format=torch.channels_last))}


class Timm(Extractor):
    """Uses the pooled output of a pretrained model that --features timm:NAME names."""

    sees_objects = True

    def __init__(self, device: torch.device, name: str) -> None:
        super().__init__(device)
        self.metric, self._model = metric_name(name), load_pretrained(name)
        self.network, side = self._model.network.to(device), self._model.side
        weights = digest_of([digest_tensors(self.network.state_dict().values()), side])
        self.fingerprint = {
            "name": "timm",
            "weights": weights,
            "model": name,
            "resize": f"antialiased bicubic, to {side}",
        }

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        model = self._model
        resized = F.interpolate(rgb / 255, (model.side, model.side), mode="bicubic", antialias=True)
        mean, deviation = resized.new_tensor([model.mean, model.deviation])[..., None, None]
        return {"main": model.pooled((resized - mean) / deviation)}


class _PluginFeatures(Extractor):
    """An extractor around a plugin's callable, identified by the plugin's source, its options and its weights."""

    def __init__(self, device: torch.device, name: str, given: dict[str, Any]) -> None:
        super().__init__(device)
        options = FEATURES[name].options.parse(given)
        self.metric, self.network = metric_name(name), FEATURES[name].build(options)
        stated, weights = options.model_dump(mode="json"), []
        if isinstance(self.network, torch.nn.Module):
            weights = list(self.network.to(device).eval().state_dict().values())
        known_by = [digests_behind([f"features {name}"]), stated, digest_tensors(weights)]
        self.fingerprint = {"name": name, "weights": digest_of(known_by), "options": stated}

    def _features(self, rgb: Tensor) -> dict[str, Tensor]:
        features = torch.as_tensor(self.network(rgb))
        if features.ndim != 2 or len(features) != len(rgb):
            raise UserError(
                f"--features {self.fingerprint['name']} must give (batch, features), not {tuple(features.shape)}."
            )
        return {"main": features.float()}


register_features("inception", ExtractorFiles)(lambda device, files: Inception(device, files.inception_weights))
register_features("dinov2", ExtractorFiles)(lambda device, files: Dinov2(device, files.dinov2_model))
register_features(RESNET, ExtractorFiles)(lambda device, _files: ResNet(device))
register_features("filters", ExtractorFiles)(lambda device, _files: Filters(device))
register_features("pixels", ExtractorFiles)(lambda device, _files: Pixels(device))


def features_for_own_pictures() -> str:
    """The features by which a run scores itself unless it is given others: trained ones, if they can be had."""
    try:
        resnet.resnet_weights()
    except UserError:
        return "filters"
    return RESNET


def _options_of_each(plugins: list[str], given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Shares --features-options out between the plugins' features. Of several, each takes the options that it has."""
    if len(plugins) < 2:
        return dict.fromkeys(plugins, given)
    known = {key for name in plugins for key in FEATURES[name].options.model_fields}
    if unknown := given.keys() - known:
        raise UserError(f"None of the features has the option '{min(unknown)}'.{suggestion(min(unknown), known)}")
    return {name: {key: given[key] for key in given if key in FEATURES[name].options.model_fields} for name in plugins}


def load_extractors(names: Sequence[str], files: ExtractorFiles, device: torch.device) -> list[Extractor]:
    """Builds the named extractors. Built-in ones take their options as flags, and plugins from `features_options`."""
    plugins = [name for name in names if not is_timm(name) and FEATURES[name].options is not ExtractorFiles]
    circumstance = f"with --features {' '.join(names)}"
    if "inception" not in names:
        files.warn_of_idle(["inception_weights"], circumstance)
    if "dinov2" not in names:
        files.warn_of_idle(["dinov2_model"], circumstance)
    if not plugins:
        files.refuse_idle(["features_options"], circumstance)
    options = _options_of_each(plugins, files.features_options)

    def load(name: str) -> Extractor:
        if is_timm(name):
            return Timm(device, name)
        if name in plugins:
            return _PluginFeatures(device, name, options[name])
        return FEATURES[name].build(device, files)

    return list(map(load, names))


def load_extractor(config: FeatureConfig, device: torch.device) -> Extractor:
    return load_extractors([config.features], config, device)[0]
