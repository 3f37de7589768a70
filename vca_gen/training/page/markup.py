"""The parts of a page that needs no other file. Text is always escaped, and the page may run and load nothing."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

from PIL import Image

from vca_gen.runtime.storage.outputs import tag_of

_MOST_PIXELS_OF_A_PNG = 300_000
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1180px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere; }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd; }
p { margin: 0.4em 0; }
img { max-width: 100%; vertical-align: middle; }
img.small { image-rendering: pixelated; height: 64px; max-width: none; }
.gallery { display: flex; flex-wrap: wrap; gap: 1em 1.4em; }
figure { margin: 0; max-width: 100%; }
figure img.sheet { width: 270px; }
figure img.small { height: 96px; }
figcaption { font-size: 0.85em; color: #555; width: min-content; min-width: 100%; }
.table { overflow-x: auto; }
table { border-collapse: collapse; margin: 0.8em 0; }
th, td { padding: 0.25em 0.8em; text-align: left; border-bottom: 1px solid #eee; overflow-wrap: break-word; }
td { max-width: 24em; }
.warning { color: #a40000; font-weight: 600; }
"""


class Markup(str):
    """Text that is HTML already. Any other text is escaped wherever it is put."""


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(part) for part in parts))


def element(name: str, *content: str, kind: str = "") -> Markup:
    """`kind` is its class in the style sheet."""
    attribute = f' class="{kind}"' if kind else ""
    return Markup(f"<{name}{attribute}>{joined(content)}</{name}>\n")


def picture(image: Image.Image, description: str, kind: str = "") -> Markup:
    file_format, content = "PNG" if image.width * image.height <= _MOST_PIXELS_OF_A_PNG else "WEBP", io.BytesIO()
    image.save(content, file_format, quality=90, compress_level=1, method=0)
    source = f"data:image/{file_format.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
    return Markup(f'<img class="{kind}" alt="{html.escape(description)}" src="{source}">')


def gallery(figures: Iterable[tuple[Image.Image, str]], kind: str) -> Markup:
    """Pictures side by side, each over its caption."""
    parts = (element("figure", picture(image, text, kind), element("figcaption", text)) for image, text in figures)
    return element("div", *parts, kind="gallery")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    lines = [element("tr", *(element("td", cell) for cell in row)) for row in rows]
    top = element("tr", *(element("th", cell) for cell in header))
    return element("div", element("table", top, *lines), kind="table")


def step_mark(step: int) -> str:
    return f'<meta name="step" content="{step}">'


def document(title: str, step: int, body: Iterable[str]) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<!-- ({tag_of("page")}) -->\n'
        f'{step_mark(step)}\n<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n{element("title", title)}'
        f"<style>{_STYLE}</style>\n</head>\n<body>\n{joined(body)}</body>\n</html>\n"
    )
