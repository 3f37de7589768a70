"""Reads other people's tensor files without running any code in them."""

import argparse
import pickle
from pathlib import Path
from typing import Any

import torch

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.weights.native import opened


def read_foreign_file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        with opened(path) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    try:
        # The original trainers store their flags as a Namespace, which holds values and no code.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        blocked = str(error).partition("GLOBAL ")[2].partition(" ")[0]
        reason = f"it holds a {blocked}, which is unsafe to unpickle" if blocked else "it is not a file of tensors"
        raise UserError(f"Refusing {path}: {reason}. Save the bare state_dict where you trust the file.") from None
    except (RuntimeError, EOFError, KeyError, IndexError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is damaged or is not a PyTorch file ({first_line(error)}).") from None
