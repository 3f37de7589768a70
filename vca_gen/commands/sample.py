"""`vca-gen sample`: a captioned grid by class."""

import dataclasses
import functools
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt
from torch import Tensor

from vca_gen.commands.original_flags import OriginalFlags
from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import ClassIndex, caption, class_index, imagenet_classes
from vca_gen.data.opening import is_cache
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError, first_few
from vca_gen.runtime.pictures import claim_picture, picture_format, save_picture
from vca_gen.runtime.seeds import derive_seed
from vca_gen.runtime.settings.base import UserPath, as_list
from vca_gen.runtime.settings.limits import MOST_GRID_IMAGES, MOST_SAMPLES, BatchSize
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.fingerprints import digest_of, sha256_of
from vca_gen.runtime.storage.outputs import Outputs, check_output, keep_out_of, require_own, run_of
from vca_gen.sampling.copy_filter import CopyFilter
from vca_gen.sampling.grid import USUAL_GAP, check_grid, draw_grid
from vca_gen.sampling.labels import Label
from vca_gen.sampling.pipeline import Pipeline, PipelineConfig
from vca_gen.sampling.request import Request
from vca_gen.sampling.sample_folder import SampleFolder, folder_names, portable_name
from vca_gen.sampling.topping_up import new_samples
from vca_gen.sampling.walks import FRAMES_A_STOP, film_format, save_film, walk_frames
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.loading import load_weights, run_checkpoints
from vca_gen.weights.native import BEST_FILE, is_native, read_header
from vca_gen.weights.released import RELEASED

log = logging.getLogger(__name__)
_ORIGINAL_LABELS = [207, 360, 387, 974, 88, 979, 417, 279]
_MOST_DEFAULT_CLASSES, _USUAL_COLUMNS = 16, 8


def _as_assignments(value: Any) -> Any:
    items = [f"{name}={each}" for name, each in value.items()] if isinstance(value, dict) else as_list(value)
    names = [str(item).partition("=")[0].strip() for item in items]
    if not all("=" in str(item) for item in items) or len(set(names)) < len(names):
        raise ValueError("give each condition once, as NAME=VALUE, such as age=0.3")
    return items


class SampleConfig(OriginalFlags, SamplerConfig, PipelineConfig):
    """The settings of `vca-gen sample`."""

    ckpt: str | None = None
    """A run folder, checkpoint, export, original .pt file or diffusers folder, a hub id, OWNER/REPOSITORY/FILE.pt, or
    a released name such as SiT-S-2-256. Without it, the released DiT."""
    class_labels: Annotated[list[str], BeforeValidator(as_list)] = []
    """Names or indices. By default the first 16 classes, or for ImageNet the original's eight."""
    per_class: int = Field(1, gt=0, le=MOST_SAMPLES)
    """Images for each label, or the cells of a --walk. By default a few classes get enough to fill two wide rows."""
    walk: int | None = Field(None, ge=2, le=MOST_GRID_IMAGES)
    """Write a looping film of this many frames, which moves through the noise and from each class to the next. --out
    ends in .gif or .webp, and is by default walk.gif."""
    cfg_scale: float | None = None
    """Classifier-free guidance. 1 is none. By default the model's own, or else 4 if it can be guided."""
    seed: int = 0
    """The seed. Image i depends on it and on i."""
    batch_size: BatchSize = 32
    """Images at a time."""
    columns: PositiveInt | None = None
    """The grid's width in images."""
    captions: bool = True
    """Write each picture's class under it. Without captions, small pictures are not enlarged."""
    gap: int = Field(USUAL_GAP, ge=0, le=1000)
    """The pixels of white between the pictures and around them."""
    out: UserPath = Path("sample.png")
    """The grid. It never replaces another model's: the usual name then gets a number, and any other is refused."""
    sample_dir: UserPath | None = None
    """Also write each image here as a file of its own, in place of an earlier set."""
    class_folders: bool = False
    """Write --sample-dir as one folder for each class, with --per-class images of every class, and no grid."""
    fill_to: int | None = Field(None, gt=0, le=MOST_SAMPLES)
    """With --class-folders: write as many samples of each class as its training set lacks of this number. Copies of
    training pictures are left out, and there is no guidance unless --cfg-scale asks for it."""
    condition_image: UserPath | None = None
    """For a model trained with --condition-images: the picture to follow. It is scaled and cropped to the size."""
    condition: Annotated[list[str], BeforeValidator(_as_assignments)] = []
    """For a model trained with other conditions: their values, such as age=0.3. Any may be left out."""
    image: UserPath | None = None
    """A picture to edit towards each label. It is scaled and cropped to the model's size."""
    strength: float | None = Field(None, ge=0, le=1)
    """The noise level that --image is raised to: 0 keeps it and 1 replaces it. By default 0.6, or 1 with --mask."""
    mask: UserPath | None = None
    """A black and white picture of the size of --image. White is redrawn, black is kept, and grey blends the two."""


