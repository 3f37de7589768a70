"""`vca-gen VERB`: dispatches, and turns a user's mistake into one plain message."""

import gc
import importlib
import io
import logging
import sys
from collections.abc import Sequence
from types import ModuleType

from vca_gen import __version__
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.progress import say
from vca_gen.training.signals import Interrupted

VERBS = {
    "train": "Train DiT or SiT, or resume a run.",
    "sample": "Draw a captioned grid by class.",
    "evaluate": "Compute FID and the rest of ADM's suite, or another Fréchet distance.",
    "demo": "Train a tiny model on handwritten digits, then draw and score it.",
    "dataset": "Write the digits or Fashion-MNIST as class folders.",
    "encode": "Turn an image folder into a latent cache.",
    "download": "Fetch the VAE, teacher, extractor and reference that configs need, for nodes with no network.",
    "stats": "Compute the reference statistics of an image folder.",
    "export": "Write a model's EMA weights as a folder for use elsewhere.",
    "convert": "Turn an original DiT or SiT file, or a diffusers folder, into our format.",
    "compare": "Train and score several attentions under the same conditions.",
    "report": "Write results and runs as one table, in Markdown, CSV or LaTeX, and their curves as a PDF.",
    "inspect": "Count a model's parameters and multiply-adds, and draw its contrast maps.",
    "bench": "Time the mixer, a training step and a sampling step.",
    "doctor": "Try compilation, the kernels and the CUDA graph on this machine, and print a report.",
    "configs": "List the shipped configs, or show one.",
}


class _Messages(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _import_verb(verb: str) -> ModuleType:
    """Imports a verb's module, and freezes what that loads out of garbage collection.

    Torch's modules last as long as the process, and each full collection would walk them all again: while they load,
    between training steps and at exit. Nothing is frozen if the caller has imported torch, and so may hold tensors.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return importlib.import_module(f"vca_gen.cli.{verb}")
    gc.disable()
    try:
        return importlib.import_module(f"vca_gen.cli.{verb}")
    finally:
        gc.freeze()
        gc.enable()


def _dispatch(verb: str, arguments: Sequence[str]) -> None:
    if verb in ("-h", "--help"):
        print("usage: vca-gen VERB [flags]\n", *(f"  {name:10}{text}" for name, text in VERBS.items()), sep="\n")
    elif verb == "--version":
        print(__version__)
    elif verb in VERBS:
        _import_verb(verb).run(VERBS[verb], arguments)
        importlib.import_module("vca_gen.runtime.processes").close_after_success()
    else:
        raise UserError(f"Unknown verb '{verb}'.{suggestion(verb, VERBS)} See vca-gen --help.")


def _memory_advice(error: Exception, verb: str) -> str | None:
    import torch

    if isinstance(error, torch.OutOfMemoryError):
        mend = "--micro-batch-size, or --activation-checkpointing" if verb in ("train", "compare") else "--batch-size"
        return f"The GPU ran out of memory. Try a smaller {mend}."
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "This machine ran out of memory. Try a smaller batch, image size or model."
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("vca_gen"), _Messages()
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(handler)
    try:
        _dispatch(verb, rest)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except (MemoryError, RuntimeError) as error:
        if not (advice := _memory_advice(error, verb)):
            raise
        print(f"error: {advice}", file=sys.stderr)
        return 1
    except Interrupted as stop:
        logger.info("Stopped. %s", stop)
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
