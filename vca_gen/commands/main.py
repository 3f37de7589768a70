"""`vca-gen VERB`: dispatches, and turns a user's mistake into one plain message."""

import gc
import io
import sys
import time
from collections.abc import Callable, Sequence

from vca_gen import __version__
from vca_gen.commands.help import HELP
from vca_gen.runtime.errors import Interrupted, UserError, suggestion
from vca_gen.runtime.progress import COMMAND_BEGAN, messages_shown, say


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

    if isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error):
        if verb not in ("train", "compare"):
            return "The GPU ran out of memory. Try a smaller --batch-size."
        return (
            "The GPU ran out of memory. Try a smaller --micro-batch-size, or --activation-checkpointing. If the "
            "weights alone are too large, fine-tune a part of them with --trainable. --auto chooses what fits."
        )
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "This machine ran out of memory. Try a smaller batch, image size or model."
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    began = COMMAND_BEGAN.set(time.monotonic())
    try:
        with messages_shown():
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
        say(f"Stopped. {stop}")
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        COMMAND_BEGAN.reset(began)
    return 0