def _released_model(config: SampleConfig) -> str:
    """The name of the released DiT-XL/2, which the original sample.py takes when it is given no file."""
    size = config.image_size or 256
    if config.model not in (None, "DiT-XL/2") or config.family == "SiT" or size not in (256, 512):
        raise UserError(f"--ckpt is required. It takes your weights, or one of {', '.join(RELEASED)}.")
    log.info("No --ckpt was given, so this uses the released DiT-XL/2, whose licence is non-commercial.")
    return f"DiT-XL-2-{size}x{size}"


def _class_indices(words: Sequence[str], names: list[str]) -> list[int]:
    """The index of each class, given by name or number. A word that is not a class may be a comma-separated list."""
    indices: list[int] = []
    for word in words:
        try:
            indices.append(class_index(word, names))
        except UserError:
            if "," not in word:
                raise
            indices += [class_index(part.strip(), names) for part in word.strip("[]").split(",") if part.strip()]
    return indices


def _keep_out_of_the_data(config: SampleConfig, weights: Path) -> None:
    """Raises if an output would lie among the images that the model was trained on."""
    if (run := run_of(weights)) and run_checkpoints(run) and weights.name == BEST_FILE:
        weights = run_checkpoints(run)[0]  # Only a checkpoint describes the run's data.
    training = read_header(weights)["training"] if is_native(weights) else None
    if not training:
        return
    data = [training["data"]["reading"].get("data_path"), training["settings"].get("val_path")]
    images = [folder for folder in data if folder and not is_cache(Path(folder))]
    if not config.class_folders:
        keep_out_of(config.out, "--out", images)
    if config.sample_dir:
        keep_out_of(config.sample_dir, "--sample-dir", images)


def _request(config: SampleConfig, pipeline: Pipeline, labels: Sequence[Label], draw: int = 0) -> Request:
    """Each further `draw` has other noise."""
    conditions = {name.strip(): value for name, _, value in (each.partition("=") for each in config.condition)}
    seed = derive_seed(config.seed, "draw", draw) if draw else config.seed
    return pipeline.request(
        labels, config, config.cfg_scale, seed, config.batch_size,
        condition_image=config.condition_image, condition=conditions,
        image=config.image, mask_image=config.mask, strength=config.strength,
    )  # fmt: skip


def _batches(
    config: SampleConfig, pipeline: Pipeline, labels: Sequence[int], draw: int = 0, first: int = 0
) -> Iterator[Tensor]:
    """An image for each label from the `first`, a batch at a time, as they are asked for."""
    request = _request(config, pipeline, list(map(ClassIndex, labels)), draw)
    return pipeline.batches(pipeline.generator(dataclasses.replace(request, first=first)))


