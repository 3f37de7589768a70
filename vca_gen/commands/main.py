"""`vca-gen VERB`: dispatches, and turns a user's mistake into one plain message."""

import gc
import io
import logging
import sys
import time
from collections.abc import Callable, Sequence

from vca_gen import __version__
from vca_gen.commands.help import HELP
from vca_gen.runtime.errors import Interrupted, UserError, suggestion
from vca_gen.runtime.progress import COMMAND_BEGAN, say


class _Messages(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _load_verbs() -> Callable[[str, Sequence[str]], None]:
    """Imports the verbs, and with them torch, and freezes all that out of garbage collection.

    Torch's modules last as long as the process, and each full collection would walk them all again: while they load,
    between training steps and at exit. Nothing is frozen if the caller has imported torch, and so may hold tensors.
    """
    freezes = gc.isenabled() and "torch" not in sys.modules
    if freezes:
        gc.disable()
    try:
        from vca_gen.commands.verbs import run_verb
    finally:
        if freezes:
            gc.freeze()
            gc.enable()
    return run_verb


def _dispatch(verb: str, arguments: Sequence[str]) -> None:
    if verb in ("-h", "--help"):
        print(
            "usage: vca-gen VERB [flags]\n",
            *(f"  {name:10}{each.summary.partition('. ')[0].rstrip('.')}." for name, each in HELP.items()),
            sep="\n",
        )
    elif verb == "--version":
        print(__version__)
    elif verb in HELP:
        _load_verbs()(verb, arguments)
    else:
        raise UserError(f"Unknown verb '{verb}'.{suggestion(verb, HELP)} See vca-gen --help.")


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
    began = COMMAND_BEGAN.set(time.monotonic())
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
        COMMAND_BEGAN.reset(began)
    return 0
