"""Conditions on each image's caption, through a frozen sentence encoder. It needs vca-gen[dinov2] for transformers.

vca-gen train --plugin text_condition.py --conditions text --data-path photos --labels captions.csv --run-dir run
vca-gen sample run --plugin text_condition.py --condition "text=a red boot"
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import vca_gen


class TextOptions(vca_gen.Settings):
    """What --condition-options takes."""

    column: str = "caption"
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"


@vca_gen.register_condition("text", TextOptions)
class Text(vca_gen.Condition):
    """A value is a caption, and the model sees the mean of its tokens' embeddings."""

    def __init__(self, options: TextOptions) -> None:
        self.column, self.lock = options.column, threading.Lock()
        self.tokenizer = AutoTokenizer.from_pretrained(options.encoder)
        self.encoder = AutoModel.from_pretrained(options.encoder, use_safetensors=True).eval()

    def values(self, images: Any) -> Sequence[str]:
        captions = images.column(self.column)
        for name, caption in zip(images.files, captions, strict=True):
            if not caption:
                raise vca_gen.UserError(f"{name} has no caption.")
        return captions

    @torch.no_grad()
    def convert(self, value: str) -> torch.Tensor:
        with self.lock:  # A tokenizer serves one thread at a time.
            tokens = self.tokenizer(value, truncation=True, return_tensors="pt")
        return self.encoder(**tokens).last_hidden_state[0].mean(0)