def _write_class_folders(config: SampleConfig, pipeline: Pipeline, weights: LoadedWeights, folder: SampleFolder) -> str:
    """Draws straight to the disk, so that the set may have any size."""
    names, folders = pipeline.class_names, folder_names(pipeline.class_names)
    classes = _class_indices(config.class_labels, names) or pipeline.card.trained_classes()
    asked = config.model_dump(mode="json", exclude={"ckpt", "sample_dir", "batch_size"})
    pictures = [sha256_of(config.condition_image)] if config.condition_image else []
    job = digest_of([pipeline.card.fingerprint_of_drawing(pipeline.model.tensors()), asked, pictures])
    drawn = [(name, folders.index(name.partition("/")[0])) for name in folder.left_unfinished_by(job)]
    if drawn:
        log.info("Going on from the %s samples that this command drew before it was stopped.", f"{len(drawn):,}")
    lacking: Counter[int] = Counter()
    samples: Iterator[tuple[int, Tensor]]
    if config.fill_to:
        # Guided samples look better, but vary less, and a classifier learns less from them.
        if not (pipeline.card.fixed_guidance or config.guide):
            config = config.with_layer(Origin.AUTOMATIC, {"cfg_scale": 1})
        try:
            copies = CopyFilter(weights, pipeline.device)
        except UserError as error:
            raise UserError(f"--fill-to counts the run's pictures, and leaves out copies of them. {error}") from None
        lacking += {label: config.fill_to - copies.class_sizes[label] for label in classes}
        if not lacking:
            raise UserError(f"Each class has {config.fill_to:,} pictures or more already. Give a larger --fill-to.")
        _batches(config, pipeline, classes)  # It draws nothing, but raises while the earlier samples are still there.
        lacking -= Counter(label for _, label in drawn)
        samples = new_samples(lacking, functools.partial(_batches, config, pipeline), copies, len(drawn))
    else:
        labels = classes * config.per_class
        images = itertools.chain.from_iterable(_batches(config, pipeline, labels, first=len(drawn)))
        samples = zip(labels[len(drawn) :], images, strict=True)
    files = (
        (f"{folders[label]}/{index:06d}.png", to_pil(image), label)
        for index, (label, image) in enumerate(samples, len(drawn))
    )
    done = f"Wrote {folder.write(pipeline.origin, files, names, job, drawn):,} images to {folder.path}"
    if short := [f"{caption(names[label])} lacks {count:,}" for label, count in (+lacking).items()]:
        raise UserError(f"{done}, but {first_few(short, 8)}, since the model mostly copies the pictures there.")
    return done


def _grid_classes(config: SampleConfig, card: ModelCard) -> list[int]:
    if config.class_labels:
        return _class_indices(config.class_labels, card.class_names)
    trained = card.trained_classes()
    if card.class_names == list(imagenet_classes()) and set(_ORIGINAL_LABELS) <= set(trained):
        return list(map(ClassIndex, _ORIGINAL_LABELS))
    return list(map(ClassIndex, trained[:_MOST_DEFAULT_CLASSES]))


def _grid_shape(config: SampleConfig, classes: Sequence[int]) -> tuple[int, int | None]:
    """The pictures of each class, and the columns. With few classes, a row holds several rounds of them."""
    per_class, count = config.per_class, len(classes)
    if not 0 < count <= _MOST_DEFAULT_CLASSES:
        return per_class, config.columns
    rounds_a_row = max(1, round(_USUAL_COLUMNS / count))
    is_asked_for = config.class_labels or config.sample_dir or config.image or not config.is_open("per_class")
    if not is_asked_for and list(classes) != _ORIGINAL_LABELS and count < _MOST_DEFAULT_CLASSES:
        return 2 * rounds_a_row, config.columns or count * rounds_a_row
    if config.columns or per_class == 1 or count == 1:
        return per_class, config.columns
    return per_class, count * math.ceil(math.sqrt(per_class / count))


