"""The table of verbs, and those that are only a few lines."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from vca_gen.commands.bench import BenchConfig, run_bench
from vca_gen.commands.comparison.entries import CompareConfig
from vca_gen.commands.comparison.run import run_comparison
from vca_gen.commands.demo import DemoConfig, run_demo
from vca_gen.commands.doctor import DoctorConfig, run_doctor
from vca_gen.commands.download import DownloadConfig, download, download_settings
from vca_gen.commands.export import ExportConfig, export
from vca_gen.commands.inspect import InspectConfig, run_inspect
from vca_gen.commands.original_flags import OriginalFlags, with_sampler
from vca_gen.commands.parsing import layers_of, read_flags
from vca_gen.commands.reporting.report import ReportConfig, report
from vca_gen.commands.sample import SampleConfig, draw_samples
from vca_gen.data.caches.encoding import EncodeConfig, encode
from vca_gen.data.small_sets import FASHION_SOURCE, write_digits, write_fashion_mnist
from vca_gen.data.sources.base import ReadConfig
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import run_evaluation
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.features import FeatureConfig, load_extractor
from vca_gen.evaluation.reference import summarise_images, write_statistics
from vca_gen.evaluation.results import describe
from vca_gen.runtime.devices import default_device
from vca_gen.runtime.processes import close_after_success, current_processes
from vca_gen.runtime.progress import COMMAND_BEGAN
from vca_gen.runtime.settings.base import Settings, UserPath
from vca_gen.runtime.settings.config_files import read_config, shipped_configs
from vca_gen.runtime.settings.image_size import ImageSize
from vca_gen.runtime.settings.resolver import Layers
from vca_gen.runtime.storage.outputs import Outputs
from vca_gen.training.config import TrainConfig
from vca_gen.training.train import run_training


class ConfigsConfig(Settings):
    """The settings of `vca-gen configs`."""

    name: str | None = None
    """Show this config, with all that it extends."""


def show_configs(config: ConfigsConfig) -> str:
    if config.name:
        return yaml.safe_dump(read_config(config.name), allow_unicode=True, sort_keys=False).rstrip()
    headings = {name: path.read_text(encoding="utf-8").splitlines()[0] for name, path in shipped_configs().items()}
    width = 2 + max(map(len, headings))
    return "\n".join(f"{name:{width}}{heading.removeprefix('# ')}" for name, heading in headings.items())


class DatasetConfig(Settings):
    """The settings of `vca-gen dataset`."""

    name: Literal["digits", "fashion-mnist"]
    """Fashion-MNIST is written as train/ and test/."""
    out: UserPath | None = None
    """By default data/NAME."""
    source: UserPath = FASHION_SOURCE
    """The folder of Fashion-MNIST's four .gz files."""


def write_dataset(config: DatasetConfig) -> str:
    out = config.out or Path("data") / config.name
    if config.name == "digits":
        write_digits(out)
    else:
        write_fashion_mnist(out, config.source)
    return f"Wrote {out}"


class StatsConfig(ReadConfig, FeatureConfig):
    """The settings of `vca-gen stats`."""

    data_path: UserPath
    """An image folder, or an .npz of images."""
    image_size: ImageSize | None = None
    """The size of the centre crop: use your model's. By default the short side that they share, or else 256 if
    that does not enlarge them."""
    out: UserPath = Path("stats.npz")
    """The file to give evaluate as --ref."""


def compute_statistics(config: StatsConfig) -> str:
    with Outputs([config.data_path, config.inception_weights]) as outputs:
        outputs.file(config.out, "--out", "statistics")
        images = ImageSet(config.data_path, config, config.image_size)
        summary = summarise_images(images, load_extractor(config, default_device()))
        write_statistics(config.out, summary)
    return f"Wrote {config.out}: {config.features} statistics of {summary.count} images at {images.size} px"


class EvaluateFlags(EvaluateConfig, OriginalFlags):
    """The flags of `vca-gen evaluate`: its settings, and the original SiT sampler's --sampling-method."""


def _evaluate(config: EvaluateConfig) -> str | None:
    result = run_evaluation(config)
    written = [config.out]
    if "sweep" in result:
        written.append(config.plot)
    if "memorised" in result["metrics"]:
        written.append(config.closest_pairs)
    return f"{describe(result)}\nWrote {' and '.join(map(str, written))}" if current_processes().is_main else None


def _compare(config: CompareConfig) -> str | None:
    comparison = run_comparison(config)
    return str(comparison or "The runs are done.") if current_processes().is_main else None


def _train(asked: Layers) -> None:
    run_training(asked, COMMAND_BEGAN.get())


def _read(flags: dict[str, Any], settings: type[Settings]) -> Settings:
    return settings.resolve(layers_of(flags, settings))


def _read_model(flags: dict[str, Any], settings: type[Settings]) -> Settings:
    """Drops the training settings that `settings` lacks, so that a training config can be given to describe a model."""
    passed_over = TrainConfig.model_fields.keys() - settings.model_fields.keys()
    return settings.resolve(layers_of(flags, settings).without(passed_over))


def _read_sampling(flags: dict[str, Any], settings: type[Settings]) -> Settings:
    return settings.resolve(with_sampler(layers_of(flags, settings)))


class Verb(NamedTuple):
    """A verb's settings, and its job. A text that the job returns is printed."""

    settings: type[Settings]
    job: Callable[[Any], object]
    read: Callable[[dict[str, Any], type[Settings]], Any] = _read
    """Makes the job's argument from the flags and `settings`."""


VERBS = {
    # A run resolves its own settings, since a resumed one has those of its checkpoint.
    "train": Verb(TrainConfig, _train, layers_of),
    "sample": Verb(SampleConfig, draw_samples, _read_sampling),
    "evaluate": Verb(EvaluateFlags, _evaluate, _read_sampling),
    "demo": Verb(DemoConfig, run_demo),
    "dataset": Verb(DatasetConfig, write_dataset),
    "encode": Verb(EncodeConfig, encode),
    "download": Verb(DownloadConfig, download, download_settings),
    "stats": Verb(StatsConfig, compute_statistics),
    "export": Verb(ExportConfig, export),
    "convert": Verb(ExportConfig, export),
    "compare": Verb(CompareConfig, _compare),
    "report": Verb(ReportConfig, report),
    "inspect": Verb(InspectConfig, run_inspect, _read_model),
    "bench": Verb(BenchConfig, run_bench),
    "doctor": Verb(DoctorConfig, run_doctor, _read_model),
    "configs": Verb(ConfigsConfig, show_configs),
}


def run_verb(name: str, arguments: Sequence[str]) -> None:
    verb = VERBS[name]
    flags = read_flags(name, verb.settings, arguments)
    text = verb.job(verb.read(flags, verb.settings))
    if isinstance(text, str):
        print(text)
    close_after_success()
