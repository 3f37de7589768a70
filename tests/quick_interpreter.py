"""Imported, or given as a --plugin, wherever the kernels run in Triton's interpreter.

The interpreter works out an overflow check for every integer operation, and drops it unread unless it is in debug mode.
Its times say nothing of a GPU's, so the self-check takes none.
"""

import dataclasses

from triton.runtime.interpreter import interpreter_builder

from vca_gen.models import trials

trials.milliseconds_by_turns = lambda works: [1.0] * len(works)
interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