def _write_walk(config: SampleConfig, pipeline: Pipeline, frames: int) -> None:
    classes = _grid_classes(config, pipeline.card)
    if not config.class_labels:
        classes = classes[: max(2, frames // FRAMES_A_STOP)]
    if not classes or frames * config.per_class > MOST_GRID_IMAGES:
        raise UserError(f"A walk needs a class, and has at most {MOST_GRID_IMAGES:,} pictures in all of its frames.")
    shown = walk_frames(pipeline, functools.partial(_request, config, pipeline), classes, frames, config.per_class)
    save_film(shown, config.out, pipeline.origin, config.captions, config.columns, config.gap)


def _write_grid(config: SampleConfig, pipeline: Pipeline, folder: SampleFolder | None) -> None:
    names, chosen = pipeline.class_names, _grid_classes(config, pipeline.card)
    if untrained := set(chosen) - set(pipeline.card.trained_classes()):
        log.warning("This model saw no image of the class '%s'.", caption(names[min(untrained)]))
    per_class, columns = _grid_shape(config, chosen)
    count = len(chosen) * per_class
    if count > MOST_GRID_IMAGES:
        raise UserError(f"That is {count:,} images. The limit for a grid is {MOST_GRID_IMAGES:,}.")
    # A round of every label at a time: each column has one class, and a larger --per-class only adds pictures.
    labels = chosen * per_class
    captions = [caption(names[label]) for label in labels]
    shown = captions if config.captions else [""] * count
    height, width = (side * pipeline.autoencoder.stride for side in pipeline.card.model.input_size)
    if labels:
        check_grid((width, height), shown, columns, config.out, config.gap)
    images = [to_pil(image) for batch in _batches(config, pipeline, labels) for image in batch]
    if folder:
        file_names = [f"{index:06d}-{portable_name(name)}.png" for index, name in enumerate(captions)]
        folder.write(pipeline.origin, zip(file_names, images, labels, strict=True), names)
    save_picture(draw_grid(images, shown, columns, config.gap), config.out, origin=pipeline.origin)


@usual_torch_state()
def draw_samples(config: SampleConfig) -> str:
    if config.walk:
        config.refuse_idle(["sample_dir", "class_folders"], "with --walk")
        config = config.with_layer(Origin.AUTOMATIC, {"out": "walk.gif"})
    (film_format if config.walk else picture_format)(config.out)
    if config.class_folders:
        if not config.sample_dir:
            raise UserError("--class-folders needs a --sample-dir to write them in.")
        config.refuse_idle(["out", "columns", "captions", "gap", "image", "mask", "strength"], "with --class-folders")
    else:
        config.refuse_idle(["fill_to"], "without --class-folders")
    if config.fill_to:
        config.refuse_idle(["per_class", "image_size"], "with --fill-to")
    folder = SampleFolder(config.sample_dir, "sample") if config.sample_dir else None
    pictures = list(filter(None, (config.image, config.mask, config.condition_image)))
    with Outputs([config.ckpt, *pictures]) as outputs:
        if not config.class_folders:
            check_output(config.out, "--out", [config.ckpt, *pictures])
            require_own(config.out, "--out", "grid")
        if folder:
            for picture in pictures:
                if picture.resolve().parent == folder.path.resolve():
                    raise UserError(
                        f"{picture} is in --sample-dir, whose pictures are replaced. Choose another folder."
                    )
            folder.claim(outputs)
        weights = load_weights(config.ckpt or _released_model(config), config)
        if not config.class_folders:
            out = claim_picture(outputs, config.out, "grid", weights.origin, is_asked_for=not config.is_open("out"))
            config = config.replace(out=out)
        pipeline = Pipeline(weights, config)
        weights.tensors.clear()  # The pipeline has its own copy.
        _keep_out_of_the_data(config, pipeline.source)
        if folder:
            folder.require_origin(pipeline.origin)
        if folder and config.class_folders:
            return _write_class_folders(config, pipeline, weights, folder)
        if config.walk:
            _write_walk(config, pipeline, config.walk)
        else:
            _write_grid(config, pipeline, folder)
    return f"Wrote {config.out}"
