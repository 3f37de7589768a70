"""The README that goes with an export, in the form that the Hugging Face hub shows."""

import logging
from pathlib import Path

from vca_gen.data.labels.classes import caption
from vca_gen.models.config import TRANSFORMER
from vca_gen.runtime.errors import first_few
from vca_gen.runtime.files import write_text
from vca_gen.runtime.fingerprints import digest_of
from vca_gen.runtime.tables import markdown_table
from vca_gen.weights.card import ModelCard, WeightsKind

log = logging.getLogger(__name__)
_MOST_CLASSES = 20


def _signed(text: str) -> str:
    return f"{text}<!-- vca-gen replaces this card until you edit it: {digest_of(text)[:12]} -->\n"


def _text(card: ModelCard, kind: WeightsKind, parameters: int) -> str:
    names = [" ".join(caption(name).split()).replace("`", "'") for name in card.class_names]
    shown = first_few([f"`{name}`" for name in names], _MOST_CLASSES)
    model = card.model
    needed = [plugin for part, plugin in card.plugins.items() if not part.startswith(("objective ", "optimizer "))]
    plugins = f", plugin={sorted(set(needed))!r}" if needed else ""
    weights = "averaged (EMA)" if kind == "ema" else "raw"
    if card.step:
        weights += f", at step {card.step:,}"
    vae = Path(card.vae)
    facts = [
        ("Model", f"{model.name}, {parameters:,} parameters"),
        ("Attention", model.attention) if model.backbone == TRANSFORMER else ("Backbone", model.backbone),
        ("Objective", card.objective_name),
        ("Weights", weights),
        ("Images", f"{card.image_size} px"),
        ("VAE", f"`{vae.name if vae.is_absolute() else card.vae}`"),
        ("Classes", f"{len(names):,}: {shown}"),
    ]
    guidance = "" if card.knows_no_class or card.fixed_guidance else ", cfg_scale=1"
    return (
        "---\nlibrary_name: vca-gen\ntags: [image-generation, class-conditional]\n---\n\n"
        f"# {card.model.name}\n\nA class-conditional image generator, exported by vca-gen.\n\n"
        f"{markdown_table(['Fact', 'Value'], facts)}\n\n"
        "```python\nimport vca_gen\n\n"
        f'pipeline = vca_gen.Pipeline.from_pretrained("this folder, or its hub id"{plugins})\n'
        f"images = pipeline([{card.class_names[card.trained_classes()[0]]!r}]{guidance}).images\n```\n\n"
        "Before you share it, add its training data, its scores and its licence. Weights that began as another\n"
        "model's keep that model's licence.\n\n"
    )


def write_model_card(folder: Path, card: ModelCard, kind: WeightsKind, parameters: int) -> None:
    path = folder / "README.md"
    earlier = path.read_text(encoding="utf-8", errors="replace") if path.exists() else _signed("")
    if earlier == _signed(earlier.rpartition("<!-- vca-gen")[0]):
        write_text(path, _signed(_text(card, kind, parameters)))
    else:
        log.warning("%s has your own text, so it is left as it is. See that it still describes the model.", path)
