"""The README that goes with an export, in the form that the Hugging Face hub shows."""

import logging
from collections.abc import Sequence
from pathlib import Path

import yaml
from PIL import Image

from vca_gen.data.conditions import IMAGE
from vca_gen.data.labels.classes import caption
from vca_gen.models.config import TRANSFORMER
from vca_gen.runtime.errors import first_few
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.storage.files import write_json, write_text
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.runtime.storage.outputs import is_own
from vca_gen.runtime.tables import markdown_table
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.native import EXPORT_FILE

log = logging.getLogger(__name__)
_MOST_CLASSES = 20
GRID_FILE = "samples.png"
HUB_CONFIG = {"library_name": "vca-gen", "weights": EXPORT_FILE}
"""The content of the config.json by which the hub counts downloads."""


def _signed(text: str) -> str:
    return f"{text}<!-- vca-gen replaces this card until you edit it: {digest_of(text)[:12]} -->\n"


def is_unedited(readme: str) -> bool:
    return readme == _signed(readme.rpartition("<!-- vca-gen")[0])


def _facts(weights: LoadedWeights) -> list[tuple[str, str]]:
    card, model, vae = weights.card.without_paths(), weights.card.model, Path(weights.card.vae)
    names = [" ".join(caption(name).split()).replace("`", "'") for name in card.class_names]
    kind = "averaged (EMA)" if weights.kind == "ema" else "raw"
    facts = [
        ("Model", f"{model.title}, {sum(tensor.numel() for tensor in weights.tensors.values()):,} parameters"),
        ("Attention", model.attention) if model.backbone == TRANSFORMER else ("Backbone", model.backbone),
        ("Objective", card.objective_name),
        ("Weights", f"{kind}, at step {card.step:,}" if card.step else kind),
        ("Images", f"{card.image_size} px"),
        ("VAE", f"`{vae.name if vae.is_absolute() else weights.card.vae}`"),
        ("Classes", f"{len(names):,}: {first_few([f'`{name}`' for name in names], _MOST_CLASSES)}"),
    ]
    if card.class_counts:
        counts = [count for count in card.examples_by_class() if count]
        facts.append(("Training data", f"{sum(counts):,} pictures, from {min(counts):,} to {max(counts):,} in a class"))
    if card.base_model:
        facts.append(("Base model", f"{card.base_model}, under the licence {card.base_license or 'that it states'}"))
    return [*facts, ("Licence", card.license or card.base_license or "not stated")]


def _snippet(card: ModelCard) -> str:
    needed = [plugin for part, plugin in card.plugins.items() if not part.startswith(("objective ", "optimizer "))]
    plugins = f", plugin={sorted(set(needed))!r}" if needed else ""
    arguments, imports = [f"[{card.class_names[card.trained_classes()[0]]!r}]"], "import vca_gen"
    forms = card.model.conditions
    if IMAGE in forms:
        imports += "\nfrom PIL import Image"
        arguments.append(f'condition_image=Image.new("RGB", {sides_of(card.image_size)[::-1]}, "grey")')
    values = {}
    for form in forms.values():
        for name, mean in zip(form.names, form.mean, strict=True):
            values[name] = float(f"{mean:.6g}")
    if values:
        arguments.append(f"condition={values!r}")
    return (
        f"```python\n{imports}\n\n"
        f'pipeline = vca_gen.Pipeline.from_pretrained("."{plugins})  # This folder, or its hub id.\n'
        f"images = pipeline({', '.join(arguments)}).images\n```"
    )


def _text(weights: LoadedWeights, has_grid: bool, scores: Sequence[str], usage: str, library: str) -> str:
    card = weights.card.without_paths()
    header = {
        "library_name": library,
        "pipeline_tag": "unconditional-image-generation",
        "tags": ["image-generation", "class-conditional"],
        "license": card.license or card.base_license,
        "base_model": card.base_model,
    }
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)}---",
        f"# {card.model.title}\n\nA class-conditional image generator, exported by vca-gen.",
    ]
    if has_grid:
        parts.append(f"![Samples by class]({GRID_FILE})")
    parts.append(markdown_table(["Fact", "Value"], _facts(weights)))
    return "\n\n".join([*parts, *scores, usage, "Weights that began as another model's keep that model's licence.\n\n"])


def write_readme_for(library: str, folder: Path, weights: LoadedWeights) -> None:
    """Writes the README.md of a folder in another library's layout. That draws in its own way, so it has no scores."""
    text = _text(weights, False, (), f"This folder is in the layout of {library}.", library)
    write_text(folder / "README.md", _signed(text))


def write_readme(folder: Path, weights: LoadedWeights, grid: Image.Image | None, scores: Sequence[str]) -> None:
    """Writes README.md with its grid, and config.json."""
    path, picture = folder / "README.md", folder / GRID_FILE
    if is_own(picture, "card's grid"):
        picture.unlink()
    if picture.exists():  # It is the user's own.
        grid = None
    if grid:
        save_picture(grid, picture, "card's grid")
    if not (folder / "config.json").exists():
        write_json(folder / "config.json", HUB_CONFIG)
    earlier = path.read_text(encoding="utf-8", errors="replace") if path.exists() else _signed("")
    if is_unedited(earlier):
        write_text(path, _signed(_text(weights, bool(grid), scores, _snippet(weights.card.without_paths()), "vca-gen")))
    else:
        log.warning("%s has your own text, so it is left as it is. See that it still describes the model.", path)
